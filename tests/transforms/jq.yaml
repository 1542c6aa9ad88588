transforms:
  - type: jq
    value: .items[]
    key: .id
    topic: $topic + "." + .region
    timestamp: .at
    headers: { was: $key, old: "null", count: .items | length }
sink: { topic: orders }
tests:
  - name: every part is set from the record as it came
    input:
      - key: k
        headers: { old: x, kept: y }
        value: { id: a, region: eu, at: "2026-01-31T09:00:00+01:00", items: [{ n: 1 }, null] }
    output:
      - key: a
        topic: orders.eu
        timestamp: 1769846400000
        headers: { was: k, old: null, kept: y, count: 2 }
        value: { n: 1 }
      - { key: a, topic: orders.eu, value: null }
  - name: no output drops the record, and a wrong type rejects it
    input: [{ value: { items: [] } }, { value: { items: [1], at: soon } }, { value: { items: 1 } }]
    output: [{ rejected: "`timestamp` yields a string" }, { rejected: "`value`: cannot use a number" }]
---
transforms:
  - { type: filter, when: { type: has_header_key, name: keep, negate: true } }
  - { type: jq, when: $headers.keep == "raw", value: .line, raw_output: true, headers: "{a: 1}" }
tests:
  - name: conditions pick the records that a transform sees
    input:
      - { value: dropped }
      - { value: not JSON, headers: { keep: as is } }
      - { value: { line: text }, headers: { keep: raw } }
    output: [{ value: not JSON, headers: { a: null } }, { value: text, headers: { a: 1 } }]
