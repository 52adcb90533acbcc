PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := $(VENV)/.installed
DEMOS := classify regress codec voice

.PHONY: install demo lint test test-slow test-real test-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	for demo in $(DEMOS); do $(BIN)/lit-tasks fit --config $$demo-demo || exit; done
	$(BIN)/lit-tasks schedule plan --layers 32 --hidden_size 4096 --heads 32 --sequence_length 2048 \
		--hardware a100-80gb --devices 16 --global_batch 64 --output runs/schedule-demo/timeline.html
	@echo "The reports are:"
	@for demo in $(DEMOS); do ls -d "$(CURDIR)"/runs/$$demo-demo-*/report.html | tail -n 1; done
	@echo "$(CURDIR)/runs/schedule-demo/timeline.html"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow --numprocesses auto --maxprocesses 4

test-real: $(INSTALLED)
	$(BIN)/pytest -m real

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu
