# From the repository's root: docker build -f infra/Dockerfile --target cpu -t keystitch:cpu .
# The targets are cpu, cuda (which needs only the host's NVIDIA driver) and beam (a worker for prepare).
FROM python:3.11-slim AS base
# KubeRay's health checks call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv && useradd --create-home --uid 1000 keystitch
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=/src/constraints.txt \
    RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
ARG EXTRAS=s3,gcs,judge
COPY . /src

FROM base AS cpu
RUN uv pip install --torch-backend=cpu "/src[$EXTRAS]" psycopg2-binary boto3
USER keystitch
WORKDIR /home/keystitch
CMD ["keystitch", "--help"]

FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN uv pip install "/src[$EXTRAS]"
USER keystitch
WORKDIR /home/keystitch
CMD ["keystitch", "--help"]

# The SDK's version must be the one in constraints.txt.
FROM apache/beam_python3.11_sdk:2.78.0 AS sdk

FROM base AS beam
RUN uv pip install --torch-backend=cpu "/src[$EXTRAS]" "apache-beam[gcp]"
COPY --from=sdk /opt/apache/beam /opt/apache/beam
ENTRYPOINT ["/opt/apache/beam/boot"]
