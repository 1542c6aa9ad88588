# Writes a stream of JSON orders to an Iceberg table, which is at most about a minute behind.
name: orders-to-iceberg
tasks: 2
source:
  type: kinesis
  stream: orders
sink:
  type: iceberg
  catalog: ${ICEBERG_CATALOG:-http://127.0.0.1:8181}
  table: shop.orders
  create_table: true
  evolve: true
  partition_by: ["day(created_at)", "bucket(16, customer_id)"]
checkpoints:
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
errors:
  dead_letter_topic: orders-to-iceberg.dlq
