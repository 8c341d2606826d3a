"""What the ranks' fork server imports once."""

import matplotlib.figure  # noqa: F401
import peft  # noqa: F401
import torch._inductor.compile_fx  # noqa: F401 - most of the time that importing DeepSpeed takes
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, Qwen2ForCausalLM, Qwen3ForCausalLM  # noqa: F401

import lean_trainer  # noqa: F401
