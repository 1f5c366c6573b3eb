# Each target installs what it needs into $(VENV). For another interpreter or JAX:
#     make test PYTHON=python3.15 VENV=.venv-3.15 JAX='jax[cuda13]'
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-slow lint docs benchmark
.SECONDARY:

demo: $(VENV)/has-plot
	$(BIN)/python docs/examples/nile.py

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python dynax
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build

# The peer `particles` pins an old NumPy, but runs on a current one.
benchmark: $(VENV)/has-benchmark
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps particles
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]' '$(JAX)'
	touch $@
