PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := $(VENV)/.installed
DEMOS := classify regress codec voice voice-gpt

NEWEST_PYTHON ?= python3.14
PARALLEL := --numprocesses auto --maxprocesses 4
# Where fake_cuda.py is, a pytest plugin that simulates one CUDA device.
FAKE_CUDA ?= .

.PHONY: install pesq demo lint test test-slow test-real test-newest test-oldest test-gpu test-fake-cuda gpu-report constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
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
	$(BIN)/pytest $(PARALLEL)

# Apart from the rest, since it needs a compiler.
pesq: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt pesq

test-slow: pesq
	$(BIN)/pytest -m slow $(PARALLEL)

test-real: pesq
	$(BIN)/pytest -m real

test-newest: $(INSTALLED)
	$(BIN)/uv venv --clear --python $(NEWEST_PYTHON) .venv-newest
	$(BIN)/uv pip install --python .venv-newest --upgrade --compile-bytecode --editable ".[dev]"
	.venv-newest/$(notdir $(BIN))/pytest $(PARALLEL) --cov

test-oldest: $(INSTALLED)
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --python .venv-oldest --resolution lowest-direct --compile-bytecode --editable ".[dev]"
	.venv-oldest/$(notdir $(BIN))/pytest $(PARALLEL)

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu

test-fake-cuda: $(INSTALLED)
	PYTHONPATH=$(FAKE_CUDA) $(BIN)/pytest -p fake_cuda -m "gpu and not real_gpu" $(PARALLEL)

gpu-report: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_report gpu-report.json

constraints: $(INSTALLED)
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate --quiet \
		--custom-compile-command "make constraints" --output-file constraints.txt
