"""The flags that say where the work runs."""

from dataclasses import dataclass
from typing import Literal

from lean_trainer.errors import UsageError
from lean_trainer.strategies import DDP, DP, FSDP2CP, TP, DeepSpeedZeRO, SingleDevice, Strategy
from lean_trainer.strategies.ranks import launched_ranks

OPTIONS = {
    "cp": ("fsdp2",),
    "tp": ("tp", "deepspeed"),
    "replicas": ("fsdp2", "dp"),
    "zero_stage": ("deepspeed",),
    "deepspeed_config": ("deepspeed",),
    "offload_optimizer": ("deepspeed",),
    "offload_param": ("deepspeed",),
}


@dataclass(kw_only=True)
class Layout:
    strategy: Literal["single", "ddp", "dp", "deepspeed", "fsdp2", "tp"] | None = None
    """Unset: single, which is one process on one device."""
    nproc: int | None = None
    """Start this many ranks on this machine, through torchrun."""
    max_restarts: int = 0
    """With --nproc: how often to start the ranks again, and so resume, after one is killed."""
    device: Literal["cpu", "cuda"] | None = None
    """Unset: a GPU, if there is one."""
    cp: int | None = None
    """fsdp2: ranks that share each sequence."""
    tp: int | None = None
    """tp and deepspeed: ranks that share each matrix."""
    replicas: int | None = None
    """fsdp2: sharded copies of the model (HSDP). dp: replicas."""
    zero_stage: Literal[0, 1, 2, 3] | None = None
    deepspeed_config: str | None = None
    """A DeepSpeed JSON file."""
    offload_optimizer: bool = False
    """deepspeed: keep the optimizer's state in CPU memory."""
    offload_param: bool = False
    """deepspeed, stage 3: keep the weights in CPU memory."""
    accelerate_config: str | None = None
    """An accelerate YAML file, which fills the flags that you leave unset: the strategy, the ranks, the precision."""

    def check(self) -> None:
        """Refuse what is wrong whatever the model, before any rank starts."""
        for option in ("nproc", "cp", "tp", "replicas"):
            if (value := getattr(self, option)) is not None and value < 1:
                raise UsageError(f"--{option} must be at least 1, not {value}.")
        ranks = max(self.nproc or 1, launched_ranks())
        if ranks > 1 and self.strategy in (None, "single", "dp"):
            raise UsageError(
                f"{ranks} ranks need a strategy for several ranks: --strategy ddp, deepspeed, fsdp2 or tp."
            )
        for option, strategies in OPTIONS.items():
            if getattr(self, option) is not getattr(Layout, option) and self.strategy not in strategies:
                raise UsageError(f"--{option.replace('_', '-')} goes with --strategy {' or '.join(strategies)}.")
        if self.deepspeed_config and (self.offload_optimizer or self.offload_param):
            raise UsageError(f"With a DeepSpeed file, offloading is set there: in {self.deepspeed_config}.")

    def build(self) -> Strategy:
        device = self.device
        match self.strategy:
            case "ddp":
                return DDP(device=device)
            case "dp" if self.replicas:
                on_gpus = SingleDevice(device=device).device.type == "cuda"
                return DP(devices=[f"cuda:{index}" if on_gpus else "cpu" for index in range(self.replicas)])
            case "dp":
                return DP(devices=["cpu"] if device == "cpu" else None)
            case "deepspeed":
                zero = {
                    part: {"device": "cpu"} for part in ("offload_optimizer", "offload_param") if getattr(self, part)
                }
                config = {"zero_optimization": {"stage": "auto", **zero}} if zero else self.deepspeed_config
                return DeepSpeedZeRO(stage=self.zero_stage, tp=self.tp, config=config, device=device)
            case "fsdp2":
                return FSDP2CP(cp=self.cp or 1, replicas=self.replicas or 1, device=device)
            case "tp":
                return TP(tp=self.tp, device=device)
        return SingleDevice(device=device)
