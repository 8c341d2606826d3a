"""What the strategies that cut weights over ranks share, and the base of those whose weights are DTensors."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Muon, Optimizer

from lean_trainer.errors import UsageError
from lean_trainer.models.structure import is_peft, is_transformers
from lean_trainer.strategies.base import Strategy
from lean_trainer.strategies.optimizers import OptimizerFactory, require_elementwise


def tensor_parallel_plan(model: Any, tp: int) -> dict[str, str]:
    """The model's own plan, from patterns of module names to styles."""
    way_out = "Use FSDP2CP, or ZeRO with no tp."
    if is_peft(model):
        raise UsageError(f"Tensor parallelism can't cut LoRA layers. {way_out}")
    config = model.config.get_text_config() if is_transformers(model) else None
    if not (plan := getattr(config, "base_model_tp_plan", None)):
        title = type(model).__name__
        raise UsageError(f"Tensor parallelism needs the config's base_model_tp_plan, and {title} has none. {way_out}")
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if isinstance(count := getattr(config, key, None), int) and count % tp:
            raise UsageError(f"tp={tp} doesn't divide the model's {key} ({count}). Change tp, or drop it.")
    return plan


def drops_layers(model: nn.Module) -> bool:
    """Whether the model skips blocks at random in training."""
    owners = (owner for module in model.modules() for owner in (module, getattr(module, "config", None)))
    return any(getattr(owner, "layerdrop", 0) for owner in owners)


def from_main(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The main rank's values of a tensor, as a copy on `device`. Floats default to fp32."""
    dtype = dtype or (torch.float32 if tensor.is_floating_point() else tensor.dtype)
    tensor = tensor.detach().to(device, dtype, memory_format=torch.contiguous_format, copy=True)
    dist.broadcast(tensor, src=0)
    return tensor


def used_anywhere(names: Collection[str], used_here: Collection[str], device: torch.device) -> list[str]:
    """The weights that got a gradient on any rank. The others must get none, as in one process."""
    users = torch.tensor([name in used_here for name in names], dtype=torch.float32, device=device)
    dist.all_reduce(users)
    return [name for name, count in zip(names, users.tolist(), strict=True) if count]


def global_norm(gradients: Mapping[str, Tensor], copies: Mapping[str, int], device: torch.device) -> float:
    """Each rank adds its squares, divided by `copies`, the number of ranks that hold those same elements."""
    total = torch.zeros((), device=device)
    for count in sorted(set(copies.values())):
        alike = [gradient for name, gradient in gradients.items() if copies[name] == count and gradient.numel()]
        total += nn.utils.get_total_norm(alike).to(device) ** 2 / count
    dist.all_reduce(total)
    return total.sqrt().item()


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class DTensorStrategy(Strategy):
    """The optimizer gets plain tensors that share memory with the local shards, so fused kernels work as they are."""

    def prepare(
        self, objective: nn.Module, *, optimizer: OptimizerFactory | None, dtype: torch.dtype, max_grad_norm: float
    ) -> None:
        super().prepare(objective, optimizer=optimizer, dtype=dtype, max_grad_norm=max_grad_norm)
        if self.optimizer is not None:
            require_elementwise(self.optimizer, type(self).__name__, gathers_for_muon=True)

    def place(self, module: nn.Module) -> None:
        """Give what isn't sharded yet the main rank's values, on the device. Called one block at a time."""
        for tensor in (*module.parameters(), *module.buffers()):
            if not isinstance(tensor, DTensor):
                tensor.data = from_main(tensor, self.device, self.held_type(tensor))

    def trainable(self) -> dict[str, nn.Parameter]:
        self.parameters = dict(self.model.named_parameters())
        return {name: nn.Parameter(self.local_weight(name)) for name in super().trainable()}

    def take_gradients(self, used_here: set[str]) -> dict[str, Tensor]:
        """Hand the local gradients to the optimizer's tensors."""
        gradients = {}
        for name in used_anywhere(self.trained, used_here, self.device):
            gradient, shard = self.parameters[name].grad, self.trained[name]
            gradients[name] = shard.grad = torch.zeros_like(shard) if gradient is None else local(gradient).contiguous()
        for parameter in self.parameters.values():
            parameter.grad = None
        return gradients

    def update(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Muon):
            return super().update(optimizer)
        # Muon needs whole matrices, but treats each alone. So only one at a time is gathered, and has a gradient.
        own = {shard for group in optimizer.param_groups for shard in group["params"]}
        gradients = {name: p.grad for name, p in self.trained.items() if p in own and p.grad is not None}
        optimizer.zero_grad()
        for name, gradient in gradients.items():
            self._update_whole(optimizer, name, gradient)

    def _update_whole(self, optimizer: Optimizer, name: str, gradient: Tensor) -> None:
        parameter = self.trained[name]
        shard, state = parameter.data, optimizer.state[parameter]
        state.update({key: self.consolidate(name, value) for key, value in state.items()})
        parameter.data = self.consolidate(name, shard)
        parameter.grad = self.consolidate(name, gradient)
        optimizer.step()
        parameter.grad = None
        parameter.data = shard.copy_(self.share_of(name, parameter.data))
        for key, value in state.items():
            state[key] = self.share_of(name, value).clone(memory_format=torch.contiguous_format)

    def discard_gradients(self) -> None:
        super().discard_gradients()
        for parameter in self.parameters.values():
            parameter.grad = None

    def global_norm(self, gradients: dict[str, Tensor]) -> float:
        copies = dict.fromkeys(gradients, self.ranks.size)
        for name in gradients:
            for _, group in self._cuts(name):
                copies[name] //= group.size()
        return global_norm(gradients, copies, self.device)

    def _cuts(self, name: str) -> Iterator[tuple[int, dist.ProcessGroup]]:
        """The dimension along which a weight is cut and the ranks that hold its pieces, or nothing if it is whole."""
        if isinstance(weight := self.parameters.get(name), DTensor):
            for axis, placement in enumerate(weight.placements):
                if isinstance(placement, Shard):
                    yield placement.dim, weight.device_mesh.get_group(axis)

    def local_weight(self, name: str) -> Tensor:
        return local(self.parameters[name].detach()) if name in self.parameters else super().local_weight(name)

    def consolidate(self, name: str, share: Tensor) -> Tensor:
        like = self.parameters.get(name)
        if not isinstance(like, DTensor):
            return share
        spread = DTensor.from_local(share, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        return spread.full_tensor()

    def share_of(self, name: str, whole: Tensor) -> Tensor:
        for dim, group in self._cuts(name):
            pieces = whole.chunk(group.size(), dim)
            whole = pieces[group.rank()] if group.rank() < len(pieces) else whole.narrow(dim, 0, 0)
        return whole
