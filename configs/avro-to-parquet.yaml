# Writes an Avro topic to S3 as Parquet. The columns come from the subject's latest schema.
name: orders-lake
source:
  type: kafka
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
  topics: [orders]
transforms:
  - type: filter
    when: { type: record_is_tombstone }
  - type: decode
    registry: &registry ${SCHEMA_REGISTRY:-http://127.0.0.1:8081}
sink:
  type: s3
  url: s3://lake/orders
  format: parquet
  parquet:
    registry: *registry
