kafka:
  brokers: kafka:9092
memory_limit: 256MiB
