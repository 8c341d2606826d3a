"""Policy losses, and the reference model that they compare with. Tensors hold one value per target token."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lean_trainer.errors import UsageError
from lean_trainer.learner import Learner
from lean_trainer.models.lora import is_new_adapter
from lean_trainer.models.quantized import four_bit_layers
from lean_trainer.objectives import Tokens
from lean_trainer.rl.config import GRPOConfig
from lean_trainer.sampling import LocalSampler, Sampler
from lean_trainer.strategies import Strategy
from lean_trainer.trainer import TrainConfig

Loss = Callable[[Tensor, Tokens], Tensor | tuple[Tensor, Mapping[str, Tensor]]]

# exp() of a larger gap in log-probability could overflow, and infinity times a zero weight is NaN.
MAX_LOG_RATIO = 20.0
DEFAULT_IMPORTANCE_CAP = 2.0  # benchmarks/mismatch.py compares this rule with others


def clipped_loss(
    log_ratio: Tensor, advantages: Tensor, *, low: float = 0.2, high: float = 0.2
) -> tuple[Tensor, Tensor]:
    """PPO's loss, the ratio held to [1 - low, 1 + high], and where that bound took effect."""
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    free, bounded = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(free, bounded), bounded < free


def kl_penalty(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate of KL(policy, reference), which is never negative."""
    gap = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return gap.expm1() - gap


def importance_weights(logprobs: Tensor, sampler_logprobs: Tensor, *, cap: float) -> Tensor:
    """Truncated weights that correct for a sampler whose probabilities aren't the trainer's."""
    return (logprobs - sampler_logprobs).detach().exp().clamp(max=cap)


def default_importance_cap(sampler: Sampler, learner: Learner) -> float:
    """0 for the built-in sampler in fp32, which gives its weights' own probabilities, on a 4-bit base too.

    Any other gets weights, with a lag too. To clip the ratio against it would pull the policy toward its errors.
    """
    is_exact = type(sampler) is LocalSampler and sampler.dtype == learner.dtype == torch.float32
    return 0.0 if is_exact else DEFAULT_IMPORTANCE_CAP


def row_mean(values: Tensor, tokens: Tokens) -> Tensor:
    """For each target, the mean of `values` over its row."""
    sums = values.new_zeros(tokens.num_rows).index_add(0, tokens.row_index, values)
    return sums[tokens.row_index] / tokens.row_length


def ppo_loss(
    logprobs: Tensor, tokens: Tokens, *, low: float = 0.2, high: float = 0.2, per_row: bool = False
) -> tuple[Tensor, dict[str, Tensor]]:
    """`clipped_loss` as a loss function. With `per_row`, a row's tokens share one ratio, as in GSPO."""
    values, clipped = clipped_loss(_log_ratio(logprobs, tokens, per_row), tokens["advantage"], low=low, high=high)
    return values, {"clipped_share": clipped}


def cispo_loss(logprobs: Tensor, tokens: Tokens, *, high: float = 0.2) -> tuple[Tensor, dict[str, Tensor]]:
    """CISPO caps the ratio as a weight, so that a clipped token keeps its gradient."""
    ratio = (logprobs - tokens["old_logprobs"]).detach().exp()
    return -ratio.clamp(max=1 + high) * tokens["advantage"] * logprobs, {"clipped_share": ratio > 1 + high}


def _log_ratio(logprobs: Tensor, tokens: Tokens, per_row: bool) -> Tensor:
    log_ratio = logprobs - tokens["old_logprobs"]
    return row_mean(log_ratio, tokens) if per_row else log_ratio


def built_in_loss(config: GRPOConfig) -> Loss:
    """One entry for each name in `config.LOSSES`. Those that share a function differ in their `divisor`."""
    clipped = partial(ppo_loss, low=config.clip_low, high=config.clip_high)
    losses: dict[str, Loss] = {
        "dapo": clipped,
        "grpo": clipped,
        "dr_grpo": clipped,
        "gspo": partial(clipped, per_row=True),
        "cispo": partial(cispo_loss, high=config.clip_high),
    }
    return losses[config.loss]


def total_loss(
    config: GRPOConfig, loss: Loss, logprobs: Tensor, tokens: Tokens, *, cap: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """`loss`, with mismatch weights up to `cap` (0: none) and any KL term. Divide its sum by `divisor`."""
    if "old_logprobs" not in tokens:  # the weights that sampled are those being trained, so no pass was spent on them
        tokens = tokens.with_column("old_logprobs", logprobs.detach())
    if cap and "sampler_logprobs" in tokens:
        # The weight goes on the token's gradient. On its loss, GSPO's shared ratio would average it over the row.
        weights = importance_weights(tokens["old_logprobs"], tokens["sampler_logprobs"], cap=cap)
        logprobs = logprobs.detach() + weights * (logprobs - logprobs.detach())
    kl = kl_penalty(logprobs, tokens["reference_logprobs"]) if config.kl_coefficient else None
    result = loss(logprobs, tokens)
    values, metrics = (result[0], dict(result[1])) if isinstance(result, tuple) else (result, {})
    if values.shape != logprobs.shape:  # the terms below would broadcast it
        raise UsageError(
            f"`loss` must return one value per token, shape {tuple(logprobs.shape)}, and returned shape "
            f"{tuple(values.shape)}. Don't sum or average: that is done over the global batch."
        )
    if "sampler_logprobs" in tokens:
        own = logprobs.detach() if config.max_lag else tokens["old_logprobs"]
        metrics["sampler_gap"] = (own - tokens["sampler_logprobs"]).abs()
    if kl is not None:
        metrics["kl"] = kl
        # The ratio gives the estimate the gradient of the true KL, which k3 alone lacks.
        ratio = _log_ratio(logprobs, tokens, config.loss == "gspo").clamp(max=MAX_LOG_RATIO).exp()
        values = values + config.kl_coefficient * kl * ratio
    return values / tokens["episode_length"] if config.loss in ("grpo", "gspo") else values, metrics


def divisor(config: GRPOConfig, episodes: int, targets: int) -> int:
    """Counted over the global batch, episodes with no advantage included."""
    by_loss = {"grpo": episodes, "gspo": episodes, "dr_grpo": episodes * config.max_new_tokens}
    return max(1, by_loss.get(config.loss, targets))


class Reference:
    """The starting policy: a frozen copy of the model or, with a new LoRA adapter, the policy with the adapter off.

    Make it before the strategy prepares `model`.
    """

    def __init__(self, model: nn.Module, config: TrainConfig, strategy: Strategy) -> None:
        self.frozen = None if is_new_adapter(model) else _frozen_learner(model, config, strategy)

    @property
    def learners(self) -> dict[str, Learner]:
        """Checkpoints keep the copy, so that a resumed run has the same reference."""
        return {"reference/": self.frozen} if self.frozen else {}

    @contextmanager
    def scorer(self, policy: Learner) -> Iterator[Learner]:
        """A learner that gives the starting policy's log-probabilities within the block."""
        if self.frozen:
            yield self.frozen
        else:
            with policy.adapter_off():
                yield policy


def _frozen_learner(model: nn.Module, config: TrainConfig, strategy: Strategy) -> Learner:
    """A second learner with no optimizer, sharded the same way."""
    learner = Learner(
        _borrowing_copy(model),
        strategy=copy.copy(strategy),
        precision=config.precision,
        micro_batch_tokens=config.micro_batch_tokens,
        micro_batch_size=config.micro_batch_size,
        compile=config.compile,
    )
    # A strategy that left a weight where it was has left it shared with the policy, which is about to change it.
    policy_storages = {parameter.untyped_storage() for parameter in model.parameters() if parameter.requires_grad}
    for parameter in learner.model.parameters():
        if parameter.untyped_storage() in policy_storages:
            parameter.data = parameter.data.clone()
    return learner


def _borrowing_copy(model: nn.Module) -> nn.Module:
    """A frozen copy that shares the model's weights, so that a sharding strategy copies out only this rank's shards.

    Keep no reference to its parameters: each would keep a whole fp32 weight alive after it is sharded.
    """
    borrowed = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, borrowed | {id(layer.weight): layer.weight for layer in four_bit_layers(model)})
