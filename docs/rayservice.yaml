# A RayService for KubeRay. See deployment.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: ingot
spec:
  # Replace this with what `ingot serve --write-config` wrote.
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000, keep_alive_timeout_s: 75}
    logging_config: {enable_access_log: false}
    applications:
    - name: ingot
      route_prefix: /
      import_path: runtime.cluster.app:build
      args:
        format_version: 1
        name: llama2_7b
        backend: cpu
        builds:
        - url: s3://your-bucket/ingot/00000000000000000000000000000000
          sha256: "0000000000000000000000000000000000000000000000000000000000000000"
        threads: 8
        queue: 256
      deployments:
      - name: Replica
        autoscaling_config: {min_replicas: 2, max_replicas: 6, target_ongoing_requests: 8}
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # It holds the gateway, and no replica.
      template:
        spec:
          containers:
          - name: head
            image: your-image
            env:
            - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            - name: INGOT_API_KEY
              valueFrom: {secretKeyRef: {name: ingot, key: api-key}}
            resources:
              limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
    - groupName: replicas
      minReplicas: 2
      maxReplicas: 6
      rayStartParams: {num-cpus: "8"}
      template:
        spec:
          containers:
          - name: worker
            image: your-image
            resources:
              limits: {cpu: "16", memory: 24Gi}  # Eight cores, where a CPU is one of a core's two threads.
