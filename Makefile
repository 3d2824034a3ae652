PYTHON ?= python3
VENV ?= .venv
# For the newest torch and Triton: make check PINS=
PINS ?= --constraint constraints.txt
# On a CPU, more workers than cores are slower.
WORKERS ?= 4
BIN := $(VENV)/bin

.PHONY: check test lint venv

# Is every kernel right?
check: venv
	$(BIN)/pytest -n $(WORKERS)

# Lint, types, the kernels, and the tests of the machinery.
test: lint check
	$(BIN)/pytest -n $(WORKERS) tests/harness

lint: venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy kernelgate
	$(BIN)/lint-imports

venv: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kernelgate needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]' $(PINS)
	touch $@
