"""What the command prints when a run fails, with the flags that would help if it ran out of memory."""

import os
import select
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lean_trainer.cli.layout import Layout
from lean_trainer.errors import OtherRankFailed, TrainingError, UsageError, masked, printable

# CUDA's allocator and runtime, cuBLAS, and torch's CPU allocator each have their own wording.
OUT_OF_MEMORY_TEXTS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "DefaultCPUAllocator")
LIBRARY_FOLDERS = (
    str(Path(__file__).parents[1]),
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


def describe(error: BaseException, *, heading: str = "") -> str:
    """One line for the library's own errors, after the traceback of any other code that raised.

    `heading` goes above a traceback.
    """
    if not isinstance(error, UsageError | TrainingError):
        return printable(masked(heading + _traceback(error)))
    message = "\n".join([f"error: {error}", *getattr(error, "__notes__", [])])
    for cause in _causes(error):
        if cause is not error and _needs_traceback(cause):
            return printable(masked(f"{heading}{_traceback(cause)}\n{message}"))
    return printable(masked(message))


def is_follow_on(error: BaseException) -> bool:
    """Whether this rank stopped only because another one failed."""
    return any(isinstance(each, OtherRankFailed) for each in _causes(error))


def reader_has_left() -> bool:
    """Whether standard output is a pipe that nobody reads any more, as after `| head`."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


def out_of_memory_cause(error: BaseException) -> BaseException | None:
    """The allocator's error, if that is what `error` comes from."""
    for cause in reversed(list(_causes(error))):
        from_torch = isinstance(cause, RuntimeError) and not isinstance(cause, TrainingError)
        if isinstance(cause, MemoryError) or (from_torch and any(text in str(cause) for text in OUT_OF_MEMORY_TEXTS)):
            return cause
    return None


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then each one that it was raised `from`."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:  # `raise error from error` makes a loop
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__


def _needs_traceback(error: BaseException) -> bool:
    """Bad input, a full disk or a lack of memory needs none, unless it came up in the user's code."""
    if not (isinstance(error, UsageError | TrainingError | OSError) or out_of_memory_cause(error)):
        return True
    library = ("<frozen", *(os.path.join(folder, "") for folder in LIBRARY_FOLDERS))
    return any(not frame.filename.startswith(library) for frame in traceback.extract_tb(error.__traceback__))


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def memory_advice(config: Any, layout: Layout) -> str:
    """Leaves out the flags that are set already, and those that the recipe or the strategy doesn't take."""
    by_part = {
        "Activations": _for_activations(config, layout),
        "Weights, gradients and optimizer": _for_model_state(config, layout),
        "Sampler": _for_sampler(config),
    }
    lines = [f"  {part}: {'; '.join(ways)}." for part, ways in by_part.items() if ways]
    if hasattr(config, "dry_run"):
        lines.append("  --dry-run estimates each part, without loading the model.")
    return "\n".join(["To use less memory:", *lines])


def _for_activations(config: Any, layout: Layout) -> list[str]:
    if not hasattr(config, "micro_batch_tokens"):
        return []
    tokens = config.micro_batch_tokens
    ways = [f"--micro-batch-tokens below {tokens}" if tokens else "--micro-batch-tokens 512"]
    if not config.activation_checkpointing:
        ways.append("--activation-checkpointing")
    if config.precision == "fp32":
        ways.append("--precision bf16")
    for field in ("max_length", "max_new_tokens"):
        if hasattr(config, field):
            length = getattr(config, field)
            ways.append(f"--{field.replace('_', '-')} {f'below {length}' if length else 'N'}, which cuts rows")
    if layout.strategy == "fsdp2":
        ways.append(f"--cp {2 * (layout.cp or 1)}, if one row is too long")
    return ways


def _for_model_state(config: Any, layout: Layout) -> list[str]:
    ways = []
    if layout.strategy in (None, "single", "dp"):
        ways.append("--strategy fsdp2 --nproc N, on several GPUs")
    elif layout.strategy == "ddp":
        ways.append("--strategy fsdp2")
    elif layout.strategy == "tp":
        ways.append("a larger --tp, or --strategy fsdp2")
    elif layout.strategy == "fsdp2":
        ways.append("fewer --replicas" if (layout.replicas or 1) > 1 else "more GPUs")
        ways.append("--strategy deepspeed --zero-stage 3 --offload-optimizer")
    else:
        ways += _for_deepspeed(layout)
    uses_tp = layout.strategy == "tp" or (layout.tp or 1) > 1
    if getattr(config, "lora_rank", None) == 0 and not uses_tp:
        ways.append("--lora-rank 16, which trains an adapter only")
    if getattr(config, "quantize", "") is None and layout.strategy in (None, "single", "ddp"):
        ways.append("--quantize nf4, with an adapter")
    return ways


def _for_deepspeed(layout: Layout) -> list[str]:
    if layout.deepspeed_config:
        return [f"stage 3, offload_optimizer or offload_param in {layout.deepspeed_config}", "more GPUs"]
    ways = []
    if layout.zero_stage != 3:
        ways.append("--zero-stage 3, without --tp" if (layout.tp or 1) > 1 else "--zero-stage 3")
    if layout.zero_stage != 0 and not layout.offload_optimizer:
        ways.append("--offload-optimizer")
    if layout.zero_stage == 3 and not layout.offload_param:
        ways.append("--offload-param")
    return [*ways, "more GPUs"]


def _for_sampler(config: Any) -> list[str]:
    if not hasattr(config, "sampler_cache_gib") or getattr(config, "sampler_url", None):
        return []
    budget = config.sampler_cache_gib
    ways = [f"--sampler-cache-gib below {budget:g}" if budget else "--sampler-cache-gib 1"]
    return ways + ["--sampler-url, with a vLLM server"] * hasattr(config, "sampler_url")
