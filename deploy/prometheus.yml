global:
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: spectune
    # The same as timeInterval in Grafana's data source, or rates have gaps.
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9931"]
    # With --protect-metrics:
    # authorization: {credentials_file: /etc/prometheus/spectune-key}
