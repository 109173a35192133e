# A large mixture of experts on four nodes of eight GPUs: serve deploy deploy/serve/wide.yaml

# The gateways listen on `port` themselves, on the head node.
proxy_location: Disabled
applications:
  - name: paceline
    import_path: cluster:build_app
    route_prefix: null
    args:
      model: deepseek-ai/DeepSeek-V3
      # Each replica is sixteen ranks on two nodes.
      vllm_args: [--data-parallel-size, 16, --enable-expert-parallel, --nnodes, 2]
      device: gpu
      gateways: 4
      host: 0.0.0.0
      port: 8000
      # Set this variable where `ray start --head` runs. Without it, the gateways do not start.
      api_keys: [{env: PACELINE_API_KEY}]
    deployments:
      - name: Admission
        user_config: {gap_ms: 100}
      # Serve counts workers, and a replica has one on each of its nodes. This is two replicas.
      - name: Worker
        num_replicas: 4
