kafka:
  brokers: ${KAFKA_BROKERS:-kafka:9092}
