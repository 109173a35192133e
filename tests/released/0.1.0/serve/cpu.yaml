
proxy_location: Disabled
applications:
  - name: paceline
    import_path: cluster:build_app
    route_prefix: null
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      host: 127.0.0.1
      port: 8000
    deployments:
      - name: Admission
        user_config: {gap_ms: null, ttft_ms: 500}
      - name: Gateway
        num_replicas: 1
      - name: Worker
        num_replicas: 1
