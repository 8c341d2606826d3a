"""The flags that say where the work runs, as typed or as read from an accelerate YAML file."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml

from lean_trainer.cli.flags import spelled
from lean_trainer.errors import UsageError, printable
from lean_trainer.runtime.process import require_no_copies

if TYPE_CHECKING:
    from lean_trainer.strategies import Strategy

logger = logging.getLogger("lean_trainer")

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

# In an accelerate file:
DISTRIBUTED_TYPES = {"no": "single", "multi_gpu": "ddp", "multi_cpu": "ddp", "fsdp": "fsdp2", "deepspeed": "deepspeed"}
UNSET = ("", "null", "~", "auto", "none")
# Values that ask for what the library does anyway, so they need no warning. For other keys, those are "false" and "no".
HARMLESS_VALUES = {
    "compute_environment": ["local_machine"],
    "machine_rank": ["0"],
    "main_training_function": ["main"],
    "rdzv_backend": ["static", "c10d"],
    "same_network": ["true"],
    "deepspeed_multinode_launcher": ["standard"],
    "zero3_init_flag": ["true", "false"],
    "gradient_accumulation_steps": ["1"],
    "fsdp_version": ["2"],
    "fsdp_auto_wrap_policy": ["transformer_based_wrap"],
    "fsdp_reshard_after_forward": ["true", "full_shard"],
    "fsdp_state_dict_type": ["full_state_dict"],
    "fsdp_cpu_ram_efficient_loading": ["true"],
}


@dataclass(kw_only=True)
class Layout:
    strategy: Literal["single", "ddp", "dp", "deepspeed", "fsdp2", "tp"] | None = None
    """How the ranks share the work. Unset: single, which is one process on one device."""
    nproc: int | None = None
    """Start this many ranks on this machine. With --dry-run: plan for this many in all."""
    max_restarts: int = 0
    """With --nproc: how often to start the ranks again, and so resume, after one is killed."""
    timeout: float | None = None
    """Seconds that a rank waits for the others, as during a download or a slow reward. Unset: 1800."""
    device: str | None = None
    """cpu or cuda. Unset: a GPU, if there is one. With --dry-run, cuda needs no GPU."""
    cp: int | None = None
    """fsdp2: ranks that share each sequence."""
    tp: int | None = None
    """tp and deepspeed: ranks that share each matrix."""
    replicas: int | None = None
    """fsdp2: sharded copies of the model (HSDP). dp: replicas."""
    zero_stage: Literal[0, 1, 2, 3] | None = None
    """deepspeed: what is sharded. 1: the optimizer. 2: also the gradients. 3: also the weights."""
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
        return max(self.nproc or 1, _launched_ranks())

    def deepspeed_source(self) -> str | dict[str, Any] | None:
        """The DeepSpeed file, or else the config that the offload flags stand for."""
        zero = {part: {"device": "cpu"} for part in ("offload_optimizer", "offload_param") if getattr(self, part)}
        return {"zero_optimization": {"stage": "auto", **zero}} if zero else self.deepspeed_config

    def check(self) -> None:
        """Refuse what is wrong whatever the model, before any rank starts."""
        for option, least in {"nproc": 1, "cp": 1, "tp": 1, "replicas": 1, "max_restarts": 0}.items():
            if (value := getattr(self, option)) is not None and value < least:
                raise UsageError(f"{spelled(option)} must be at least {least}, not {value}.")
        if self.timeout is not None and not 1 <= self.timeout <= MAX_TIMEOUT:
            raise UsageError(f"--timeout must be from 1 to {MAX_TIMEOUT} seconds, not {self.timeout}.")
        if self.device not in (None, "cpu", "cuda"):
            hint = "Apple's MPS isn't supported" if self.device == "mps" else "CUDA_VISIBLE_DEVICES picks the GPUs"
            raise UsageError(f"--device must be cpu or cuda, not {self.device!r}. {hint}.")

        require_no_copies()
        started = (str(_launched_ranks()), os.environ.get("LOCAL_WORLD_SIZE"))
        if self.nproc and "RANK" in os.environ and str(self.nproc) not in started:
            raise UsageError(
                f"--nproc {self.nproc} can't start ranks: RANK is set, so a launcher has started "
                f"{_launched_ranks()} already. Drop --nproc, or unset RANK."
            )
        self._check_combination()

    def _check_combination(self) -> None:
        ranks = self.ranks
        if ranks > 1 and self.strategy in (None, "single", "dp"):
            raise UsageError(
                f"{ranks} ranks need a strategy for several ranks: --strategy ddp, deepspeed, fsdp2 or tp."
            )
        for option, strategies in OPTIONS.items():
            if getattr(self, option) is not getattr(Layout, option) and self.strategy not in strategies:
                raise UsageError(f"{spelled(option)} goes with --strategy {' or '.join(strategies)}.")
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

    def build(self) -> "Strategy":
        from lean_trainer.strategies import DDP, DP, FSDP2CP, TP, DeepSpeedZeRO, SingleDevice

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


def _launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


class _AccelerateFile:
    """The file's keys, with its sections flattened. Reading a key removes it, so those left over have no effect."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:  # read every value as text, or `distributed_type: NO` would be a boolean
            top = yaml.load(Path(path).read_text(encoding="utf-8-sig"), yaml.BaseLoader)
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UsageError(f"Can't read the accelerate config {path}: {' '.join(str(error).split())}") from None
        top = top if isinstance(top, dict) else {}
        sections = [value if isinstance(value, dict) else {key: value} for key, value in top.items()]
        pairs = [(key, str(value or "").strip()) for section in sections for key, value in section.items()]
        self.left = {key: value for key, value in pairs if value.lower() not in UNSET}
        if "distributed_type" not in self.left:
            raise UsageError(f"{path} is not an accelerate config: it has no distributed_type.")

    def take(self, key: str, kind: Any) -> Any:
        """`kind` is a type, or a dict from each allowed value to its meaning."""
        if (text := self.left.pop(key, None)) is None:
            return None
        try:
            return kind[text.lower()] if isinstance(kind, dict) else kind(text)
        except (KeyError, ValueError):
            allowed = f"one of {', '.join(kind)}" if isinstance(kind, dict) else f"of type {kind.__name__}"
            raise UsageError(f"In {self.path}, {key} is {text!r}. It must be {allowed}.") from None

    def without_effect(self) -> list[str]:
        return [f"{k}: {v}" for k, v in self.left.items() if v.lower() not in HARMLESS_VALUES.get(k, ["false", "no"])]


def with_accelerate_config(config: Any, layout: Layout) -> tuple[Any, Layout]:
    """The flags, with those that are unset taken from --accelerate-config. As in accelerate, a flag wins.

    The launcher passes None as the config, and leaves the warnings to rank 0.
    """
    launched, is_main = "RANK" in os.environ, config is not None and os.environ.get("RANK", "0") == "0"
    if layout.accelerate_config is None:
        if is_main and "ACCELERATE_MIXED_PRECISION" in os.environ:
            logger.warning("accelerate launch only starts the ranks. To use its settings, pass --accelerate-config.")
        return config, layout
    file = _AccelerateFile(layout.accelerate_config)
    where, settings = _read_layout(file, launched), _read_settings(file)
    if layout.strategy not in (None, where["strategy"]):
        raise UsageError(f"--strategy {layout.strategy} contradicts {file.path}, which means {where['strategy']}.")
    ignored = file.without_effect()

    def filled(flags: Any, values: dict[str, Any]) -> Any:
        taken = {}
        for name, value in values.items():
            if value is not None and (given := getattr(flags, name, "absent")) != value:
                if _is_unset(flags, name):
                    taken[name] = value
                else:
                    ignored.append(f"{name} {value} ({spelled(name)} is {given})")
        return replace(flags, **taken) if taken else flags

    config, layout = filled(config, settings), filled(layout, where)
    if ignored and is_main:
        logger.warning("These settings of %s have no effect: %s.", file.path, printable("; ".join(ignored)))
    return config, layout


def _is_unset(flags: Any, name: str) -> bool:
    value = getattr(flags, name, "absent")
    if hasattr(flags, "is_set"):
        return value in (None, "auto") or not flags.is_set(name)
    return value is None or value is False


def _read_layout(file: _AccelerateFile, launched: bool) -> dict[str, Any]:
    on_cpu = file.take("use_cpu", {"true": True, "false": False}) or "CPU" in file.left["distributed_type"]
    where = {"strategy": file.take("distributed_type", DISTRIBUTED_TYPES), "device": "cpu" if on_cpu else None}
    if (file.take("num_machines", int) or 1) > 1 and not launched:
        raise UsageError(f"{file.path} names several machines. Start the ranks with accelerate launch or torchrun.")
    if (gpus := file.take("gpu_ids", str)) not in (None, "all", os.environ.get("CUDA_VISIBLE_DEVICES")):
        raise UsageError(f"{file.path} picks the GPUs {gpus}. Set CUDA_VISIBLE_DEVICES={gpus}.")
    if file.take("fsdp_offload_params", {"true": True, "false": False}):
        raise UsageError(f"{file.path} sets fsdp_offload_params. Offloading needs DeepSpeed: use ZeRO stage 3.")
    if file.left.get("num_processes") == str(_launched_ranks()):
        del file.left["num_processes"]
    elif where["strategy"] != "single" and not launched:
        where["nproc"] = file.take("num_processes", int)
    for flag, key in (("cp", "cp_size"), ("tp", "tp_size"), ("replicas", "dp_replicate_size")):
        size = file.take(f"parallelism_config_{key}", int)
        where[flag] = None if size == 1 else size
    if where["strategy"] == "deepspeed":
        where["deepspeed_config"] = file.take("deepspeed_config_file", str)
        stage = where["zero_stage"] = file.take("zero_stage", {str(number): number for number in range(4)})
        for part, least_stage in (("optimizer", 1), ("param", 3)):
            if stage is None or stage >= least_stage:  # DeepSpeed ignores it in lower stages, so it only gets a warning
                where[f"offload_{part}"] = file.take(f"offload_{part}_device", {"cpu": True})
    return where


def _read_settings(file: _AccelerateFile) -> dict[str, Any]:
    return {
        "precision": file.take("mixed_precision", {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}),
        "max_grad_norm": file.take("gradient_clipping", float),
        "activation_checkpointing": file.take("fsdp_activation_checkpointing", {"true": True, "false": None}),
        "compile": file.take("dynamo_backend", {"inductor": True, "no": False}),
    }
