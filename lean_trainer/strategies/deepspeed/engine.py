"""Starting DeepSpeed's engine, and refusing what it would get wrong."""

import logging
import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lean_trainer.errors import TrainingError, UsageError
from lean_trainer.models.structure import find_blocks, is_decoder, is_multimodal, without_peft
from lean_trainer.strategies.deepspeed.private import need_no_compiler
from lean_trainer.strategies.shards import drops_layers, tensor_parallel_plan

AUTOTP_STYLES = {"colwise", "rowwise", "colwise_gather_output", "replicated_with_grad_allreduce", "embedding_rowwise"}


def import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed reads its device from the environment, and keeps the first that it finds."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    try:
        import deepspeed
    except ModuleNotFoundError as error:
        raise UsageError(f"DeepSpeedZeRO needs DeepSpeed ({error}). Install the `deepspeed` extra.") from None
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated")
    need_no_compiler()
    if (own := torch.device(deepspeed.get_accelerator().device_name(int(os.environ["LOCAL_RANK"])))) != device:
        raise UsageError(f"DeepSpeed runs on {own} in this process, not on {device}. See DS_ACCELERATOR, LOCAL_RANK.")
    return deepspeed


def engine_config(zero: dict[str, Any], *, stage: int, tp: int, weights: torch.dtype) -> dict[str, Any]:
    """The engine averages gradients in fp32. Batching, scaling, clipping and the schedule are the library's."""
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero | {"stage": stage, "memory_efficient_linear": False},
        # The weights are cast already. Told of bf16, stage 1 would switch to another optimizer class.
        "bf16": {"enabled": weights == torch.bfloat16 and stage > 1},
        "fp16": {"enabled": weights == torch.float16 and stage > 0, "loss_scale": 1},
        "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
        "communication_data_type": "fp32",
    } | ({"tensor_parallel": {"autotp_size": tp, "vocab_parallel_lm_head": False}} if tp > 1 else {})


class Root(nn.Module):
    """What the engine wraps. The engine turns an outer autocast off, and AutoTP reads its plan from `config`."""

    def __init__(self, objective: nn.Module, autocast: Callable[[], torch.autocast]) -> None:
        super().__init__()
        self.objective, self.autocast = objective, autocast
        self.config = getattr(objective.model, "config", None)

    def forward(self, inputs: Any, request: Any) -> Any:
        with self.autocast():
            return self.objective(inputs, request)


class Relay(torch.optim.Optimizer):
    """Stands in for the user's optimizer, to which the engine would show one flat tensor for many parameters."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.pending: list[Callable[[], None]] = []

    def step(self) -> None:  # type: ignore[override]
        while self.pending:
            self.pending.pop()()


def may_branch(model: nn.Module) -> bool:
    """False for a stock decoder with no layer drop and no list of experts: it runs the same modules on any input."""
    decoder = without_peft(model)
    if not (is_decoder(model) and type(decoder).__module__.startswith("transformers.")):
        return True
    listed = any(isinstance(module, nn.ModuleList) for block in find_blocks(model) for module in block.modules())
    return listed or drops_layers(decoder)


class SamePath:
    """Stages 2 and 3 pair the ranks' collectives by order alone, so another branch would hang or mix up weights."""

    def __init__(self, stage: int, timeout: timedelta) -> None:
        self.stage = stage
        self.group = dist.new_group(backend="gloo", timeout=timeout)  # on the host, so the GPU never waits for it

    def __call__(self, *numbers: int) -> None:
        extremes = torch.tensor([hash(numbers), -hash(numbers)])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes[0] != -extremes[1]:
            raise TrainingError(
                f"The ranks ran different branches of the model, and ZeRO stage {self.stage} needs them to use the "
                "same weights in the same order. Use stage 0 or 1, or DDP."
            )


def require_autotp(model: nn.Module, tp: int) -> None:
    if is_multimodal(model):
        raise UsageError("AutoTP would cut a multimodal model's other encoders too. Use TP, or ZeRO with no tp.")
    if unknown := sorted(set(tensor_parallel_plan(model, tp).values()) - AUTOTP_STYLES):
        title = type(model).__name__
        raise UsageError(f"AutoTP doesn't support the style '{unknown[0]}' in {title}'s plan. Use stage 3, not tp.")
