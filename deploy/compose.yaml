# Kafka, a Kinesis emulator that is fed a record a second, and two workers.
#
#   SHARDGATE_API_TOKEN=any-secret docker compose -f deploy/compose.yaml up --build
name: shardgate

x-aws: &aws
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: local
  AWS_SECRET_ACCESS_KEY: local
  AWS_EC2_METADATA_DISABLED: "true"

x-worker: &worker
  build: ..
  depends_on:
    kafka: { condition: service_healthy }
  environment:
    <<: *aws
    SHARDGATE_LISTEN: 0.0.0.0:8083
    SHARDGATE_API_TOKEN: ${SHARDGATE_API_TOKEN:?choose a token for the API}
  volumes: [./compose:/etc/shardgate:ro]
  read_only: true
  stop_grace_period: 30s

services:
  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "localhost:9092", --list]
      interval: 5s
      retries: 20

  kinesis:
    image: node:20-slim
    working_dir: /tmp
    command: [sh, -c, npm install kinesis-local@0.6.2 && cd node_modules/kinesis-local && exec node main.js]
    environment:
      KINESIS_MOCK_PLAIN_PORT: 4568
      INITIALIZE_STREAMS: orders:4:us-east-1

  producer:
    image: amazon/aws-cli
    environment: *aws
    entrypoint: [sh, -c]
    command:
      - >-
        while sleep 1; do aws --endpoint-url http://kinesis:4568 --cli-binary-format raw-in-base64-out
        kinesis put-record --stream-name orders --partition-key "$$RANDOM" --data "{\"at\":$$(date +%s)}" >/dev/null; done

  worker-1:
    <<: *worker
    hostname: worker-1
    ports: ["127.0.0.1:8083:8083"]

  worker-2:
    <<: *worker
    hostname: worker-2
    ports: ["127.0.0.1:8084:8083"]
