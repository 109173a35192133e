# Every key of format 1, with a value that is not its default.
version: 1
model: meta-llama/Llama-3.1-8B-Instruct
vllm_args: [--max-model-len, "32768"]
device: gpu
replicas: 3
gateways: 2
host: 0.0.0.0
port: 8001
gap_ms: 40
ttft_ms: 900
chunk_size: 2048
steady_decode: false
token_major_mrope: true
api_keys:
  - {env: CHAT_KEY, tenant: chat, best_priority: -1}
  - {key: "0123", tenant: batch, best_priority: 5}
groups:
  h100: {accelerator_type: H100, replicas: 4, resources: {fast: 1}, cpus: 8, chunk_size: 4096}
  a100:
    autoscaling: {min_replicas: 2, max_replicas: 4, upscale_delay_s: 5, downscale_delay_s: 60}
    vllm_args: [-tp, "2"]
limits:
  body_bytes: 1000000
  json_depth: 32
  prompts: 16
  n: 4
  open_requests: 500
  queued_requests: 400
  queued_tokens: 300000
  tenants: 20
  wait_s: 15
timeouts: {drain_s: 60, gateway_drain_s: 90, notice_s: 5, failover_s: 30, stall_s: 20, link_s: 4}
