PYTHON ?= python3
VENV := .venv
TORCH := torch==2.13.0
UV := uv==0.13.15
READY := $(VENV)/.ready
# Every Airflow command that a test starts would otherwise compile this package again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: setup demo test test-all test-quick test-frameworks test-compat chaos lint docs ui bench growth lock

setup: $(READY)

# pip installs torch, so that the machine's own pip settings choose between its CPU and CUDA builds.
$(READY): pyproject.toml requirements.lock
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(UV)
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --compile-bytecode -r requirements.lock
	$(VENV)/bin/python -m pip install --quiet $(TORCH)
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --no-deps --editable .
	touch $@

demo: setup
	dags_examples/demo.sh

ui: setup
	dags_examples/ui.sh

docs: setup
	$(VENV)/bin/mkdocs build --strict

test: setup
	$(VENV)/bin/pytest --numprocesses 4 --dist loadgroup --ignore tests/frameworks --ignore tests/chaos --ignore tests/versions
	$(VENV)/bin/pytest tests/chaos

test-frameworks: setup
	tests/support/framework-envs $(CURDIR)/.frameworks $(CURDIR)/$(VENV)/bin/python
	$(VENV)/bin/pytest --numprocesses 2 --dist loadgroup tests/frameworks

# A short end-to-end set on the oldest and the newest dependencies that we allow, and an upgrade in mid-job.
COMPAT_TESTS := tests/versions/test_dependencies.py tests/tasks/test_sweeper.py tests/cli/test_jobs.py
test-compat: setup
	tests/support/version-envs $(CURDIR)/.versions $(CURDIR)/$(VENV)/bin/python
	PATH=$(CURDIR)/.versions/oldest/bin:$$PATH pytest $(COMPAT_TESTS)
	PATH=$(CURDIR)/.versions/newest/bin:$$PATH pytest $(COMPAT_TESTS)
	$(VENV)/bin/pytest tests/versions/test_upgrading.py

# Every test on every backend, waiting and deferred. It takes about two hours on 2 cores.
test-all:
	PYTEST_ADDOPTS=--all-combinations $(MAKE) test test-frameworks

# Sequences of faults against a model of Airflow; then faults under a whole Airflow, on every backend.
SEED ?= 1
SEQUENCES ?= 100000
FAULTS ?= 130
chaos: setup
	$(VENV)/bin/pytest --quiet -rP --numprocesses 2 tests/model -k no_sequence --seed $(SEED) --sequences $(SEQUENCES)
	CI=1 $(VENV)/bin/pytest --quiet --capture=no tests/chaos --seed $(SEED) --faults $(FAULTS)

test-quick: setup
	$(VENV)/bin/pytest tests/unit tests/model

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: setup
	$(VENV)/bin/python -m benchmarks

growth: setup
	$(VENV)/bin/python -m benchmarks growth

lock:
	$(VENV)/bin/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra all --group dev pyproject.toml --output-file requirements.lock
