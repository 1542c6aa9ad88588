# shardgate run --config configs/worker/worker.yaml configs/orders.yaml
cluster: shardgate
memory_limit: 256MiB
shutdown_timeout: 25s
api:
  listen: 127.0.0.1:8083
