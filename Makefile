PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without cached bytecode, each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test

demo: $(VENV)/.train
	$(BIN)/labelsets demo

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy labelsets cli
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[train]"
	touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[train,export,video,match,report,dev]"
	touch $@ $(VENV)/.train
