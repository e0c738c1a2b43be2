PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# Python compiles the few modules that are imported by itself.
SMALL_INSTALL := $(BIN)/pip install --no-compile $(shell grep ^torch requirements-dev.txt) --editable
# One thread each: with more processes than cores, OpenMP's threads spin while they wait.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo docs demo-sites gpu reproduce test test-full lint format

demo: .venv/demo-ready
	$(BIN)/hsgd train $(ARGS)

docs: .venv/docs-ready
	$(BIN)/mkdocs build --strict --site-dir build/site

demo-sites: $(READY)
	$(BIN)/python -m experiments.demos.sites $(ARGS)

reproduce: $(READY)
	$(BIN)/python -m experiments.paper $(ARGS)

test: lint
	$(PYTEST) -m "not slow" --hypothesis-profile quick $(ARGS)

test-full: lint
	$(PYTEST) $(ARGS)

# A GPU's machine may have no network, so this installs nothing and uses $(PYTHON) as it is.
# Each part runs even if an earlier one has failed.
gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	@$(PYTHON) -m tests.accelerator.requirements
	failed=0; \
	$(PYTHON) -m pytest --noconftest -ra tests/test_cuda.py || failed=1; \
	$(PYTHON) -m hsgd check --device cuda || failed=1; \
	$(PYTHON) -m experiments.benchmarks.gpu --device cuda $(ARGS) || failed=1; \
	exit $$failed

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/demo-ready: setup.cfg requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(SMALL_INSTALL) . tensorly
	touch $@

.venv/docs-ready: setup.cfg requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(SMALL_INSTALL) ".[docs]"
	touch $@

$(READY): setup.cfg requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements-dev.txt
	touch $@
