# Three hosts on a private network. No port is published.
#
#   docker compose -f docker/compose.yaml up --build --detach
#   docker compose -f docker/compose.yaml exec host1 mpirun --host host1,host2,host3 hetps bench links
#   docker compose -f docker/compose.yaml down --volumes

x-host: &host
  build:
    context: ..
    dockerfile: docker/cpu.Dockerfile
  command: hetps-host
  init: true
  volumes:
    - home:/home/hetps

services:
  host1: {<<: *host, hostname: host1}
  host2: {<<: *host, hostname: host2}
  host3: {<<: *host, hostname: host3}

volumes:
  home:
