# Each target sets up what it needs in .venv. PYTHON=... picks the interpreter for a new environment,
# and CUDA=cuda12, CUDA=cuda13 or CUDA= overrides the choice of GPU packages.

VENV ?= .venv
BIN := $(VENV)/bin

PYTHON ?= $(shell for each in python3 python3.13 python3.12 python3.11 python3.14 python; do \
	$$each -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$each && break; done)

# CUDA 13 needs driver 580 and compute capability 7.5; CUDA 12 needs driver 525.
ifeq ($(origin CUDA),undefined)
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, 'NR == 1 && $$1 + 0 >= 525 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')
endif

# The names hold the extra, so that a driver installed later is noticed.
FOR_USE := $(VENV)/.installed-$(or $(CUDA),cpu)
FOR_TEST := $(FOR_USE)-test
FOR_WORK := $(FOR_USE)-dev

# Without a GPU the tests still compile every CUDA source, for which they need NVRTC alone.
COMPILER := $(or $(CUDA),nvrtc)
# PyTorch and the GPU tracer each need the CUDA line that they were built for. The tracer that goes with
# PyTorch 2.13 has no build for Python 3.14, which gets the newest PyTorch, or without a GPU no tracer.
ifeq ($(CUDA),cuda12)
WORK_PACKAGES := '.[dev,cuda12]' torch==2.10.0
else ifeq ($(CUDA),cuda13)
WORK_PACKAGES := '.[dev,trace,cuda13]' 'torch==2.13.0; python_version < "3.14"'
else
WORK_PACKAGES := '.[dev,nvrtc]' 'torch==2.13.0; python_version < "3.14"' 'cupti-python>=13.0.1,<14; python_version < "3.14" and sys_platform == "linux"'
endif

# BITFORBIT_BRIAN2_PYTHON names an interpreter that has Brian2 already; left empty, its tests are skipped.
BRIAN2_VENV ?= .venv-brian2
ifeq ($(origin BITFORBIT_BRIAN2_PYTHON),undefined)
BITFORBIT_BRIAN2_PYTHON := $(abspath $(BRIAN2_VENV))/bin/python
FOR_BRIAN2 := $(BRIAN2_VENV)/.installed
endif
export BITFORBIT_BRIAN2_PYTHON

.PHONY: demo bench test test-slow test-install test-arm promises proof lint format docs

demo: $(FOR_USE)
	$(BIN)/python -m bitforbit demo $(ARGS)

bench: $(FOR_USE) $(FOR_BRIAN2)
	$(BIN)/python -m bitforbit brain bench $(ARGS)

PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# The tests start many interpreters, which may have been told to keep no bytecode of their own.
BYTECODE := -m compileall -q src

test: $(FOR_TEST)
	@$(BIN)/python $(BYTECODE)
	$(BIN)/python $(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(FOR_WORK) $(FOR_BRIAN2)
	@$(BIN)/python $(BYTECODE)
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

# The extras resolve for every driver and Python, and the quick tests pass on the oldest dependencies allowed.
test-install: $(FOR_WORK)
	$(BIN)/python tools/resolve_extras.py
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)-lowest
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV)-lowest --resolution lowest-direct \
		--editable '.[test,$(COMPILER)]'
	$(VENV)-lowest/bin/python $(PYTEST) -m 'not slow' $(ARGS)

test-arm: $(FOR_WORK)
	tools/arm_digests.sh $(BIN)/uv build/arm

docs: $(FOR_WORK)
	$(BIN)/python -m mkdocs build --strict --site-dir build/site

promises: $(FOR_TEST)
	PYTHONPATH=tools $(BIN)/python tests/package/released/interface.py

proof: $(FOR_WORK)
	PYTHONPATH=tests $(BIN)/python tools/proof.py $(ARGS)

lint: $(FOR_WORK)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy src

format: $(FOR_WORK)
	$(BIN)/python -m ruff check --fix-only .
	$(BIN)/python -m ruff format .

# pip comes last in a new environment, so a half-made one is made again.
$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "bitforbit needs Python 3.11 or newer. Install it, or set PYTHON." >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)

INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

$(FOR_USE): pyproject.toml | $(BIN)/pip
	$(INSTALL) '.$(if $(CUDA),[$(CUDA)])'
	@touch $@

$(FOR_TEST): pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[test,$(COMPILER)]'
	@touch $(FOR_USE) $@

$(FOR_WORK): pyproject.toml | $(BIN)/pip
	$(INSTALL) $(WORK_PACKAGES)
	@touch $(FOR_USE) $(FOR_TEST) $@

# Brian2 2.9 needs an older NumPy than ours may be, so it has an environment of its own.
$(BRIAN2_VENV)/.installed: | $(BIN)/pip
	$(BIN)/python -m venv $(BRIAN2_VENV)
	$(BRIAN2_VENV)/bin/python -m pip install --quiet --disable-pip-version-check 'brian2==2.9.*' 'numpy<2.3'
	@touch $@
