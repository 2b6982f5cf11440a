# A whole configuration, for one host with `metrics_addr = "127.0.0.1:9464"`. In a cluster, list every node,
# gateway and scheduler. The alerts expect the job's name to begin with `aenv`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: aenv
    static_configs:
      - targets: ["127.0.0.1:9464"]
