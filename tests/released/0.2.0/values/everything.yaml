model: Qwen/Qwen3-32B
vllm_args: [--max-model-len, 32768]
gateways: 3
gap_ms: 40
limits: {queued_tokens: 50000000}
timeouts: {drain_s: 45.5}
groups:
  h100:
    autoscaling: {min_replicas: 2, max_replicas: 8, upscale_delay_s: 0}
    vllm_args: [-tp, 2]
    surgePercent: 25
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  l40s:
    replicas: 3
    chunk_size: 1024
    vllm_args: [--tensor_parallel_size=2, --pipeline-parallel-size, 2]
    resources:
      limits: {cpu: 16, memory: 96Gi}
    tolerations: [{key: spot, operator: Exists}]
api_keys:
  - {secret: {name: keys, key: search}, tenant: search}
  - {secret: {name: keys, key: batch}, tenant: batch, best_priority: 10}
image:
  tag: 7
  pullSecrets: [{name: pull}]
hfTokenSecret: {name: hub, key: token}
rayTokenSecret: ray
modelCache:
  persistentVolumeClaim: {claimName: models}
env: [{name: VLLM_LOGGING_LEVEL, value: WARNING}]
podAnnotations: {team: search}
service: {type: LoadBalancer, port: 80}
ingress: {enabled: true, className: public, host: llm.example.com, tlsSecret: tls}
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: search}
gcsFaultTolerance:
  redisAddress: redis:6379
  passwordSecret: {name: redis, key: password}
monitoring: {monitors: true, alerts: true, dashboards: true, labels: {release: prometheus}}
