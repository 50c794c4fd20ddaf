# docs/how-to/operations.md says how to start this.
name: evolve

services:
  evolve:
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [evolve, serve, --host, 0.0.0.0, --port, "8765", --allow-host, evolve]
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    env_file: [{path: .env, required: false}]
    environment:
      EVOLVE_DATABASE: redis://:${REDIS_PASSWORD:?Set it in deploy/.env}@redis:6379/0
    ports: ["127.0.0.1:8765:8765"]
    volumes: ["project:/project"]
    depends_on:
      redis: {condition: service_healthy}

  redis:
    image: redis:7.4
    command: [redis-server, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?Set it in deploy/.env}"]
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set it in deploy/.env}
    healthcheck: {test: [CMD-SHELL, redis-cli ping | grep -q PONG], interval: 5s, retries: 10}
    volumes: ["redis:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [evolve-token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Set it in deploy/.env}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/evolve.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/evolve.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/dashboard.json:ro

secrets:
  evolve-token: {environment: PROMETHEUS_TOKEN}

volumes: {project: {}, redis: {}, prometheus: {}}
