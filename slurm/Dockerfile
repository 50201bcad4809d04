# An image for Pyxis or Apptainer. From the checkout: docker build -f slurm/Dockerfile -t txl_dist .
# torch's wheels bring CUDA and NCCL; the node supplies only the driver.
FROM python:3.11-slim-bookworm

# enroot mounts the driver and libcuda only if the image asks for them, and Pyxis sets neither.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Triton needs a compiler, and NCCL needs the verbs libraries for InfiniBand.
RUN apt-get update && \
    apt-get install -y --no-install-recommends build-essential ibverbs-providers libibverbs1 && \
    rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY configs /src/configs
COPY txl_dist /src/txl_dist
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src
