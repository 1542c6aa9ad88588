# docs/runbook.md has an entry for each alert.
groups:
  - name: shardgate
    rules:
      - alert: ShardgateTaskFailed
        expr: max by (pipeline, task) (shardgate_task_state{state="failed"}) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'Task {{ $labels.task }} of {{ $labels.pipeline }} has failed. `shardgate status` shows the cause.'
      - alert: ShardgateTasksUnassigned
        expr: max by (pipeline) (shardgate_tasks) > (sum by (pipeline) (shardgate_task_state) or 0 * max by (pipeline) (shardgate_tasks))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: 'Some tasks of {{ $labels.pipeline }} have no worker.'
      - alert: ShardgateDataAboutToExpire
        expr: min by (pipeline) (shardgate_retention_headroom_seconds) < 4 * 3600
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: 'Unread records of {{ $labels.pipeline }} expire within four hours. Raise the retention period, then catch up.'
      - alert: ShardgateDataLost
        expr: sum by (pipeline) (increase(shardgate_kinesis_data_loss_total[15m])) > 0
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.pipeline }} skipped records that may have expired unread.'
      - alert: ShardgateLagging
        expr: max by (pipeline) (shardgate_lag_seconds) > 300
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.pipeline }} is more than five minutes behind.'
      - alert: ShardgateTaskRestarting
        expr: sum by (pipeline) (increase(shardgate_task_restarts_total[10m])) > 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'The tasks of {{ $labels.pipeline }} keep restarting.'
      - alert: ShardgateDeadLetters
        expr: sum by (pipeline) (increase(shardgate_dead_letters_total[15m])) > 0
        for: 0m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.pipeline }} has sent records to its dead-letter queue.'
      - alert: ShardgateFileIsWrong
        expr: max(shardgate_file_errors) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: 'An edited pipeline file has errors. Its last good version is still running.'
      - alert: ShardgateFileIsGone
        expr: max by (pipeline) (shardgate_pipeline_state{state="removed"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: 'No worker has the file of {{ $labels.pipeline }}, so the pipeline has stopped. Put the file back, or delete the pipeline.'
      - alert: ShardgateNoWorker
        expr: absent(shardgate_file_errors)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: 'Prometheus cannot scrape any worker.'
