"""Where a run stands, and when that is saved and exported."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from datetime import timedelta

from lean_trainer.checkpoint.run import Export, RunFolder
from lean_trainer.checkpoint.settings import as_stored
from lean_trainer.checkpoint.state import json_text
from lean_trainer.data.loader import Cursor
from lean_trainer.errors import Interrupted, TrainingError, UsageError
from lean_trainer.models.source import remember_identity
from lean_trainer.runtime.signals import exit_as_error
from lean_trainer.strategies import StepResult
from lean_trainer.trainer.algorithm import Algorithm, Record, Run
from lean_trainer.trainer.optim import needs_total

MAX_NON_FINITE_IN_A_ROW = 5
# How long a failed rank waits for the others. If they are stuck in the engine's collectives, they will never come.
PATIENCE_WITH_UNSAVED_STEPS, PATIENCE = timedelta(seconds=20), timedelta(seconds=2)


@dataclass
class Progress:
    """The counts that a checkpoint keeps, as `trainer.progress`."""

    step: int = 0
    updates: int = 0  # the steps that were applied. A skipped step doesn't advance the schedule.
    cursor: Cursor = field(default_factory=Cursor)
    skipped: int = 0
    non_finite_in_a_row: int = 0
    had_targets: bool = False
    stopped: bool = False  # by `Trainer.stop`, which finishes the run
    record: Record = field(default_factory=dict)  # the last line of metrics.jsonl

    def load(self, saved: Record) -> None:
        """A field that an older checkpoint lacks gets its default."""
        known = {each.name: saved[each.name] for each in fields(self) if each.name in saved}
        vars(self).update(vars(Progress(**known)), cursor=Cursor(**saved["cursor"]))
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

    @property
    def stage(self) -> tuple[int, bool, bool]:
        """What tells two checkpoints of a run apart. One step can be saved again, once evaluated or stopped."""
        return self.step, self.stopped, self.is_evaluated


class Saver:
    """Resumes, saves and exports a run. With no folder, nothing is saved."""

    def __init__(self, run: Run, folder: RunFolder | None, algorithm: Algorithm, progress: Progress, export: Export):
        self.folder, self.algorithm, self.progress, self.export = folder, algorithm, progress, export
        self.run, self.config, self.ranks = run, run.config, run.strategy.ranks
        self._saved: tuple[int, bool, bool] | None = None  # the stage of the newest checkpoint
        self._is_updating = False

    def resume(self, settings: Record, total: int | None) -> None:
        """Go on from the folder's newest whole checkpoint, if it has one. `total` is the run's number of steps."""
        assert self.folder is not None
        progress, path = self.progress, self.folder.path
        first_model = settings.get("starting_model")
        self._about_run: Record = {"settings": as_stored(settings), "total": total, "first_model": first_model}
        if not (saved := self.folder.resume(self.algorithm.learners, settings, accept=self.config.accept_changes)):
            return
        # If a changed model was accepted, the frozen weights are still those that the run began with.
        if first_model := saved.get("first_model"):
            self._about_run["first_model"] = first_model
            remember_identity(self.run.learner.model, first_model)
        progress.load(saved)
        self._saved = progress.stage
        self.algorithm.load_state_dict(saved.get("pending") or {})
        step, cursor = progress.step, progress.cursor
        max_steps, epochs = self.config.max_steps or math.inf, self.config.epoch_limit or math.inf
        if step > max_steps or (cursor.epoch, cursor.row) > (epochs, 0):
            raise UsageError(f"{path} is at step {step}, past this run's end. Raise max_steps or epochs.")
        progress.stopped &= saved["total"] == total
        if progress.stopped:
            self.run.say(f"{path} was finished by stop() at step {step}. To go on, change max_steps or epochs.")
        else:
            self.run.say(f"Resuming from step {step} of {path}.")
        if saved["total"] != total and needs_total(self.config):
            self.run.say(f"The run now has {total} steps, not {saved['total']}, which changes its schedule.")

    def begin(self, config: Record) -> None:
        """The first change to the folder, once it is clear that the run has work to do."""
        if self.folder is None:
            return
        progress, is_set = self.progress, self.config.is_set("keep_last")
        self.folder.notes.derived = sorted(config.keys() - self.config.settings().keys())
        self.folder.begin(config, step=progress.step, is_evaluated=progress.is_evaluated, keep_last_is_set=is_set)
        if self.config.keep_best and self._saved:
            self.folder.restore_best(self.algorithm.learners, self.export)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """If the block raises, the state is partly of one step and partly of the next, and must not be saved."""
        self._is_updating = True
        yield
        self._is_updating = False

    def save(self, *, background: bool) -> None:
        """Start writing a checkpoint, unless the newest one already has this state."""
        folder, progress = self.folder, self.progress
        if folder is None or not progress.step:
            return
        if progress.stage == self._saved and not folder.writer.last_save_failed:
            return
        pending = self.algorithm.state_dict()
        json_text(pending, f"{type(self.algorithm).__name__}.state_dict()")  # refuses what JSON would change
        contents = asdict(progress) | {"pending": pending or None} | self._about_run
        # After non-finite steps the older checkpoints may be the only sound ones, so all are kept.
        folder.save(self.algorithm.learners, contents, prune=not progress.non_finite_in_a_row, background=background)
        self._saved = progress.stage
        if self.config.keep_best:
            folder.export_if_best(progress.record, self.export)

    def poll(self) -> None:
        """After each step: raise if a checkpoint that was being written in the background has failed."""
        if self.folder is None:
            return
        self.folder.writer.poll()
        every, total = self.config.save_every, self._about_run["total"]
        if self.config.keep_best or (every and (total is None or every < total)):  # there will be saves on the way
            self.folder.writer.reserve(self.algorithm.learners)

    def finish(self) -> None:
        if self.folder is None:
            return
        # If there is an earlier checkpoint, a rerun would go back to it.
        if self.config.save_every or self.config.keep_best or self._saved:
            self.save(background=False)
        self.folder.writer.wait()
        self.folder.export_final(self.progress.step, self.export)

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """If the block raises, first save the last finished step, if all ranks can still take part."""
        try:
            with exit_as_error():
                yield
        except (Exception, Interrupted) as error:
            self._save_after(error)
            raise

    def _save_after(self, error: BaseException) -> None:
        step = self.progress.step
        self.run.learner.discard_gradients()
        if not self.ranks.announce_failure(error, PATIENCE_WITH_UNSAVED_STEPS if self.folder and step else PATIENCE):
            error.add_note(f"The other ranks can't be reached, so step {step} can't be saved now.")
            return
        by_signal = self.ranks.agree(isinstance(error, Interrupted))
        saves = not self.ranks.agree(self._is_updating) and step > 0 and (by_signal or self.progress.had_targets)
        try:
            if saves:
                self.save(background=False)
            if self.folder:
                self.folder.writer.wait()
        except Exception as problem:
            if by_signal:
                raise
            if str(problem) != str(error):
                error.add_note(f"Saving step {step} failed too: {problem}")
            return
        if by_signal:
            advice = "Run again to go on." if self.folder else "There is no output_dir, so nothing is saved."
            self.run.say(f"Stopped by a signal after step {step}. {advice}")
            raise Interrupted from None
        if self.folder and saves:
            self.run.say(f"Saved step {step}, the last one before the error.")
