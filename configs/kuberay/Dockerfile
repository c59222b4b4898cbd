# Build this image from the root of a checkout: docker build -f configs/kuberay/Dockerfile -t shoal:0.1.0 .
FROM python:3.11-slim

# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/shoal
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY protos protos
COPY cluster cluster
COPY deployments deployments
RUN pip install --no-cache-dir --constraint constraints.txt '.[onnx,s3]'
COPY configs/models /models

RUN useradd --create-home --uid 1000 shoal
USER 1000
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
EXPOSE 8000 8001
