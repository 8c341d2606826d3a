"""FSDP2: weights, gradients and optimizer state sharded over the ranks, and with `cp` the tokens too."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from lean_trainer.errors import UsageError
from lean_trainer.models.structure import find_blocks, takes_half_weights
from lean_trainer.runtime.private import reset_fsdp
from lean_trainer.strategies.base import Attend
from lean_trainer.strategies.shards import DTensorStrategy, drops_layers


class FSDP2CP(DTensorStrategy):
    """FSDP2. `cp` ranks share each pack's tokens, and `replicas` groups of ranks each hold one sharded copy (HSDP)."""

    def __init__(
        self, *, cp: int = 1, replicas: int = 1, device: str | torch.device | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(device=device, timeout=timeout)
        self.allows_compile = cp == 1
        self.join(cp, option="cp")
        self.context_parallel_size, self.context_parallel_rank = cp, self.ranks.rank % cp
        if replicas < 1 or self.ranks.size % replicas:
            raise UsageError(
                f"replicas={replicas} doesn't divide the {self.ranks.size} rank(s). Start a multiple of it."
            )
        self.mesh = self._device_mesh(replicas)

    def _device_mesh(self, replicas: int) -> DeviceMesh:
        """Built from our own groups, because those of `init_device_mesh` would have torch's default timeout."""
        if replicas == 1:
            assert dist.group.WORLD is not None
            return DeviceMesh.from_group(dist.group.WORLD, self.device.type)
        grid = torch.arange(self.ranks.size).view(replicas, -1)
        groups = self.ranks.grid_groups(self.ranks.size // replicas)
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replica", "shard"))

    def wrap(self, objective: nn.Module) -> nn.Module:
        if scalars := [name for name, parameter in self.model.named_parameters() if parameter.ndim == 0]:
            raise UsageError(f"FSDP2 can't shard the scalar parameter '{scalars[0]}'. Give it shape (1,), or use DDP.")
        self.skips_blocks = self.ranks.size > 1 and drops_layers(self.model)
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
        if self.skips_blocks and self.model.training:  # the ranks would gather shards of different blocks together
            raise UsageError("FSDP2 needs every rank to run every block. Set the model's layerdrop to 0, or use DDP.")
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
        group = self.ranks.model_parallel_group
        return tensor if group is None else _JoinTokens.apply(tensor, group)

    def wrap_attention(self, attend: Attend) -> Attend:
        group = self.ranks.model_parallel_group
        return attend if group is None else _ulysses(attend, group)


class _AllToAll(torch.autograd.Function):
    """Sends piece i of dimension 0 to rank i. The exchange is its own transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        tensor = tensor.contiguous()
        received = torch.empty_like(tensor)
        dist.all_to_all_single(received, tensor, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _JoinTokens(torch.autograd.Function):
    """Concatenates the ranks' tensors. Each rank computes the same loss from them, and follows its own part back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.start, ctx.length = group.rank() * len(tensor), len(tensor)
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in range(group.size())]
        dist.all_gather(parts, tensor, group=group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.narrow(0, ctx.start, ctx.length), None


def _ulysses(attend: Attend, group: dist.ProcessGroup) -> Attend:
    """Each rank trades its part of the tokens for a part of the heads. Inputs and output are [tokens, heads, dim]."""
    ranks = group.size()

    def trade(tensor: Tensor) -> Tensor:
        return _AllToAll.apply(tensor.unflatten(1, (ranks, -1)).transpose(0, 1), group).flatten(0, 1)

    def attend_across_ranks(query: Tensor, key: Tensor, value: Tensor, options: Any) -> Tensor:
        heads, key_heads = query.shape[1], key.shape[1]
        spare = -heads % ranks
        # Each rank needs the keys of its query heads. Zero heads even out the count, and are dropped afterwards.
        fewest = next(count for count in range(1, ranks + 1) if count * key_heads % ranks == 0)
        repeats = heads // key_heads if spare else fewest
        key, value = (t.repeat_interleave(repeats, 1) if repeats > 1 else t for t in (key, value))
        output = attend(*(trade(pad(t, (0, 0, 0, spare))) for t in (query, key, value)), options)
        return _AllToAll.apply(output.unflatten(0, (ranks, -1)), group).transpose(0, 1).flatten(1, 2)[:, :heads]

    return attend_across_ranks
