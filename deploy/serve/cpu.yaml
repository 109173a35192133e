# A small model on one machine with no GPU: serve run deploy/serve/cpu.yaml

# The gateways listen on `port` themselves, on the head node.
proxy_location: Disabled
applications:
  - name: paceline
    import_path: cluster:build_app
    route_prefix: null
    # A change here restarts only the actors that it concerns. See docs/deployment.md.
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      host: 127.0.0.1
      port: 8000
    # A change here restarts nothing.
    deployments:
      - name: Admission
        user_config: {gap_ms: null, ttft_ms: 500}
      - name: Gateway
        num_replicas: 1
      # A replica uses all of its node's cores, unless `groups.default.cpus` gives it fewer.
      - name: Worker
        num_replicas: 1
