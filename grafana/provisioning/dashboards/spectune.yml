apiVersion: 1

providers:
  - name: spectune
    type: file
    options:
      path: /etc/grafana/dashboards
