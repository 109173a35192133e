# The keys that 0.2.0 added to format 1, each with a value that is not its default.
version: 1
vllm_args: [--max-model-len, "32768"]
request_log: /var/log/paceline/requests.jsonl
classes:
  agent: {gap_ms: 120, ttft_ms: 3000}
  nightly: {best_effort: true}
api_keys:
  - {env: CHAT_KEY, tenant: chat, classes: [default, agent], weight: 2.5}
  - {file: /keys/jobs, classes: [nightly], tokens_per_minute: 2_000_000}
  - {key: "0123"}
models:
  chat:
    model: Qwen/Qwen3-8B
    vllm_args: [--enable-lora]
    adapters: {support: acme/support-lora@main}
    gap_ms: 30
    ttft_ms: 700
    groups:
      h100: &two {accelerator_type: H100, replicas: 2}
      a100: {<<: *two, accelerator_type: A100}
  embed:
    model: Qwen/Qwen3-Embedding-0.6B
    autoscaling: {min_replicas: 0, max_replicas: 2}
limits:
  json_items: 5000
  upload_s: 10
  memory_bytes: 2000000000
  grammar_bytes: 4096
  grammar_properties: 50
  grammar_s: 2.5
