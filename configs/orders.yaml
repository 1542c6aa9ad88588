# The common case: copies one Kinesis stream into one Kafka topic.
name: orders
source:
  type: kinesis
  stream: orders
sink:
  type: kafka
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
  topic: orders
