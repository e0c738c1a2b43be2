PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo reproduce test lint format

demo: $(READY)
	$(BIN)/hsgd train $(ARGS)

reproduce: $(READY)
	$(BIN)/python -m experiments.reproduce $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(READY): setup.cfg requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements-dev.txt
	touch $@
