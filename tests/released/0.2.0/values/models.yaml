classes:
  nightly: {best_effort: true}
api_keys:
  - {secret: {name: keys, key: jobs}, classes: [nightly], weight: 0.5, tokens_per_minute: 2000000}
models:
  Qwen/Qwen3-8B:
    model: Qwen/Qwen3-8B
    vllm_args: [--enable-lora, --max-loras, 4]
    adapters: {support: acme/support-lora}
    gap_ms: 40
    replicas: 2
    nodeSelector: {pool: chat}
    groups:
      big-gpu: {vllm_args: [-tp, 2]}
      l40s:
        autoscaling: {max_replicas: 4}
        nodeSelector: {pool: spot}
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
    autoscaling: {min_replicas: 0, max_replicas: 2}
    gpuResource: nvidia.com/mig-1g.10gb
    resources:
      limits: {memory: 8Gi}
