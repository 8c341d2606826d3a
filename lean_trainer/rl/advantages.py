"""Advantages: how much better each episode did than the others of its group."""

import math
from collections.abc import Sequence

from lean_trainer.rl.episode import Group


def group_advantages(rewards: Sequence[float | None], *, scale: bool = True) -> list[float]:
    """Each reward less its group's mean. None and non-finite rewards are left out, and get 0, as do equal ones."""
    known = [reward for reward in rewards if reward is not None and math.isfinite(reward)]
    if len(set(known)) < 2:  # the mean of equal rewards may round, and Adam would magnify the difference
        return [0.0] * len(rewards)
    mean = math.fsum(known) / len(known)
    spread = math.sqrt(math.fsum((reward - mean) ** 2 for reward in known) / (len(known) - 1)) + 1e-4 if scale else 1.0
    return [(r - mean) / spread if r is not None and math.isfinite(r) else 0.0 for r in rewards]


def group_relative(group: Group, *, scale: bool = True) -> list[float]:
    """GRPO's: each reward less the group's mean, over the group's standard deviation."""
    return group_advantages([episode.reward for episode in group], scale=scale)


def leave_one_out(group: Group) -> list[float]:
    """RLOO's: each reward less the mean of the others, which is a multiple of its distance from the group's mean."""
    return [distance * len(group) / (len(group) - 1) for distance in group_relative(group, scale=False)]
