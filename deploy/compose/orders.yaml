name: orders
tasks: 4
source:
  type: kinesis
  stream: orders
  endpoint: ${KINESIS_ENDPOINT:-http://kinesis:4568}
sink:
  type: kafka
  topic: orders
  partitions: 4
