"""Experiment trackers. W&B and MLflow keep one run across resumes, and are told how it ended."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lean_trainer.checkpoint.files import writing
from lean_trainer.checkpoint.run import RunFolder
from lean_trainer.errors import Interrupted, TrainingError, UsageError
from lean_trainer.runtime.private import trackers_without_state

logger = logging.getLogger("lean_trainer")
Log = Callable[[dict[str, Any], int], object]
PROJECT = "lean_trainer"
# MLflow refuses a name such as <lambda>, and its file store can't hold both `reward` and `reward/NAME`.
NOT_IN_MLFLOW_NAMES = re.compile(r"[^\w. -]")
WANDB_EXIT_CODES = {"FINISHED": 0, "FAILED": 1, "KILLED": 255}  # the last is what W&B itself gives a Ctrl-C


class Tracker(NamedTuple):
    log: Log
    finish: Callable[[str], object]  # gets FINISHED, FAILED or KILLED
    run_id: str | None = None


def require_trackers(names: Sequence[str], folder: RunFolder | None) -> None:
    from accelerate.tracking import get_available_trackers

    installed = [str(name) for name in get_available_trackers()]
    if isinstance(names, str) or not set(names) <= set(installed):
        raise UsageError(f"report_to is {names!r}, and must be a tuple of installed trackers: {installed}.")
    if folder is None:
        raise UsageError("report_to needs an output_dir.")


@contextmanager
def open_tracker(name: str, folder: RunFolder, *, resumes: bool) -> Iterator[Log]:
    """A function that logs a step's values. The tracker is finished when the block ends."""
    files = folder.path / name if name == "tensorboard" else f"to the {name} tracker"
    settings = {key: each if isinstance(each, int | float | str) else str(each) for key, each in folder.config.items()}
    run_id, status = folder.notes.tracker_runs.get(name) if resumes else None, "FAILED"

    def log(values: dict[str, Any], step: int) -> None:
        with writing(files):
            tracker.log(values, step)

    with trackers_without_state():
        try:
            with writing(files):
                start = {"wandb": _wandb, "mlflow": _mlflow}.get(name)
                tracker = start(folder, settings, run_id) if start else _through_accelerate(name, folder, settings)
        except TrainingError:
            raise
        except Exception as error:
            raise UsageError(f"Can't start the {name} tracker: {error}") from error
        try:
            if tracker.run_id:
                folder.remember_tracker_run(name, tracker.run_id)
            yield log
            status = "FINISHED"
        except (Interrupted, KeyboardInterrupt):
            status = "KILLED"
            raise
        finally:
            with writing(files):
                tracker.finish(status)


def _wandb(folder: RunFolder, settings: dict[str, Any], run_id: str | None) -> Tracker:
    import wandb

    project, name = os.environ.get("WANDB_PROJECT", PROJECT), os.environ.get("WANDB_NAME", folder.path.resolve().name)
    run = wandb.init(project=project, id=run_id, resume="allow" if run_id else None, name=None if run_id else name)
    run.config.update(settings, allow_val_change=True)
    # W&B's own step can't go back, so it would drop the steps that a resumed run takes again.
    run.define_metric("*", step_metric="step")
    return Tracker(
        lambda values, step: run.log(values | {"step": step}),
        lambda status: run.finish(exit_code=WANDB_EXIT_CODES[status]),
        run.id,
    )


def _mlflow(folder: RunFolder, settings: dict[str, Any], run_id: str | None) -> Tracker:
    import mlflow

    if run_id and not _is_in_mlflow(run_id):
        logger.warning("MLflow no longer has the run %s, so this one goes on in a new run.", run_id)
        run_id = None
    options: dict[str, Any] = {} if run_id else {"run_name": folder.path.resolve().name}
    if not (run_id or os.environ.keys() & {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID"}):
        experiment = mlflow.get_experiment_by_name(PROJECT)
        options["experiment_id"] = experiment.experiment_id if experiment else mlflow.create_experiment(PROJECT)
    tags = json.loads(os.environ.get("MLFLOW_TAGS", "{}"))
    run = mlflow.start_run(run_id=run_id, nested=bool(mlflow.active_run()), tags=tags, **options)
    logged = run.data.params  # which can't be changed, so a new value becomes a tag
    mlflow.log_params({name: value for name, value in settings.items() if name not in logged})
    mlflow.set_tags({name: value for name, value in settings.items() if logged.get(name, str(value)) != str(value)})

    def log(values: dict[str, Any], step: int) -> None:
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        mlflow.log_metrics({NOT_IN_MLFLOW_NAMES.sub("_", name): value for name, value in numbers.items()}, step=step)

    return Tracker(log, mlflow.end_run, run.info.run_id)


def _is_in_mlflow(run_id: str) -> bool:
    import mlflow

    try:
        return mlflow.get_run(run_id).info.lifecycle_stage == "active"
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False


def _through_accelerate(name: str, folder: RunFolder, settings: dict[str, Any]) -> Tracker:
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    # The strategy knows the main rank. Asking accelerate would set up its global state, and a process group.
    kind: Any = type(name, (LOGGER_TYPE_TO_CLASS[name],), {"main_process_only": False})
    tracker = kind(name, folder.path) if kind.requires_logging_directory else kind(PROJECT)
    tracker.start()
    tracker.store_init_configuration(settings)
    return Tracker(lambda values, step: tracker.log(values, step=step), lambda status: tracker.finish())
