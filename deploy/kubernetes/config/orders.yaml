name: orders
revision: 1
tasks: 4
source:
  type: kinesis
  stream: orders
  region: us-east-1
sink:
  type: kafka
  topic: orders
