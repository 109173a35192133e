# prometheus --config.file deploy/prometheus/prometheus.yaml
global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: paceline
    # In a cluster with keys, tenants' series need an admin's key, or that of `metrics_key_env`.
    # authorization: {credentials_file: /etc/prometheus/paceline-key}
    static_configs:
      # One address only: every gateway reports the whole cluster.
      - targets: ["127.0.0.1:8000"]
