"""A checkpoint is whole or absent, damage is named, and the right ones are kept."""

import json
import os
import resource
import shutil
import signal
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import Regressor, assert_close, plain_train, regression_loss, regression_rows, sgd, weights
from ranks import run_ranks
from resumable import checkpoints, contents, fit, language_model, metrics, named, regressor, watching_writes
from safetensors.torch import load_file

from lean_trainer import Learner, TrainingError, UsageError
from lean_trainer.checkpoint import files, state

FIXTURE = Path(__file__).parent / "fixtures/format-1"


def save_over(path, count):
    learner, writes = Learner(Regressor()), []
    learner.save(path)

    def after(write):
        writes.append(write[0])
        if len(writes) == count:
            signal.raise_signal(signal.SIGKILL)

    learner.steps = 1
    with watching_writes(path, after):
        learner.save(path)
    return writes


def test_a_kill_while_a_checkpoint_replaces_another(tmp_path):
    (writes,) = run_ranks(1, save_over, tmp_path / "unbroken", None)
    first = writes.index("rename")
    for count, steps in [(first, 0), (first + 1, 0), (first + 2, 1)]:
        with pytest.raises(AssertionError, match="died with status -9"):
            run_ranks(1, save_over, tmp_path / str(count), count)
        learner = Learner(Regressor())
        learner.load(tmp_path / str(count))
        assert learner.steps == steps


def with_a_size_limit(folder):
    def limit(_, record):
        trainer.folder.writer.wait()  # the limit is for step 2's files, and not for step 1's
        if record["step"] == 2 and os.environ["RANK"] == "1":
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    files.FILE_BYTES = 50_000
    trainer = language_model(folder, "ddp2", save_every=1, keep_last=1)
    trainer.callbacks.append(limit)
    with pytest.raises(TrainingError) as error:
        fit(trainer)
    return str(error.value)


def test_a_write_that_the_system_cuts_short(tmp_path):
    assert all("File too large" in error for error in run_ranks(2, with_a_size_limit, tmp_path))
    assert checkpoints(tmp_path) == named(1)
    assert fit(language_model(tmp_path), signal_at=2) is None


def zero_4_kb(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def change_a_number(path):
    path.write_text(path.read_text().replace('"updates": 3', '"updates": 2'))


def truncate(path):
    os.truncate(path, path.stat().st_size - 10)


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with mock.patch.object(files, "FILE_BYTES", 50_000):
        fit(language_model(folder / "run", max_steps=4, save_every=1), signal_at=3)
    return folder / "run", fit(language_model(folder / "unbroken", max_steps=4))


@pytest.mark.parametrize(
    ("name", "damage"),
    [("state-00001.safetensors", damage) for damage in (Path.unlink, truncate, zero_4_kb)]
    + [("manifest.json", damage) for damage in (Path.unlink, truncate, change_a_number)],
)
def test_a_damaged_file_is_named_and_the_previous_checkpoint_used(tmp_path, saved_run, caplog, capsys, name, damage):
    folder = shutil.copytree(saved_run[0], tmp_path / "moved")
    damage(folder / "checkpoints/step-000003" / name)
    assert_close(fit(language_model(folder, max_steps=4)), saved_run[1], 0)
    assert f"step-000003/{name}" in caplog.text and "Falling back to step-000002" in caplog.text
    assert "Resuming from step 2" in capsys.readouterr().err
    assert [line["step"] for line in metrics(folder)] == [1, 2, 3, 4]
    assert checkpoints(folder) == ["damaged-1-step-000003", *named(2, 4)]


def go_on(folder):
    return fit(language_model(folder, "fsdp2", max_steps=4))


def test_damage_that_one_rank_finds_makes_all_fall_back(tmp_path, saved_run):
    folder = shutil.copytree(saved_run[0], tmp_path / "moved")
    zero_4_kb(folder / "checkpoints/step-000003/state-00001.safetensors")
    assert_close(run_ranks(2, go_on, folder), [saved_run[1]] * 2)


def test_with_no_whole_checkpoint_nothing_is_touched(tmp_path, saved_run):
    folder = shutil.copytree(saved_run[0], tmp_path / "moved")
    for path in folder.glob("checkpoints/*/state-00000.safetensors"):
        truncate(path)
    before = contents(folder)
    with pytest.raises(UsageError, match=r"No checkpoint is whole: .*step-000003/state-00000.*step-000002/state-00000"):
        fit(language_model(folder, max_steps=4))
    assert contents(folder) == before


def test_a_newer_format_is_refused_and_not_skipped(tmp_path, saved_run):
    folder = shutil.copytree(saved_run[0], tmp_path / "moved")
    (folder / "checkpoints/step-000003/manifest.json").write_text(json.dumps({"format": files.FORMAT + 1}))
    with pytest.raises(UsageError, match=f"has format {files.FORMAT + 1}.*Upgrade"):
        fit(language_model(folder, max_steps=4))
    assert checkpoints(folder) == named(2, 3)


@pytest.mark.parametrize(("direction", "best"), [("min", 2), ("max", 5)])
def test_the_best_and_the_latest_survive_a_move(tmp_path, direction, best):
    def run(folder, signal_at=None):
        options = {"keep_best": f"{direction}:eval_score", "keep_last": 1, "eval_every": 1, "max_steps": 6}
        options["metrics"] = lambda *_: {"score": [0, "nan", 1, 3, 2, 9, 4][trainer.progress.step]}
        trainer = regressor(folder, eval_data=regression_rows(2), **options)
        fit(trainer, signal_at)

    run(tmp_path / "here", 4)
    run((tmp_path / "here").rename(tmp_path / "there"))
    assert checkpoints(tmp_path / "there") == named(best, 6)


def test_a_checkpoint_without_the_metric_is_not_the_best(tmp_path):
    options = {"keep_best": "min:eval_loss", "keep_last": 1, "save_every": 1, "eval_data": regression_rows(2)}
    fit(regressor(tmp_path, **options), signal_at=3)
    assert checkpoints(tmp_path) == named(3)


@pytest.mark.parametrize(
    ("metric", "rows", "message"),
    [("eval_los", 2, "names eval_los.*eval_loss"), ("accuracy", 2, "names accuracy"), ("eval_loss", 0, "eval_data")],
)
def test_a_best_metric_that_never_comes_is_refused(tmp_path, metric, rows, message):
    with pytest.raises(UsageError, match=message):
        fit(regressor(tmp_path, keep_best=f"min:{metric}", eval_data=regression_rows(rows) or None))


@pytest.mark.parametrize("last", [10_000, 1_000_000])
def test_steps_are_ordered_as_numbers(tmp_path, last):
    trainer = regressor(tmp_path, max_steps=last, save_every=1, keep_last=2)
    trainer.progress.step = last - 3
    fit(trainer)
    assert set(checkpoints(tmp_path)) == set(named(last - 1, last))
    fit(regressor(tmp_path, max_steps=last + 1, keep_last=1))
    assert checkpoints(tmp_path) == named(last + 1)
    assert [line["step"] for line in metrics(tmp_path)] == list(range(last - 2, last + 2))


def watch_memory(folder):
    """The files that this rank wrote, and the most bytes of whole tensors that were alive at once."""
    files.FILE_BYTES = 20_000
    trainer = language_model(folder / "run", "fsdp2", max_steps=1, save_every=None)
    fit(trainer)
    alive, peaks = weakref.WeakKeyDictionary(), {"save": 0, "load": 0}

    def note(phase, tensor):
        alive[tensor.untyped_storage()] = tensor.nbytes
        peaks[phase] = max(peaks[phase], sum(alive.values()))
        return tensor

    consolidate, read = trainer.strategy.consolidate, state._Tensors.__getitem__
    trainer.strategy.consolidate = lambda name, share: note("save", consolidate(name, share))
    state._Tensors.__getitem__ = lambda tensors, name: note("load", read(tensors, name))
    written, write = [], files.save_file
    files.save_file = lambda held, path, **options: (written.append(path.name), write(held, path, **options))
    trainer.learner.save(folder / "saved")
    trainer.learner.load(folder / "saved")
    return written, peaks


def test_ranks_share_the_writing_and_hold_one_file(tmp_path):
    (first, first_peaks), (second, second_peaks) = run_ranks(2, watch_memory, tmp_path)
    names = sorted(path.name for path in tmp_path.glob("saved/*.safetensors"))
    assert len(names) > 10
    assert (first, second) == (names[0::2], names[1::2])
    largest = max(tensor.nbytes for name in names for tensor in load_file(tmp_path / "saved" / name).values())
    for peak in (*first_peaks.values(), *second_peaks.values()):
        assert largest <= peak <= 20_000 + 2 * largest  # a file, the last tensor seen, and the one being gathered


def test_a_learner_goes_on_as_plain_pytorch_does(tmp_path):
    rows, model = regression_rows(8), Regressor()
    plain_train(model, [rows[:4], rows[4:]], sgd, loss=regression_loss)
    for batch in (rows[:4], rows[4:]):
        learner = Learner(Regressor(), optimizer=sgd)
        if batch[0] is not rows[0]:
            learner.load(tmp_path)
        learner.forward_backward(batch)
        learner.step()
        learner.save(tmp_path)
    assert learner.steps == 2
    assert_close(dict(learner.named_weights()), weights(model))


def test_format_1_loads_and_goes_on(tmp_path, capsys):
    """Never write the fixture again: it stands for the checkpoints that users already have."""
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    rows = [{"x": torch.arange(5.0).roll(number) / 4, "y": torch.tensor(number / 8)} for number in range(10)]
    start = Regressor()
    start.load_state_dict(load_file(folder / "start.safetensors"))
    batches = [rows[:4], rows[4:8], rows[8:], rows[:4]]
    plain_train(start, batches, lambda parameters: torch.optim.Adam(parameters, lr=0.01), 1.0, regression_loss)
    assert_close(fit(regressor(folder, rows=rows, shuffle=False)), weights(start))
    assert "Resuming from step 2" in capsys.readouterr().err
