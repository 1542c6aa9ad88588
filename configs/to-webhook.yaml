# Posts a stream's records to a webhook as lines of JSON. Each has an id, with which the server can drop repeats.
name: orders-to-webhook
source:
  type: kinesis
  stream: orders
sink:
  type: http
  url: ${WEBHOOK_URL:-http://127.0.0.1:8000/orders}
  id_field: delivery_id
checkpoints:
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
errors:
  dead_letter_topic: orders-to-webhook.dlq
