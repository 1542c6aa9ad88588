# A producer that retries a PutRecords call can put a record twice. This drops the duplicate.
name: producer-retries
source:
  type: kinesis
  stream: events
transforms:
  - type: dedupe
    by: .event_id
    ttl: 15m
sink:
  type: kafka
  brokers: ${KAFKA_BROKERS:-127.0.0.1:9092}
  topic: events
errors:
  dead_letter_topic: events.dlq
  max_rate: 5%

tests:
  - name: a repeat is dropped until the ttl is over
    input:
      - value: { event_id: a, try: 1 }
      - value: { event_id: a, try: 2 }
      - wait: 15m
      - value: { event_id: a, try: 3 }
    output:
      - value: { event_id: a, try: 1 }
      - value: { event_id: a, try: 3 }
  - name: a record without an id is rejected
    input:
      - value: { try: 1 }
    output:
      - rejected: yields a null
