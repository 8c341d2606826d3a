"""Where a run stands: its counts, as a checkpoint keeps them, and its place in the data."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from lean_trainer.data.loader import Batch, Cursor, ReadFailedElsewhere
from lean_trainer.errors import OtherRankFailed, TrainingError
from lean_trainer.strategies import StepResult

MAX_NON_FINITE_IN_A_ROW = 5


@dataclass
class TrainerState:
    step: int = 0
    updates: int = 0  # the steps that were applied. A skipped step doesn't advance the schedule.
    cursor: Cursor = field(default_factory=Cursor)
    skipped: int = 0
    non_finite_in_a_row: int = 0
    had_targets: bool = False
    stopped: bool = False  # by `Trainer.stop`, which finishes the run
    record: dict[str, Any] = field(default_factory=dict)  # the last line of metrics.jsonl

    def load(self, saved: dict[str, Any]) -> None:
        """A field that an older checkpoint lacks gets its default."""
        known = {each.name: saved[each.name] for each in fields(self) if each.name in saved}
        vars(self).update(vars(TrainerState(**known)), cursor=Cursor(**saved["cursor"]))
        if self.non_finite_in_a_row >= MAX_NON_FINITE_IN_A_ROW:  # the user is trying again, so count from zero
            self.non_finite_in_a_row = 0

    def count(self, result: StepResult) -> None:
        self.step += 1
        self.updates += result.applied
        self.skipped += not result.applied
        if not (math.isfinite(result.grad_norm) or result.rescaled):
            self.non_finite_in_a_row += 1
        elif result.applied:
            self.non_finite_in_a_row = 0

    def require_not_diverged(self, *, is_last: bool) -> None:
        learned_nothing = is_last and self.non_finite_in_a_row and not self.updates
        if learned_nothing or self.non_finite_in_a_row >= MAX_NON_FINITE_IN_A_ROW:
            raise TrainingError(
                f"The loss or gradients were not finite in {self.non_finite_in_a_row} steps in a row, up to "
                f"step {self.step}. None of them was applied. Look at those rows, the rate and the precision."
            )

    @property
    def is_evaluated(self) -> bool:
        return any(name.startswith("eval_") for name in self.record)

    def is_past(self, max_steps: int | None, epochs: int | None) -> bool:
        past_steps = max_steps is not None and self.step > max_steps
        past_epochs = epochs is not None and (self.cursor.epoch, self.cursor.row) > (epochs, 0)
        return past_steps or past_epochs


class BatchFeed(Iterator[Batch]):
    """The batches that an algorithm takes. It reads one ahead when asked, to tell which step is the last."""

    def __init__(self, batches: Iterator[Batch], cursor: Cursor) -> None:
        self.cursor = cursor  # the position after the last batch that was taken
        self._batches = batches
        self._ahead: Batch | Exception | None = None
        self._seconds = 0.0

    def seconds_reading_ahead(self) -> float:
        """How long the batch that is waiting took to read. That counts toward the time of the step that takes it."""
        seconds, self._seconds = self._seconds, 0.0
        return 0.0 if self._ahead is None else seconds

    def is_empty(self) -> bool:
        if self._ahead is None:
            started = time.perf_counter()
            try:
                self._ahead = next(self._batches, None)
            except Exception as error:  # it belongs to the step that takes this batch, so the current step finishes
                if isinstance(error, OtherRankFailed) and not isinstance(error, ReadFailedElsewhere):
                    raise  # that rank has left the loop, so it won't join the rest of this step
                self._ahead = error
            self._seconds = time.perf_counter() - started
        return self._ahead is None

    def __next__(self) -> Batch:
        self.is_empty()
        batch, self._ahead = self._ahead, None
        if batch is None:
            raise StopIteration
        if isinstance(batch, Exception):
            raise batch
        self.cursor = batch.cursor
        return batch
