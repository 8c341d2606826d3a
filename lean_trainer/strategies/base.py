"""The contract that every strategy keeps, and its plain implementation: whole weights on one device."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.optim import Optimizer

from lean_trainer.errors import UsageError
from lean_trainer.models.quantized import four_bit_layers
from lean_trainer.models.structure import held_types, stored_tensors
from lean_trainer.runtime.private import multiply_all
from lean_trainer.runtime.ranks import Ranks, all_gather, pick_device, require_one_rank
from lean_trainer.strategies.optimizers import LossScale, OptimizerFactory, build_optimizer, parts_of

T = TypeVar("T")
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class StepResult:
    """What `Learner.step` returns: the gradient norm, and whether the update was applied."""

    grad_norm: float  # before clipping
    applied: bool
    rescaled: bool = False  # skipped for an fp16 overflow that a lower loss scale may cure


class Strategy:
    """Owns placing the model, sharing out rows, gathering results, the update, and consolidating state.

    Every method but `shard`, `fill` and `discard_gradients` is collective: all ranks call it, in the same order.
    A strategy for several ranks calls `join` in its `__init__`, and overrides `wrap`. One that shards weights also
    overrides `consolidate` and `share_of`. ddp.py is the shortest.
    """

    data_parallel_rank = 0
    data_parallel_size = 1
    context_parallel_rank = 0
    context_parallel_size = 1
    prepared = False
    # Whether to compile by default. A block must hold no collective, since each rank checks its compiler on its own.
    allows_compile = False
    allows_4bit = False
    keeps_weights = False  # whether whole fp32 weights stay in the modules, so that one cast per step is enough

    def __init__(self, *, device: str | torch.device | None = None, timeout: float | None = None) -> None:
        """`timeout` is how many seconds a rank waits for the others, in every group. The default is 30 minutes."""
        if timeout is not None and not 0 < timeout < math.inf:
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout}.")
        self.timeout = timedelta(seconds=timeout or 1800)
        self.ranks = Ranks(self.timeout)
        self.device = pick_device(device)
        self.devices = [self.device]  # `forward` runs one micro-batch on each

    def join(self, peers: int = 1, *, option: str = "peers") -> None:
        """Meet the other ranks. `peers` is the size of a model-parallel group, whose ranks work on the same rows.

        `option` is what error messages call that number.
        """
        self.ranks.join(self.device, peers, option)
        self.data_parallel_rank, self.data_parallel_size = self.ranks.rank // peers, self.ranks.size // peers

    @property
    def is_main(self) -> bool:
        return self.ranks.is_main

    # Preparing

    def fill(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the settings, named as in `TrainConfig`, with unset (None) ones taken from the engine's own file."""
        return settings

    def prepare(
        self, objective: nn.Module, *, optimizer: OptimizerFactory | None, dtype: torch.dtype, max_grad_norm: float
    ) -> None:
        """Place, wrap or shard `objective.model`, and only then build the optimizer. `dtype` is the compute type."""
        self.describe(objective, dtype, max_grad_norm)
        self.module = self.wrap(objective)
        self.trained = self.trainable()
        self.optimizer = build_optimizer(optimizer, self.trained, self.update) if optimizer else None
        self.loss_scale = LossScale() if dtype == torch.float16 else None

    def describe(self, objective: nn.Module, dtype: torch.dtype, max_grad_norm: float) -> None:
        """Note what is being prepared, while its tensors still have their whole shapes."""
        self.prepared, self.dtype, self.max_grad_norm = True, dtype, max_grad_norm
        self.model = objective.get_submodule("model")
        if four_bit_layers(self.model):
            self.require_4bit()
        types, tensors = held_types(self.model, dtype), stored_tensors(self.model)
        self.weight_specs = {
            name: torch.empty(t.shape, dtype=types[name], device="meta") for name, t in tensors.items()
        }
        # By id, since a reference to a parameter would keep its whole copy alive after it is sharded.
        self._half = {id(t): types[name] for name, t in tensors.items() if types[name].itemsize == 2}

    def require_4bit(self) -> None:
        if not self.allows_4bit:
            raise UsageError(f"{type(self).__name__} can't shard or copy 4-bit weights. Use one device, or DDP.")

    def held_type(self, tensor: Tensor) -> torch.dtype:
        """The type to keep one of the model's tensors in: for floats fp32, unless it is a frozen 16-bit weight."""
        return self._half.get(id(tensor), torch.float32 if tensor.is_floating_point() else tensor.dtype)

    def wrap(self, objective: nn.Module) -> nn.Module:
        """Return the module to call, with its weights on this rank's device."""
        for tensor in (*objective.parameters(), *objective.buffers()):
            tensor.data = tensor.data.to(self.device, self.held_type(tensor))
        return objective

    def trainable(self) -> dict[str, nn.Parameter]:
        """What this rank's optimizer updates, under the model's own names."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    # Rows and values

    def shard(self, items: Sequence[T]) -> list[T]:
        """This data-parallel rank's contiguous share. The first ranks take the remainder."""
        each, extra = divmod(len(items), self.data_parallel_size)
        start = self.data_parallel_rank * each + min(self.data_parallel_rank, extra)
        return [items[index] for index in range(start, start + each + (self.data_parallel_rank < extra))]

    def gather(self, results: Sequence[T]) -> list[T]:
        """The inverse of `shard`: every data-parallel rank's results, once each and in order."""
        self.ranks.agree()
        if self.data_parallel_size == 1:
            return list(results)
        return list(chain.from_iterable(all_gather(list(results), self.ranks.data_parallel_group)))

    def reduce(self, values: Sequence[float], op: Literal["sum", "max"] = "sum") -> list[float]:
        """Each value's sum or maximum over the data-parallel ranks."""
        table = torch.tensor(self.gather([[float(value) for value in values]]), dtype=torch.float64)
        return {"sum": table.sum, "max": table.amax}[op](0).tolist()  # type: ignore[operator]

    def broadcast(self, compute: Callable[[], T]) -> T:
        """Call `compute` on the first of the ranks that work on the same rows, and return its value on all of them."""
        with self.ranks.failing_together():
            box: list[Any] = [compute() if self.ranks.is_group_leader else None]
        if self.ranks.model_parallel_group is not None:
            dist.broadcast_object_list(box, group=self.ranks.model_parallel_group, group_src=0)
        return box[0]

    # Context parallelism

    def split_tokens(self, tensor: Tensor) -> Tensor:
        """This rank's part of dimension 0, whose length is a multiple of `context_parallel_size`."""
        return tensor

    def join_tokens(self, tensor: Tensor) -> Tensor:
        """The differentiable inverse of `split_tokens`."""
        return tensor

    def wrap_attention(self, attend: Attend) -> Attend:
        """Make `attend(query, key, value, options)`, which needs the whole pack, work on split tokens."""
        return attend

    # Computing

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def forward(self, inputs: Sequence[Any], request: Any, *, last: bool) -> list[Any]:
        """Run one micro-batch per device. `last` marks the call's final round, where gradients may be synced."""
        with self.autocast():
            return [self.module(send_to_device(each, self.device, non_blocking=True), request) for each in inputs]

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this rank's part of the global loss."""
        # Engines average gradients over the ranks, and the global loss is the sum of its parts.
        scale = self.data_parallel_size * self.context_parallel_size * (self.loss_scale.value if self.loss_scale else 1)
        (loss * scale).backward()

    def gradient_norm(self) -> float:
        """Finish reducing the gradients of `self.trained`, and return their global norm."""
        return nn.utils.get_total_norm([p.grad for p in self.trained.values() if p.grad is not None]).item()

    def step(self, rescale: float = 1.0) -> StepResult:
        """Multiply the gradients by `rescale`, clip them, update unless they aren't finite, and clear them."""
        assert self.optimizer is not None
        before = self.loss_scale
        rescale /= before.value if before else 1
        norm = self.gradient_norm() * rescale
        finite = math.isfinite(norm)
        if finite:
            if self.max_grad_norm:
                rescale *= min(1.0, self.max_grad_norm / (norm + 1e-6))
            if rescale != 1:
                multiply_all([p.grad for p in self.trained.values() if p.grad is not None], rescale)
            self.update(self.optimizer)
        self.discard_gradients()
        if before is None or math.isnan(rescale):  # NaN means the loss wasn't finite: keep the loss scale
            return StepResult(norm, finite)
        self.loss_scale = before.after(finite=finite)
        return StepResult(norm, finite, rescaled=self.loss_scale.value < before.value)

    def update(self, optimizer: Optimizer) -> None:
        """Apply the gradients, which are reduced and clipped. Several optimizers each come through here in turn."""
        optimizer.step()

    def discard_gradients(self) -> None:
        """Forget the gradients since the last step, also those of a pass that raised. This is no collective."""
        for parameter in self.trained.values():
            parameter.grad = None

    # State

    def consolidate(self, name: str, share: Tensor) -> Tensor:
        """The whole of a tensor that is laid out like weight `name`, from this rank's share of it."""
        return share

    def share_of(self, name: str, whole: Tensor) -> Tensor:
        """The inverse of `consolidate`."""
        return whole

    def local_weight(self, name: str) -> Tensor:
        owner, _, attribute = name.rpartition(".")
        return getattr(self.model.get_submodule(owner), attribute).detach()

    def weight(self, name: str) -> Tensor:
        """One whole master weight or persistent buffer. It may share memory with the model."""
        return self.consolidate(name, self.local_weight(name))

    def save(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time, named `model/<name>` and `optimizer/<name>/<key>`."""
        for name in self.weight_specs:
            yield f"model/{name}", self.weight(name)
        for name, parameter in self.trained.items():
            for key, value in sorted(self.optimizer.state.get(parameter, {}).items()) if self.optimizer else ():
                if isinstance(value, Tensor):
                    yield f"optimizer/{name}/{key}", self.consolidate(name, value) if value.ndim else value
                elif isinstance(value, int | float):
                    yield f"number/{name}/{key}", torch.tensor(value, dtype=type(value))  # type: ignore[arg-type]
                elif value is not None:
                    raise UsageError(f"The optimizer's '{key}' is a {type(value).__name__}: only tensors can be saved.")

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Take this rank's share of what any strategy's `save` gave. `tensors` reads each one when asked."""
        for name in self.weight_specs:
            self.local_weight(name).copy_(self.share_of(name, tensors[f"model/{name}"]))
        if self.optimizer is None:
            return
        position = {p: i for i, p in enumerate(p for group in self.optimizer.param_groups for p in group["params"])}
        for each in (self.optimizer, *parts_of(self.optimizer)):
            each.state.clear()  # first, so that the old and the new state are never in memory together
        state: dict[int, dict[str, Any]] = {}
        for path in tensors:
            kind, _, rest = path.partition("/")
            name, _, key = rest.rpartition("/")
            if kind != "model" and (parameter := self.trained.get(name)) in position:
                value = tensors[path]
                if value.ndim:
                    value = self.share_of(name, value).to(self.trained[name].device, copy=True).contiguous()
                else:  # a step count, say, which stays on the host
                    value = value.clone()
                state.setdefault(position[parameter], {})[key] = value.item() if kind == "number" else value
        self.optimizer.load_state_dict({"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})


class SingleDevice(Strategy):
    """One process on one device, which by default is a GPU if there is one."""

    allows_4bit = allows_compile = keeps_weights = True

    def __init__(self, *, device: str | torch.device | None = None) -> None:
        require_one_rank("SingleDevice")
        super().__init__(device=device)
