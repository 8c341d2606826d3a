"""When a run is saved and exported, and what the trainer puts in a checkpoint beside the tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta

from lean_trainer.checkpoint.run import Export, RunFolder
from lean_trainer.checkpoint.settings import as_stored
from lean_trainer.checkpoint.state import json_text
from lean_trainer.errors import Interrupted, UsageError
from lean_trainer.models.source import remember_identity
from lean_trainer.trainer.algorithm import Algorithm, Record, Run
from lean_trainer.trainer.optim import needs_total
from lean_trainer.trainer.signals import exit_as_error
from lean_trainer.trainer.state import TrainerState

# How long a failed rank waits for the others. If they are stuck in the engine's collectives, they will never come.
PATIENCE_WITH_UNSAVED_STEPS, PATIENCE = timedelta(seconds=20), timedelta(seconds=2)


class Saver:
    """With no folder, nothing is saved."""

    def __init__(
        self, run: Run, folder: RunFolder | None, algorithm: Algorithm, state: TrainerState, export: Export
    ) -> None:
        self.folder, self.algorithm, self.state, self.export = folder, algorithm, state, export
        self.run, self.config, self.ranks = run, run.config, run.strategy.ranks
        self._saved = TrainerState()  # as of the newest checkpoint
        self._is_updating = False

    def resume(self, settings: Record, total: int | None, epochs: int | None) -> None:
        """Go on from the folder's newest whole checkpoint, if it has one. `total` is the run's number of steps."""
        assert self.folder is not None
        state, path = self.state, self.folder.path
        self._about_run: Record = {"settings": as_stored(settings), "total": total}
        self._about_run["first_model"] = settings.get("starting_model")
        if not (saved := self.folder.resume(self.algorithm.learners, settings, accept=self.config.accept_changes)):
            return
        # If a changed model was accepted, the frozen weights are still those that the run began with.
        if first_model := saved.get("first_model"):
            self._about_run["first_model"] = first_model
            remember_identity(self.run.learner.model, first_model)
        state.load(saved)
        self._saved.load(saved)
        self.algorithm.load_state_dict(saved.get("pending") or {})
        if state.is_past(self.config.max_steps, epochs):
            raise UsageError(f"{path} is at step {state.step}, past this run's end. Raise max_steps or epochs.")
        state.stopped &= saved["total"] == total
        if state.stopped:
            self.run.say(f"{path} was finished by stop() at step {state.step}. To go on, change max_steps or epochs.")
        else:
            self.run.say(f"Resuming from step {state.step} of {path}.")
        if saved["total"] != total and needs_total(self.config):
            self.run.say(f"The run now has {total} steps, not {saved['total']}, which changes its schedule.")

    def begin(self, config: Record) -> None:
        """The first change to the folder, once it is clear that the run has work to do."""
        if self.folder is None:
            return
        state, is_set = self.state, self.config.is_set("keep_last")
        self.folder.begin(config, step=state.step, is_evaluated=state.is_evaluated, keep_last_is_set=is_set)
        if self.config.keep_best and self._saved.step:
            self.folder.restore_best(self.algorithm.learners, self.export)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """If the block raises, the state is partly of one step and partly of the next, and must not be saved."""
        self._is_updating = True
        yield
        self._is_updating = False

    def save(self, *, background: bool) -> None:
        """Start writing a checkpoint, unless the newest one already has this state."""
        state, saved = self.state, self._saved
        is_same = (state.step, state.stopped, state.is_evaluated) == (saved.step, saved.stopped, saved.is_evaluated)
        if self.folder is None or not state.step or (is_same and not self.folder.writer.last_save_failed):
            return
        pending = self.algorithm.state_dict()
        json_text(pending, f"{type(self.algorithm).__name__}.state_dict()")  # refuses what JSON would change
        contents = asdict(state) | {"pending": pending or None} | self._about_run
        # After non-finite steps the older checkpoints may be the only sound ones, so all are kept.
        self.folder.save(self.algorithm.learners, contents, prune=not state.non_finite_in_a_row, background=background)
        saved.load(contents)
        if self.config.keep_best:
            self.folder.export_if_best(state.record, self.export)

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
        if self.config.save_every or self.config.keep_best or self._saved.step:
            self.save(background=False)
        self.folder.writer.wait()
        self.folder.export_final(self.state.step, self.export)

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
        step = self.state.step
        self.run.learner.discard_gradients()
        if not self.ranks.announce_failure(error, PATIENCE_WITH_UNSAVED_STEPS if self.folder and step else PATIENCE):
            error.add_note(f"The other ranks can't be reached, so step {step} can't be saved now.")
            return
        by_signal = self.ranks.agree(isinstance(error, Interrupted))
        saves = not self.ranks.agree(self._is_updating) and step > 0 and (by_signal or self.state.had_targets)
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
