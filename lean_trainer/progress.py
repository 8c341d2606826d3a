"""The loop's whole state, as a checkpoint keeps it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

from lean_trainer.data.loader import Cursor
from lean_trainer.strategies import StepResult

MAX_NON_FINITE_IN_A_ROW = 5


@dataclass
class Progress:
    step: int = 0
    updates: int = 0  # steps that were applied: the schedule waits for the others
    cursor: Cursor = field(default_factory=Cursor)
    skipped: int = 0
    non_finite_in_a_row: int = 0
    had_targets: bool = False
    record: dict[str, Any] = field(default_factory=dict)  # the last line of metrics.jsonl
    pending: Any = None  # work that later steps still have to learn from, such as a rollout

    @classmethod
    def from_saved(cls, loop: dict[str, Any]) -> Self:
        """A field that an older checkpoint lacks keeps its default."""
        progress = cls(**{each.name: loop[each.name] for each in fields(cls) if each.name in loop})
        progress.cursor = Cursor(**loop["cursor"])
        progress.non_finite_in_a_row %= MAX_NON_FINITE_IN_A_ROW  # a run that they stopped gets a fresh count
        return progress

    def count(self, result: StepResult) -> None:
        self.step += 1
        self.updates += result.applied
        self.skipped += not result.applied
        if not (math.isfinite(result.grad_norm) or result.rescaled):
            self.non_finite_in_a_row += 1
        elif result.applied:
            self.non_finite_in_a_row = 0

    @property
    def diverged(self) -> bool:
        return self.non_finite_in_a_row >= MAX_NON_FINITE_IN_A_ROW

    def is_past(self, max_steps: int | None, epochs: int | None) -> bool:
        return self.step > (max_steps or math.inf) or (self.cursor.epoch, self.cursor.row) > (epochs or math.inf, 0)
