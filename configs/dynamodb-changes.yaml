# Mirrors a DynamoDB table into a compacted topic. Each item is written under its key, and a deleted
# item becomes a tombstone.
#
# DynamoDB can put a change into Kinesis twice, or out of order. `dedupe` drops the duplicates. If
# the order matters, compare the records' timestamps, which are the times of the changes.
name: dynamodb-changes
source:
  type: kinesis
  stream: customers-changes
transforms:
  - type: dedupe
    by: .eventID
    ttl: 10m
  - type: dynamodb
    value: item
    tombstones: true
sink:
  type: kafka
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
  topic: customers
  topic_config:
    cleanup.policy: compact
errors:
  dead_letter_topic: customers.dlq

tests:
  - name: an item is plain JSON, and its removal a tombstone
    input:
      - value:
          eventID: a
          eventName: INSERT
          tableName: customers
          dynamodb:
            Keys: { id: { N: "7" } }
            NewImage: { id: { N: "7" }, balance: { N: "10.50" }, tags: { SS: [new] } }
      - value:
          eventID: b
          eventName: REMOVE
          tableName: customers
          dynamodb:
            Keys: { id: { N: "7" } }
    output:
      - key: { id: 7 }
        value: { id: 7, balance: 10.50, tags: [new] }
      - key: { id: 7 }
        value: null
