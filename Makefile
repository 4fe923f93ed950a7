PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint format

demo: $(VENV)/.has-images
	$(BIN)/sporeling demo

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# One stamp for each extra in pyproject.toml. Few of the packages' modules are ever imported, so pip compiles none.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	$(BIN)/python -m compileall -q src
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
