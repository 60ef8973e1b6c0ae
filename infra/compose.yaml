# A whole site on one machine: two Ray nodes, MLflow on PostgreSQL, and an object store with the bucket `keystitch`.
#   export POSTGRES_PASSWORD=... AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=... RAY_AUTH_TOKEN=...
#   docker compose -f infra/compose.yaml up
# MLflow asks for no password, and nothing is encrypted, so the ports are published on loopback only.
name: keystitch

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key for the object store}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the object store}

x-storage: &storage
  <<: *keys
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://store:8333

x-keystitch: &keystitch
  image: keystitch:cpu
  build: {context: .., dockerfile: infra/Dockerfile, target: cpu}

x-ray: &ray
  <<: *keystitch
  shm_size: 1gb
  environment:
    <<: *storage
    MLFLOW_TRACKING_URI: http://mlflow:5000
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token for Ray}
  configs:
    - {source: no-cloud, target: /home/keystitch/ray_bootstrap_config.yaml}

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, -h, localhost, -U, mlflow], interval: 3s, retries: 20}

  store:
    image: chrislusf/seaweedfs:latest
    command: server -dir=/data -s3 -ip.bind=0.0.0.0 -master.telemetry=false
    environment: *keys
    volumes: [store:/data]
    ports: ["127.0.0.1:8333:8333"]

  bucket:
    <<: *keystitch
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('keystitch', exist_ok=True)"]
    environment: *storage
    restart: on-failure
    depends_on: [store]

  mlflow:
    <<: *keystitch
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow --artifacts-destination s3://keystitch/mlflow
    environment:
      <<: *storage
      PGPASSWORD: ${POSTGRES_PASSWORD}
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  head:
    <<: *ray
    command: ray start --block --head --port 6379 --dashboard-host 0.0.0.0 --num-cpus 2
    ports: ["127.0.0.1:8265:8265"]

  worker:
    <<: *ray
    command: ray start --block --address head:6379 --num-cpus 2
    restart: on-failure
    depends_on: [head]

configs:
  no-cloud: {content: "{}"}  # with this file, Ray does not probe for a cloud's metadata service

volumes:
  postgres:
  store:
