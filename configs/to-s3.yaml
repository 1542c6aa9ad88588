# Archives topics to S3, partitioned by date and hour for a query engine.
name: archive
tasks: 2
source:
  type: kafka
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
  pattern: events\..*
sink:
  type: s3
  url: s3://lake/raw
  compression: zstd
  path: "{topic}/date={date}/hour={hour}"
  roll:
    size: 256MiB
    age: 10m
errors:
  dead_letter_topic: archive.dlq
