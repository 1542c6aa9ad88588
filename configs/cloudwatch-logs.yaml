# Sends CloudWatch Logs events to one topic per log group. For example, /aws/lambda/checkout goes to
# logs.aws-lambda-checkout.
name: cloudwatch-logs
source:
  type: kinesis
  stream: logs
transforms:
  - type: cloudwatch_logs
  - type: jq
    key: .logStream
    # In Kafka's topic names `.` and `_` collide, so both are replaced.
    topic: '"logs." + (.logGroup | ltrimstr("/") | gsub("[^A-Za-z0-9]"; "-"))[:200]'
sink:
  type: kafka
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
  topic: logs
errors:
  dead_letter_topic: logs-rejected

tests:
  - name: each event goes to its group's topic
    input:
      - value:
          messageType: DATA_MESSAGE
          owner: "123456789012"
          logGroup: /aws/lambda/checkout
          logStream: a
          logEvents:
            - { id: "1", timestamp: 1769846400000, message: started }
            - { id: "2", timestamp: 1769846400250, message: done }
    output:
      - topic: logs.aws-lambda-checkout
        key: a
        timestamp: 2026-01-31T08:00:00Z
        value:
          owner: "123456789012"
          logGroup: /aws/lambda/checkout
          logStream: a
          id: "1"
          timestamp: 1769846400000
          message: started
      - timestamp: 2026-01-31T08:00:00.25Z
  - name: a control message is dropped, and truncated gzip is rejected
    input:
      - value: { messageType: CONTROL_MESSAGE }
      - value_base64: H4sIAAAAAAAAA6tW
    output:
      - rejected: is cut off
