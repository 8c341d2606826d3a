"""What a run shows and records."""

import errno
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
from accelerate import PartialState, tracking
from helpers import Regressor, regression_rows
from matplotlib.image import imread
from resumable import without_curves

from lean_trainer import Algorithm, TrainConfig, Trainer, TrainingError, UsageError, report


@pytest.fixture(autouse=True)
def as_in_a_fresh_process(monkeypatch):
    """Tests that run HF Trainer leave accelerate's global state set up, which would hide a use of it."""
    monkeypatch.setattr(PartialState, "_shared_state", {})
    own = tracking.logger
    yield
    assert PartialState._shared_state == {}
    assert tracking.logger is own


def fit(folder, **options):
    rows = regression_rows(8)
    config = TrainConfig(output_dir=str(folder), batch_size=4, lr=0.01, eval_every=2, **options)
    Trainer(Regressor(), config, train_data=rows, eval_data=rows).fit()
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@without_curves()
def test_tensorboard_gets_what_the_metrics_file_has_across_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit(tmp_path, max_steps=2, report_to=("tensorboard",))
    records = fit(tmp_path, max_steps=4, report_to=("tensorboard",))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name, steps in (("loss", [1, 2, 3, 4]), ("eval_loss", [0, 2, 4])):
        written = {record["step"]: record[name] for record in records if name in record}
        assert list(written) == steps
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(written)


@pytest.mark.parametrize("name", sorted(set(tracking.LOGGER_TYPE_TO_CLASS) - {"tensorboard", "wandb", "mlflow"}))
@without_curves()
def test_every_other_tracker_gets_the_loss(name, tmp_path, monkeypatch):
    service = mock.MagicMock()
    service.__version__ = "4.0.0"
    for module in (name, "dvclive.plots"):
        monkeypatch.setitem(sys.modules, module, service)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: [name])
    monkeypatch.setattr(tracking, "compare_versions", lambda *_: True)
    records = fit(tmp_path, max_steps=2, report_to=(name,))
    assert repr(records[-1]["loss"]) in str(service.mock_calls)


def test_a_run_writes_its_files_and_no_tracker(tmp_path):
    records = fit(tmp_path, max_steps=2)
    names = {path.name for path in tmp_path.glob("[a-z]*")}
    assert names == {"config.json", "metrics.jsonl", "curves.png", "checkpoints", "final"}
    assert records[-1]["peak_memory_gib"] > 0.05
    assert json.loads((tmp_path / "config.json").read_text())["lr"] == 0.01
    assert imread(tmp_path / "curves.png").std() > 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"report_to": ("tensorbored",), "output_dir": "unused"}, "installed trackers"),
        ({"report_to": "tensorboard", "output_dir": "unused"}, "must be a tuple"),
        ({"report_to": ("tensorboard",)}, "needs an output_dir"),
    ],
)
def test_a_tracker_that_cannot_work_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Trainer(Regressor(), TrainConfig(**options))


class Chatty(Algorithm):
    """It logs a completion in each step, and its evaluation gives what it is told to."""

    def __init__(self, results=None, text=None):
        self.results, self.text = results, text

    def learn(self, batches):
        if self.text:
            self.run.say(self.text)
        self.run.log_completions([{"loss": 1.5, "text": "a\u2028b"}], step=self.run.step + 1)
        return self.run.learner.forward_backward(next(batches).rows)

    def evaluate(self, rows):
        return self.results


def chat(folder, steps, *, callbacks=(), **behaviour):
    rows = regression_rows(4)
    data = {"train_data": rows, "eval_data": rows if "results" in behaviour else None}
    config = TrainConfig(output_dir=str(folder), max_steps=steps)
    Trainer(Regressor(), config, algorithm=Chatty(**behaviour), callbacks=callbacks, **data).fit()


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@without_curves()
def test_the_evaluation_line_is_short_and_the_file_has_everything(tmp_path, capsys):
    results = {"reward": 0.5, "reward/format": 1.0, "rewards_not_finite": 0, "cut_off_share": 0.0, "f1": 0.25}
    chat(tmp_path, 1, results=results)
    assert capsys.readouterr().err.splitlines()[-1] == "step 1  eval_reward 0.5  eval_f1 0.25"
    (record,) = lines_of(tmp_path / "metrics.jsonl")
    assert {name: record[f"eval_{name}"] for name in results} == results


@pytest.mark.parametrize("damage", [b"\0", b"\xff", b"\n"])
@pytest.mark.parametrize("name", ["metrics.jsonl", "completions.jsonl"])
@without_curves()
def test_a_damaged_line_is_dropped(tmp_path, name, damage):
    chat(tmp_path, 3)
    lines = (tmp_path / name).read_bytes().splitlines(keepends=True)
    lines[1] = lines[1].replace(b"loss", b"lo" + damage + b"ss")
    (tmp_path / name).write_bytes(b"".join([*lines, b'{"step": 4}\n', b"[1]\n", b'{"loss": 1}\n', bytes(4096)]))
    chat(tmp_path, 4)
    assert (tmp_path / name).read_bytes().startswith(lines[0] + lines[2])
    assert [line["step"] for line in lines_of(tmp_path / name)] == [1, 3, 4]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "completions.jsonl", "curves.png"])
def test_a_full_disk_is_one_line_that_names_the_file(tmp_path, name):
    def fill_disk(_, record):
        if record["step"] == 2 and name.endswith(".jsonl"):
            (tmp_path / name).unlink()
            (tmp_path / name).symlink_to("/dev/full")

    with without_curves():
        chat(tmp_path, 1)
    earlier = (tmp_path / name).read_bytes()
    if not name.endswith(".jsonl"):
        (tmp_path / f".{name}.partial").symlink_to("/dev/full")
    with pytest.raises(TrainingError, match=rf"^Can't write {tmp_path / name}: .*No space left on device\.$"):
        chat(tmp_path, 3, callbacks=[fill_disk])
    assert name.endswith(".jsonl") or (tmp_path / name).read_bytes() == earlier


@pytest.mark.parametrize("method", ["start", "store_init_configuration", "log", "finish"])
@without_curves()
def test_a_tracker_on_a_full_disk_is_named(tmp_path, monkeypatch, method):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tracking.TensorBoardTracker, method, full)
    with pytest.raises(TrainingError, match=f"Can't write {tmp_path}/tensorboard: .*No space left"):
        fit(tmp_path, max_steps=1, report_to=("tensorboard",))


@without_curves()
def test_terminal_escapes_are_shown_and_not_sent(tmp_path, capsys):
    chat(tmp_path, 1, text="a completion\x1b[2J", results={"\x1b]0;title\x07": 1.0})
    first, _, last = capsys.readouterr().err.splitlines()
    assert (first, last) == ("a completion\\x1b[2J", "step 1  eval_\\x1b]0;title\\x07 1")


def test_the_reporter_is_imported_without_the_resource_module(monkeypatch):
    """So that on Windows the strategy's one-line refusal is reached."""
    monkeypatch.setitem(sys.modules, "resource", None)
    assert "Reporter" in runpy.run_path(report.__file__)


@without_curves()
def test_a_late_evaluation_is_shown_and_is_no_new_step(tmp_path, capsys):
    chat(tmp_path, 1)
    (checkpointed,) = lines_of(tmp_path / "metrics.jsonl")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "eval_loss": 9.0}\n')  # from an attempt that was killed before it saved
    capsys.readouterr()
    chat(tmp_path, 1, results={"loss": 2.0})
    assert capsys.readouterr().err.splitlines()[1:] == ["step 1  eval_loss 2"]
    assert lines_of(tmp_path / "metrics.jsonl") == [checkpointed, {"step": 1, "eval_loss": 2.0}]
