"""An accelerate YAML file, read as flags."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from lean_trainer.cli.layout import Layout
from lean_trainer.errors import UsageError, printable
from lean_trainer.runtime.ranks import launched_ranks
from lean_trainer.trainer import TrainConfig

logger = logging.getLogger("lean_trainer")
STRATEGIES = {"no": "single", "multi_gpu": "ddp", "multi_cpu": "ddp", "fsdp": "fsdp2", "deepspeed": "deepspeed"}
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


class _File:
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
    """The flags, with those that are unset taken from --accelerate-config. As in accelerate, a flag wins."""
    launched, is_main = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"
    if layout.accelerate_config is None:
        if is_main and "ACCELERATE_MIXED_PRECISION" in os.environ:
            logger.warning("accelerate launch only starts the ranks. To use its settings, pass --accelerate-config.")
        return config, layout
    file = _File(layout.accelerate_config)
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
                    ignored.append(f"{name} {value} (--{name.replace('_', '-')} is {given})")
        return replace(flags, **taken)

    config, layout = filled(config, settings), filled(layout, where)
    if ignored and is_main and not layout.starts_ranks(config):  # if it does, rank 0 gives the warning
        logger.warning("These settings of %s have no effect: %s.", file.path, printable("; ".join(ignored)))
    return config, layout


def _is_unset(flags: Any, name: str) -> bool:
    value = getattr(flags, name, "absent")
    if isinstance(flags, TrainConfig):
        return value in (None, "auto") or not flags.is_set(name)
    return value is None or value is False


def _read_layout(file: _File, launched: bool) -> dict[str, Any]:
    on_cpu = file.take("use_cpu", {"true": True, "false": False}) or "CPU" in file.left["distributed_type"]
    where = {"strategy": file.take("distributed_type", STRATEGIES), "device": "cpu" if on_cpu else None}
    if (file.take("num_machines", int) or 1) > 1 and not launched:
        raise UsageError(f"{file.path} names several machines. Start the ranks with accelerate launch or torchrun.")
    if (gpus := file.take("gpu_ids", str)) not in (None, "all", os.environ.get("CUDA_VISIBLE_DEVICES")):
        raise UsageError(f"{file.path} picks the GPUs {gpus}. Set CUDA_VISIBLE_DEVICES={gpus}.")
    if file.take("fsdp_offload_params", {"true": True, "false": False}):
        raise UsageError(f"{file.path} sets fsdp_offload_params. Offloading needs DeepSpeed: use ZeRO stage 3.")
    if file.left.get("num_processes") == str(launched_ranks()):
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


def _read_settings(file: _File) -> dict[str, Any]:
    return {
        "precision": file.take("mixed_precision", {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}),
        "max_grad_norm": file.take("gradient_clipping", float),
        "activation_checkpointing": file.take("fsdp_activation_checkpointing", {"true": True, "false": None}),
        "compile": file.take("dynamo_backend", {"inductor": True, "no": False}),
    }
