# shardgate run --config configs/worker/worker.yaml configs/orders.yaml
cluster: shardgate
memory_limit: 256MiB
shutdown_timeout: 25s
api:
  listen: 127.0.0.1:8083
metrics:
  listen: 0.0.0.0:9464
connections:
  msk:
    brokers: ${MSK_BROKERS:-b-1.msk.example:9098}
    auth:
      type: aws_msk_iam
