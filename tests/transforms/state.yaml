transforms: [{ type: batch, max_count: 3, max_size: 12, max_wait: 5s }]
tests:
  - name: a batch closes at its count, and keys and topics do not mix
    input:
      - { key: a, value: 1, timestamp: 1000 }
      - { key: b, value: 2 }
      - { key: a, value: 3, timestamp: 2000 }
      - { key: a, value: 4, topic: other, timestamp: 3000 }
      - { key: a, value: 5 }
    output:
      - { key: a, value: [1, 3, 5], timestamp: 1000 }
      - { key: b, value: [2] }
      - { key: a, value: [4], topic: other }
  - name: a batch closes before it outgrows its size, and a larger value goes alone
    input: [{ value: 11111 }, { value: 2222 }, { value: 33333 }, { value: 44444 }, { value: 555555555555 }]
    output: [{ value: [11111, 2222], key: null }, { value: [33333] }, { value: [44444] }, { value: [555555555555] }]
  - name: the wait counts from a batch's first record
    input: [{ value: 1 }, { wait: 4999ms }, { value: 2 }, { wait: 1ms }, { value: 3 }]
    output: [{ value: [1, 2] }, { value: [3] }]
  - name: a tombstone follows the values before it, and junk spoils no batch
    input: [{ key: a, value: 1 }, { key: a, value: junk }, { key: a, value: null }]
    output: [{ rejected: invalid JSON }, { key: a, value: [1] }, { key: a, value: null }]
---
transforms: [{ type: batch, format: lines }]
tests:
  - name: each value is one line
    input: [{ value: "a\n" }, { value: "b\nc" }, { value: d }]
    output: [{ rejected: several lines }, { value: "a\nd\n" }]
---
transforms: [{ type: dedupe, by: "[$key, .id]", ttl: 1m }, { type: cast, spec: n:int8 }]
tests:
  - name: a repeat does not extend the ttl
    input:
      - { key: a, value: { id: 1, n: 1 } }
      - { key: b, value: { id: 1, n: 2 } }
      - wait: 59s
      - { key: a, value: { id: 1, n: 3 } }
      - wait: 1s
      - { key: a, value: { id: 1, n: 4 } }
    output: [{ value: { id: 1, n: 1 } }, { value: { id: 1, n: 2 } }, { value: { id: 1, n: 4 } }]
  - name: a record that a later transform rejects does not count as seen
    input: [{ key: a, value: { id: 1, n: x } }, { key: a, value: { id: 1, n: 1 } }]
    output: [{ rejected: cannot be cast }, { value: { id: 1, n: 1 } }]
  - name: an identity with a missing part is rejected, and a tombstone passes
    input: [{ key: a, value: { n: 1 } }, { key: a, value: null }, { key: a, value: null }]
    output: [{ rejected: yields a null }, { value: null }, { value: null }]
