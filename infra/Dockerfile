# From the repository's root: docker build -f infra/Dockerfile --target cpu -t keystitch:cpu .
# The targets are cpu, cuda and beam (a worker for prepare). PyTorch brings CUDA 13, so cuda needs only the host's
# NVIDIA driver, version 580 or later.

# Debian or Ubuntu, with Python 3.11 or later as `python`, and a pip that may install into it.
ARG BASE=python:3.11-slim
# Only its /opt/apache/beam is taken. The version must be the one in constraints.txt.
ARG BEAM_SDK=apache/beam_python3.11_sdk:2.78.0

FROM ${BASE} AS base
# KubeRay's health checks call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv && useradd --create-home --uid 1000 keystitch
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=/src/constraints.txt \
    RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
COPY . /src
WORKDIR /home/keystitch
CMD ["keystitch", "--help"]

FROM base AS cuda
ARG EXTRAS=s3,gcs,judge
# GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# PyTorch builds some kernels at run time with Triton, which calls a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* \
    && uv pip install "/src[$EXTRAS]" psycopg2-binary boto3
USER 1000

FROM base AS cpu
ARG EXTRAS=s3,gcs,judge
# Where PyTorch's CPU build comes from. Behind a mirror, give the path or URL of its wheel.
ARG TORCH=--torch-backend=cpu
RUN uv pip install $TORCH "/src[$EXTRAS]" psycopg2-binary boto3
USER 1000

FROM ${BEAM_SDK} AS sdk

FROM cpu AS beam
USER 0
RUN uv pip install "apache-beam[gcp]"
COPY --from=sdk /opt/apache/beam /opt/apache/beam
# Otherwise Beam makes each worker a virtual environment, under /opt.
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ARG BEAM_USER=1000
USER $BEAM_USER
ENTRYPOINT ["/opt/apache/beam/boot"]
CMD []
