"""What the trainer asks of an algorithm, and what it offers in return."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lean_trainer.data.loader import Batch, Cursor, Loader, ReadFailedElsewhere
from lean_trainer.errors import OtherRankFailed
from lean_trainer.learner import Learner
from lean_trainer.report import Reporter
from lean_trainer.runtime.signals import StopRequest
from lean_trainer.trainer.config import TrainConfig

Record = dict[str, Any]


class Run:
    """The part of a `Trainer` that its algorithm may use."""

    def __init__(self, config: TrainConfig, learner: Learner, reporter: Reporter, step: Callable[[], int]) -> None:
        self.config, self.learner, self.strategy = config, learner, learner.strategy
        self._reporter, self._step = reporter, step
        self.stop_request = StopRequest()  # true once a signal has asked the run to stop

    @property
    def step(self) -> int:
        """How many steps have finished. Seed random numbers with it, so that a resumed run draws the same ones."""
        return self._step()

    def batches(self, rows: Any, *, size: int | None = None, whole: bool = True) -> Iterator[Batch]:
        """One pass over the rows, in order, as global batches of `size` rows (by default, `batch_size`).

        All ranks must call it, with the same rows. Unless `whole`, a batch holds only this rank's share.
        """
        return self.loader(rows, size=size, whole=whole).batches(Cursor(), epochs=1)

    def loader(self, rows: Any, *, size: int | None = None, whole: bool = True, shuffle: bool = False) -> Loader:
        """It refuses rows that differ between ranks."""
        return Loader(
            rows,
            batch_size=size or self.config.batch_size,
            seed=self.config.seed,
            shuffle=shuffle,
            workers=self.config.workers,
            select=None if whole else self.strategy.shard,
            collect=self.strategy.ranks.collect,
        )

    def say(self, text: str) -> None:
        """Print a message once, whatever the number of ranks, without breaking the progress bar."""
        self._reporter.say(text)

    def log_completions(self, lines: Iterable[Mapping[str, Any]], *, step: int) -> None:
        """Append to the run's completions.jsonl. Outside `fit` nothing is written."""
        self._reporter.log_completions({"step": step, **line} for line in lines)


class Algorithm(ABC):
    """What a step does. The `Trainer` owns the rest: data order, schedule, logging, checkpoints and signals.

    Only `learn` is required. Every method is called on all ranks, in the same order.
    To take `eval_data`, add `evaluate(rows)`, which returns a dict of metrics, the same on every rank.
    """

    run: Run
    #: Whether the model's dropout is on in training. None: on for cross-entropy, off for a loss function.
    dropout: bool | None = None
    #: How many steps one batch usually lasts. The schedule's length is computed from it.
    steps_per_batch = 1
    #: If false, a batch holds only this rank's share of the rows, which saves reading the others.
    reads_whole_batch = True
    #: The error for a run in which no step had a target.
    no_targets_message = "No row of train_data had a target, so nothing was learned. Are all labels -100?"

    def bind(self, run: Run) -> None:
        """Called once, when the trainer has built its learner."""
        self.run = run

    @property
    def learners(self) -> Mapping[str, Learner]:
        """What a checkpoint holds, by the prefix of its tensors' names. The trained learner's prefix is empty."""
        return {"": self.run.learner}

    def check(self, data: Any, title: str) -> None:  # noqa: B027 - optional
        """Before the first step, raise `UsageError` for data that can't be used. `title` names it in messages."""

    def learning_settings(self) -> Record:
        """JSON values beyond the config that a resumed run must have in common with the saved one."""
        return {}

    @abstractmethod
    def learn(self, batches: Iterator[Batch]) -> Record:
        """Compute one step's gradients, and return `forward_backward`'s result with any other metrics.

        Take as many batches as the step needs: none to use a rollout again, several to refill or to sample ahead.
        There is at least one, unless `has_pending` is true. The trainer applies the update.
        """

    def after_step(self, record: Record) -> Record:
        """Called after the update. Returns the record to log."""
        return record

    @property
    def has_pending(self) -> bool:
        """Whether rows that were taken still have to be learned from. If so, the run goes on after the data ends."""
        return False

    def state_dict(self) -> Record:
        """JSON values for a checkpoint, the same on every rank. Rows that were taken and not learned from go here.

        It is also saved when `learn` raises, so it must then still describe the last finished step.
        """
        return {}

    def load_state_dict(self, state: Record) -> None:  # noqa: B027 - optional
        """Go on from what `state_dict` returned."""

    def finish(self) -> None:  # noqa: B027 - optional
        """Called when the run has reached its end, before the last checkpoint and the export."""

    def close(self) -> None:  # noqa: B027 - optional
        """Called when `fit` ends, in whatever way, to end background work. It must hold no collective."""


class BatchFeed(Iterator[Batch]):
    """The batches that an algorithm takes. It reads one ahead when asked, to tell which step is the last."""

    def __init__(self, batches: Iterator[Batch], cursor: Cursor) -> None:
        self.cursor = cursor  # the position after the last batch that was taken
        self._batches = batches
        self._ahead: Batch | Exception | None = None
        self.seconds_ahead = 0.0  # that the waiting batch took to read, which count toward the step that takes it

    def is_empty(self) -> bool:
        if self._ahead is None:
            started = time.perf_counter()
            try:
                self._ahead = next(self._batches, None)
            except Exception as error:  # it belongs to the step that takes this batch, so the current step finishes
                if isinstance(error, OtherRankFailed) and not isinstance(error, ReadFailedElsewhere):
                    raise  # that rank has left the loop, so it won't join the rest of this step
                self._ahead = error
            self.seconds_ahead = time.perf_counter() - started
        return self._ahead is None

    def __next__(self) -> Batch:
        self.is_empty()
        batch, self._ahead, self.seconds_ahead = self._ahead, None, 0.0
        if batch is None:
            raise StopIteration
        if isinstance(batch, Exception):
            raise batch
        self.cursor = batch.cursor
        return batch
