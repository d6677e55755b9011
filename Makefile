PYTHON ?= python3
# `make test PYTHON=python3.12 TORCH=torch==2.11.0 VENV=.venv-2.11` tests other releases.
TORCH ?= torch
VENV ?= .venv
BIN := $(VENV)/bin
# PyG does not run on Python 3.15, so it has its own environment. uv finds or downloads this version.
PYG_PYTHON ?= 3.14
PYG_VENV ?= .venv-pyg

# uv installs PyTorch several times faster than pip, and hard-links files between environments.
UV := .venv-uv/bin/uv
INSTALL_FLAGS ?= --compile-bytecode
INSTALL := $(UV) pip install --quiet $(INSTALL_FLAGS)
PYTEST := pytest -q -rfEs -n 2 --dist loadgroup

.PHONY: demo lint test test-pyg install

demo: $(VENV)/.installed
	$(BIN)/edgewise demo

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

test-pyg: $(PYG_VENV)/.installed
	OMP_NUM_THREADS=1 $(PYG_VENV)/bin/$(PYTEST) tests/pyg

install: $(VENV)/.installed-dev $(PYG_VENV)/.installed

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	$(INSTALL) --python $(VENV) "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --python $(VENV) "$(TORCH)" -e ".[gpu,examples]" --group dev
	touch $@

$(PYG_VENV)/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYG_PYTHON) $(PYG_VENV)
	$(INSTALL) --python $(PYG_VENV) -e ".[pyg]" --group test
	touch $@
