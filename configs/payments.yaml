# Reads streams in two AWS accounts with enhanced fan-out, and writes each to its own topic in MSK.
# The connection `msk` is defined in worker/worker.yaml.
name: payments
tasks: 2
source:
  type: kinesis
  mode: fan_out
  region: eu-west-1
  streams:
    - payments
    - refunds
    - stream: arn:aws:kinesis:eu-west-1:210987654321:stream/payments
      assume_role:
        arn: arn:aws:iam::210987654321:role/shardgate-reader
  metadata_headers: true
sink:
  type: kafka
  connection: msk
  topic: kinesis.{account}.{stream}
  partitions: 12
