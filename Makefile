PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := $(VENV)/.installed
DEMOS := classify regress codec

.PHONY: install demo lint test test-real test-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	for demo in $(DEMOS); do $(BIN)/lit-tasks fit --config $$demo-demo || exit; done
	@echo "The reports are:"
	@for demo in $(DEMOS); do ls -d "$(CURDIR)"/runs/$$demo-demo-*/report.html | tail -n 1; done

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-real: $(INSTALLED)
	$(BIN)/pytest -m real

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu
