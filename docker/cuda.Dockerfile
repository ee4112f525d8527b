# From the repository's root: docker build -f docker/cuda.Dockerfile -t hetps-cuda .
# CUDA's libraries come as wheels, and the driver from the host. NCCL needs more shared and pinned
# memory than Docker gives by default:
#   docker run --gpus all --shm-size=1g --ulimit memlock=-1 hetps-cuda
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
ARG CUDA=12
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-venv
COPY . /source
RUN python3 -m venv /opt/hetps \
    && /opt/hetps/bin/pip install --no-cache-dir "/source[cuda${CUDA}]" "nvidia-nccl-cu${CUDA}"

FROM ${BASE}
COPY --from=build /opt/hetps /opt/hetps
COPY docker/prepare-image docker/hetps-host /usr/local/bin/
RUN prepare-image
ENV PATH=/opt/hetps/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER hetps
WORKDIR /home/hetps
CMD ["hetps", "doctor"]
