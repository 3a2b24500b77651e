PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := $(BIN)/tunefarm
DEMO_JOB := demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(DEMO) submit yolov3-tiny --name $(DEMO_JOB) --trials 200 --time-limit 4m
	$(DEMO) export $(DEMO_JOB) -o bundle --random-weights
	$(DEMO) run bundle --repeat 50

test: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" pytest -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
