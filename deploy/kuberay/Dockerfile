# Build from the root of the clone: docker build -f deploy/kuberay/Dockerfile .
ARG BASE_IMAGE=rayproject/ray:2.56.1-py311
FROM ${BASE_IMAGE}
COPY --chown=1000 . /tmp/afield
RUN pip install --no-cache-dir "/tmp/afield[ray,special]"
