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
---
transforms: [{ type: mask_field, fields: ssn }, { type: jq, value: $text, raw_output: true, key: $text | length }]
tests:
  - name: a repeated key hides nothing from masking
    input: [{ value: '{"ssn":"123","ssn":""}' }]
    output: [{ key: 10 }]
---
transforms: [{ type: jq, value: "range(400)", headers: { big: '"x" * 1e6' } }, { type: drop_headers, headers: big }]
tests:
  - name: headers count towards what a record may expand to
    input: [{ value: 1 }]
    output: [{ rejected: expands to more than 32MiB }]
---
transforms:
  - { type: filter, when: .status != "active" }
  - { type: jq, value: "{id}", key: .id, topic: '"t-" + $key', headers: { gone: null } }
tests:
  - name: a tombstone meets only the expressions that need no value
    input: [{ key: k, value: null, headers: { gone: x } }]
    output: [{ key: k, value: null, topic: t-k, headers: { gone: null } }]
---
transforms: [{ type: jq, value: ". // {deleted: $key}", timestamp: .at // empty, run_on_tombstones: true }]
tests:
  - name: a tombstone becomes a value if that is asked for, and seconds are no timestamp
    input: [{ key: k, value: null }, { value: { at: 1769846400 } }]
    output: [{ value: { deleted: k } }, { rejected: not seconds }]
---
transforms: [{ type: replace_field, exclude: a.b }, { type: mask_field, fields: user.email }]
tests:
  - name: a dotted name that was meant as a path lets nothing through
    input: [{ value: { a: { b: x } } }, { value: { user: { email: x } } }, { value: { user.email: x } }]
    output: [{ rejected: not a path }, { rejected: not a path }, { value: { user.email: "" } }]
