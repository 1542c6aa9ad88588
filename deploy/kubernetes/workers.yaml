# Give this account its AWS role, by EKS Pod Identity or the annotation eks.amazonaws.com/role-arn.
apiVersion: v1
kind: ServiceAccount
metadata: { name: shardgate }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: shardgate }
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      serviceAccountName: shardgate
      # The Service's own variables would begin with SHARDGATE_ too.
      enableServiceLinks: false
      # More than the worker's shutdown_timeout.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: shardgate
          args: [run, --log-format, json, --listen, "0.0.0.0:8083", /etc/shardgate]
          env:
            - name: SHARDGATE_API_TOKEN
              valueFrom:
                secretKeyRef: { name: shardgate-api, key: token }
          ports:
            - { name: api, containerPort: 8083 }
            - { name: metrics, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
          # Not /readyz: one failed pipeline must neither take the API away nor halt a rollout.
          readinessProbe:
            httpGet: { path: /health, port: api }
            periodSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/shardgate, readOnly: true }
            - { name: spool, mountPath: /tmp }
      volumes:
        # For s3 sinks: up to their spool.limit for each task.
        - name: spool
          emptyDir: {}
        - name: config
          configMap: { name: shardgate }
---
apiVersion: v1
kind: Service
metadata: { name: shardgate }
spec:
  ports:
    - { name: api, port: 8083, targetPort: api }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: shardgate }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: shardgate }
