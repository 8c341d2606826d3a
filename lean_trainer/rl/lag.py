"""The queue of rollouts: which rows and weights each is sampled from. With no lag it holds one, sampled at once.

With a lag of k, learning from rollout n starts by sending the sampler the current weights and starting rollout n + k.
Sampling and scoring each have a thread. Collectives, `advantages`, `keep` and the curriculum stay on the caller's.
"""

import json
import operator
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lean_trainer.data.loader import Batch, read_batch
from lean_trainer.errors import Interrupted, TrainingError
from lean_trainer.rl.episode import Episode, Group, as_json, set_advantages
from lean_trainer.rl.parts import Parts
from lean_trainer.rl.rollouts import Rollouts, seeded_rows, with_rows
from lean_trainer.rl.transcript import SeededRow
from lean_trainer.runtime.seeding import derive_seed, seeded_python
from lean_trainer.runtime.threads import Worker, finishes
from lean_trainer.trainer.algorithm import Record, Run


@dataclass
class QueuedRollout:
    """One batch of rows, and once they are sampled their groups. The same on all ranks, but for `future`."""

    step: int  # how many steps will have finished when learning from it starts
    rows: list[SeededRow]  # its batch, and then those of its refills
    size: int  # of its batch
    weights_step: int = 0  # how many had finished when the sampler got its weights
    future: Future[list[Group]] | None = None  # this rank's share, if it is sampled in the background
    groups: list[Group] | None = None
    kept: list[bool] = field(default_factory=list)  # what `keep` said of each group that has its advantages
    refills: int = 0
    started: bool = False


class RolloutQueue:
    def __init__(self, run: Run, rollouts: Rollouts, parts: Parts) -> None:
        self.config, self.run, self.strategy = rollouts.config, run, run.strategy
        self.rollouts, self.parts = rollouts, parts
        self.ahead: list[QueuedRollout] = []  # as of the last finished step
        self.train_data: Any = None
        self._next_ahead: list[QueuedRollout] | None = None
        self._new: list[QueuedRollout] = []  # those of them that this step started
        self._threads = (Worker(), Worker()) if self.config.max_lag else None
        self._sampling: Future[Any] | None = None  # the last work that each thread was given
        self._scoring: Future[Any] | None = None
        self._idle_since: float | None = None
        self.waits = {"trainer_wait_seconds": 0.0, "sampler_wait_seconds": 0.0}

    def take(self, batches: Iterator[Batch]) -> QueuedRollout:
        """The rollout to learn from now, with its advantages. `commit` follows once that step has finished."""
        config, queue = self.config, list(self.ahead)
        while len(queue) <= config.max_lag:
            step = self.run.step + len(queue) * config.updates_per_rollout
            if not (rows := self._next_rows(batches, key=(config.seed, step))):
                break
            queue.append(QueuedRollout(step, rows, len(rows)))
        if new := [rollout for rollout in queue if not rollout.started]:
            self.send_weights()
            for rollout in new:
                self._start(rollout)
        self._next_ahead = queue[1:]
        self._new = [rollout for rollout in new if rollout is not queue[0]]
        self._collect(queue[0])
        rollout = replace(queue[0])  # if the step fails, the saved one must be as the parts' saved state left it
        self._judge(rollout)
        if new and queue[0] is new[0]:
            self._refill(rollout, batches)
        if self.parts.curriculum is not None:
            self.parts.curriculum.observe(list(rollout.groups or ()))
        return rollout

    def refill_ahead(self, batches: Iterator[Batch]) -> None:
        """After the step's passes, while the sampler still has the weights that the new rollouts are sampled from."""
        new, self._new = self._new, []
        for rollout in new if self.config.max_refills else ():
            self._judge(rollout)
            self._refill(rollout, batches)

    def commit(self) -> None:
        if self._next_ahead is not None:
            self.ahead, self._next_ahead = self._next_ahead, None

    def send_weights(self) -> None:
        with self.strategy.ranks.failing_together():  # a rank that has failed can't be heard once the gathering starts
            self._wait(self._sampling)
        self.rollouts.sync(self.run.learner)

    def sample_now(
        self, rows: Sequence[SeededRow], size: int = 0, temperature: float | None = None, **truncation: Any
    ) -> list[Group]:
        """Every row's group, on every rank. Of a TP or CP group one rank samples for all, since they must agree."""
        own = self.strategy.shard(rows)

        def own_groups() -> list[Group]:
            self._wait(self._scoring)  # neither the sampler nor a reward is ever called from two threads at once
            with self.run.stop_request.interruptible():
                return self.rollouts.score(own, self.rollouts.play(own, size, temperature, **truncation))

        return with_rows(self.strategy.gather(self.strategy.broadcast(own_groups)), rows)

    def _next_rows(self, batches: Iterator[Batch], *, key: tuple[int, ...]) -> list[SeededRow]:
        """The data's next batch. With a curriculum it only says how many rows to pick, so that epochs still end."""
        if (batch := next(batches, None)) is None:
            return []
        if self.parts.curriculum is None:
            return seeded_rows(batch.numbers, batch.rows, key=key)
        count, length = len(batch.rows), len(self.train_data)
        picked = self.parts.curriculum.next_rows(count, random.Random(derive_seed("curriculum", *key)))
        numbers = [operator.index(number) for number in picked if hasattr(number, "__index__")]
        if len(numbers) != count or not all(0 <= number < length for number in numbers):
            raise TrainingError(f"next_rows must return {count} row numbers below {length}, not {picked!r:.80}.")
        if any(others != numbers for others in self.strategy.ranks.collect(numbers)):
            raise TrainingError("The curriculum picks other rows on another rank. Draw from next_rows' `generator`.")
        return seeded_rows(numbers, read_batch(self.train_data, numbers, seed=derive_seed(*key)), key=key)

    def _start(self, rollout: QueuedRollout) -> None:
        rollout.weights_step = self.run.step
        if self._threads is None:
            rollout.groups = self.sample_now(rollout.rows)
        elif self.strategy.ranks.is_group_leader:
            if self._idle_since is not None:
                self.waits["sampler_wait_seconds"] += time.perf_counter() - self._idle_since
            self._idle_since, own = None, self.strategy.shard(rollout.rows)
            self._sampling = played = self._threads[0].submit(lambda: self._play(own))
            self._scoring = self._threads[1].submit(lambda: self.rollouts.score(own, played.result(), seeded_python))
            rollout.future = self._scoring
        rollout.started = True

    def _play(self, rows: Sequence[SeededRow]) -> list[Group]:
        groups = self.rollouts.play(rows)
        self._idle_since = time.perf_counter()
        return groups

    def _collect(self, rollout: QueuedRollout) -> list[Group]:
        def own_groups() -> list[Group]:
            assert rollout.future is not None
            self._wait(rollout.future)
            return rollout.future.result()

        if rollout.groups is None:
            try:
                rollout.groups = with_rows(self.strategy.gather(self.strategy.broadcast(own_groups)), rollout.rows)
            except BaseException:
                rollout.started = False  # on every rank, since all raise
                raise
        return rollout.groups

    def _wait(self, future: Future[Any] | None) -> None:
        if future is not None and not future.done():
            started = time.perf_counter()
            with self.run.stop_request.interruptible():
                finishes(future)
            self.waits["trainer_wait_seconds"] += time.perf_counter() - started

    def _judge(self, rollout: QueuedRollout) -> None:
        """Give each new group its advantages, once."""
        for group in self._collect(rollout)[len(rollout.kept) :]:
            set_advantages(group, self.parts.advantages)
            rollout.kept = [*rollout.kept, bool(self.parts.keep(group))]

    def _refill(self, rollout: QueuedRollout, batches: Iterator[Batch]) -> None:
        """Sample further batches, until a batch's worth of groups are kept."""
        config = self.config
        while rollout.refills < config.max_refills and sum(rollout.kept) < rollout.size:
            if not (rows := self._next_rows(batches, key=(config.seed, rollout.step, rollout.refills + 1))):
                return
            rollout.groups = self._collect(rollout) + self.sample_now(rows)
            rollout.rows, rollout.refills = rollout.rows + rows, rollout.refills + 1
            self._judge(rollout)

    def state(self) -> list[Record]:
        """The rollouts that are ahead, once they have finished. Of one that can't finish, only which rows it has."""
        stored = []
        for rollout in self.ahead:
            if rollout.started and rollout.groups is None and not self.strategy.ranks.agree(self._has_failed(rollout)):
                self._collect(rollout)
            rows = [[row.number, self._stored_row(row.row)] for row in rollout.rows]
            episodes = [[{**vars(each), "row": {}} for each in group] for group in rollout.groups or []]
            about = {name: getattr(rollout, name) for name in ("step", "size", "weights_step", "kept", "refills")}
            stored.append(about | {"rows": rows, "groups": as_json(episodes) or None})
        return stored

    def _stored_row(self, row: Any) -> Any:
        """None if JSON can't hold it, and it can be read again instead."""
        try:
            return json.loads(json.dumps(row))
        except TypeError:
            return None if hasattr(self.train_data, "__len__") else as_json(row)

    def _has_failed(self, rollout: QueuedRollout) -> bool:
        with suppress(Interrupted):
            self._wait(rollout.future)
        return rollout.future is not None and not (rollout.future.done() and rollout.future.exception() is None)

    def load(self, stored: list[Record]) -> None:
        seed, self.ahead = self.config.seed, []
        for each in stored:
            numbers = [number for number, _ in each["rows"]]
            rows = [read_batch(self.train_data, [n], seed=seed)[0] if row is None else row for n, row in each["rows"]]
            rollout = QueuedRollout(**each)
            rollout.rows, rollout.groups = seeded_rows(numbers, rows, key=(seed, each["step"])), None
            if each["groups"]:
                groups = [[Episode(**episode) for episode in group] for group in each["groups"]]
                rollout.groups, rollout.started = with_rows(groups, rollout.rows), True
            self.ahead.append(rollout)
        if count := sum(not rollout.started for rollout in self.ahead):
            self.run.say(
                f"{count} rollout(s) had not finished when the run was saved. They are sampled again, from the current "
                "weights, so the run may differ from an unbroken one."
            )

    def close(self) -> None:
        with suppress(Interrupted):
            self._wait(self._scoring)


def upgraded(state: Record, config: Any) -> Record:
    """GRPO's saved state in today's form. Earlier releases stored one sequence for an episode, and fewer columns."""
    state = dict(state)
    if "rows" in state:
        # The first release stored no row of a rollout with equal rewards.
        rows = state["rows"] or [{"input_ids": [0, 0], "labels": [0, 0], "advantage": 0.0}] * bool(state["targets"])
        state["rows"] = [_upgraded_row(dict(row), config, state.get("has_logprobs", True)) for row in rows]
    state["ahead"] = [each if "size" in each else _upgraded_rollout(each) for each in state.get("ahead", [])]
    return state


def _upgraded_row(row: Record, config: Any, has_logprobs: bool) -> Record:
    row.setdefault("episode_length", sum(label >= 0 for label in row["labels"][1:]))
    if not any(row["input_ids"]):
        row |= dict.fromkeys(("old_logprobs", "sampler_logprobs", "reference_logprobs"), 0.0)
    if config.max_lag:
        row.setdefault("old_logprobs", row["sampler_logprobs"])
    if not has_logprobs:
        row.pop("sampler_logprobs", None)
    return row


def _upgraded_rollout(rollout: Record) -> Record:
    def episode(old: Record) -> Record:
        same = ("prompt", "logprobs", "replies", "cut_off", "error", "reward", "rewards", "rewards_not_finite")
        sequences = [{"input_ids": old["input_ids"], "labels": old["labels"]}]
        return {name: old[name] for name in same} | {
            "row_number": old["row"],
            "messages": old["turns"],
            "sequences": sequences,
        }

    groups, size = rollout["groups"] or [], len(rollout["rows"])
    refilled = [[group[0]["row"], group[0]["columns"] | {"prompt": group[0]["prompt"]}] for group in groups[size:]]
    return rollout | {
        "size": size,
        "rows": rollout["rows"] + refilled,
        "groups": [[episode(old) for old in group] for group in groups],
    }
