"""FSDP2: weights, gradients and optimizer state sharded over the ranks, and with `cp` the tokens too."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lean_trainer.errors import UsageError
from lean_trainer.models.structure import find_blocks, takes_half_weights
from lean_trainer.runtime.private import reset_fsdp
from lean_trainer.strategies.base import Attend
from lean_trainer.strategies.dtensor import DTensorStrategy
from lean_trainer.strategies.ulysses import JoinTokens, ulysses


class FSDP2CP(DTensorStrategy):
    """`cp` ranks share each pack's tokens. `replicas` groups of ranks each hold one sharded copy (HSDP)."""

    def __init__(
        self, *, cp: int = 1, replicas: int = 1, device: str | torch.device | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(device=device, timeout=timeout)
        self.allows_compile = cp == 1
        self.join(cp, option="cp")
        self.context_parallel_size, self.context_parallel_rank = cp, dist.get_rank() % cp
        ranks = dist.get_world_size()
        if replicas < 1 or ranks % replicas:
            raise UsageError(f"replicas={replicas} doesn't divide the {ranks} rank(s). Start a multiple of it.")
        self.mesh = self._device_mesh(replicas)

    def _device_mesh(self, replicas: int) -> DeviceMesh:
        """Built from our own groups, because those of `init_device_mesh` would have torch's default timeout."""
        if replicas == 1:
            assert dist.group.WORLD is not None
            return DeviceMesh.from_group(dist.group.WORLD, self.device.type)
        grid = torch.arange(dist.get_world_size()).view(replicas, -1)
        groups = [dist.new_subgroups_by_enumeration(rows.tolist(), self.timeout)[0] for rows in (grid.T, grid)]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replica", "shard"))

    def wrap(self, objective: nn.Module) -> nn.Module:
        if scalars := [name for name, parameter in self.model.named_parameters() if parameter.ndim == 0]:
            raise UsageError(f"FSDP2 can't shard the scalar parameter '{scalars[0]}'. Give it shape (1,), or use DDP.")
        half = self.dtype if takes_half_weights(self.model) else None  # or else autocast alone serves it
        policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self.used: list[set[str]] = []  # for each backward pass of this step, the weights that got a gradient
        self.unsharded: list[nn.Parameter] = []  # what the model computes with. FSDP2 frees their storage after use.
        # Keyed by id: a reference to a parameter would keep its whole fp32 copy alive after it is sharded.
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for unit in (*find_blocks(self.model), objective):
            own = {path: names[id(p)] for path, p in unit.named_parameters() if not isinstance(p, DTensor)}
            self.place(unit)
            fully_shard(unit, mesh=self.mesh, mp_policy=policy)
            self._watch_use(unit, own)
        self.takes_branches = hasattr(objective, "set_reduce_scatter_unused_params")
        if self.takes_branches:
            objective.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        return objective

    def _watch_use(self, unit: nn.Module, names: dict[str, str]) -> None:
        """Record which weights get a gradient. The unsharded parameters exist only from the first forward pass on."""

        def attach(module: nn.Module, inputs: Any) -> None:
            for path, name in names.items():
                if (whole := module.get_parameter(path)).requires_grad:
                    whole.register_post_accumulate_grad_hook(lambda _, name=name: self.used[-1].add(name))
                    self.unsharded.append(whole)
            handle.remove()

        handle = unit.register_forward_pre_hook(attach)

    def forward(self, inputs: Sequence[Any], request: Any, *, last: bool) -> list[Any]:
        outputs = super().forward(inputs, request, last=last)
        if last and not torch.is_grad_enabled():  # only a backward pass frees the root's whole weights by itself
            assert isinstance(self.module, FSDPModule)
            self.module.reshard()
        return outputs

    def backward(self, loss: Tensor) -> None:
        self.used.append(set())
        super().backward(loss)

    def gradient_norm(self) -> float:
        if not self.takes_branches:  # older torch adds up each rank's gradients, whichever weights they belong to
            unused = [self.trained.keys() - names for names in self.used]
            if any(theirs != unused for theirs in self.ranks.collect(unused)):
                raise UsageError("The ranks used different weights, which FSDP2 needs torch 2.13 for. Or use DDP.")
        gradients = self.take_gradients(set().union(*self.used))
        self.used.clear()
        return self.global_norm(gradients)

    def discard_gradients(self) -> None:
        super().discard_gradients()
        for parameter in self.unsharded:
            parameter.grad = None
        self.used.clear()
        reset_fsdp(self.module)

    def split_tokens(self, tensor: Tensor) -> Tensor:
        return tensor.chunk(self.context_parallel_size)[self.context_parallel_rank]

    def join_tokens(self, tensor: Tensor) -> Tensor:
        return (
            tensor
            if self.ranks.model_parallel_group is None
            else JoinTokens.apply(tensor, self.ranks.model_parallel_group)
        )

    def wrap_attention(self, attend: Attend) -> Attend:
        return attend if self.ranks.model_parallel_group is None else ulysses(attend, self.ranks.model_parallel_group)
