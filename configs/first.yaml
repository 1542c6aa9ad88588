# Prints generated records, and needs no server: shardgate run configs/first.yaml
name: first
source: { type: generate, rate: 2 }
transforms:
  - type: jq
    value: .is_even = (.id % 2 == 0)
sink: { type: stdout }
checkpoints:
  path: ${TMPDIR:-/tmp}/shardgate-first
