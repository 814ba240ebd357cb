PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: docs operators fuzz demo test test-slow lint bench

demo: $(VENV)/.runtime
	$(BIN)/python examples/quickstart.py

# The test processes share the cores, so their idle threads must not spin.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n 2

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m slow

# As in: make fuzz FUZZ="--device ocl --programs 500"
fuzz: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.campaign $(FUZZ)

# Writes docs/operators.md. It carries on from build/opinfo-*.jsonl, so delete that to start afresh.
operators: $(VENV)/.dev
	$(BIN)/python tests/ocl/operator_table.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/sharded.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) '.[bench]'
	touch $@
