"""A whole model on every rank, with gradients averaged once per `forward_backward`."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lean_trainer.strategies.base import Strategy


class DDP(Strategy):
    def __init__(self, *, device: str | torch.device | None = None) -> None:
        super().__init__(device=device)
        self.join()

    def wrap(self, objective: nn.Module) -> nn.Module:
        objective = super().wrap(objective)
        for tensor in (*objective.parameters(), *objective.buffers()):
            dist.broadcast(tensor.detach(), src=0)
        if not self.trainable():
            return objective
        # Ranks may take different branches. Buffers stay per rank, so that a forward pass is no collective.
        return DistributedDataParallel(objective, init_sync=False, broadcast_buffers=False, find_unused_parameters=True)

    def forward(self, inputs: Sequence[Any], request: Any, *, last: bool) -> list[Any]:
        wait = not last and isinstance(self.module, DistributedDataParallel)
        with self.module.no_sync() if wait else nullcontext(), warnings.catch_warnings():  # type: ignore[operator]
            warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
            return super().forward(inputs, request, last=last)
