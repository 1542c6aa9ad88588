# Adds workers while a pipeline lags. It needs KEDA, and a Prometheus that scrapes the workers.
# To use it, add this file to kustomization.yaml, and remove `replicas` from workers.yaml.
# docs/deploying.md says how to choose `tasks` and the limits below.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: shardgate }
spec:
  scaleTargetRef: { name: shardgate }
  # A second worker takes over when one fails.
  minReplicaCount: 2
  # Workers beyond the number of tasks stay idle.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      # Each change moves tasks, and lag falls only some minutes later. So take small, slow steps.
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 120
          policies: [{ type: Pods, value: 1, periodSeconds: 180 }]
        scaleDown:
          stabilizationWindowSeconds: 1800
          policies: [{ type: Pods, value: 1, periodSeconds: 600 }]
  triggers:
    - type: prometheus
      # Lag is not divided among workers, so compare it with the threshold as it is.
      metricType: Value
      metadata:
        serverAddress: http://prometheus-operated:9090
        threshold: "60"
        # More workers do not help a pipeline with a task that is paused, restarting or failed.
        query: >-
          max(max by (pipeline) (shardgate_lag_seconds)
          unless on (pipeline) shardgate_task_state{state=~"failed|paused|restarting"} == 1)
          or vector(0)
    # Lag is zero once the workers have caught up. This keeps the workers that the steady load needs.
    - type: cpu
      metricType: AverageValue
      metadata: { value: 600m }
