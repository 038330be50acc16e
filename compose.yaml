# spectune on :9931, Grafana on :3000 and Prometheus on :9090, for this machine only.
name: spectune

services:
  spectune:
    build:
      context: .
      dockerfile: Containerfile
    # Each is passed on if it is set here. With no model named, the default pair is served.
    environment:
      - HF_TOKEN
      - SPECTUNE_API_KEY
      - SPECTUNE_HF_REPO
      - SPECTUNE_HF_REPO_DRAFT
      - SPECTUNE_MODEL
      - SPECTUNE_MODEL_DRAFT
    ports: ["127.0.0.1:9931:9931"]
    volumes:
      - ${MODELS:-models}:/models:ro
      - state:/var/lib/spectune
      - cache:/var/cache/spectune
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 60s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/spectune.json
      PROMETHEUS_URL: http://prometheus:9090
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  grafana:
  models:
  prometheus:
  state:
