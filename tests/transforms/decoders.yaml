transforms: [{ type: decompress, max_size: 20 }]
tests:
  - name: gzip and zstd are told apart, and every member is read
    input:
      - value_base64: H4sIAAAAAAACA8vPSwUA8YZsegMAAAAfiwgAAAAAAAIDKynPBwBmisoRAwAAAA==
      - value_base64: KLUv/SAEIQAAenN0ZA==
      - value: null
    output: [{ value: onetwo }, { value: zstd }, { value: null }]
  - name: damaged and oversized data is rejected
    input:
      - value: plain
      - value_base64: H4sIAAAAAAACA8vPSwUA8YZsegM=
      - value_base64: H4sIAAAAAAACA8vPSwUAAAAAAAAAAAA=
      - value_base64: H4sIAAAAAAACA6uowAIA8m9DZBUAAAA=
      - value_base64: KLUv/SAEIQAAenN0
    output:
      - rejected: not gzip or zstd data
      - rejected: the gzip data is cut off
      - rejected: checksum
      - rejected: more than `max_size` (20 bytes)
      - rejected: the zstd data is cut off
---
transforms: [{ type: decompress, format: gzip, pass_uncompressed: true }]
tests:
  - name: a stream may mix plain and compressed values, but not formats
    input: [{ value: plain }, { value_base64: KLUv/SAEIQAAenN0ZA== }]
    output: [{ value: plain }, { rejected: not gzip data }]
---
transforms: [{ type: split }, { type: extract_field, field: a }]
tests:
  - name: lines keep key and headers, and a bad one is set aside alone
    input: [{ key: k, headers: { h: v }, value: "\uFEFF{\"a\":1}\r\n\r\njunk\n{\"a\":2}" }]
    output:
      - { key: k, headers: { h: v }, value: 1 }
      - { key: k, value: 2 }
      - { key: k, value: junk, rejected: "extract_field: invalid JSON" }
---
transforms: [{ type: split, format: json_array }]
tests:
  - name: each item is a record, and null is no tombstone
    input: [{ value: '[1.50, "a", null, {"b": []}]' }, { value: "[]" }, { value: "{}" }]
    output: [{ value: 1.50 }, { value: '"a"' }, { value: "null" }, { value: { b: [] } }, { rejected: must be an array }]
---
transforms: [{ type: cloudwatch_logs, value: message }]
tests:
  - name: a gzipped delivery becomes its messages
    input: [{ key: k, value_base64: H4sIAAAAAAACA6tWyk0tLk5MTw2pLEhVslJycQxxjPd1DQ52dHdV0lHKL89LLQIKGwLZOfnp7kX5pQVAbjqEG1xSlJqYC+QXQ/iuZal5JcVKVtHVSpkpUF0lmUALShJzgdpMdWCWAeUSFWKUcjLzUmOUlGpjawFAjdPfhwAAAA== }]
    output:
      - key: k
        value: a "line"
        timestamp: 5
        headers: { cloudwatch.owner: "1", cloudwatch.log_group: g, cloudwatch.log_stream: s }
  - name: a delivery with one malformed event is rejected whole
    input:
      - value:
          { messageType: DATA_MESSAGE, owner: "1", logGroup: g, logStream: s, logEvents: [{ timestamp: 1, message: a }, 5] }
      - value: { a: 1 }
    output: [{ rejected: of an event }, { rejected: messageType }]
---
transforms: [{ type: dynamodb }, { type: jq, headers: { key: $key | tojson } }]
tests:
  - name: every type becomes plain JSON, and the key has one order
    input:
      - value:
          eventID: e
          eventName: MODIFY
          tableName: t
          dynamodb:
            ApproximateCreationDateTime: 1769846400123456
            Keys: { sort: { B: QVE9PQ== }, id: { S: a } }
            OldImage: { n: { N: "12345678901234567890.123456789012345678" } }
            NewImage:
              m: { M: { l: { L: [{ BOOL: true }, { "NULL": true }] } } }
              sets: { L: [{ SS: [a] }, { NS: ["1", "-2.0"] }, { BS: [QVE9PQ==] }] }
    output:
      - timestamp: 1769846400123
        headers: { key: '{"id":"a","sort":"AQ=="}', dynamodb.event: MODIFY, dynamodb.table: t }
        value:
          event: MODIFY
          event_id: e
          table: t
          time: 1769846400123
          keys: { id: a, sort: AQ== }
          old: { n: 12345678901234567890.123456789012345678 }
          new: { m: { l: [true, null] }, sets: [[a], [1, -2.0], [AQ==]] }
          user_identity: null
          time_micros: 1769846400123456
  - name: binary values from DynamoDB Streams are in base64 only once
    input:
      - value: { eventName: REMOVE, dynamodb: { SequenceNumber: "1", Keys: { id: { B: YUdWc2JHOD0= } } } }
      - value: { eventName: REMOVE, dynamodb: { Keys: { id: { B: YUdWc2JHOD0= } } } }
      - value: { eventName: REMOVE, dynamodb: { Keys: { id: { B: AQ== } } } }
    output: [{ key: { id: YUdWc2JHOD0= } }, { key: { id: aGVsbG8= } }, { rejected: base64 twice }]
  - name: what is not a change is rejected
    input:
      - value: { eventName: INSERT }
      - value: { eventName: INSERT, dynamodb: { Keys: { id: 1 } } }
      - value: { eventName: INSERT, dynamodb: { Keys: { id: { N: x } } } }
    output: [{ rejected: lacks `dynamodb` }, { rejected: DynamoDB's form }, { rejected: holds no number }]
---
transforms: [{ type: split, format: json_values }]
tests:
  - name: values that follow one another are split, with or without space between them
    input: [{ value: "\uFEFF{\"a\":\"}{\"}{\"a\":2}\r\n[3] 4.50 \"five\"\n" }, { value: '{"a":1}{"a":' }]
    output:
      - value: { a: "}{" }
      - value: { a: 2 }
      - value: [3]
      - value: "4.50"
      - value: '"five"'
      - rejected: invalid JSON
---
transforms: [{ type: cast, spec: int64 }]
tests:
  - name: a number that does not fit is rejected
    input: [{ value: "9223372036854775807" }, { value: "9223372036854775808" }, { value: "-1e300" }]
    output: [{ value: "9223372036854775807" }, { rejected: does not fit int64 }, { rejected: does not fit int64 }]
