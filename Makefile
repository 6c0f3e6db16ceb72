PYTHON ?= python3
BIN := .venv/bin
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -I protos protos/afield_proto/v1/*.proto
INSTALL := -m pip install --quiet --disable-pip-version-check
LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header

.PHONY: setup demo test test-slow lint protos check-protos bench lock

setup: .venv/ready

.venv/ready: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --require-hashes -r requirements/dev.txt
	$(BIN)/python $(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@

.venv-protoc/ready: requirements/protoc.txt
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/python $(INSTALL) --require-hashes -r requirements/protoc.txt
	touch $@

demo: setup
	$(BIN)/python examples/digits.py

test: setup
	$(BIN)/pytest

test-slow: setup
	$(BIN)/pytest -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv-protoc/ready
	$(PROTOC) --python_out=protos --pyi_out=protos

check-protos: .venv-protoc/ready
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(PROTOC) --python_out="$$fresh" --pyi_out="$$fresh" && \
	diff -x '*.proto' -x '__*' "$$fresh/afield_proto/v1" protos/afield_proto/v1

bench: setup
	$(BIN)/python benchmarks/compare.py $(ARGS)

lock:
	$(LOCK) pyproject.toml requirements/dev.in -o requirements/dev.txt
	$(LOCK) requirements/protoc.in -o requirements/protoc.txt
