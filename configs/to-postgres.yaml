# Mirrors a compacted topic into a table. It starts at the offsets of the consumer group it replaces.
name: customers
source:
  type: kafka
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
  topics: [customers]
  start: group_offsets
  group_id: connect-customers
sink:
  type: postgres
  url: ${DATABASE_URL:-postgres://app@127.0.0.1:5432/shop}
  table: customers
  mode: upsert
  key: [id]
  create_table: true
  columns:
    id: bigint
    name: text
    balance: numeric(12,2)
errors:
  dead_letter_table: dead_letters
