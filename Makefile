PYTHON ?= python3
VENV := .venv
TORCH := torch==2.13.0
UV := uv==0.13.15
PYTEST := $(VENV)/bin/pytest
READY := $(VENV)/.ready
# Every Airflow command that a test starts would otherwise compile this package again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: setup demo test test-integration test-all test-quick test-frameworks test-compat test-gpu framework-envs \
	chaos lint docs ui bench growth lock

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

# The tiers are pytest markers: see CONTRIBUTING.md. Most tests wait more than they compute, hence four workers.
test: setup
	$(PYTEST) --numprocesses 4 --dist worksteal -m "not integration and not extended"

# The chaos campaign runs many jobs at once, so it gets the machine to itself.
test-integration: setup
	$(PYTEST) --numprocesses 4 --dist loadgroup -m "integration and not frameworks" --ignore tests/chaos
	$(PYTEST) -m integration tests/chaos
	$(MAKE) test-frameworks

test-frameworks: framework-envs
	$(PYTEST) --numprocesses 2 --dist loadgroup -m "integration and frameworks"

framework-envs: setup
	tests/support/framework-envs $(CURDIR)/.frameworks $(CURDIR)/$(VENV)/bin/python

# The parts of `make test-all`, as pytest arguments. Each test is in exactly one.
PARTS := local package azureml kubernetes kubernetes-conformance ray ray-conformance live live-remote ui chaos \
	versions frameworks
REMOTE := (kubernetes or ray or azureml)
DAG_TEST := not live and not frameworks
part.local := --numprocesses 3 -m "not $(REMOTE) and $(DAG_TEST)" --ignore tests/package
part.package := tests/package
part.azureml := --numprocesses 2 -m "azureml and $(DAG_TEST)"
part.kubernetes := -m "kubernetes and $(DAG_TEST)" --ignore tests/conformance
part.kubernetes-conformance := -m kubernetes tests/conformance
part.ray := --numprocesses 2 -m "ray and $(DAG_TEST)" --ignore tests/conformance
part.ray-conformance := --numprocesses 2 -m ray tests/conformance
part.live := -m "not $(REMOTE)" tests/live
part.live-remote := -m "$(REMOTE)" tests/live
part.ui := -m "not frameworks" tests/ui
part.chaos := tests/chaos
part.versions := tests/versions
part.frameworks := --numprocesses 2 --dist loadgroup -m frameworks

# Every test that needs no GPU, or with PART=name one part. A part that fails does not stop the others.
test-all:
	$(if $(filter-out $(PARTS),$(PART)),$(error There is no part "$(PART)". The parts are: $(PARTS)))
	$(MAKE) --keep-going --jobs 1 $(addprefix test-part-,$(or $(PART),$(PARTS)))

test-part-frameworks: framework-envs
test-part-%: setup
	$(PYTEST) $(part.$*)

# A short end-to-end set on the oldest and the newest dependencies that we allow, an upgrade while jobs run, and old Rays.
test-compat: setup
	tests/support/version-envs $(CURDIR)/.versions $(CURDIR)/$(VENV)/bin/python
	set -e; for versions in oldest newest; do ( \
		PATH=$(CURDIR)/.versions/$$versions/bin:$$PATH; \
		pytest tests/versions/test_dependencies.py; \
		pytest -m "not extended" tests/tasks/test_sweeper.py tests/cli/test_jobs.py \
	); done
	$(PYTEST) tests/versions/test_upgrading.py tests/versions/test_old_ray.py

# For a machine with an NVIDIA GPU. CONTRIBUTING.md says what to install first.
test-gpu: setup
	DISTJOB_TEST_DEVICE=cuda $(PYTEST) --numprocesses 8 --dist worksteal -m "not $(REMOTE) and not system" \
		tests/gpu tests/conformance/test_healing.py

# Sequences of faults against a model of Airflow; then faults under a whole Airflow, on every backend.
SEED ?= 1
SEQUENCES ?= 100000
FAULTS ?= 130
chaos: setup
	$(PYTEST) --quiet -rP --numprocesses 2 tests/model -k no_sequence --seed $(SEED) --sequences $(SEQUENCES)
	CI=1 $(PYTEST) --quiet --capture=no tests/chaos --seed $(SEED) --faults $(FAULTS)

test-quick: setup
	$(PYTEST) -m "not integration and not extended" tests/unit tests/model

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
