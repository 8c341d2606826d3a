"""One process, one device."""

import torch

from lean_trainer.runtime.ranks import require_one_rank
from lean_trainer.strategies.base import Strategy


class SingleDevice(Strategy):
    allows_4bit = allows_compile = keeps_weights = True

    def __init__(self, *, device: str | torch.device | None = None) -> None:
        require_one_rank("SingleDevice")
        super().__init__(device=device)
