# An 8B model on four GPUs of one type: serve deploy deploy/serve/gpu.yaml

# The gateways listen on `port` themselves, on the head node.
proxy_location: Disabled
applications:
  - name: paceline
    import_path: cluster:build_app
    route_prefix: null
    # A change here restarts only the actors that it concerns. See docs/deployment.md.
    args:
      model: Qwen/Qwen3-8B
      vllm_args: [--max-model-len, 32768]
      device: gpu
      host: 0.0.0.0
      port: 8000
      # Set this variable where `ray start --head` runs. Without it, the gateways do not start.
      api_keys: [{env: PACELINE_API_KEY}]
    # A change here restarts nothing.
    deployments:
      - name: Admission
        user_config: {gap_ms: 50, ttft_ms: 500}
      - name: Gateway
        num_replicas: 2
      - name: Worker
        num_replicas: 4
