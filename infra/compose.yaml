# A team's servers and workers on one host. docs/team.md says how to make .env, which holds the passwords.
#   docker compose -f infra/compose.yaml --profile gpu --profile tls up --detach --build
name: threatscope

x-ours: &ours
  image: threatscope
  build:
    context: ..
    dockerfile: infra/Dockerfile
  restart: unless-stopped
  init: true

x-store: &store
  AWS_ACCESS_KEY_ID: threatscope
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in infra/.env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: http://s3:8333

x-worker: &worker
  <<: *ours
  depends_on:
    prefect: {condition: service_healthy}
  environment:
    <<: *store
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: threatscope
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?set it in infra/.env}
    PREFECT_API_URL: http://prefect:4200/api
    PREFECT_API_AUTH_STRING: threatscope:${PREFECT_PASSWORD:?set it in infra/.env}
    THREATSCOPE_MLFLOW_UI: ${MLFLOW_UI:-http://127.0.0.1:4201}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: threatscope
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      POSTGRES_DB: prefect
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, threatscope]
      interval: 5s
      retries: 20

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway listens beyond the container's own loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=1024
      -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    environment: *store
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:4202:8333"]

  mlflow:
    <<: *ours
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --app-name basic-auth
      --backend-store-uri postgresql+psycopg://threatscope@postgres/mlflow
      --artifacts-destination s3://threatscope/mlflow
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      <<: *store
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      MLFLOW_AUTH_ADMIN_USERNAME: threatscope
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?set it in infra/.env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SESSION_KEY:?set it in infra/.env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      # MLflow answers 403 to a request for any other host name.
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,127.0.0.1:4201,localhost:4201,${TEAM_HOST:-localhost}:4301
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: https://${TEAM_HOST:-localhost}:4301
    volumes: ["mlflow:/home/threatscope"] # MLflow keeps its accounts here.
    ports: ["127.0.0.1:4201:5000"]

  prefect:
    <<: *ours
    command: prefect server start --host 0.0.0.0 --port 4200
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://threatscope@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: threatscope:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/threatscope/ui
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 10s
      retries: 20

  cpu-worker:
    <<: *worker
    command: threatscope team worker cpu
    volumes: ["cpu-worker:/home/threatscope"] # The worker's cache, and its key for git.

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: threatscope team worker gpu
    shm_size: 4gb
    volumes: ["gpu-worker:/home/threatscope"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # The only service that other machines can reach.
  proxy:
    image: caddy:2
    profiles: [tls]
    restart: unless-stopped
    environment:
      TEAM_HOST: ${TEAM_HOST:-localhost}
    volumes: ["./Caddyfile:/etc/caddy/Caddyfile:ro", "proxy:/data"]
    ports: ["4300-4302:4300-4302"]

configs:
  databases:
    content: CREATE DATABASE mlflow;

volumes:
  postgres:
  s3:
  mlflow:
  cpu-worker:
  gpu-worker:
  proxy:
