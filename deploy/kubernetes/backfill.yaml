# Runs a pipeline whose source has an `end`, and completes when it has reached that end.
#
# kubectl create configmap shardgate-backfill --from-file=worker.yaml --from-file=backfill.yaml
# kubectl apply -f deploy/kubernetes/backfill.yaml
apiVersion: batch/v1
kind: Job
metadata: { name: shardgate-backfill }
spec:
  # Each attempt continues from the checkpoints.
  backoffLimit: 5
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: shardgate
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      containers:
        - name: worker
          image: registry.example/shardgate:0.1.0
          args: [run, --until-done, --log-format, json, /etc/shardgate]
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: config, mountPath: /etc/shardgate, readOnly: true }
      volumes:
        - name: config
          configMap: { name: shardgate-backfill }
