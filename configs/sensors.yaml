# Copies a quiet stream into Confluent Cloud. Set KAFKA_API_KEY and KAFKA_API_SECRET first.
name: sensors
source:
  type: kinesis
  stream: sensors
  start: latest
  poll_interval: 5s
sink:
  type: kafka
  brokers: pkc-00000.eu-west-1.aws.confluent.example:9092
  tls: true
  auth:
    type: plain
    username: ${KAFKA_API_KEY:-unset}
    password: ${KAFKA_API_SECRET:-unset}
  topic: sensors
  properties:
    compression.type: zstd
