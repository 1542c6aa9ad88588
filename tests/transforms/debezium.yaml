transforms:
  - type: debezium
tests:
  - name: events without schemas become rows and tombstones
    input:
      - { key: '{"id":1}', value: { op: c, source: {}, before: null, after: { id: 1 } } }
      - { key: '{"id":1}', value: { op: d, source: {}, before: { id: 1 }, after: null } }
      - { key: '{"id":1}', value: null }
      - { value: { op: m, source: {} } }
      - { value: { id: 2 } }
      - { value: { op: x, source: {} } }
      - { value: { op: u, source: {}, after: null } }
      - { value_base64: AAAAAAEC/w== }
    output:
      - { key: '{"id":1}', value: { id: 1 } }
      - { key: '{"id":1}', value: null }
      - { key: '{"id":1}', value: null }
      - { value: { id: 2 } }
      - rejected: "`op` is none of"
      - rejected: the changed row is null
      - rejected: add a `decode` of the value
  - name: logical types are converted, in keys too
    input:
      - key: '{"schema":{"type":"struct","fields":[{"field":"day","type":"int32","name":"io.debezium.time.Date"}]},"payload":{"day":20484}}'
        value: >-
          {"schema":{"type":"struct","fields":[
          {"field":"nanos","type":"int64","name":"io.debezium.time.NanoTimestamp"},
          {"field":"iso","type":"string","name":"io.debezium.time.IsoDate"},
          {"field":"took","type":"int64","name":"io.debezium.time.MicroDuration"},
          {"field":"bits","type":"bytes","name":"io.debezium.data.Bits","parameters":{"length":"12"}},
          {"field":"shape","type":"struct","name":"io.debezium.data.geometry.Geometry"},
          {"field":"sparse","type":"struct","name":"io.debezium.data.SparseDoubleVector"}]},
          "payload":{"nanos":1,"iso":"2026-01-31Z","took":-3661500000,"bits":"AQI=",
          "shape":{"wkb":"AQEAAAA=","srid":4326},"sparse":{"dimensions":5,"vector":[[1,1.5]]}}}
      - value: '{"schema":{"type":"struct","fields":[{"field":"day","type":"int32","name":"io.debezium.time.Date"}]},"payload":{"day":"x"}}'
    output:
      - key: '{"day":"2026-01-31"}'
        value: '{"nanos":"1970-01-01T00:00:00.000000001","iso":"2026-01-31","took":"PT-1H-1M-1.5S","bits":"001000000001","shape":"0101000020E6100000","sparse":"{1:1.5}/5"}'
      - rejected: the field `day` is not a valid io.debezium.time.Date
---
transforms:
  - { type: ExtractNewRecordState, delete_tombstone_handling_mode: rewrite, add_fields: "op,source.table:from", add_headers: lsn }
tests:
  - name: deletions are rewritten, and metadata is added
    input:
      - { value: '{"op":"d","source":{"table":"t","lsn":5},"before":{"id":1}}' }
      - { value: null }
      - { value: { op: t, source: {} } }
    output:
      - { value: '{"id":1,"__op":"d","__from":"t","__deleted":"true"}', headers: { __lsn: "5" } }
---
transforms:
  - type: decode
    format: avro
    schema: |
      {"type": "record", "name": "Envelope", "fields": [
        {"name": "before", "type": ["null", {"type": "record", "name": "Value", "fields": [
          {"name": "at", "type": ["null", {"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}]},
          {"name": "bits", "type": {"type": "bytes", "connect.name": "io.debezium.data.Bits", "connect.parameters": {"length": "4"}}}]}]},
        {"name": "after", "type": ["null", "Value"]},
        {"name": "source", "type": {"type": "record", "name": "Source", "fields": []}},
        {"name": "op", "type": "string"}]}
  - type: debezium
  - { type: encode, format: connect_json }
tests:
  - name: an event in Avro has its logical types too, and they reach the next envelope
    input: [{ value_base64: AAICAgIFAmM= }]
    output:
      - value: '{"schema":{"type":"struct","fields":[{"type":"string","optional":true,"name":"io.debezium.time.IsoTimestamp","field":"at"},{"type":"string","optional":false,"field":"bits"}],"optional":false,"name":"Value"},"payload":{"at":"1970-01-01T00:00:00.000001","bits":"0101"}}'
