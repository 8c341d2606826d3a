"""What FSDP2 and TP have in common: weights that are DTensors."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from lean_trainer.strategies.base import OptimizerFactory, Strategy
from lean_trainer.strategies.elementwise import require_elementwise


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class DTensorStrategy(Strategy):
    """The optimizer gets plain tensors that share memory with the local shards, so fused kernels work as they are."""

    def prepare(
        self, objective: nn.Module, *, optimizer: OptimizerFactory | None, dtype: torch.dtype, max_grad_norm: float
    ) -> None:
        super().prepare(objective, optimizer=optimizer, dtype=dtype, max_grad_norm=max_grad_norm)
        if self.optimizer is not None:
            require_elementwise(self.optimizer, type(self).__name__)

    def place(self, module: nn.Module) -> None:
        """Give what isn't sharded yet the main rank's values, in fp32, on the device. Called one block at a time."""
        for tensor in (*module.parameters(), *module.buffers()):
            if not isinstance(tensor, DTensor):
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                tensor.data = tensor.data.to(self.device, dtype, memory_format=torch.contiguous_format, copy=True)
                dist.broadcast(tensor.data, src=0)

    def trainable(self) -> dict[str, nn.Parameter]:
        self.parameters = dict(self.model.named_parameters())
        return {name: nn.Parameter(self.local_weight(name)) for name in super().trainable()}

    def take_gradients(self, used_here: set[str]) -> dict[str, Tensor]:
        """Hand the local gradients to the optimizer's tensors. A weight that no rank used gets none, as in PyTorch."""
        used = torch.tensor([name in used_here for name in self.trained], dtype=torch.float32, device=self.device)
        dist.all_reduce(used)
        gradients = {}
        for (name, shard), users in zip(self.trained.items(), used.tolist(), strict=True):
            gradient, self.parameters[name].grad = self.parameters[name].grad, None
            if users:
                shard.grad = torch.zeros_like(shard) if gradient is None else local(gradient).contiguous()
                gradients[name] = shard.grad
        return gradients

    def global_norm(self, gradients: dict[str, Tensor]) -> float:
        """Each rank adds its squares, divided by the number of ranks that hold those same elements."""
        total = torch.zeros((), device=self.device)
        for copies in {self._copies(name) for name in gradients}:
            alike = [g for name, g in gradients.items() if self._copies(name) == copies and g.numel()]
            total += nn.utils.get_total_norm(alike).to(self.device) ** 2 / copies
        dist.all_reduce(total)
        return total.sqrt().item()

    def _cuts(self, name: str) -> list[tuple[int, dist.ProcessGroup]]:
        """The dimension along which a weight is cut and the ranks that hold its pieces, or nothing if it is whole."""
        weight = self.parameters.get(name)
        if not isinstance(weight, DTensor):
            return []
        return [
            (p.dim, weight.device_mesh.get_group(i)) for i, p in enumerate(weight.placements) if isinstance(p, Shard)
        ]

    def _copies(self, name: str) -> int:
        return dist.get_world_size() // next((group.size() for _, group in self._cuts(name)), 1)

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
