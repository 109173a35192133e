# prometheus --config.file deploy/prometheus/prometheus.yaml
global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: paceline
    static_configs:
      # One address only: every gateway reports the whole cluster.
      - targets: ["127.0.0.1:8000"]
