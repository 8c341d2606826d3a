"""What the fork server imports once, so that no rank or command has to."""

import gc
import importlib
import os
import pkgutil
from contextlib import ExitStack, suppress
from unittest import mock

from shortcuts import shortcuts

gc.disable()

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers.conversion_mapping import get_checkpoint_conversion_mapping  # noqa: E402

import lean_trainer  # noqa: E402

LIBRARIES = ["datasets", "hypothesis", "matplotlib.figure", "peft", "pytest", "safetensors.torch"]
LIBRARIES += ["torch._inductor.compile_fx", "torch.distributed.launcher", "typeguard"]
OURS = [each.name for each in pkgutil.walk_packages(lean_trainer.__path__, "lean_trainer.")]
for name in LIBRARIES + [name for name in OURS if not name.endswith(("__main__", "math_worker"))]:
    with suppress(ModuleNotFoundError):  # `make gpu` runs on whatever a machine has
        importlib.import_module(name)
for family in ("AutoModelForCausalLM", "AutoTokenizer", "GPT2LMHeadModel", "LlamaForCausalLM", "Qwen3ForCausalLM"):
    getattr(transformers, family)
get_checkpoint_conversion_mapping("llama")  # the first call builds the table of all families

# DeepSpeed picks its device as it is imported, and a process that has touched CUDA can't be forked.
if torch.version.cuda is None:
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"), suppress(ModuleNotFoundError):
        importlib.import_module("deepspeed")

for_good = ExitStack()
for_good.enter_context(shortcuts())

# Otherwise each collection in a rank walks all of the above, and so copies its pages. DeepSpeed asks for many.
gc.freeze()
gc.enable()
