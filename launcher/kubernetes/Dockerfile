# From the top of a checkout:
#     docker build -f launcher/kubernetes/Dockerfile -t registry.example.com/preflight:0.2.0 .
# torch is there for the all-reduce. Without it the image is gigabytes smaller: --build-arg EXTRAS=kubernetes
# For AMD GPUs, start from an image that has ROCm's torch; see docs/amd.md.
ARG BASE=python:3.12-slim-bookworm
FROM $BASE
ARG EXTRAS=kubernetes,torch

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY checks /src/checks
COPY src /src/src
RUN python -m venv /opt/preflight && /opt/preflight/bin/pip install --no-cache-dir "/src[$EXTRAS]"

# NVIDIA's container runtime brings the driver's libraries: utility is NVML, and compute is CUDA.
ENV PATH=/opt/preflight/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["preflight", "--help"]
