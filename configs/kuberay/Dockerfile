# From the root of a checkout:
#   docker build -f configs/kuberay/Dockerfile -t shoal:0.1.0 .
#   docker build -f configs/kuberay/Dockerfile --target gpu -t shoal:0.1.0-gpu .
FROM python:3.11-slim AS base

# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 shoal

WORKDIR /opt/shoal
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY protos protos
COPY cluster cluster
COPY deployments deployments
COPY configs/models /models
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
EXPOSE 8000 8001

# The wheels bring CUDA and cuDNN, and NVIDIA's container runtime brings the driver.
FROM base AS gpu
RUN pip install --no-cache-dir --constraint constraints.txt '.[onnx-gpu,torch,s3,gcs,azure]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
RUN pip install --no-cache-dir --constraint constraints.txt '.[onnx,s3,gcs,azure]'
USER 1000
