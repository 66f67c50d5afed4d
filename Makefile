# Every target but check-gpu sets up its environment first. Pass pytest or benchmark arguments as ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# torch's CUDA build, for the null driver. `===` passes over builds such as 2.13.0+cpu.
CUDA_VENV ?= .venv-cuda
CUDA_PACKAGES ?= $(subst ==,===,$(shell grep ^torch constraints.txt))
ON_NULL_DRIVER := $(CUDA_VENV)/bin/python -m tests.cuda
CUDA_PROGRAMS := tests/cuda/test_doctor.py tests/cuda/test_programs.py
# The number of pytest's processes. With 0, tests run in pytest's own, as a debugger needs.
JOBS ?= 2
PYTEST := $(BIN)/python -m pytest --numprocesses $(JOBS)

# `check-gpu` installs nothing. It takes this environment if it exists, and else the machine's own Python.
INSTALLED_PYTHON := $(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON))

.PHONY: check-gpu demo test test-thorough test-slow test-exhaustive test-gpu lint bench bench-modelled
.PHONY: null-driver test-cuda test-cuda-paths test-cuda-programs test-gpu-unchecked

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(CUDA_VENV)/installed: pyproject.toml constraints.txt
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet $(CUDA_PACKAGES) --editable ".[linear,lora]" hypothesis pytest
	touch $@

demo: $(VENV)/installed
	$(BIN)/gradloom train $(ARGS)

test: $(VENV)/installed
	$(PYTEST) --dist loadfile -m 'not slow and not thorough' $(ARGS)

test-thorough: $(VENV)/installed
	$(PYTEST) --dist loadfile -m 'thorough and not slow' $(ARGS)

test-slow: $(VENV)/installed
	$(PYTEST) --dist worksteal -m 'slow and not exhaustive' $(ARGS)

test-exhaustive: $(VENV)/installed
	$(PYTEST) --dist worksteal -m exhaustive $(ARGS)

null-driver: $(CUDA_VENV)/installed
	$(ON_NULL_DRIVER) -c pass  # Builds it once, before jobs that run side by side.

test-cuda:
	$(MAKE) --jobs 2 --output-sync --keep-going test-cuda-paths test-cuda-programs test-gpu-unchecked

test-cuda-paths: null-driver
	$(ON_NULL_DRIVER) -m pytest tests/cuda $(addprefix --ignore=,$(CUDA_PROGRAMS)) $(ARGS)

test-cuda-programs: null-driver
	$(ON_NULL_DRIVER) -m pytest $(CUDA_PROGRAMS) $(ARGS)

test-gpu-unchecked: null-driver
	NULL_DRIVER_VALUES=unchecked $(ON_NULL_DRIVER) -m pytest -m 'gpu and not slow' --assert=plain $(ARGS)

test-gpu: $(VENV)/installed
	$(BIN)/python -m pytest -m gpu $(ARGS)

check-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(INSTALLED_PYTHON) -m benchmarks.check_gpu $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/check_imports.py

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-modelled: $(CUDA_VENV)/installed
	$(ON_NULL_DRIVER) -m benchmarks $(ARGS)
