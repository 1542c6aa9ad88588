# Reads a busy stream of KPL aggregates with four tasks, starting two hours ago.
name: clicks
tasks: ${CLICK_TASKS:-4}
source:
  type: kinesis
  stream: arn:aws:kinesis:eu-west-1:123456789012:stream/clicks
  start: 2h ago
  # Use this only with KPL 0.15.11 or later: see docs/kinesis.md.
  out_of_range: drop_record
sink:
  type: kafka
  brokers: [kafka-1.example:9092, kafka-2.example:9092]
  topic: clicks
  partitions: 24
  topic_config:
    retention.ms: 259200000
  properties:
    compression.type: lz4
    linger.ms: 20
commit:
  interval: 500ms
