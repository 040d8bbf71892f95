PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --editable
# One torch thread for each test process.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
# The newest Python that torch supports. It gets later releases of the libraries that read files.
NEWEST := 3.14
NEWEST_VENV := .venv-$(NEWEST)
# The oldest Python that we support gets the oldest releases that pyproject.toml allows.
OLDEST := 3.11
OLDEST_VENV := .venv-$(OLDEST)
READERS := imagecodecs isal matplotlib nibabel numpy opencv-python-headless pillow pycocotools pydantic \
	pydicom pyogrio pyyaml rasterio scipy shapely SimpleITK tifffile tqdm
# Reading and writing files needs no torch.
READER_TESTS := -q -m "not slow" tests/data/formats tests/data/result_formats tests/data/annotations \
	tests/data/test_scan_masks.py --ignore tests/data/annotations/test_commands.py
# The readers of CVAT and Label Studio pin other releases of OpenCV and Pillow than ours.
EXPORTS_VENV := .venv-exports

.PHONY: demo test test-slow test-newest test-oldest test-exports lint docs gpu-check

demo: $(VENV)/.package
	$(BIN)/seg-uncertainty demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

test-newest: $(NEWEST_VENV)/.readers
	$(NEWEST_VENV)/bin/python -m pytest $(READER_TESTS)

test-oldest: $(OLDEST_VENV)/.readers
	$(OLDEST_VENV)/bin/python -m pytest $(READER_TESTS)

# What `select` writes for CVAT and Label Studio, read by their own libraries.
test-exports: $(VENV)/.dev $(EXPORTS_VENV)/.readers
	$(BIN)/pytest -q -m slow tests/handoff

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.private_imports

# The manual as a site, in site/. A broken link or anchor is an error.
docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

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

$(NEWEST_VENV)/bin/pip $(OLDEST_VENV)/bin/pip: .venv-%/bin/pip:
	@if python$* -c 'import ensurepip' 2>/dev/null; then python$* -m venv .venv-$*; \
	elif command -v micromamba >/dev/null; then \
		micromamba create -qy -p "$(CURDIR)/.venv-$*" --override-channels -c conda-forge python=$* pip; \
	else echo "This needs python$* with venv on the PATH, or micromamba to install it." >&2; exit 1; fi

# highdicom needs a codec that has no wheels for the newest Python, so only this one has it.
$(OLDEST_VENV)/.readers: Makefile pyproject.toml | $(OLDEST_VENV)/bin/pip
	$(OLDEST_VENV)/bin/python tests/oldest_requirements.py $(READERS) highdicom > $(OLDEST_VENV)/requirements.txt
	$(OLDEST_VENV)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check \
		--only-binary :all: --requirement $(OLDEST_VENV)/requirements.txt hypothesis pytest
	@touch $@

$(NEWEST_VENV)/.readers: Makefile | $(NEWEST_VENV)/bin/pip
	$(NEWEST_VENV)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --upgrade \
		--only-binary :all: $(READERS) hypothesis pytest
	@touch $@

$(EXPORTS_VENV)/.readers: Makefile
	$(PYTHON) -m venv $(EXPORTS_VENV)
	$(EXPORTS_VENV)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check \
		--only-binary :all: datumaro label-studio-sdk
	@touch $@
