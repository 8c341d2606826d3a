"""What the fork server imports once, so that no rank or command has to."""

import gc
import importlib
import os
import pkgutil
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

from shortcuts import shortcuts

gc.disable()

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers.conversion_mapping import get_checkpoint_conversion_mapping  # noqa: E402

import lean_trainer  # noqa: E402

LIBRARIES = ["datasets", "hypothesis", "matplotlib.figure", "peft", "pytest", "safetensors.torch"]
LIBRARIES += ["peft.tuners.lora.bnb", "torch._inductor.compile_fx", "torch.distributed.launcher", "typeguard"]
LIBRARIES += [
    f"transformers.models.{kind}.modeling_{kind}" for kind in ("gpt2", "llama", "qwen2", "qwen3", "qwen3_moe")
]
# What DeepSpeed imports as an engine starts.
DEEPSPEED = ["runtime.zero.muon.muon_optimizer", "runtime.quantization.config"]
DEEPSPEED += ["module_inject.auto_ep_config", "module_inject.auto_ep_layer"]
OURS = [each.name for each in pkgutil.walk_packages(lean_trainer.__path__, "lean_trainer.")]
for name in LIBRARIES + [name for name in OURS if not name.endswith(("__main__", "math_worker"))]:
    with suppress(ModuleNotFoundError):  # `make gpu` runs on whatever a machine has
        importlib.import_module(name)
for name in ("AutoModelForCausalLM", "AutoTokenizer"):
    getattr(transformers, name)
get_checkpoint_conversion_mapping("llama")  # the first call builds the table of all families

# DeepSpeed picks its device as it is imported, and a process that has touched CUDA can't be forked.
if torch.version.cuda is None:
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"), suppress(ModuleNotFoundError):
        for name in DEEPSPEED:
            importlib.import_module(f"deepspeed.{name}")

new_group = torch.distributed.distributed_c10d._new_process_group_helper


def new_group_that_yields(*args, **kwargs):
    """gloo's polling thread spins while another holds its lock. With few cores it mustn't preempt that thread."""
    group = new_group(*args, **kwargs)
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it has ended
            if (thread / "comm").read_text() == "gloo_tcp_loop\n":
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
    return group


torch.distributed.distributed_c10d._new_process_group_helper = new_group_that_yields
for_good = ExitStack()
for_good.enter_context(shortcuts())

# Otherwise each collection in a rank walks all of the above, and so copies its pages. DeepSpeed asks for many.
gc.freeze()
gc.enable()
