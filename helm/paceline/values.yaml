# Keys in snake_case are Paceline's own settings, and any of docs/configuration.md may be added,
# except `host`, `port`, `api_keys_file` and `metrics_key_env`. Keys in camelCase describe
# Kubernetes objects.

model: HuggingFaceTB/SmolLM2-135M-Instruct
# vLLM's flags, with each flag and each value as a separate item. A worker's pod asks for as many
# GPUs as the product of the tensor, pipeline and prefill-context parallel sizes.
vllm_args: []
device: gpu
# Host memory for each replica's idle contexts, also in a model or a group. With `auto` it is up to
# half of the pod's memory. A size, such as 200Gi, is added to the pod's default memory.
# host_cache: auto
# Speakers for Qwen3-Omni, also in a model. Each has a pod with one GPU. It takes `replicas` or
# `autoscaling`, and the keys of `worker`.
# speech: {replicas: 1}
# LoRA adapters by name, which need --enable-lora. They change in place.
# adapters: {support: acme/support-lora}

# Several models, in place of `model`, `adapters` and `groups`. A model also takes the keys of
# `worker`, which replace those below.
models: {}
#  chat:
#    model: Qwen/Qwen3-8B
#    autoscaling: {min_replicas: 1, max_replicas: 8}
#  embed:
#    model: Qwen/Qwen3-Embedding-0.6B
#    autoscaling: {min_replicas: 0, max_replicas: 2}
#    gpuResource: nvidia.com/mig-1g.10gb

# These change in place, and restart no engine. So do a group's `replicas` and `autoscaling`.
replicas: 1
gateways: 2
ttft_ms: 500
# gap_ms: 50
# classes:
#   agent: {gap_ms: 120, ttft_ms: 3000}
#   nightly: {best_effort: true}

# One group for each GPU type. With none, there is one group of `replicas` workers.
# A group also takes the keys of `worker`, which replace those below.
groups: {}
#  h100:
#    autoscaling: {min_replicas: 2, max_replicas: 8}
#    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
#  l40s:
#    replicas: 2
#    vllm_args: [--tensor-parallel-size, 2]
#    nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}

# With none, anyone who reaches the Service can use the model. Keys change with no restart, and
# a release that has had keys stays locked when the last is removed.
api_keys: []
#  - secret: {name: llm-keys, key: search}
#    tenant: search
#    classes: [default, agent]
#    weight: 2
#    tokens_per_minute: 2000000
#  - secret: {name: llm-keys, key: operators}
#    admin: true
# More Secrets to mount in the gateways, for keys to come. Mounting one later takes a second cluster.
keySecrets: []

# Ray's drain and the pods' grace periods follow from these.
timeouts:
  drain_s: 120
  gateway_drain_s: 600
  # Time for the readiness probe to fail, and for the Service to drop the pod.
  notice_s: 10

image:
  # Required: the image built from deploy/Dockerfile.
  repository: ""
  # Empty, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The Hugging Face token, as {name: SECRET, key: KEY}.
hfTokenSecret: null
# A Secret with Ray's token under `auth_token`. Empty, the chart makes one and keeps it.
rayTokenSecret: ""
# A volume source, such as {persistentVolumeClaim: {claimName: models}}, mounted at /models in
# gateways and workers. Downloads go to /models/huggingface. Empty, each pod downloads its own.
modelCache: {}
# A volume source for the kernels that workers compile. Empty, they go to /models/compiled.
compileCache: {}
# More environment variables for every pod.
env: []
podAnnotations: {}

head:
  resources:
    requests: {cpu: 2, memory: 6Gi}
    limits: {memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

gateway:
  resources:
    requests: {cpu: 2, memory: 6Gi}
    limits: {memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  # By default, 4 cores and 24Gi for each of the pod's GPUs, and 24Gi more for its host cache.
  # What you give is for the whole pod.
  resources: {}
  gpuResource: nvidia.com/gpu
  # Above 0, an update starts this share of new replicas before it stops old ones, on spare GPUs.
  # Unset, it is 100 for a group that may have only one replica, and otherwise 0.
  # surgePercent: 0
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # /metrics takes no key, so it stays inside.
  paths: [/v1]
  tlsSecret: ""
  annotations: {}

# Evictions leave each group at most one pod short of its least count, and spare the head.
podDisruptionBudget:
  enabled: true

networkPolicy:
  enabled: true
  # Peers that may reach the gateways and Ray's metrics, Prometheus among them. Empty, anyone.
  clients: []
  operator:
    namespaceSelector: {}
    podSelector:
      matchLabels: {app.kubernetes.io/component: kuberay-operator}

# With a Redis, the cluster outlives its head pod.
gcsFaultTolerance:
  redisAddress: ""
  passwordSecret: null

monitoring:
  # These two need the Prometheus operator, and whichever `labels` it selects.
  monitors: false
  alerts: false
  labels: {}
  interval: 15s
  # A ConfigMap for Grafana's sidecar.
  dashboards: false
  dashboardLabels: {grafana_dashboard: "1"}
