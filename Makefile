PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --editable
# One torch thread for each test process.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow lint gpu-check

demo: $(VENV)/.package
	$(BIN)/seg-uncertainty demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Given PYTHON=..., it runs in that interpreter and installs nothing. ARGS go to the script.
IN_VENV := $(filter file,$(origin PYTHON))
gpu-check: $(if $(IN_VENV),$(VENV)/.dev)
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(if $(IN_VENV),$(BIN)/python,$(PYTHON)) tools/gpu_check.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). With torch, the first time takes a few minutes."
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	@echo "Installing the test tools into $(VENV). With torch, the first time takes a few minutes."
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.package
