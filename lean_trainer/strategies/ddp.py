"""A whole model on every rank, with gradients averaged once per `forward_backward`."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lean_trainer.runtime.private import remove_ddp_hooks
from lean_trainer.strategies.base import Strategy


class DDP(Strategy):
    """A whole copy of the model on every rank, with gradients averaged by DistributedDataParallel."""

    allows_4bit = allows_compile = keeps_weights = True
    mid_step = False  # a training pass has begun since the last step

    def __init__(self, *, device: str | torch.device | None = None, timeout: float | None = None) -> None:
        super().__init__(device=device, timeout=timeout)
        self.join()

    def wrap(self, objective: nn.Module) -> nn.Module:
        objective = super().wrap(objective)
        for tensor in (*objective.parameters(), *objective.buffers()):
            dist.broadcast(tensor.detach(), src=0)
        if not self.trainable():
            return objective
        # Ranks may take different branches, so DDP has to look for unused parameters. It warns if it finds none.
        objective.never_used = nn.Parameter(torch.zeros(1, device=self.device))
        return _data_parallel(objective)

    def forward(self, inputs: Sequence[Any], request: Any, *, last: bool) -> list[Any]:
        self.mid_step |= torch.is_grad_enabled()
        wait = not last and isinstance(self.module, DistributedDataParallel)
        with self.module.no_sync() if wait else nullcontext():  # type: ignore[operator]
            return super().forward(inputs, request, last=last)

    def gradient_norm(self) -> float:
        self.mid_step = False
        return super().gradient_norm()

    def discard_gradients(self) -> None:
        super().discard_gradients()
        if self.mid_step and isinstance(self.module, DistributedDataParallel):
            # The reducer remembers half-filled buckets and which parameters were used, so start a new one.
            remove_ddp_hooks(self.module)
            self.module = _data_parallel(self.module.module)
        self.mid_step = False


def _data_parallel(module: nn.Module) -> DistributedDataParallel:
    """Neither building it nor a forward pass communicates."""
    wrapped = DistributedDataParallel(module, init_sync=False, find_unused_parameters=True)
    wrapped.broadcast_buffers = False
    return wrapped
