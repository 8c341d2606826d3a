"""From scored episodes to their advantages, and then to rows for `Learner.forward_backward`."""

import copy
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from lean_trainer.data.chat.messages import Message
from lean_trainer.errors import TrainingError
from lean_trainer.models.structure import IGNORE
from lean_trainer.objectives.rows import KNOWN_COLUMNS, OTHER_TARGETS


@dataclass
class Episode:
    """One try at one row of the data."""

    row: Mapping[str, Any] = field(default_factory=dict)
    row_number: int = 0  # in the data
    prompt: Any = None  # what the first call showed the model: text or messages
    messages: list[Message] = field(default_factory=list)  # all that follows the prompt
    # `input_ids` and `labels`, one pair for each context. Only sampled tokens are targets, each of them once.
    sequences: list[dict[str, list[int]]] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for each of `token_ids`
    replies: int = 0
    cut_off: bool = False  # by a limit on tokens
    error: str | None = None  # why it was lost
    reward: float | None = None  # None if it is unscored
    rewards: dict[str, float | None] = field(default_factory=dict)  # by name, before weighting
    rewards_not_finite: int = 0
    advantage: float | list[float] | None = None  # one number, or one for each of `token_ids`

    @property
    def token_ids(self) -> list[int]:
        """The sampled tokens."""
        return [label for sequence in self.sequences for label in sequence["labels"] if label != IGNORE]


Group = list[Episode]
Advantages = Callable[[Group], Any]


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


def set_advantages(group: Group, advantages: Advantages) -> None:
    """The function sees only the scored episodes, and only if there are two to compare. The others get 0."""
    scored = [episode for episode in group if episode.reward is not None]
    for episode in group:
        episode.advantage = 0.0
    if len(scored) < 2:
        return
    values = advantages(scored)
    if not isinstance(values, Sequence | Tensor | np.ndarray) or len(values) != len(scored):
        raise TrainingError(f"`advantages` must return a list with {len(scored)} entries, not {values!r:.80}.")
    for episode, value in zip(scored, values, strict=True):
        array = np.asarray(value.tolist() if isinstance(value, Tensor) else value, dtype=np.float64)
        if not np.isfinite(array).all() or (array.ndim and array.shape != (len(episode.token_ids),)):
            raise TrainingError(
                "`advantages` must give an episode one finite number, or one for each of its "
                f"{len(episode.token_ids)} sampled tokens, not {value!r:.80}."
            )
        episode.advantage = array.tolist()


def has_advantage(group: Group) -> bool:
    return any(np.any(episode.advantage) for episode in group)


def to_rows(groups: Sequence[Group], *, advantages: Advantages | None = None) -> list[dict[str, Any]]:
    """A row for each context of each episode that wasn't lost. Without `advantages`, episodes keep those they have.

    Beside `input_ids` and `labels`, a row has `advantage`, the sampler's log-probabilities as both `old_logprobs` and
    `sampler_logprobs`, `episode_length` in sampled tokens, and the numeric columns of the data's row.
    """
    if advantages:
        for group in groups:
            set_advantages(group, advantages)
    return [row for group in groups for episode in group if not episode.error for row in _rows_of(episode)]


def _rows_of(episode: Episode) -> list[dict[str, Any]]:
    numbers = {name: float(value) for name, value in episode.row.items() if _is_for_the_loss(name, value)}
    rows, start, length = [], 0, len(episode.token_ids)
    for sequence in episode.sequences:
        own = slice(start, start := start + len(sequence["labels"]) - sequence["labels"].count(IGNORE))
        row: dict[str, Any] = {**numbers, **sequence, "episode_length": length}
        row["old_logprobs"] = row["sampler_logprobs"] = episode.logprobs[own]
        if episode.advantage is not None:
            row["advantage"] = episode.advantage[own] if isinstance(episode.advantage, list) else episode.advantage
        if own.stop > own.start:
            rows.append(row)
    # Over HTTP a slow call can't be told from a later one, so the calls' order must not decide the rows'.
    return sorted(rows, key=lambda row: (row["input_ids"], row["labels"]))


def _is_for_the_loss(column: str, value: Any) -> bool:
    """A number that a float can hold, under a name that the model doesn't read as an input."""
    is_input = column in KNOWN_COLUMNS and column not in OTHER_TARGETS
    is_number = isinstance(value, int | float | np.number)
    return is_number and not abs(value) > sys.float_info.max and not is_input


def text_of(episode: Episode) -> str:
    """All that followed the prompt."""
    return "".join(str(message.get("content")) for message in episode.messages)


def own_copy(value: Any) -> Any:
    """A copy that a user's function may change. Objects that aren't data, such as a client, stay shared."""
    if isinstance(value, dict):
        return {key: own_copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [own_copy(item) for item in value]
    return copy.deepcopy(value) if isinstance(value, set | np.ndarray | Tensor) else value


def as_json(value: Any) -> Any:
    """A copy that JSON can hold, with text in place of anything else."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))
