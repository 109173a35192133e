# A 32B model on two types of GPU, under one queue: serve deploy deploy/serve/mixed.yaml

# The gateways listen on `port` themselves, on the head node.
proxy_location: Disabled
applications:
  - name: paceline
    import_path: cluster:build_app
    route_prefix: null
    # A change here restarts only the actors that it concerns. See docs/deployment.md.
    args:
      model: Qwen/Qwen3-32B
      vllm_args: [--max-model-len, 32768]
      device: gpu
      host: 0.0.0.0
      port: 8000
      # Set this variable where `ray start --head` runs. Without it, the gateways do not start.
      api_keys: [{env: PACELINE_API_KEY}]
      groups:
        h100:
          accelerator_type: H100
          vllm_args: [--tensor-parallel-size, 2]
          replicas: 1
        a100:
          accelerator_type: A100
          vllm_args: [--tensor-parallel-size, 4]
          replicas: 1
    # A change to these numbers restarts nothing, and they win over those above.
    deployments:
      - name: Admission
        # With no gap_ms, each device gets a target that it can meet.
        user_config: {gap_ms: null, ttft_ms: 1000}
      - name: Gateway
        num_replicas: 2
      - name: Worker-h100
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          upscale_delay_s: 10
          downscale_delay_s: 300
          metrics_interval_s: 1
          look_back_period_s: 5
          policy: {policy_function: "actors.autoscaling:by_demand"}
      - name: Worker-a100
        num_replicas: 2
