# Any glibc image with python3 (3.11 or later) and its venv module will do.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
# cpu, or cuda, which adds PyTorch.
ARG VARIANT=cpu
# With true, every wheel must be in docker/wheels.
ARG PIP_NO_INDEX=false
ENV PIP_FIND_LINKS=/wheels PIP_NO_CACHE_DIR=true PIP_DISABLE_PIP_VERSION_CHECK=true
COPY docker/wheels /wheels
COPY requirements/build.txt requirements/image-${VARIANT}.txt /src/
RUN python3 -m venv /opt/build \
    && python3 -m venv --without-pip /opt/afield \
    && /opt/build/bin/pip install --quiet --require-hashes -r /src/build.txt \
    && /opt/build/bin/pip --python /opt/afield/bin/python install --quiet --require-hashes \
        -r /src/image-${VARIANT}.txt
COPY . /src
RUN /opt/build/bin/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir /built /src \
    && /opt/build/bin/pip --python /opt/afield/bin/python install --quiet --no-deps /built/*.whl

FROM ${BASE_IMAGE}
COPY --from=build /opt/afield /opt/afield
ENV PATH=/opt/afield/bin:$PATH HOME=/tmp
USER 10001:10001
WORKDIR /tmp
EXPOSE 7410
ENTRYPOINT ["afield"]
CMD ["--help"]
