transforms:
  - type: decode
    format: avro
    schema: |
      {"type": "record", "name": "Note", "fields": [
        {"name": "text", "type": "string"},
        {"name": "tags", "type": {"type": "array", "items": ["null", {"type": "enum", "name": "Tag", "symbols": ["A"]}]}, "default": []}
      ]}
tests:
  - name: Avro without a frame, also in blocks that have a size
    input: [{ value_base64: AmEEAgAAAA== }, { value_base64: AmEBBAIAAA== }, { value: null }]
    output: [{ value: { text: a, tags: [A, null] } }, { value: { text: a, tags: [A] } }, { value: null }]
  - name: damage is rejected with its field
    input:
      - value_base64: BmE=
      - value_base64: Av8A
      - value_base64: AmEEAAQA
      - value_base64: AmECAgI=
      - value_base64: AmEAAA==
    output:
      - rejected: the field `text` is cut off
      - rejected: the field `text` is not UTF-8
      - rejected: the field `tags[1]` has an index past its union's types
      - rejected: the field `tags[0]` has an index past its enum's symbols
      - rejected: 1 bytes more than its schema describes
---
transforms:
  - { type: encode, schema_file: ../e2e/formats/order.avsc, references: [{ file: ../e2e/formats/address.avsc }] }
  - { type: decode, schema_file: ../e2e/formats/order.avsc, references: [{ file: ../e2e/formats/address.avsc }] }
tests:
  - name: defaults are filled in, and other spellings are read
    input:
      - value: &order { id: 1.0, total: "1.5", fee: 1e2, reference: r, day: 1, opens: "08:30", at: "2026-01-31 09:00:00+01:00", payment: "7" }
    output:
      - value: >-
          {"id":1,"state":"NEW","total":1.5000,"fee":100.00,"weight":0.5,"gift":false,"token":"/w==","reference":"r","day":"1970-01-02","opens":"08:30:00","at":"2026-01-31T08:00:00Z","local":null,"to":null,"payment":"7","items":[],"labels":{}}
  - name: nothing is rounded, cut or dropped
    input:
      - value: { <<: *order, id: 1.5 }
      - value: { <<: *order, id: 9223372036854775808 }
      - value: { <<: *order, fee: 0.001 }
      - value: { <<: *order, fee: 10000 }
      - value: { <<: *order, at: "2026-01-31T08:00:00.0000001Z" }
      - value: { <<: *order, at: "2026-01-31T08:00:00" }
      - value: { <<: *order, state: LOST }
      - value: { <<: *order, to: { zip: 1 } }
      - value: { <<: *order, items: [{ sku: a, sizes: [1, x] }] }
      - value: { <<: *order, payment: true }
      - value: { <<: *order, colour: red }
      - value: { <<: *order, token: hello world }
    output:
      - rejected: the field `id` is not a whole number of 64 bits
      - rejected: the field `id` is not a whole number of 64 bits
      - rejected: the field `fee` has more than 2 digits after its point
      - rejected: the field `fee` has more than 6 digits
      - rejected: the field `at` is finer than the microseconds
      - rejected: the field `at` is not a time with its offset
      - rejected: the field `state` is none of its enum's symbols
      - rejected: the field `to.city` is missing
      - rejected: the field `items[0].sizes[1]` is a string
      - rejected: the field `payment` is a boolean that fits no type of its union
      - rejected: the field `colour` is not in the schema
      - rejected: the field `token` is not base64
---
transforms:
  - { type: encode, schema_file: ../e2e/formats/order.proto, message: Events.Order }
  - { type: decode, schema_file: ../e2e/formats/order.proto, message: shop.Events.Order }
  - { type: replace_field, include: "id,state,to,note" }
tests:
  - name: an import is found beside its file, and Protobuf's own JSON is read
    input: [{ value: { id: "9007199254740993", state: 5, to: {}, note: null } }]
    output: [{ value: { id: 9007199254740993, state: 5, to: { city: "" } } }]
  - name: a misfit names its field
    input:
      - value: { voucher: a, account: 1 }
      - value: { mask: -1 }
      - value: { labels: { one: a } }
      - value: { items: [null] }
    output:
      - rejected: the field `account` cannot be set together with `voucher`
      - rejected: the field `mask` is not a whole number of 32 bits without a sign
      - rejected: the field `labels.one`
      - rejected: the field `items[0]` is null
---
transforms:
  - type: decode
    format: protobuf
    schema: |
      syntax = "proto3";
      message Note {
        repeated CountsEntry counts = 1;
        repeated int32 sizes = 2;
        message CountsEntry {
          option map_entry = true;
          string key = 1;
          int32 value = 2;
        }
      }
tests:
  - name: a map as Confluent's registry prints it, and a list that is partly packed
    input: [{ value_base64: CgUKAWEQBxABEgICAw== }]
    output: [{ value: { counts: { a: 7 }, sizes: [1, 2, 3] } }]
  - name: unknown and damaged fields are rejected
    input: [{ value_base64: GAE= }, { value_base64: CAE= }, { value_base64: Ev////8P }]
    output:
      - rejected: the field `3` is not in the schema
      - rejected: the field `counts` has the wire type 0
      - rejected: the field `sizes` is cut off
---
transforms:
  - { type: encode, format: json_schema, schema_file: ../e2e/formats/order.json, references: [{ file: ../e2e/formats/address.json }] }
tests:
  - name: JSON Schema only checks
    input: [{ value: '{"id":1,"more":1.50}' }, { value: { id: 1, to: { city: 7 } } }, { value: {} }]
    output:
      - value: '{"id":1,"more":1.50}'
      - rejected: the field `to.city` breaks a rule
      - rejected: '"id" is a required property'
---
transforms:
  - { type: encode, format: avro, schema: '"long"', apply_to: key }
  - { type: encode, format: avro, schema: '{"type":"record","name":"A","fields":[{"name":"a","type":"int"}]}', on_unknown_field: ignore }
tests:
  - name: a key is read from its text, and unknown fields can be left out
    input: [{ key: "32", value: { a: 33, b: 2 } }, { key: x, value: null }]
    output: [{ key: "@", value: B }, { rejected: the key does not fit }]
---
transforms:
  - type: encode
    format: avro
    schema: &events |
      [{"type": "record", "name": "Made", "namespace": "my-shop", "fields": [{"name": "id", "type": "int"}, {"name": "note", "type": ["null", "string"], "default": null}]},
       {"type": "record", "name": "Gone", "fields": [{"name": "id", "type": "int", "default": "none"}]}]
  - { type: decode, format: avro, schema: *events }
tests:
  - name: an object takes the branch that it fits without defaults, in a schema that only Java would take
    input: [{ value: { id: 1 } }, { value: { id: 1, note: null } }, { value: {} }]
    output: [{ value: { id: 1 } }, { value: { id: 1, note: null } }, { rejected: the field `id` is missing }]
---
transforms:
  - type: encode
    format: protobuf
    schema: |
      syntax = "proto3";
      import "confluent/meta.proto";
      import "google/protobuf/struct.proto";
      import "google/protobuf/wrappers.proto";
      message A {
        repeated google.protobuf.DoubleValue all = 1 [(confluent.field_meta) = { rules: [{ name: "a" }] }];
        google.protobuf.Value any = 2;
      }
tests:
  - name: null is no zero, and a whole number no float
    input: [{ value: { all: [1.5, null] } }, { value: '{"any":18446744073709551615}' }]
    output: [{ rejected: "the field `all[1]` is null" }, { rejected: the field `any` is a whole number }]
---
transforms:
  - { type: decode, format: connect_json }
tests:
  - name: a null payload is a tombstone, and only Connect's own types are times
    input:
      - value: { schema: { type: string, optional: true }, payload: null }
      - value: { schema: { type: int32, name: Date }, payload: 1 }
    output: [{ value: null }, { value: "1" }]
---
transforms: [{ type: encode, format: avro, schema: '"long"' }]
tests:
  - name: the header that named the value's old schema is removed
    input: [{ value: "1", headers: { __value_schema_id: old, __key_schema_id: kept } }]
    output: [{ value_base64: Ag==, headers: { __value_schema_id: null, __key_schema_id: kept } }]
---
transforms:
  - type: encode
    format: avro
    schema: |
      {"type": "record", "name": "Event", "doc": null, "namespace": null, "fields": [
        {"name": "the-body", "doc": null, "order": "ASCENDING", "aliases": null, "type": ["null",
          {"type": "record", "name": "Opened", "fields": [{"name": "id", "type": "int"}]},
          {"type": "error", "name": "Closed", "fields": [{"name": "id", "type": "int"}]},
          "string", "bytes"]}
      ]}
tests:
  - name: a value that two branches of a union would take is rejected, unless it names its branch
    input:
      - value: { the-body: { id: 1 } }
      - value: { the-body: { Closed: { id: 1 } } }
      - value: { the-body: "AP8=" }
      - value: { the-body: { bytes: "AP8=" } }
      - value: { the-body: "a b" }
    output:
      - rejected: fits both Opened and Closed
      - value_base64: BAI=
      - rejected: fits both string and bytes
      - value_base64: CAQA/w==
      - value_base64: BgZhIGI=
---
transforms:
  - { type: decode, format: protobuf, schema: "syntax = 'proto3'; import public 'address.proto';", references: [{ file: ../e2e/formats/address.proto }] }
  - { type: jq, value: "[.[] | strings | select(. != \"\")]" }
tests:
  - name: a schema that only imports another stands for that one
    input: [{ value_base64: CgFh }]
    output: [{ value: [a] }]
---
transforms:
  - type: decode
    format: avro
    schema: |
      {"type": "record", "name": "Times", "fields": [
        {"name": "a", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "b", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "c", "type": {"type": "int", "logicalType": "date"}}
      ]}
  - { type: timestamp_converter, field: a, target_type: unix }
  - { type: cast, spec: "b:int64, c:int32" }
tests:
  - name: decoded times are converted and cast as Connect's logical types are
    input: [{ value_base64: "gJCHsYJngJCHsYJnAg==" }]
    output: [{ value: { a: 1769846400000, b: 1769846400000, c: 1 } }]
---
transforms:
  - { type: timestamp_converter, field: at, target_type: Timestamp, unix_precision: seconds }
  - type: encode
    format: avro
    schema: &micros '{"type": "record", "name": "A", "fields": [{"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}}]}'
  - { type: decode, format: avro, schema: *micros }
tests:
  - name: a converted time keeps its meaning in a field of another unit
    input: [{ value: { at: 1769846400 } }]
    output: [{ value: { at: "2026-01-31T08:00:00Z" } }]
