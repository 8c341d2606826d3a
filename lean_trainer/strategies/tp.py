"""Tensor parallelism: each layer's matrices cut over `tp` ranks, by the model's own plan."""

from collections.abc import Callable
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from lean_trainer.errors import UsageError
from lean_trainer.models.structure import backbone
from lean_trainer.runtime.ranks import launched_ranks
from lean_trainer.strategies.shards import DTensorStrategy, tensor_parallel_plan

STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
}
# A whole weight that each rank applies to its own heads only, such as Qwen3's q_norm.
PER_HEAD = "replicated_with_grad_allreduce"


class TP(DTensorStrategy):
    """Tensor parallelism over `tp` ranks, by default all of them. Ranks left over are data-parallel.

    The model's config must have a `base_model_tp_plan`. Embeddings and the head stay whole.
    """

    keeps_weights = True

    def __init__(
        self, *, tp: int | None = None, device: str | torch.device | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(device=device, timeout=timeout)
        self.tp = launched_ranks() if tp is None else tp
        self.allows_compile = self.tp == 1
        self.join(self.tp, option="tp")
        group = self.ranks.model_parallel_group
        self.mesh = DeviceMesh.from_group(group, self.device.type) if group else None

    def wrap(self, objective: nn.Module) -> nn.Module:
        plan = self._plan()
        self.per_head = {p for module, style in plan.items() if style == PER_HEAD for p in module.parameters()}
        for module, style in plan.items():
            if style != PER_HEAD and self.mesh is not None:
                trains = {name: parameter.requires_grad for name, parameter in module.named_parameters()}
                self.place(module)
                parallelize_module(module, self.mesh, STYLES[style](), src_data_rank=None)
                _flatten_around(module)
                for name, parameter in module.named_parameters():
                    parameter.requires_grad_(trains[name])
        self.place(objective)
        return objective

    def _plan(self) -> dict[nn.Module, str]:
        model, title = self.model, type(self.model).__name__
        patterns = tensor_parallel_plan(model, self.tp)
        plan = {}
        for name, module in backbone(model).named_modules():
            style = next((style for pattern, style in patterns.items() if fnmatchcase(name, pattern)), None)
            if style is None or isinstance(module, nn.Embedding):  # cutting an embedding would untie it
                continue
            if style != PER_HEAD and not (style in STYLES and isinstance(module, nn.Linear)):
                raise UsageError(f"TP doesn't support the style '{style}' of {title}'s {name}. Use FSDP2CP.")
            plan[module] = style
        return plan

    def gradient_norm(self) -> float:
        gradients = self.take_gradients({name for name, p in self.parameters.items() if p.grad is not None})
        pending = []
        for name, gradient in gradients.items():
            weight = self.parameters[name]
            if isinstance(weight, DTensor):
                group, copies = self.ranks.data_parallel_group, self.data_parallel_size
            else:
                # TP ranks hold parts of a per-head gradient, and copies of any other: averaging those stops drift.
                group, copies = None, self.data_parallel_size * (1 if weight in self.per_head else self.tp)
            pending.append(dist.all_reduce(gradient.div_(copies), group=group, async_op=True))
        for work in pending:
            work.wait()
        return self.global_norm(gradients)


def _flatten_around(layer: nn.Module) -> None:
    """Show DTensor a matrix. The compiler fails on the views that it makes of more dimensions of varying size."""
    shapes: list[torch.Size] = []

    def flatten(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        shapes.append(inputs[0].shape[:-1])
        return (inputs[0].flatten(0, -2),)

    layer.register_forward_pre_hook(flatten, prepend=True)
    layer.register_forward_hook(lambda _, __, output: output.unflatten(0, shapes.pop()))
