
model: HuggingFaceTB/SmolLM2-135M-Instruct
vllm_args: []
device: gpu

models: {}

replicas: 1
gateways: 2
ttft_ms: 500

groups: {}

api_keys: []
keySecrets: []

timeouts:
  drain_s: 120
  gateway_drain_s: 600
  notice_s: 10

image:
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

hfTokenSecret: null
rayTokenSecret: ""
modelCache: {}
compileCache: {}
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
  resources: {}
  gpuResource: nvidia.com/gpu
  surgePercent: 0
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
  paths: [/v1]
  tlsSecret: ""
  annotations: {}

podDisruptionBudget:
  enabled: true

networkPolicy:
  enabled: true
  clients: []
  operator:
    namespaceSelector: {}
    podSelector:
      matchLabels: {app.kubernetes.io/component: kuberay-operator}

gcsFaultTolerance:
  redisAddress: ""
  passwordSecret: null

monitoring:
  monitors: false
  alerts: false
  labels: {}
  interval: 15s
  dashboards: false
  dashboardLabels: {grafana_dashboard: "1"}
