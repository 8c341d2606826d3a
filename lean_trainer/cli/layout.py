"""The flags that say where the work runs."""

import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from lean_trainer.errors import UsageError
from lean_trainer.runtime.ranks import launched_ranks, require_no_copies
from lean_trainer.strategies import DDP, DP, FSDP2CP, TP, DeepSpeedZeRO, SingleDevice, Strategy

# The strategies that each flag goes with.
OPTIONS = {
    "timeout": ("ddp", "deepspeed", "fsdp2", "tp"),
    "cp": ("fsdp2",),
    "tp": ("tp", "deepspeed"),
    "replicas": ("fsdp2", "dp"),
    "zero_stage": ("deepspeed",),
    "deepspeed_config": ("deepspeed",),
    "offload_optimizer": ("deepspeed",),
    "offload_param": ("deepspeed",),
}
MAX_TIMEOUT = 365 * 24 * 3600


@dataclass(kw_only=True)
class Layout:
    strategy: Literal["single", "ddp", "dp", "deepspeed", "fsdp2", "tp"] | None = None
    """Unset: single, which is one process on one device."""
    nproc: int | None = None
    """Start this many ranks on this machine. With --dry-run: plan for this many in all."""
    max_restarts: int = 0
    """With --nproc: how often to start the ranks again, and so resume, after one is killed."""
    timeout: float | None = None
    """Seconds that a rank waits for the others, as during a download or a slow reward. Unset: 1800."""
    device: Annotated[str | None, tyro.conf.arg(metavar="{cpu,cuda}")] = None
    """Unset: a GPU, if there is one. With --dry-run, cuda needs no GPU."""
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

    @property
    def ranks(self) -> int:
        return max(self.nproc or 1, launched_ranks())

    def starts_ranks(self, config: Any) -> bool:
        """Whether this process is only the launcher, and the recipe runs in the ranks that it starts."""
        return bool(self.nproc) and "RANK" not in os.environ and not getattr(config, "dry_run", False)

    def deepspeed_source(self) -> str | dict[str, Any] | None:
        """The DeepSpeed file, or else the config that the offload flags stand for."""
        zero = {part: {"device": "cpu"} for part in ("offload_optimizer", "offload_param") if getattr(self, part)}
        return {"zero_optimization": {"stage": "auto", **zero}} if zero else self.deepspeed_config

    def check(self) -> None:
        """Refuse what is wrong whatever the model, before any rank starts."""
        self._check_values()
        self._check_launcher()
        self._check_combination()

    def _check_values(self) -> None:
        for option, least in {"nproc": 1, "cp": 1, "tp": 1, "replicas": 1, "max_restarts": 0}.items():
            if (value := getattr(self, option)) is not None and value < least:
                raise UsageError(f"{_flag(option)} must be at least {least}, not {value}.")
        if self.timeout is not None and not 1 <= self.timeout <= MAX_TIMEOUT:
            raise UsageError(f"--timeout must be from 1 to {MAX_TIMEOUT} seconds, not {self.timeout}.")
        if self.device not in (None, "cpu", "cuda"):
            hint = "Apple's MPS isn't supported" if self.device == "mps" else "CUDA_VISIBLE_DEVICES picks the GPUs"
            raise UsageError(f"--device must be cpu or cuda, not {self.device!r}. {hint}.")

    def _check_launcher(self) -> None:
        require_no_copies()
        started = (str(launched_ranks()), os.environ.get("LOCAL_WORLD_SIZE"))
        if self.nproc and "RANK" in os.environ and str(self.nproc) not in started:
            raise UsageError(
                f"--nproc {self.nproc} can't start ranks: RANK is set, so a launcher has started "
                f"{launched_ranks()} already. Drop --nproc, or unset RANK."
            )

    def _check_combination(self) -> None:
        ranks = self.ranks
        if ranks > 1 and self.strategy in (None, "single", "dp"):
            raise UsageError(
                f"{ranks} ranks need a strategy for several ranks: --strategy ddp, deepspeed, fsdp2 or tp."
            )
        for option, strategies in OPTIONS.items():
            if getattr(self, option) is not getattr(Layout, option) and self.strategy not in strategies:
                raise UsageError(f"{_flag(option)} goes with --strategy {' or '.join(strategies)}.")
        for option in ("cp", "tp", "replicas"):
            if (size := getattr(self, option)) and ranks % size and self.strategy != "dp":
                raise UsageError(f"--{option} {size} doesn't divide the {ranks} rank(s). Start a multiple of {size}.")
        if self.max_restarts and not self.nproc:
            raise UsageError("--max-restarts goes with --nproc. Under torchrun, give the flag to torchrun.")
        if self.deepspeed_config and (self.offload_optimizer or self.offload_param):
            raise UsageError(f"With a DeepSpeed file, offloading is set there: in {self.deepspeed_config}.")
        if self.offload_optimizer and self.zero_stage == 0:
            raise UsageError("--offload-optimizer needs --zero-stage 1, 2 or 3.")
        if self.offload_param and self.zero_stage != 3:
            raise UsageError("--offload-param needs --zero-stage 3.")
        if (self.tp or 1) > 1 and self.zero_stage == 3:
            raise UsageError("--tp goes with --zero-stage 0, 1 or 2.")

    def build(self) -> Strategy:
        device, timeout = self.device, self.timeout
        match self.strategy:
            case "ddp":
                return DDP(device=device, timeout=timeout)
            case "dp" if self.replicas:
                on_gpus = SingleDevice(device=device).device.type == "cuda"
                return DP(devices=[f"cuda:{index}" if on_gpus else "cpu" for index in range(self.replicas)])
            case "dp":
                return DP(devices=["cpu"] if device == "cpu" else None)
            case "deepspeed":
                config = self.deepspeed_source()
                return DeepSpeedZeRO(stage=self.zero_stage, tp=self.tp, config=config, device=device, timeout=timeout)
            case "fsdp2":
                return FSDP2CP(cp=self.cp or 1, replicas=self.replicas or 1, device=device, timeout=timeout)
            case "tp":
                return TP(tp=self.tp, device=device, timeout=timeout)
        return SingleDevice(device=device)


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
