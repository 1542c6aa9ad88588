# kubectl create secret generic shardgate-api --from-literal=token="$(openssl rand -hex 24)"
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [workers.yaml]
labels:
  - pairs: { app.kubernetes.io/name: shardgate }
    includeSelectors: true
images:
  - { name: shardgate, newName: registry.example/shardgate, newTag: 0.1.0 }
configMapGenerator:
  - name: shardgate
    files: [config/worker.yaml, config/orders.yaml]
    # Workers pick changed pipelines up by themselves. A changed worker.yaml needs a rollout.
    options: { disableNameSuffixHash: true }
