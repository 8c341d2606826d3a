"""Where the work runs. Other code reaches the ranks only through a strategy and its `ranks`."""

from lean_trainer.strategies.base import SingleDevice, StepResult, Strategy
from lean_trainer.strategies.ddp import DDP
from lean_trainer.strategies.deepspeed import DeepSpeedZeRO
from lean_trainer.strategies.dp import DP
from lean_trainer.strategies.fsdp2_cp import FSDP2CP
from lean_trainer.strategies.tp import TP

__all__ = ["DDP", "DP", "FSDP2CP", "TP", "DeepSpeedZeRO", "SingleDevice", "StepResult", "Strategy"]
