"""A user's DeepSpeed config, split into the library's settings and the engine's own."""

import logging
import math
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import optim

from lean_trainer.errors import UsageError
from lean_trainer.strategies.optimizers import optimizer_name, parts_of

logger = logging.getLogger("lean_trainer")
Source = str | os.PathLike[str] | Mapping[str, Any] | None
ZERO = "zero_optimization."
# The options of `zero_optimization` that change speed and memory but no result, with the stages that read them.
TUNING = {
    **dict.fromkeys(("reduce_bucket_size", "reduce_scatter", "contiguous_gradients"), (1, 2, 3)),
    **dict.fromkeys(("allgather_bucket_size", "round_robin_gradients", "use_multi_rank_bucket_allreduce"), (1, 2)),
    **dict.fromkeys(("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"), (3,)),
    **dict.fromkeys(("max_live_parameters", "max_reuse_distance", "sub_group_size"), (3,)),
    "overlap_comm": (2, 3),
}
SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
OPTIMIZERS = {"adamw": optim.AdamW, "adam": optim.Adam, "sgd": optim.SGD}
# Sections that would change what is learned. Any other key that nothing reads concerns only speed, memory or logging.
UNSUPPORTED = ("compression_training", "curriculum_learning", "data_efficiency", "progressive_layer_drop")
KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a name", list: "two numbers"}


class Stated(NamedTuple):
    value: Any
    key: str  # where the config says so


class ZeroConfig:
    """Keys are dotted paths, and "auto" means unset. Each key is taken once: those left over have no effect."""

    def __init__(self, source: Source, *, stage: int | None, tp: int | None) -> None:
        self.title = str(source) if isinstance(source, str | os.PathLike) else "the DeepSpeed config"
        sections = _read(Path(source)) if isinstance(source, str | os.PathLike) else source or {}
        everything = dict(_flatten(sections))
        self.left = {key: value for key, value in everything.items() if value not in ("auto", None)}
        self.stated: dict[str, Stated] = {}
        self.implied: dict[str, Any] = {}  # DeepSpeed's defaults: they fill a setting, and contradict none
        self.asked: set[str] = set()  # the settings that some caller has wanted filled
        self.warned = False

        usual = 0 if sections and ZERO + "stage" not in everything else 2  # to DeepSpeed, no stage is stage 0
        self.stage = self._settle("stage", stage, self._take(ZERO + "stage", int), usual)
        self.tp = self._settle("tp", tp, self._take("tensor_parallel.autotp_size", int, off=0), 1)
        if self.stage not in range(4):
            raise UsageError(f"The ZeRO stage must be 0, 1, 2 or 3, not {self.stage!r}.")
        for key, value in self.left.items():
            if key.startswith(UNSUPPORTED) and key.endswith(".enabled") and value is True:
                raise UsageError(f"{self.title} sets {key}, which the library doesn't support. Remove the section.")
        self._read_zero(everything)
        self._read_precision()
        self._read_optimizer()
        self._read_scheduler()
        self._state("max_grad_norm", "gradient_clipping", float)
        self._state("batch_size", "train_batch_size", int)
        self.micro_batch = self._take("train_micro_batch_size_per_gpu", int, off=0)
        self.accumulation = self._take("gradient_accumulation_steps", int, off=0)

    def _take(self, key: str, kind: type, off: Any = None) -> Any:
        value = self.left.pop(key, off)
        if value is None or value == off:
            return None
        if kind is list:
            fits = isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value))
        elif kind in (int, float):
            fits = _is_number(value) and value == kind(value)
        else:
            fits = isinstance(value, kind)
        if not fits:
            raise UsageError(f"In {self.title}, {key} must be {KINDS[kind]}, and is {value!r}.")
        return tuple(value) if kind is list else kind(value)

    def _state(self, setting: str, key: str, kind: type) -> None:
        if (value := self._take(key, kind)) is not None:
            self.stated[setting] = Stated(value, key)

    def _settle(self, name: str, given: int | None, stated: int | None, default: int) -> int:
        if None not in (given, stated) and given != stated:
            raise UsageError(f"{name}={given} contradicts the {name} of {stated} in {self.title}. Drop one of them.")
        return next(value for value in (given, stated, default) if value is not None)

    def _read_zero(self, everything: Collection[str]) -> None:
        self.zero: dict[str, Any] = {}
        self.auto = {name for name in TUNING if ZERO + name in everything and ZERO + name not in self.left}
        for name in (name for name, stages in TUNING.items() if self.stage in stages):
            value = self._take(ZERO + name, int if name.endswith(("size", "threshold", "meters", "distance")) else bool)
            self.zero |= {} if value is None else {name: value}
        for name, old, least in (("offload_optimizer", "cpu_offload", 1), ("offload_param", "cpu_offload_param", 3)):
            if self.stage < least:
                continue
            device = self._take(f"{ZERO}{name}.device", str, off="none") or (self._take(ZERO + old, bool) and "cpu")
            pinned = self._take(f"{ZERO}{name}.pin_memory", bool)
            if device and device != "cpu":
                raise UsageError(
                    f"{self.title} sets {name} to {device!r}. Only 'cpu' works: weights are read and updated in "
                    "memory, and NVMe offload keeps them in swap files."
                )
            self.zero |= {name: {"device": "cpu", "pin_memory": pinned is not False}} if device else {}

    def _read_precision(self) -> None:
        self.enabled = {name: self._take(f"{name}.enabled", bool) for name in ("bf16", "fp16")}
        chosen = {name: f"{name}.enabled" for name, enabled in self.enabled.items() if enabled}
        if self._take("torch_autocast.enabled", bool) and (dtype := self._take("torch_autocast.dtype", str)):
            chosen.setdefault("bf16" if dtype.endswith(("bf16", "bfloat16")) else "fp16", "torch_autocast.dtype")
        if len(chosen) > 1:
            raise UsageError(f"{self.title} enables both bf16 and fp16. Keep one.")
        if chosen:
            self.stated["precision"] = Stated(*chosen.popitem())
        if self.enabled["bf16"] is False:
            self.implied["precision"] = "fp32"
        self.scale_power = self._take("fp16.initial_scale_power", int)

    def _read_optimizer(self) -> None:
        if (kind := self._take("optimizer.type", str)) is None:
            return
        chosen = kind.lower()
        if chosen == "adam" and self._take("optimizer.params.adam_w_mode", bool) is not False:
            chosen = "adamw"  # DeepSpeed's Adam decouples weight decay unless told not to
        options = ("momentum", "nesterov", "amsgrad", "maximize")
        beyond = [name for name in options if self.left.get(f"optimizer.params.{name}")]
        beyond += ["no bias correction"] * (self.left.get("optimizer.params.bias_correction") is False)
        if chosen not in OPTIMIZERS or beyond:
            raise UsageError(
                f"{self.title} asks for {' with '.join([kind, *beyond])}, and the library builds only plain AdamW, "
                "Adam and SGD. Remove the optimizer section, and pass your own as optimizer=."
            )
        self.stated["optim"] = Stated(chosen, "optimizer.type")
        for name in ("lr", "weight_decay") if chosen == "sgd" else ("lr", "weight_decay", "betas", "eps"):
            self._state(name, f"optimizer.params.{name}", list if name == "betas" else float)

    def _read_scheduler(self) -> None:
        self.ratios: dict[str, Stated] = {}  # of the peak rate
        if (kind := self._take("scheduler.type", str)) is None:
            return
        if (schedule := SCHEDULES.get(kind.lower())) is None:
            raise UsageError(
                f"{self.title} asks for the scheduler {kind}, which the library's schedules can't express. "
                "Use WarmupLR, WarmupDecayLR or WarmupCosineLR, or remove the section."
            )
        self.stated["schedule"], at = Stated(schedule, "scheduler.type"), "scheduler.params."
        self._state("warmup", at + "warmup_num_steps", int)
        self._state("warmup_shape", at + "warmup_type", str)
        self.implied["warmup_shape"] = "log"
        if schedule != "constant":
            self._state("max_steps", at + "total_num_steps", int)
        if schedule == "cosine":
            for setting, key in (("warmup_lr", at + "warmup_min_ratio"), ("final_lr", at + "cos_min_ratio")):
                self.ratios |= {setting: Stated(ratio, key)} if (ratio := self._take(key, float)) is not None else {}
            return
        overridden = self.stated.get("lr")
        self._state("lr", at + "warmup_max_lr", float)
        if overridden and overridden.value != self.stated["lr"].value:
            self.left[overridden.key] = overridden.value
        self._state("warmup_lr", at + "warmup_min_lr", float)
        if schedule == "linear" and "warmup_lr" in self.stated:  # WarmupDecayLR ends where it began
            self.stated["final_lr"] = self.stated["warmup_lr"]

    def fill(self, settings: Mapping[str, Any], data_parallel_size: int) -> dict[str, Any]:
        self.asked |= settings.keys()
        filled, stated = dict(settings), dict(self.stated)
        if self.micro_batch and self.accumulation:
            key = f"train_micro_batch_size_per_gpu x gradient_accumulation_steps x {data_parallel_size} rank(s)"
            stated.setdefault("batch_size", Stated(self.micro_batch * self.accumulation * data_parallel_size, key))
        peak = stated["lr"].value if "lr" in stated else settings.get("lr")
        for setting, (ratio, key) in self.ratios.items():
            if ratio and peak is None and setting in settings:
                raise UsageError(f"{key} in {self.title} is a share of the peak rate, and that is unset. Set lr.")
            stated[setting] = Stated(ratio * (peak or 0), key)
        for setting in (setting for setting in stated if setting in settings):
            given, (value, key) = settings[setting], stated[setting]
            if given is not None and (tuple(given) if isinstance(given, list) else given) != value:
                why = ", where its schedule ends" if setting == "max_steps" else ""
                raise UsageError(
                    f"{setting}={given!r} contradicts {value!r} from {key} in {self.title}{why}. "
                    'Drop one of them, or write "auto" there.'
                )
            filled[setting] = value
        if self.enabled.get(precision := filled.get("precision") or "") is False and "precision" not in stated:
            raise UsageError(f"precision={precision!r} contradicts {precision}.enabled: false in {self.title}.")
        bound = self.micro_batch
        if not bound and self.accumulation and filled.get("batch_size"):
            bound = math.ceil(filled["batch_size"] / self.accumulation / data_parallel_size)
        implied = self.implied | {"micro_batch_size": bound}
        return {name: implied.get(name) if value is None else value for name, value in filled.items()}

    def require_agreement(self, optimizer: optim.Optimizer) -> None:
        """Refuse an optimizer that differs from what the config states. One group with each value is enough."""
        groups = optimizer.param_groups
        for setting, (value, key) in self.stated.items():
            if setting == "optim":
                found, agrees = optimizer_name(optimizer), all(_updates_as(each, value) for each in parts_of(optimizer))
            elif setting in ("lr", "betas", "eps", "weight_decay"):
                values = [tuple(group[setting]) if setting == "betas" else group[setting] for group in groups]
                found, agrees = f"{setting}={values[0]}", value in values
            else:
                continue
            if not agrees:
                raise UsageError(
                    f"Your optimizer ({found}) contradicts {value!r} from {key} in {self.title}. "
                    "Drop one of them, or make them equal."
                )

    def warn_once(self, *, fp16: bool) -> None:
        """Name the keys that nothing reads. Comments, and what is switched off anyway, are left out."""
        off = ("_", "optimizer.params.torch_adam") if fp16 else ("_", "optimizer.params.torch_adam", "fp16.")
        keys = [key for key, value in self.left.items() if value is not False and not key.startswith(off)]
        unread = [stated.key for name, stated in (self.stated | self.ratios).items() if name not in self.asked]
        keys += [key for key in dict.fromkeys(unread) if not key.startswith("optimizer.")]
        if keys and not self.warned:
            logger.warning("These keys of %s have no effect: %s.", self.title, ", ".join(keys))
        self.warned = True

    def zero_section(self, shapes: Collection[Collection[int]]) -> dict[str, Any]:
        """The engine's `zero_optimization` options, for a model with weights of these shapes."""
        # The hidden size is the short side of the widest matrix, whichever half of the model has it.
        width = max((min(shape) for shape in shapes if len(shape) == 2), default=1024)
        sizes = {"reduce_bucket_size": width**2, "prefetch_bucket_size": int(0.9 * width**2)}
        sizes["param_persistence_threshold"] = 10 * width
        zero = {name: size for name, size in sizes.items() if name in self.auto} | self.zero
        # Every rank allocates a whole bucket in fp32, and the engine's default would hold all of a small model.
        total = sum(map(math.prod, shapes))
        part = min(max(total // 16, 5_000_000), 500_000_000)
        if self.stage == 3:  # its step copies a sub-group's gradients in the same way
            zero.setdefault("sub_group_size", part)
        return zero | {"reduce_bucket_size": max(1, min(zero.get("reduce_bucket_size", part), total))}


def _updates_as(optimizer: optim.Optimizer, name: str) -> bool:
    """With no weight decay, Adam and AdamW are the same."""
    if type(optimizer) is OPTIMIZERS[name]:
        return True
    both_adam = name != "sgd" and isinstance(optimizer, optim.Adam)
    return both_adam and not any(group["weight_decay"] for group in optimizer.param_groups)


def _read(path: Path) -> Mapping[str, Any]:
    import hjson  # DeepSpeed's own parser, which allows comments

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the key {repeated[0]!r} appears twice")
        return dict(pairs)

    try:
        sections = hjson.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=unique)
    except (OSError, ValueError) as error:
        raise UsageError(f"Can't read the DeepSpeed config {path}: {error}") from None
    if not isinstance(sections, Mapping) or not sections:
        raise UsageError(f"The DeepSpeed config {path} must hold one JSON object, with at least one key.")
    return sections


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        # DeepSpeed takes two spellings of these.
        key = "bf16" if prefix + name == "bfloat16" else prefix + name
        key = ZERO + name.removeprefix("stage3_") if prefix == ZERO and name.removeprefix("stage3_") in TUNING else key
        yield from _flatten(value, key + ".") if isinstance(value, Mapping) else [(key, value)]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
