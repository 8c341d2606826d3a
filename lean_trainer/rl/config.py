"""The settings of GRPO."""

from dataclasses import dataclass
from typing import Any

from lean_trainer.errors import UsageError, require_in_range
from lean_trainer.trainer.config import TrainConfig

LOSSES = ("dapo", "grpo", "dr_grpo", "gspo", "cispo")
ADVANTAGES = ("group", "leave_one_out")


@dataclass(kw_only=True)
class GRPOConfig(TrainConfig):
    """`TrainConfig`, with how episodes are sampled, scored and learned from."""

    batch_size: int = 8
    """Prompts in a step, over all ranks."""
    lr: float | None = 1e-6
    """The peak learning rate."""
    group_size: int = 8
    """Completions sampled for each prompt."""
    max_new_tokens: int = 256
    """The most tokens in one reply."""
    temperature: float = 1.0
    """Of the rollouts that are learned from."""
    stop_strings: tuple[str, ...] = ()
    """A reply ends with the token that completes one of these."""
    max_turns: int | None = None
    """The most replies in a conversation. Unset: 8 with an environment or tools, and no limit for an agent."""
    max_episode_tokens: int | None = None
    """The most tokens in an episode, its prompt included. Unset: the model's positions."""
    step_timeout: float | None = None
    """Seconds that an environment, the tools or an agent may take between two replies. Unset: 300."""
    max_refills: int = 0
    """Dynamic sampling: replace groups of equal rewards from up to this many further batches."""
    max_lag: int = 0
    """Sample this many rollouts ahead, from older weights, while the updates run."""
    eval_samples: int = 1
    """Episodes of each held-out row. Above 1 they are sampled, and pass@k is logged too."""
    eval_temperature: float | None = None
    """Evaluation's own. Unset: greedy, or `temperature` with eval_samples above 1, eval_top_p or eval_top_k."""
    eval_top_p: float = 1.0
    """Evaluation samples from the likeliest tokens that make up this much of the probability."""
    eval_top_k: int = 0
    """Evaluation samples from this many of the likeliest tokens. 0: from all."""
    pass_reward: float = 1.0
    """The least total reward that counts as a pass. Set it to get pass@k for a reward that never reaches 1."""
    loss: str = "dapo"
    """The loss and how it is averaged: dapo, grpo, dr_grpo, gspo, cispo, or file.py:name, a mean over tokens."""
    advantages: str = "group"
    """group (less the group's mean), leave_one_out (less the others' mean), or your own function as file.py:name."""
    scale_advantages: bool = True
    """Divide the `group` advantages by their group's standard deviation. For Dr. GRPO, turn this off."""
    clip_low: float = 0.2
    """The probability ratio is clipped at 1 - clip_low."""
    clip_high: float = 0.2
    """The probability ratio is clipped at 1 + clip_high."""
    kl_coefficient: float = 0.0
    """The weight of a KL penalty toward the starting policy."""
    updates_per_rollout: int = 1
    """Steps taken on each batch of completions."""
    mask_cut_off: bool = False
    """Learn nothing from episodes that a limit on tokens cut short."""
    importance_cap: float | None = None
    """Weigh each token by the trainer's probability over the sampler's, up to this cap. 0 turns that off.
    Unset: 2, or 0 with the built-in sampler in fp32. With 0, a lag's ratio is clipped against the sampler."""
    reward_weights: tuple[float, ...] = ()
    """One for each reward function. Unset: all 1."""
    reward_timeout: float | None = None
    """Seconds that the rewards get for one rollout. Unset: nine tenths of the ranks' timeout, so 27 minutes."""
    sampler_cache_gib: float | None = None
    """The most memory for the sampler's keys and values, on each rank. Unset: a quarter of a GPU's, or 4 on a CPU."""

    FREE = TrainConfig.FREE | {"sampler_cache_gib", "reward_timeout", "step_timeout", "eval_samples", "pass_reward"}
    FREE |= {"eval_temperature", "eval_top_p", "eval_top_k"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(2, "group_size", "max_episode_tokens")
        self.require_at_least(1, "max_new_tokens", "updates_per_rollout", "max_turns", "eval_samples")
        self.require_at_least(0, "max_refills", "max_lag")
        for name, known in (("loss", LOSSES), ("advantages", ADVANTAGES)):
            if (value := getattr(self, name)) not in known and not (isinstance(value, str) and ":" in value):
                raise UsageError(
                    f"{name} must be one of {', '.join(known)}, or file.py:name, not {value!r}. "
                    f"A function goes to the trainer: GRPOTrainer(..., {name}=function)."
                )
        if isinstance(self.stop_strings, str) or not all(isinstance(each, str) and each for each in self.stop_strings):
            raise UsageError(f"stop_strings must be a list of strings, none of them empty, not {self.stop_strings!r}.")
        self.stop_strings = tuple(self.stop_strings)
        self._check_evaluation()
        self.require_at_least(0, "clip_low", "clip_high", "kl_coefficient", "importance_cap")
        if self.temperature == 0:
            raise UsageError("temperature must be above 0, since a group's samples have to differ.")
        for name in ("temperature", "sampler_cache_gib", "reward_timeout", "step_timeout"):
            require_in_range(name, getattr(self, name), above=0)
        for weight in self.reward_weights:
            require_in_range("reward_weights", weight)
        if self.reward_weights and not any(self.reward_weights):
            raise UsageError("reward_weights are all 0, so nothing would be learned.")

    def _check_evaluation(self) -> None:
        require_in_range("pass_reward", self.pass_reward)
        if self.pass_reward != 1 and self.eval_samples == 1:
            raise UsageError("pass_reward is for pass@k, which needs eval_samples above 1.")
        self.require_at_least(0, "eval_temperature", "eval_top_k")
        if not 0 < self.eval_top_p <= 1:
            raise UsageError(f"eval_top_p must be above 0 and at most 1, not {self.eval_top_p}.")
        if self.eval_temperature == 0 and (self.eval_samples > 1 or self.eval_truncation):
            raise UsageError("eval_temperature 0 is greedy, so eval_samples, eval_top_p and eval_top_k can't apply.")

    @property
    def unused_by_evaluation(self) -> tuple[str, ...]:
        return (
            *super().unused_by_evaluation,
            *("max_refills", "max_lag", "loss", "advantages", "scale_advantages", "clip_low", "clip_high"),
            *("kl_coefficient", "updates_per_rollout", "mask_cut_off", "importance_cap", "group_size"),
            *(() if self.temperature == self.temperature_in_evaluation else ("temperature",)),
        )

    @property
    def temperature_in_evaluation(self) -> float:
        if self.eval_temperature is not None:
            return self.eval_temperature
        return self.temperature if self.eval_samples > 1 or self.eval_truncation else 0.0

    @property
    def eval_truncation(self) -> dict[str, Any]:
        """Evaluation's top_p and top_k, where they leave tokens out."""
        top_p = {"top_p": self.eval_top_p} if self.eval_top_p < 1 else {}
        return top_p | ({"top_k": self.eval_top_k} if self.eval_top_k else {})
