name: throws
source: { type: dice, throws: 600, every: 10ms }
transforms:
  - { type: tally, keep_every: 10 }
sink: { type: csv, path: "${DATA:-.}/throws.csv" }
checkpoints: { path: "${DATA:-.}/checkpoints" }
