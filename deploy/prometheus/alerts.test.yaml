rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'shardgate_file_errors{instance="a"}', values: 0x30 }
      # Both tasks have a worker, and one has failed.
      - { series: 'shardgate_tasks{instance="a", pipeline="whole"}', values: 2x30 }
      - { series: 'shardgate_tasks{instance="b", pipeline="whole"}', values: 2x30 }
      - { series: 'shardgate_task_state{instance="a", pipeline="whole", task="0", state="running"}', values: 1x30 }
      - { series: 'shardgate_task_state{instance="b", pipeline="whole", task="1", state="failed"}', values: 1x30 }
      - { series: 'shardgate_lag_seconds{instance="a", pipeline="whole"}', values: 0x30 }
      - { series: 'shardgate_lag_seconds{instance="b", pipeline="whole"}', values: 0+60x30 }
      # No worker has any task of this one.
      - { series: 'shardgate_tasks{instance="a", pipeline="orphan"}', values: 1x30 }
    promql_expr_test:
      - expr: count by (alertname, pipeline) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ShardgateTaskFailed", pipeline="whole"}', value: 1 }
          - { labels: '{alertname="ShardgateLagging", pipeline="whole"}', value: 1 }
          - { labels: '{alertname="ShardgateTasksUnassigned", pipeline="orphan"}', value: 1 }
