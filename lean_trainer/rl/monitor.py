"""What is logged of a rollout, and the warnings for a run that goes on without learning what it should."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any

from lean_trainer.errors import TrainingError
from lean_trainer.rl.config import GRPOConfig
from lean_trainer.rl.episode import Episode, Group, as_json, has_advantage, text_of
from lean_trainer.trainer.evaluation import standard_error

LOGGED_EPISODES = 16
LOGGED_CHARACTERS = 2000
SHOWN_CHARACTERS = 300
FIRST_WARNING = 10  # rollouts in a row with no advantage. It warns again each time that count has doubled.
MOST_FAILED_ROLLOUTS = 3
# Mean gaps between two log-probabilities of a token that rounding doesn't explain, or with lag, a few updates either.
GAP_IN_FP32, GAP_IN_16_BITS, GAP_WITH_LAG = 1e-3, 0.1, 0.5


def summarize(groups: Sequence[Group], *, with_turns: bool) -> dict[str, Any]:
    """A mean is None if nothing was scored."""
    episodes = [episode for group in groups for episode in group if not episode.error]
    measures = {name: _mean(chain.from_iterable(rows)) for name, rows in scores_by_row(groups).items()}
    measures |= {
        "rewards_not_finite": sum(episode.rewards_not_finite for episode in episodes),
        "completion_length": _mean(len(episode.token_ids) for episode in episodes),
        "cut_off_share": _mean(episode.cut_off for episode in episodes),
    }
    if with_turns:
        measures["turns"] = _mean(episode.replies for episode in episodes)
        measures["lost_episodes"] = sum(map(len, groups)) - len(episodes)
    return measures


def scores_by_row(groups: Sequence[Group]) -> dict[str, list[list[float]]]:
    """Each group's totals, as `reward`, and its scores from each function, as `reward/NAME`."""
    names = next((episode.rewards for group in groups for episode in group if not episode.error), {})
    return {"reward": _scores(groups, None)} | {f"reward/{name}": _scores(groups, name) for name in names}


def _scores(groups: Sequence[Group], name: str | None) -> list[list[float]]:
    """One reward's scores, or the totals, in the groups that it applies to.

    An episode that was lost or unscored is no success: it counts as 0, or as the lowest score if that is lower.
    """
    rows = []
    for group in groups:
        values = [episode.reward if name is None else episode.rewards.get(name) for episode in group]
        has_failed = all(episode.error for episode in group) or any(episode.rewards_not_finite for episode in group)
        if has_failed or any(value is not None for value in values):
            rows.append(values)
    known = [score for row in rows for score in row if score is not None]
    floor = min([0.0, *known])
    return [[floor if score is None else score for score in row] for row in rows] if known else []


def evaluation_metrics(
    groups: Sequence[Group], config: GRPOConfig, weights: Mapping[str, float], *, with_turns: bool
) -> dict[str, float]:
    """`summarize`, and pass@k for a reward that can be passed. With `eval_only`, the standard errors too."""
    measures, scores = summarize(groups, with_turns=with_turns), scores_by_row(groups)
    if config.eval_samples > 1:
        name, mark = f"pass_at_{config.eval_samples}", config.pass_reward
        passed = [any(each.reward is not None and each.reward >= mark for each in group) for group in groups]
        is_asked_for = config.is_set("pass_reward") or (config.keep_best or "").endswith(name)
        if any(passed) or is_asked_for or _best_total(scores, weights) >= mark:
            measures[name], scores[name] = fmean(passed), [[float(each)] for each in passed]
    for name, rows in scores.items() if config.eval_only else ():
        measures[f"{name}_stderr"] = standard_error([*map(sum, rows)], [*map(len, rows)]) if rows else None
    return {name: value for name, value in measures.items() if value is not None}


def _best_total(scores: dict[str, list[list[float]]], weights: Mapping[str, float]) -> float:
    """A reward that is right or wrong may give 0 or 1. Any other, such as a probability, gives what it was seen to."""
    best = []
    for name, rows in scores.items():
        if name != "reward" and (seen := set(chain.from_iterable(rows))):
            weight = weights.get(name.removeprefix("reward/"), 1.0)
            best.append(max(weight * score for score in ({0, 1} if seen <= {0, 1} else seen)))
    return math.fsum(best)


def _mean(values: Iterable[float]) -> float | None:
    known = list(values)
    return fmean(known) if known else None


def evaluation_lines(groups: Sequence[Group], *, keep_all: bool) -> list[dict[str, Any]]:
    """Each row's first sample, then each row's second, whatever their rewards: every evaluation logs the same ones."""
    places = [(row, sample) for sample in range(len(groups[0])) for row in range(len(groups))]
    if not keep_all:
        lost = [(row, sample) for row, sample in places if groups[row][sample].error]
        places = list(dict.fromkeys(lost[:1] + places))[:LOGGED_EPISODES]
    return [_line(groups[row][sample], "eval") | {"sample": sample} for row, sample in sorted(places)]


def training_lines(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The best episode, the worst and one that was lost. Then one of each prompt in turn, from the groups' two ends."""
    episodes = list(chain.from_iterable(groups))
    scored = [index for index, episode in enumerate(episodes) if episode.reward is not None]
    by_reward = sorted(scored, key=lambda index: episodes[index].reward or 0.0)
    lost = [index for index, episode in enumerate(episodes) if episode.error]
    size, orders = len(groups[0]), []
    for first in range(0, len(episodes), size):
        order = sorted(range(first, first + size), key=lambda index: -(episodes[index].reward or 0.0))
        orders.append([*order[:1], *reversed(order[1:])])
    in_turn = (index for turn in zip_longest(*orders) for index in turn)
    chosen = list(dict.fromkeys([*by_reward[-1:], *by_reward[:1], *lost[:1], *in_turn]))[:LOGGED_EPISODES]
    return [_line(episodes[index], "train") for index in sorted(chosen)]


def _line(episode: Episode, split: str) -> dict[str, Any]:
    replies = [message["content"] for message in episode.messages if message["role"] == "assistant"]
    advantage = episode.advantage
    line = {
        "split": split,
        "row": episode.row_number,
        "prompt": episode.prompt,
        "completion": replies[-1] if replies else "",
        "turns": episode.messages,
        "columns": {str(name): _shortened(value) for name, value in episode.row.items() if name != "prompt"},
        "reward": episode.reward,
        "rewards": episode.rewards,
        "advantage": _mean(advantage) if isinstance(advantage, list) else advantage,
        "cut_off": episode.cut_off,
    }
    return line | ({"error": episode.error} if episode.error else {})


def _shortened(value: Any) -> Any:
    text = value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
    return as_json(value) if len(text) <= LOGGED_CHARACTERS else f"{text[:LOGGED_CHARACTERS]}..."


class Monitor:
    """Each warning is given when it is first due, and again each time its figure has doubled."""

    def __init__(self, say: Callable[[str], None], *, in_fp32: bool, lags: bool, needs_scores: bool) -> None:
        self._warn = lambda text: say(f"warning: {text}")
        rounding = GAP_IN_FP32 if in_fp32 else GAP_IN_16_BITS
        self._gap_limit = GAP_WITH_LAG if lags else rounding
        self._first_gap: float | None = None
        self._lost, self._lost_limit, self._failed_in_a_row = 0, 1, 0
        self._equal_in_a_row, self._equal_limit, self._had_advantage = 0, FIRST_WARNING, False
        self._equal_episodes: list[Episode] = []
        self._has_seen_nan, self._lacks_scores = False, needs_scores

    def after_rollout(self, groups: Sequence[Group]) -> None:
        episodes = list(chain.from_iterable(groups))
        if not self._has_seen_nan and any(episode.rewards_not_finite for episode in episodes):
            self._has_seen_nan = True
            self._warn("A reward gave NaN or infinity. Such episodes are unscored, and counted in rewards_not_finite.")
        self._lacks_scores &= all(episode.reward is None for episode in episodes)
        self._count_lost(episodes)
        if any(map(has_advantage, groups)):
            self._equal_in_a_row, self._equal_limit, self._had_advantage = 0, FIRST_WARNING, True
        elif kept := [episode for episode in episodes if not episode.error]:
            self._equal_in_a_row, self._equal_episodes = self._equal_in_a_row + 1, kept
            if self._equal_in_a_row >= self._equal_limit:
                self._equal_limit *= 2
                self._report_equal_rewards()

    def _count_lost(self, episodes: Sequence[Episode]) -> None:
        lost = [episode for episode in episodes if episode.error]
        self._lost += len(lost)
        self._failed_in_a_row = self._failed_in_a_row + 1 if 2 * len(lost) > len(episodes) else 0
        if not lost:
            return
        cause = f"In row {lost[0].row_number}, {lost[0].error}."
        if self._failed_in_a_row >= MOST_FAILED_ROLLOUTS:
            raise TrainingError(f"Most episodes were lost in {self._failed_in_a_row} rollouts in a row. {cause}")
        if self._lost >= self._lost_limit:
            self._lost_limit = 2 * self._lost
            self._warn(f"{self._lost} episode(s) lost so far, and counted in lost_episodes. {cause}")

    def after_step(self, gap: float | None) -> None:
        """For a sampler whose log-probabilities move away from the trainer's, as when new weights don't reach it."""
        if gap is None:
            return
        if self._first_gap is None:  # a sampler may compute in fewer bits than the trainer
            self._first_gap, self._gap_limit = gap, max(self._gap_limit, min(3 * gap, GAP_IN_16_BITS))
        if gap > self._gap_limit:
            self._gap_limit = 2 * gap
            self._warn(
                f"The sampler's log-probabilities are {gap:.3g} from the trainer's (sampler_gap), and were "
                f"{self._first_gap:.3g} at first. It may have stale weights, or sample from another distribution."
            )

    def at_end(self) -> None:
        """For a run that had no advantage at all, and was too short for a warning so far."""
        if not self._had_advantage and 0 < self._equal_in_a_row < FIRST_WARNING:
            self._report_equal_rewards()

    def _report_equal_rewards(self) -> None:
        """A run in which nothing has ever been scored can't learn, and stops."""
        episodes, sample = self._equal_episodes, self._equal_episodes[0]
        if all(episode.reward is None for episode in episodes):
            cause = "no reward function gave a number. Does the data have the columns that they read?"
        else:
            cause = "the completions of each prompt all got the same reward. The task may be too hard or too easy."
        if all(episode.cut_off for episode in episodes):
            cause += " All were cut off: try a larger max_new_tokens."
        prompt = sample.prompt if isinstance(sample.prompt, str) else sample.prompt[-1].get("content")
        text = (
            f"No signal to learn from in the last {self._equal_in_a_row} rollout(s): {cause}\n"
            f"  prompt:     {_end_of(str(prompt))}\n"
            f"  completion: {_end_of(text_of(sample))}\n"
            f"  rewards:    {sample.rewards}"
        )
        if self._lacks_scores:
            raise TrainingError(text)
        self._warn(text)


def _end_of(text: str) -> str:
    """The end is where the question or the answer stands. `repr` escapes a terminal's control characters."""
    return "..." * (len(text) > SHOWN_CHARACTERS) + repr(text[-SHOWN_CHARACTERS:])
