
proxy_location: Disabled
applications:
  - name: paceline
    import_path: cluster:build_app
    route_prefix: null
    args:
      model: Qwen/Qwen3-8B
      vllm_args: [--max-model-len, 32768]
      device: gpu
      host: 0.0.0.0
      port: 8000
      api_keys: [{env: PACELINE_API_KEY}]
    deployments:
      - name: Admission
        user_config: {gap_ms: 50, ttft_ms: 500}
      - name: Gateway
        num_replicas: 2
      - name: Worker
        num_replicas: 4
