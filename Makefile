PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: train test test-slow test-download lint bench gpu

train: $(VENV)/.installed
	$(BIN)/lean-train recipes/grpo_qwen.py $(ARGS)

test: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) $(ARGS)

test-slow: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) -m slow $(ARGS)

test-download: $(VENV)/.installed-dev
	$(BIN)/pytest -m download $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing: it runs on the torch that the machine's own Python has, even with no network.
gpu:
	$(PYTHON) -m pytest -m gpu tests/test_gpu.py
	$(PYTHON) -m benchmarks --device cuda $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	touch $@
