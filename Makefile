PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# The test processes share the cores, so their idle threads must not spin.
JOBS ?= 2
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n $(JOBS)

.PHONY: demo test test-backends test-slow test-cuda test-windows test-arm fuzz compare operators api lint docs bench bench-cuda

demo: $(VENV)/.runtime
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not thorough"
	$(PYTEST) --device ocl --one-in 40

# Drivers compile slowly, so this takes a sample of the other back ends' tests and of the longer ones. test-slow takes all.
test-backends: $(VENV)/.dev
	$(PYTEST) -m "thorough and not slow" --one-in 3
	$(PYTEST) --device ocl --one-in 3
	$(PYTEST) --kernels opencl --one-in 67
	OPWRIGHT_SCHEDULES=gpu $(PYTEST) --kernels opencl --one-in 5 tests/compiler/test_strategies.py
	$(PYTEST) --kernels emulated-cuda --one-in 4 tests/compiler/test_strategies.py tests/compiler/test_fused.py

test-slow: $(VENV)/.models
	$(PYTEST) -m "thorough and not slow"
	$(PYTEST) --device ocl
	$(BIN)/python -m pytest -q -m slow
	$(BIN)/python -m pytest -q -m slow --device ocl
	$(PYTEST) --kernels opencl
	OPWRIGHT_SCHEDULES=gpu $(PYTEST) --kernels opencl
	$(PYTEST) --kernels emulated-cuda

test-cuda: $(VENV)/.dev
	$(PYTEST) --device cuda
	$(PYTEST) --kernels cuda

# Every strategy, dtype and vector function, forward and backward. The first run of each sets up a system in build/.
SAMPLE ?= tests/compiler/test_strategies.py tests/language/test_pointwise.py \
	tests/maths/test_elementary.py::test_compiled_function_is_within_four_ulp \
	tests/maths/test_special.py::test_values_agree_with_pytorch \
	tests/maths/test_special.py::test_first_and_second_derivatives_agree_with_pytorch
ON_FILES := tests/test_hosts.py tests/runtime tests/graph/test_checkpoints.py tests/compiler/test_tuning.py tests/cli

test-windows: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python tools/on_windows.py -m pytest -q $(SAMPLE) $(ON_FILES)

test-arm: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python tools/on_arm.py -m pytest -q $(SAMPLE)
	OMP_WAIT_POLICY=PASSIVE QEMU_CPU=max,sve=off,pauth=off \
		$(BIN)/python tools/on_arm.py -m pytest -q -p tools.as_apple_silicon --one-in 6 $(SAMPLE)

# As in: make fuzz FUZZ="--device ocl --programs 500", or for torch.compile: make fuzz FUZZ="--graphs --programs 2000"
fuzz: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.campaign $(FUZZ)

# What the working tree changes in the generated code, as in: make compare BASE=main~3
BASE ?= HEAD
compare: $(VENV)/.dev
	$(BIN)/python tools/compare_code.py $(BASE)

# Writes docs/operators.md. It carries on from build/opinfo-*.jsonl, so delete that to start afresh.
operators: $(VENV)/.dev
	$(BIN)/python tests/ocl/operator_table.py

api: $(VENV)/.dev
	$(BIN)/python tools/api_reference.py > docs/api.md

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/random_blocks.py
	$(BIN)/python benchmarks/recurrences.py
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/opencl.py
	$(BIN)/python benchmarks/compiled.py
	$(BIN)/python benchmarks/sharded.py

bench-cuda: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu.py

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

$(VENV)/.models: $(VENV)/.dev
	$(INSTALL) '.[models]'
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) '.[bench]'
	touch $@
