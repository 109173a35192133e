# Qwen3-Omni, answering aloud: serve deploy deploy/serve/omni.yaml

proxy_location: Disabled
applications:
  - name: paceline
    import_path: cluster:build_app
    route_prefix: null
    args:
      model: Qwen/Qwen3-Omni-30B-A3B-Instruct
      vllm_args: [--tensor-parallel-size, 2]
      device: gpu
      # Each speaker has a GPU of its own. For a smaller one, write {accelerator_type: L40S}.
      speech: true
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
        num_replicas: 1
      - name: Speaker
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          metrics_interval_s: 1
          look_back_period_s: 5
          policy: {policy_function: "actors.autoscaling:by_demand"}
