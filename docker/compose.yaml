# `make cluster` writes a random token to docker/.env, and brings this up.
name: afield

x-daemon: &daemon
  image: ${CLUSTER_IMAGE:-afield:local}
  environment:
    AFIELD_TOKEN: ${AFIELD_TOKEN:?there is no default token. Run `make cluster`, which makes one}
    AFIELD_LISTEN: 0.0.0.0:7410
  healthcheck:
    test: [CMD, afield, health]
    interval: 10s
    timeout: 10s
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
    ports: ["127.0.0.1:${CLUSTER_PORT:-7410}:7410"]

  worker:
    <<: *daemon
    pull_policy: never
    command: [worker, --coordinator, "coordinator:7410"]
    depends_on: [coordinator]
    deploy:
      replicas: 2
