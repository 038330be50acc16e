apiVersion: 1

datasources:
  - name: Prometheus
    uid: spectune-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    isDefault: true
    jsonData:
      # The scrape interval. $__rate_interval is worked out from it.
      timeInterval: 15s
