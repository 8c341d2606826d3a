PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXAMPLES := $(VENV)/examples
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
GPU_PARTS := gpu-tests gpu-rl gpu-sft gpu-hf-compile gpu-extras
# Seconds for each part. The benchmarks stop by themselves and write their report; `timeout` is there in case they don't.
GPU_BUDGET ?= 440
GPU_BENCH = timeout --foreground --kill-after=10 $$(($(GPU_BUDGET) + 20)) \
	$(PYTHON) -m benchmarks --device cuda --budget $(GPU_BUDGET)

# Every test process would otherwise compile the package and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train install-dev test test-slow test-download test-examples test-vllm lint bench gpu $(GPU_PARTS)

train: $(VENV)/.installed
	$(BIN)/lean-train recipes/grpo_qwen.py $(ARGS)

install-dev: $(VENV)/.installed-dev

test: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) $(ARGS)

test-slow: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) -m slow $(ARGS)

test-download: $(VENV)/.installed-dev
	$(BIN)/pytest -m download $(ARGS)

test-examples: $(EXAMPLES)/.installed
	HF_HUB_OFFLINE=1 $(EXAMPLES)/bin/python -m pytest -m examples tests/test_agent_examples.py $(ARGS)

# VLLM_PYTHON names a Python that has vLLM. It has a venv of its own, since it pins another torch.
test-vllm: $(VENV)/.installed-dev
	@test -n "$$VLLM_PYTHON" || { echo "Set VLLM_PYTHON to a Python that has vLLM."; exit 2; }
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m vllm tests/test_vllm.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# These install nothing: they run on the torch that the machine's own Python has, even with no network.
# One part runs at a time, since each needs the whole GPU, and one that fails doesn't stop the rest.
gpu:
	$(MAKE) --keep-going --jobs=1 $(GPU_PARTS)

# An interrupted pytest still reports the tests that it has run.
gpu-tests:
	timeout --foreground --signal=INT --kill-after=20 $(GPU_BUDGET) $(PYTHON) -m pytest -m gpu tests/test_gpu.py

gpu-rl:
	$(GPU_BENCH) --only gpu-decoding gpu-grpo $(ARGS)

gpu-sft:
	$(GPU_BENCH) --only gpu-sft gpu-ragged --entrants lean hf-default hf-tuned hf-liger $(ARGS)

# HF Trainer compiles all the layers as one graph, which takes minutes.
gpu-hf-compile:
	$(GPU_BENCH) --only gpu-sft --entrants hf-compile hf-liger-logits $(ARGS)

gpu-extras:
	$(GPU_BENCH) --only gpu-sft gpu-ragged gpu-grpo gpu-decoding --entrants lean-eager generate-static $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	touch $@

# The examples' libraries pin versions of their own, so they go in a venv that lies over the main one.
$(EXAMPLES)/.installed: $(VENV)/.installed-dev examples/agents/requirements.txt
	$(PYTHON) -m venv --without-pip $(EXAMPLES)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(EXAMPLES)/lib/*/site-packages)/main.pth"
	$(EXAMPLES)/bin/python -m pip install --quiet --requirement examples/agents/requirements.txt
	touch $@
