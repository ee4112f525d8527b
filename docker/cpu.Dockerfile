# From the repository's root: docker build -f docker/cpu.Dockerfile -t hetps .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-venv
COPY . /source
RUN python3 -m venv /opt/hetps && /opt/hetps/bin/pip install --no-cache-dir /source

FROM ${BASE}
COPY --from=build /opt/hetps /opt/hetps
COPY docker/prepare-image docker/hetps-host /usr/local/bin/
RUN prepare-image
ENV PATH=/opt/hetps/bin:$PATH
USER hetps
WORKDIR /home/hetps
CMD ["hetps", "demo"]
