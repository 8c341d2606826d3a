"""The real W&B and MLflow, offline: what they hold after a run that crashes, is resumed, and finishes."""

import json
import os
import signal
import struct
from unittest import mock

import pytest
from episodes import Seeded, trainer_for
from helpers import Regressor, regression_rows
from resumable import without_curves

from lean_trainer import TrainConfig, Trainer, UsageError
from lean_trainer.errors import Interrupted

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    settings |= {f"WANDB__DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")}
    settings |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    settings["MLFLOW_TRACKING_URI"] = (tmp_path / "store").as_uri()
    with mock.patch.dict(os.environ, settings, clear=True), without_curves():
        yield


def fit(tracker, steps, *, folder="first", after_step_2=lambda: None):
    config = TrainConfig(output_dir=folder, batch_size=4, lr=0.01, max_steps=steps, report_to=(tracker,))
    callbacks = [lambda _, record: record["step"] == 2 and after_step_2()]
    Trainer(Regressor(), config, train_data=regression_rows(8), callbacks=callbacks).fit()
    with open(f"{folder}/metrics.jsonl") as file:
        return {record["step"]: record["loss"] for record in map(json.loads, file)}


def wandb_records(path):
    """The file that `wandb sync` would send: a LevelDB log of protocol buffers. These fit in its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    while at < len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        assert kind == 1  # a whole record
        yield Record.FromString(data[at + 7 : at + 7 + length])
        at += 7 + length


def test_wandb_has_one_run_that_failed_and_then_finished(tmp_path):
    import wandb

    try:
        with pytest.raises(ZeroDivisionError):
            fit("wandb", 3, after_step_2=lambda: 1 / 0)
        (tmp_path / "wandb").rename(tmp_path / "attempt-1")  # an offline folder is named by the second
        losses = fit("wandb", 4)
    finally:
        wandb.teardown()
    files = [next((tmp_path / folder).glob("offline-run-*/*.wandb")) for folder in ("attempt-1", "wandb")]
    records = [record for file in files for record in wandb_records(file)]
    first, second = (record.run for record in records if record.HasField("run"))
    assert first.run_id == second.run_id
    assert (first.project, second.project, first.display_name) == ("lean_trainer", "lean_trainer", "first")
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    rows = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]
    assert {row["step"]: row["loss"] for row in rows} == losses and len(losses) == 4


def test_mlflow_has_one_run_that_failed_and_then_finished():
    import mlflow

    def runs():
        return mlflow.search_runs(experiment_names=["lean_trainer"], output_format="list")

    with pytest.raises(ZeroDivisionError):
        fit("mlflow", 3, after_step_2=lambda: 1 / 0)
    assert [run.info.status for run in runs()] == ["FAILED"]
    losses = fit("mlflow", 4)
    (run,) = runs()
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    assert (run.data.params["max_steps"], run.data.tags["max_steps"]) == ("3", "4") and "lr" not in run.data.tags
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert {each.step: each.value for each in history} == losses and len(losses) == 4

    mlflow.delete_run(run.info.run_id)
    fit("mlflow", 5)
    with pytest.raises(Interrupted):
        fit("mlflow", 3, folder="second", after_step_2=lambda: signal.raise_signal(signal.SIGTERM))
    assert {run.info.run_name: run.info.status for run in runs()} == {"first": "FINISHED", "second": "KILLED"}


def test_mlflows_own_choice_of_experiment_holds():
    import mlflow

    os.environ["MLFLOW_EXPERIMENT_NAME"] = "mine"
    fit("mlflow", 1)
    fit("mlflow", 2)
    assert len(mlflow.search_runs(experiment_names=["mine"], output_format="list")) == 1
    assert mlflow.get_experiment_by_name("lean_trainer") is None


def test_mlflow_takes_grpos_rewards_and_one_that_has_no_name():
    import mlflow

    options = {"max_steps": 1, "output_dir": "run", "report_to": ("mlflow",)}
    trainer_for(rewards=lambda prompts: [0.5] * len(prompts), sampler=Seeded(), **options).fit()
    (run,) = mlflow.search_runs(experiment_names=["lean_trainer"], output_format="list")
    assert run.data.metrics["reward"] == run.data.metrics["reward__lambda_"] == 0.5


def test_a_tracker_that_cannot_start_is_named():
    os.environ["MLFLOW_TRACKING_URI"] = "nonsense://store"
    with pytest.raises(UsageError, match=r"Can't start the mlflow tracker: .*nonsense"):
        fit("mlflow", 1)
