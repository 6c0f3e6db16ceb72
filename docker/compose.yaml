# `make cluster` writes a random token to docker/.env, and brings this up.
name: afield

x-daemon: &daemon
  image: ${CLUSTER_IMAGE:-afield:local}
  environment:
    # The health check takes it from here too.
    AFIELD_TOKEN: ${DAEMONS_TOKEN:?the cluster has no token. Run `make cluster`, which makes one}
    AFIELD_LISTEN: 0.0.0.0:7410
  healthcheck:
    test: [CMD, afield, health]
    interval: 10s
    timeout: 15s
    start_period: 30s
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

services:
  coordinator:
    <<: *daemon
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [BASE_IMAGE, PIP_NO_INDEX, VARIANT]
    command: [coordinator]
    ports: ["127.0.0.1:${PUBLISHED_PORT:-7410}:7410"]

  worker:
    <<: *daemon
    pull_policy: never
    command: [worker, --coordinator, "coordinator:7410"]
    depends_on: [coordinator]
    deploy:
      replicas: 2
