"""The default optimizer, and the learning-rate schedule."""

import math
from typing import Any

import torch
from torch import nn

from lean_trainer.errors import UsageError
from lean_trainer.strategies.optimizers import OptimizerFactory, optimizer_name
from lean_trainer.trainer.config import TrainConfig


def default_optimizer(model: nn.Module, config: TrainConfig) -> OptimizerFactory:
    for name in ("betas", "eps"):
        if config.optim == "sgd" and getattr(config, name) != getattr(TrainConfig, name):
            raise UsageError(f"{name} is a setting of Adam, and optim is 'sgd'. For momentum, pass your own optimizer.")
    # Decided now, since a strategy may flatten the parameters. A few biases and norms have two dimensions, as in T5.
    matrices = {
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim >= 2
        and "bias" not in name
        and "Norm" not in type(model.get_submodule(name.rpartition(".")[0])).__name__
    }

    def build(parameters: list[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        decayed = [p for name, p in parameters if name in matrices or not config.weight_decay]
        others = [p for name, p in parameters if name not in matrices and config.weight_decay]
        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
        groups = [group for group in groups if group["params"]]
        options: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
        if config.optim == "sgd":
            return torch.optim.SGD(groups, **options)
        options |= {"betas": config.betas, "eps": config.eps, "fused": True}
        return (torch.optim.Adam if config.optim == "adam" else torch.optim.AdamW)(groups, **options)

    return build


def refuse_unused_settings(config: TrainConfig, optimizer: torch.optim.Optimizer) -> None:
    """Refuse a setting for the default optimizer, unless the user's own optimizer has that value too."""
    groups, kind = optimizer.param_groups, optimizer_name(optimizer)
    own = {name: [group.get(name) for group in groups] for name in ("eps", "weight_decay")}
    own["betas"] = [tuple(group.get("betas", ())) for group in groups]
    own["optim"] = [kind.lower()]
    if kind in ("Adam", "AdamW") and not any(own["weight_decay"]):  # they differ only in how they decay
        own["optim"] = ["adam", "adamw"]
    for name, values in own.items():
        value = tuple(config.betas) if name == "betas" else getattr(config, name)
        if value not in values and (config.is_set(name) or value != getattr(TrainConfig, name)):
            raise UsageError(
                f"{name}={value!r} is for the default optimizer, and you passed your own ({kind}). "
                "Set it there, and drop it from the config."
            )


def group_rates(optimizer: torch.optim.Optimizer) -> list[float]:
    """The rates that the optimizer's groups were built with."""
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UsageError(
            f"The trainer sets the learning rate, and this {optimizer_name(optimizer)} has lr=None. "
            "Give it a number (for transformers' Adafactor, with relative_step=False)."
        )
    return [float(group["lr"]) for group in optimizer.param_groups]


def needs_total(config: TrainConfig) -> bool:
    """Whether the rates depend on the length of the run."""
    return config.schedule != "constant" or 0 < config.warmup < 1


def learning_rate(config: TrainConfig, peak: float, update: int, total: int | None) -> float:
    """The rate of update number `update`, counted from 0. As in transformers, warm-up's first rate is its floor."""
    total = total or 0
    warmup = math.ceil(config.warmup * total) if config.warmup < 1 else int(config.warmup)
    if update < warmup:
        start = config.warmup_lr
        logarithmic = config.warmup_shape == "log" and warmup > 1
        return start + (peak - start) * (math.log(update + 1, warmup) if logarithmic else update / warmup)
    if config.schedule == "constant":
        return peak
    done, end = min(1.0, (update - warmup) / max(1, total - warmup)), config.final_lr
    return end + (peak - end) * (1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2)
