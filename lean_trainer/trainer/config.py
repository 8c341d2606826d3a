"""A run's settings."""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from lean_trainer.errors import UsageError, require_in_range
from lean_trainer.learner.learner import Precision, default_precision
from lean_trainer.strategies import Strategy

# The settings that a strategy's own file, such as DeepSpeed's, may hold.
FILE_SETTINGS = (
    *("batch_size", "micro_batch_size", "max_steps", "precision", "max_grad_norm"),
    *("optim", "betas", "eps", "weight_decay"),
    *("lr", "schedule", "warmup", "warmup_shape", "warmup_lr", "final_lr"),
)


@dataclass(kw_only=True)
class TrainConfig:
    """A run's settings. Each field is also a flag of the recipes.

    A config remembers which fields it was given. A preset or a DeepSpeed file may change the others, never those.
    """

    output_dir: str | None = None
    """Where metrics, checkpoints and the final model go. Running again on it resumes. Unset: nothing is written."""
    batch_size: int = 32
    """Rows in a step, over all ranks (prompts in GRPO, pairs in DPO)."""
    epochs: int | None = None
    """Passes over the data. Unset: 1, or as many as max_steps takes."""
    max_steps: int | None = None
    """Stop after this many steps, if the epochs don't end first."""
    seed: int = 0
    """Decides the order of the rows, dropout, and what is sampled."""
    shuffle: bool = True
    """Visit the rows in an order drawn from the seed and the epoch. A stream keeps its own order."""

    lr: float | None = 5e-5
    """The peak learning rate. With an optimizer that you pass, the default is that optimizer's rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate decays after warm-up."""
    warmup: float = 0
    """Warm-up steps, or if below 1 their share of the run."""
    warmup_shape: Literal["linear", "log"] = "linear"
    """How the rate rises during warm-up."""
    warmup_lr: float = 0.0
    """The rate that warm-up starts from."""
    final_lr: float = 0.0
    """The rate that decay ends at."""
    optim: Literal["adamw", "adam", "sgd"] = "adamw"
    """The optimizer."""
    betas: tuple[float, float] = (0.9, 0.999)
    """The decay rates of Adam's two moving averages."""
    eps: float = 1e-8
    """Added to Adam's denominator."""
    weight_decay: float = 0.0
    """Norms and biases get none."""
    max_grad_norm: float = 1.0
    """0 turns clipping off."""

    precision: Precision = "auto"
    """The type of the computation. auto is bf16 on a GPU that has it, else fp32. Master weights are always fp32."""
    micro_batch_tokens: int | None = None
    """Tokens in one forward pass, to bound memory. A row is never split. Unset: 8192 on a GPU, 1024 on a CPU."""
    micro_batch_size: int | None = None
    """Rows in one forward pass, to bound memory."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: less memory, a third more work."""
    compile: bool | None = None
    """Compile the blocks and the head with torch.compile. Unset: on for CUDA, where strategy and model allow it."""
    workers: int = 0
    """Processes per rank that read rows ahead."""

    eval_only: bool = False
    """Train nothing: score the model on the held-out rows, and keep the result in the output folder's evaluations/."""
    eval_every: int | None = None
    """Evaluate before the first step and every so many steps. The last step is always evaluated."""
    save_every: int | None = 500
    """Write a checkpoint every so many steps, at the end, and on a signal or an error. None: only on those two."""
    keep_last: int = 2
    """How many of the newest checkpoints to keep."""
    keep_best: str | None = None
    """Keep the best checkpoint by this metric, and its model in best/: 'min:eval_loss', 'max:eval_reward'."""
    save_buffer_gib: float | None = None
    """Host memory that a rank may use to write a checkpoint in the background. 0: none. Unset: half of what is free."""
    merge_lora: bool = False
    """Export a LoRA model as merged weights, not as an adapter."""
    export_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of the exported weights."""
    accept_changes: bool = False
    """Resume even though the data, or a setting that affects learning, has changed."""
    report_to: tuple[str, ...] = ()
    """Trackers, by accelerate's names: tensorboard, wandb, mlflow, ..."""

    # The fields that weren't given, with their defaults. It is itself a field, so that `dataclasses.replace` keeps it.
    _defaults: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    # These may differ when a run resumes. Subclasses add their own.
    FREE: ClassVar[frozenset[str]] = frozenset(
        {"output_dir", "epochs", "max_steps", "micro_batch_tokens", "micro_batch_size", "activation_checkpointing"}
        | {"compile", "workers", "eval_every", "save_every", "keep_last", "keep_best", "accept_changes", "report_to"}
        | {"merge_lora", "export_dtype", "save_buffer_gib", "eval_only"}
    )

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        config = super().__new__(cls)
        vars(config)["_keywords"] = set(keywords)  # `__init__` can't tell a default from the same value passed in
        return config

    def __post_init__(self) -> None:
        passed = vars(self).pop("_keywords", ())
        if self._defaults is None:
            self._defaults = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in passed}
        counts = ("batch_size", "epochs", "max_steps", "micro_batch_tokens", "micro_batch_size", "eval_every")
        self.require_at_least(1, *counts, "save_every", "keep_last")
        self.require_at_least(0, "lr", "warmup", "warmup_lr", "final_lr", "eps", "weight_decay", "max_grad_norm")
        self.require_at_least(0, "workers", "save_buffer_gib")
        for each in fields(self):
            kinds = [kind for kind in (each.type, *get_args(each.type)) if get_origin(kind) is Literal]
            if kinds and (value := getattr(self, each.name)) not in (None, *get_args(kinds[0])):
                raise UsageError(f"{each.name} must be one of {', '.join(get_args(kinds[0]))}, not {value!r}.")
        for name in (*counts, "save_every", "keep_last", "workers"):
            if (value := getattr(self, name)) is not None and value != int(value):
                raise UsageError(f"{name} must be a whole number, not {value}.")
        if self.betas is not None and not (len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)):
            raise UsageError(f"betas must be two numbers, each at least 0 and below 1, not {self.betas}.")
        if self.keep_best is not None and not re.fullmatch("(min|max):.+", self.keep_best):
            metric = self.keep_best.rpartition(":")[2] or "eval_loss"
            raise UsageError(f"keep_best must be 'min:{metric}' or 'max:{metric}', not {self.keep_best!r}.")

    @property
    def epoch_limit(self) -> int | None:
        """None if only `max_steps` ends the run."""
        return self.epochs or (None if self.max_steps else 1)

    @property
    def unused_by_evaluation(self) -> tuple[str, ...]:
        return (
            *("epochs", "max_steps", "shuffle", "lr", "schedule", "warmup", "warmup_shape", "warmup_lr", "final_lr"),
            *("optim", "betas", "eps", "weight_decay", "max_grad_norm", "activation_checkpointing", "eval_every"),
            *("save_every", "keep_last", "keep_best", "save_buffer_gib", "merge_lora", "export_dtype"),
            *("accept_changes", "report_to"),
        )

    def require_at_least(self, least: float, *names: str) -> None:
        for name in names:
            require_in_range(name, getattr(self, name), at_least=least)

    def is_set(self, name: str) -> bool:
        """Whether the field was passed, typed as a flag, or changed since. It may still equal the default."""
        defaults = self._defaults or {}
        return name not in defaults or getattr(self, name) != defaults[name]

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy with other defaults, as for a preset. The fields that are set stay as they are."""
        if unknown := defaults.keys() - self.settings().keys():
            raise UsageError(f"{type(self).__name__} has no field {min(unknown)}.")
        changes = {name: value for name, value in defaults.items() if not self.is_set(name)}
        return replace(self, **changes, _defaults=(self._defaults or {}) | changes)

    def filled(self, strategy: Strategy, **defaults: Any) -> Self:
        """A copy whose unset fields take their values from the strategy's own file, or else from `defaults`.

        Those fields then count as set. A file that contradicts a field that was set is an error.
        """
        config = self._without_nones()
        given = {name: getattr(config, name) for name in (*FILE_SETTINGS, *defaults) if config.is_set(name)}
        if config.precision == "auto":
            given.pop("precision", None)
            defaults.setdefault("precision", default_precision(strategy.device))
        from_file = strategy.fill({name: given.get(name) for name in FILE_SETTINGS})
        changes = defaults | given | {name: value for name, value in from_file.items() if value is not None}
        unset = {name: value for name, value in (config._defaults or {}).items() if name not in changes}
        config = replace(config, **changes, _defaults=unset)
        if config.final_lr and config.schedule == "constant":  # checked only now, since the file may give the schedule
            raise UsageError("final_lr is where decay ends, and the schedule is constant. Choose linear or cosine.")
        return config

    def _without_nones(self) -> Self:
        """None, as in `lr=None`, asks for the default."""
        defaults = {}
        for name in FILE_SETTINGS:
            if getattr(self, name) is None and getattr(TrainConfig, name) is not None:
                declared = (vars(base).get(name) for base in type(self).__mro__)
                defaults[name] = next(value for value in declared if value is not None)
        return replace(self, **defaults, _defaults=(self._defaults or {}) | defaults)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "_defaults"}

    def learning_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings().items() if name not in self.FREE}
