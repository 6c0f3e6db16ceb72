PYTHON ?= python3
BIN := .venv/bin
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -I protos protos/afield_proto/v1/*.proto
INSTALL := -m pip install --quiet --disable-pip-version-check
LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header
# One file's tests use about one core and share fixtures, so two files run at once, in a serial
# run's order.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup demo check lint reference protos check-protos check-deploy lock cluster cluster-down
.PHONY: test test-scripts test-deploy test-slow test-page test-ray test-torch test-published
.PHONY: test-remote test-spread test-grpc test-conda test-lower-bounds test-newest-grpcio test-containers
.PHONY: bench chart bench-ssh bench-load bench-distance bench-scaling bench-programs bench-statements
.PHONY: bench-spread bench-data test-s3

# Where Python is told not to keep bytecode, each of the many processes would compile it anew.
setup: .venv/ready
	@$(BIN)/python -m compileall -q client core protos service

.venv/ready: pyproject.toml requirements/dev.txt
	@echo 'Installing afield and the tools for its tests into .venv. That is about 1.3 GB.'
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --require-hashes -r requirements/dev.txt
	$(BIN)/python $(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@

.venv-protoc/ready: requirements/protoc.txt
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/python $(INSTALL) --require-hashes -r requirements/protoc.txt
	touch $@

.venv-demo/ready: pyproject.toml
	@echo 'Installing afield, and scikit-learn for its data set, into .venv-demo. That is about 350 MB.'
	@$(PYTHON) -m venv .venv-demo
	@.venv-demo/bin/python $(INSTALL) --editable . scikit-learn
	@touch $@

demo: .venv-demo/ready
	@echo 'Running examples/digits.py: it trains on two workers, then cancels minutes of work.'
	@.venv-demo/bin/python examples/digits.py
	@echo 'Running examples/larger_than_a_worker.py: PCA and k-means on a matrix that fits no worker.'
	@.venv-demo/bin/python examples/larger_than_a_worker.py

# Tests that pass through every layer in seconds: each op, and the main ways to issue one.
QUICK := tests/core tests/protos/stream tests/service/worker/test_failed_writes.py \
	tests/client/array/test_views_and_writes.py tests/client/array/test_numpy_habits.py \
	tests/client/namespace/test_completeness.py tests/client/namespace/test_against_numpy.py \
	tests/client/dispatch/test_tensors.py tests/client/runtime/test_managers.py \
	tests/client/autodiff/test_tape.py tests/client/tracing/test_function.py \
	tests/client/variable/test_variables.py tests/project/test_layout.py

check: lint
	$(BIN)/pytest --quiet $(QUICK)

test: setup
	$(BIN)/pytest $(PARALLEL) --ignore tests/deploy --ignore tests/remote

# It needs OpenSSH's client and server.
test-remote: setup
	$(BIN)/pytest $(PARALLEL) tests/remote

# `make test` has its streams on local sockets. These tests of ops, cancels and faults run again
# with workers that have none.
test-grpc: setup
	AFIELD_TEST_TRANSPORT=grpc $(BIN)/pytest $(PARALLEL) tests/client/array tests/client/connect \
	tests/client/dispatch tests/client/distributed tests/client/runtime tests/client/variable \
	tests/client/namespace/test_against_numpy.py tests/client/user_code/test_py_function.py \
	tests/client/spread/test_promises.py tests/faults tests/protos/transports tests/service/coordinator tests/service/worker \
	tests/service/status/test_closing.py --ignore tests/faults/test_simulation.py
	AFIELD_TEST_TRANSPORT=grpc $(BIN)/pytest -m script tests/client/runtime/test_interrupts.py

# Comparisons with NumPy and checks of gradients again, with every tensor in pieces on three workers.
test-spread: setup
	AFIELD_TEST_SPREAD=1 $(BIN)/pytest $(PARALLEL) tests/client/namespace/test_against_numpy.py \
	tests/client/namespace/test_standard_answers.py tests/client/array/test_numpy_habits.py \
	tests/client/array/test_lost_writes.py tests/client/autodiff/test_rules.py

test-scripts: setup
	$(BIN)/pytest $(PARALLEL) -m script

test-deploy: setup
	$(BIN)/pytest $(PARALLEL) -m "slow or not slow" tests/deploy

test-slow: setup
	$(BIN)/pytest -m slow

# It names the files, since collecting all the others is slow.
test-page: setup
	$(BIN)/pytest -m page $$(grep -rlF --include='test_*.py' mark.page tests)

# Each dependency at the lowest version that pyproject.toml allows.
.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python -c 'import tomllib; \
	print(*tomllib.load(open("$<", "rb"))["project"]["dependencies"], sep="\n")' \
	| sed 's/>=/==/' > .venv-lowest/pins.txt
	.venv-lowest/bin/python $(INSTALL) -r .venv-lowest/pins.txt --editable . psutil pytest pytest-timeout pytest-xdist
	touch $@

# These take each route, and so meet all that afield asks of its dependencies.
ON_OTHER_RELEASES := tests/client/connect tests/client/runtime/test_failures.py \
	tests/client/runtime/test_managers.py tests/client/dispatch/test_t*.py \
	tests/protos/stream/test_protocol.py tests/protos/transports tests/service/test_commands.py \
	tests/service/worker/test_failed_writes.py tests/service/worker/test_memory.py \
	tests/client/numpy/test_arrays.py

test-lower-bounds: .venv-lowest/ready
	.venv-lowest/bin/pytest $(PARALLEL) $(ON_OTHER_RELEASES)

.venv-newest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python $(INSTALL) --editable . psutil pytest pytest-timeout pytest-xdist trustme
	touch $@

# A fresh install picks the newest grpcio, so each run looks for a newer one. The further tests are
# of causes that gRPC tells only in the text of its errors.
test-newest-grpcio: .venv-newest/ready
	.venv-newest/bin/python $(INSTALL) --upgrade grpcio grpcio-health-checking protobuf
	@.venv-newest/bin/python -c 'import grpc; print("grpcio", grpc.__version__)'
	AFIELD_TEST_TRANSPORT=grpc .venv-newest/bin/pytest $(PARALLEL) $(ON_OTHER_RELEASES) \
	tests/faults/test_cuts.py tests/protos/endpoint/test_tls.py tests/protos/endpoint/test_tokens.py

# conda-forge builds its Python for old systems, so it lacks some of Linux's calls. This one has
# the version of the one in .venv, and borrows its packages.
MICROMAMBA ?= micromamba

.venv-conda/ready: .venv/ready
	rm -rf .venv-conda
	version=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())') && \
	$(MICROMAMBA) create --yes --quiet --prefix $(CURDIR)/.venv-conda --override-channels \
	--channel conda-forge python=$$version && site=lib/python$$version/site-packages && \
	echo "import site; site.addsitedir('$(CURDIR)/.venv/$$site')" > .venv-conda/$$site/borrowed.pth
	touch $@

test-conda: setup .venv-conda/ready
	.venv-conda/bin/python -m pytest tests/client/dispatch/test_transfers.py tests/protos/shm

# SeaweedFS is a real S3 server. Its release 4.18 stores nothing in its first 15 seconds.
.venv-s3/ready:
	rm -rf .venv-s3
	$(MICROMAMBA) create --yes --quiet --prefix $(CURDIR)/.venv-s3 --override-channels \
	--channel conda-forge seaweedfs=4.09
	touch $@

test-s3: setup .venv-s3/ready
	tests/on_s3 $(BIN)/pytest tests/client/io

# PyTorch is large, so the suites that need it have an environment of their own.
.venv-torch/ready: pyproject.toml requirements/dev.txt requirements/torch.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python $(INSTALL) --require-hashes -r requirements/dev.txt
	.venv-torch/bin/python $(INSTALL) -r requirements/torch.txt
	.venv-torch/bin/python $(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@

test-torch: .venv-torch/ready
	AFIELD_TEST_BACKEND=torch .venv-torch/bin/pytest $(PARALLEL) tests/service/backends \
	tests/client/array tests/client/dispatch/test_scalars.py tests/client/dispatch/test_traffic.py \
	tests/client/namespace/test_bad_input.py tests/client/namespace/test_random_programs.py \
	tests/client/namespace/test_standard_answers.py tests/client/variable tests/client/tracing \
	tests/client/namespace/test_completeness.py tests/client/autodiff/test_escapes.py \
	tests/client/autodiff/test_tape.py tests/client/autodiff/test_rules.py tests/client/nn/test_layers.py \
	tests/client/numpy

# The same tests, with every tensor of `ctx` on a GPU. It fails where there is none.
.PHONY: test-cuda
test-cuda:
	AFIELD_TEST_DEVICE=cuda:0 $(MAKE) test-torch

.venv-torch/published: .venv-torch/ready requirements/published.txt
	.venv-torch/bin/python $(INSTALL) -r requirements/published.txt
	touch $@

# These two download distilgpt2 from Hugging Face.
test-published: .venv-torch/published
	.venv-torch/bin/pytest tests/examples/check_published.py

bench-scaling: .venv-torch/published
	.venv-torch/bin/python benchmarks/scaling.py $(ARGS)

.venv-ray/ready: pyproject.toml requirements/ray.txt
	$(PYTHON) -m venv .venv-ray
	.venv-ray/bin/python $(INSTALL) --require-hashes -r requirements/ray.txt
	.venv-ray/bin/python $(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@

test-ray: .venv-ray/ready
	tests/on_ray .venv-ray/bin/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --follow-imports silent \
	--exclude '/(environment|far_end|local|private_cluster|segments|unix_socket|warm)\.py' \
	client/afield core/afield_core protos/afield_proto
	$(BIN)/lint-imports

protos: .venv-protoc/ready
	$(PROTOC) --python_out=protos --pyi_out=protos

check-protos: .venv-protoc/ready
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(PROTOC) --python_out="$$fresh" --pyi_out="$$fresh" && \
	diff -x '*.proto' -x '__*' "$$fresh/afield_proto/v1" protos/afield_proto/v1

# `make bench` leaves its figures here, and `make chart` draws them.
FIGURES ?= figures.json

bench: setup
	$(BIN)/python benchmarks/compare.py --json $(FIGURES) $(ARGS)

chart: setup
	$(BIN)/python benchmarks/chart.py $(FIGURES) docs/performance.svg

bench-programs: setup
	$(BIN)/python benchmarks/programs.py $(ARGS)

bench-statements: setup
	$(BIN)/python benchmarks/statements.py $(ARGS)

.venv-dask/ready: pyproject.toml requirements/dask.txt
	$(PYTHON) -m venv .venv-dask
	.venv-dask/bin/python $(INSTALL) --require-hashes -r requirements/dask.txt
	.venv-dask/bin/python $(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@

bench-spread: .venv-dask/ready
	.venv-dask/bin/python benchmarks/spread.py $(ARGS)

# S3 clients look for credentials at a cloud's metadata address, so this gets loopback alone.
bench-data: .venv-dask/ready .venv-s3/ready
	PYTHONPATH=tests benchmarks/isolated .venv-dask/bin/python benchmarks/data.py $(ARGS)

# These use the tests' proxy and daemons.
bench-ssh: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/over_ssh.py $(ARGS)

bench-load: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/load.py $(ARGS)

bench-distance: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/distance.py $(ARGS)

COMPOSE ?= docker compose
CLUSTER_ENV ?= docker/.env
WORKERS ?= 2
# Compose takes an exported variable over the one in its file.
CLUSTER = env -u DAEMONS_TOKEN -u PUBLISHED_PORT \
	$(COMPOSE) --file docker/compose.yaml --env-file $(CLUSTER_ENV)

cluster:
	PYTHON=$(PYTHON) docker/write-env $(CLUSTER_ENV) $(CLUSTER_PORT)
	$(CLUSTER) build
	$(CLUSTER) up --wait --scale worker=$(WORKERS)
	@echo 'Ready. Run `. $(CLUSTER_ENV)`, and af.connect() goes to this cluster.'

cluster-down:
	PYTHON=$(PYTHON) docker/write-env $(CLUSTER_ENV)
	$(CLUSTER) down

test-containers: setup .venv-validate/ready
	tests/containers/run $(BIN)/pytest tests/containers/check_*.py

.venv-validate/ready: requirements/validate.txt
	$(PYTHON) -m venv .venv-validate
	.venv-validate/bin/python $(INSTALL) --require-hashes -r requirements/validate.txt
	touch $@

check-deploy: setup .venv-validate/ready
	deploy/check

reference: setup
	$(BIN)/python tests/reference.py

DATA_EXTRAS := --extra data --extra http --extra s3
IMAGE_EXTRAS := $(DATA_EXTRAS) --extra special

lock:
	$(LOCK) pyproject.toml $(DATA_EXTRAS) requirements/dev.in -o requirements/dev.txt
	$(LOCK) pyproject.toml --extra ray requirements/ray.in -c requirements/dev.txt -o requirements/ray.txt
	$(LOCK) pyproject.toml $(DATA_EXTRAS) requirements/dask.in -c requirements/dev.txt -o requirements/dask.txt
	$(LOCK) requirements/protoc.in -o requirements/protoc.txt
	$(LOCK) requirements/validate.in -o requirements/validate.txt
	$(LOCK) requirements/build.in -c requirements/dev.txt -o requirements/build.txt
	$(LOCK) pyproject.toml $(IMAGE_EXTRAS) -c requirements/dev.txt -o requirements/image-cpu.txt
	$(LOCK) pyproject.toml $(IMAGE_EXTRAS) requirements/image-cuda.in -c requirements/image-cpu.txt \
	-o requirements/image-cuda.txt
