"""Whichever write fails, and whenever a rank is killed, running again gives the unbroken run."""

import errno
import os
import random
import re
import signal
import threading
import time
from contextlib import suppress

import pytest
from helpers import assert_close, regression_rows
from layouts import LAYOUTS
from ranks import run_ranks
from resumable import checkpoints, fit, metrics, named, regressor, watching_writes
from safetensors.torch import load_file

from lean_trainer import TrainingError, UsageError
from lean_trainer.checkpoint.files import file_checksum, read_manifest

slow = pytest.mark.slow
SCORES = [0, 2, 1, 3]  # by step, so step 2 is the best


def run(folder, layout, steps=None):
    options = {"max_steps": 3, "eval_every": 1, "keep_last": 1, "keep_best": "min:eval_score"}
    options["metrics"] = lambda *_: {"score": SCORES[trainer.progress.step]}
    trainer = regressor(folder, layout, eval_data=regression_rows(2), **options)
    if steps is not None:
        trainer.callbacks.append(lambda _, record: steps.append(record["step"]))
    fit(trainer)


def this_rank():
    return int(os.environ.get("RANK", 0))


def list_writes(folder, layout):
    writes = []
    with watching_writes(folder, writes.append):
        run(folder, layout)
    return writes


def whole_steps(folder):
    """The steps that have a checkpoint. Whatever has a checkpoint's name must be whole."""
    paths = sorted(folder.glob("checkpoints/step-*"))
    for path in paths:
        files = read_manifest(path)["files"]
        assert {file.name: file_checksum(file) for file in path.iterdir() if file.name != "manifest.json"} == files
    return [int(path.name[5:]) for path in paths]


def finish(folders, layout):
    """The steps that each run still had to take."""
    taken = [[] for _ in folders]
    for folder, steps in zip(folders, taken, strict=True):
        run(folder, layout, steps)
    return taken


def assert_nothing_is_lost(folders, unbroken, layout):
    newest = [max(whole_steps(folder), default=-1) for folder in folders]
    for folder, step in zip(folders, newest, strict=True):
        # A save waits for the one before it, so by step N's record the checkpoint of step N - 2 was in place.
        logged = (folder / "metrics.jsonl").read_text().count("\n") - 1 if (folder / "metrics.jsonl").exists() else 0
        assert max(step, 0) >= logged - 2
    for folder, step, steps in zip(
        folders, newest, run_ranks(LAYOUTS[layout][0], finish, folders, layout)[0], strict=True
    ):
        assert steps == list(range(step + 1, 4))
        assert metrics(folder) == metrics(unbroken)
        for name in ("final/model.safetensors", "best/model.safetensors"):
            assert_close(load_file(folder / name), load_file(unbroken / name), 0)
        assert checkpoints(folder) == named(*whole_steps(folder))  # nothing half-written, or set aside as damaged


def fail_each(folders, layout, rank, writes):
    errors = []
    for folder, failing in zip(folders, writes, strict=True):

        def after(write, failing=failing):
            if write == failing and this_rank() == rank:
                raise OSError(errno.ENOSPC, "No space left on device")

        with watching_writes(folder, after), pytest.raises((TrainingError, UsageError)) as error:
            run(folder, layout)
        errors.append(str(error.value))
    return errors


@slow
@pytest.mark.parametrize(("layout", "rank"), [("single", 0), ("ddp2", 0), ("ddp2", 1)])
def test_each_write_of_a_run_fails_in_turn(tmp_path, layout, rank):
    ranks = LAYOUTS[layout][0]
    writes = run_ranks(ranks, list_writes, tmp_path / "unbroken", layout)[rank]
    # Deleting needs no space and reports no errors. An existing folder makes `mkdir` ignore them.
    writes = [write for write in writes if write[0] not in ("rmtree", "mkdir")]
    if ranks > 1:  # one process has tried them all, so here the last of each kind is enough
        writes = list({(write[0], re.sub(r"\d", "", write[1])): write for write in writes}.values())
    assert {"save_file", "sync", "open"} <= {write[0] for write in writes}
    folders = [tmp_path / str(number) for number in range(len(writes))]
    for errors in run_ranks(ranks, fail_each, folders, layout, rank, writes):
        for folder, (function, path, _), error in zip(folders, writes, errors, strict=True):
            assert f"{folder}/" in error and "No space left" in error and "\n" not in error
            if function in ("save_file", "open") and ".lean_trainer_export" not in path:
                assert os.path.basename(path).removesuffix(".partial").lstrip(".") in error
    assert_nothing_is_lost(folders, tmp_path / "unbroken", layout)


def killed_after(folder, layout, rank, fatal):
    def after(write):
        if write == fatal and this_rank() == rank:
            os.kill(os.getpid(), signal.SIGKILL)

    with watching_writes(folder, after), suppress(RuntimeError):  # the other rank's collective fails
        run(folder, layout)


@slow
@pytest.mark.parametrize(
    ("layout", "rank", "part"), [("single", 0, "step-000002"), ("single", 0, "best"), ("ddp2", 1, "step-000002")]
)
def test_a_kill_after_each_write(tmp_path, layout, rank, part):
    ranks = LAYOUTS[layout][0]
    writes = [write for write in run_ranks(ranks, list_writes, tmp_path / "unbroken", layout)[rank] if part in write[1]]
    writes = [write for write in writes if write[0] != "sync"]  # which changes nothing that a kill could show
    assert len(writes) > 1
    folders = [tmp_path / str(number) for number in range(len(writes))]
    for folder, write in zip(folders, writes, strict=True):
        with pytest.raises(AssertionError, match=f"rank {rank} died with status -9"):
            run_ranks(ranks, killed_after, folder, layout, rank, write)
    assert_nothing_is_lost(folders, tmp_path / "unbroken", layout)


def test_a_kill_while_the_only_checkpoint_is_saved_again(tmp_path):
    expected, steps = fit(regressor(tmp_path, keep_last=1)), []
    (tmp_path / "checkpoints/step-000004").rename(tmp_path / "checkpoints/.step-000004.replaced")
    (tmp_path / "checkpoints/.step-000004.partial").mkdir()
    assert_close(fit(regressor(tmp_path, callbacks=[lambda *_: steps.append(1)])), expected, 0)
    assert not steps and checkpoints(tmp_path) == named(4)


def long_run(folder, layout, steps=1000):
    return fit(regressor(folder, layout, max_steps=steps, save_every=1, keep_last=1))


def killed_at_random(folder, layout, seed):
    """Kill one rank a random time into one of this attempt's first saves. Writes are slow, so steps overlap them."""
    generator = random.Random(seed)
    rank, save, delay = generator.randrange(LAYOUTS[layout][0]), generator.randint(2, 4), generator.uniform(0, 0.04)
    started = set()

    def after(write):
        if threading.current_thread() is threading.main_thread():
            return
        time.sleep(0.003)
        if write[0] == "save_file" and (step := os.path.dirname(write[1])) not in started:
            started.add(step)
            if len(started) == save and this_rank() == rank:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    with watching_writes(folder, after), suppress(RuntimeError):
        long_run(folder, layout)


@pytest.mark.parametrize(
    ("layout", "kills"),
    [("single", 4), ("ddp2", 2), pytest.param("fsdp2", 8, marks=slow)],
)
def test_kills_at_random_moments_of_background_saves(tmp_path, layout, kills):
    ranks, folder, reached = LAYOUTS[layout][0], tmp_path / "run", [0]
    for attempt in range(kills):
        with pytest.raises(AssertionError, match="died with status -9"):
            run_ranks(ranks, killed_at_random, folder, layout, f"{kills} {attempt}")
        reached.append(max(whole_steps(folder), default=0))
    assert reached == sorted(set(reached))  # each attempt finished a save before the one that was killed
    expected = run_ranks(ranks, long_run, tmp_path / "unbroken", layout, reached[-1] + 2)[0]
    assert_close(run_ranks(ranks, long_run, folder, layout, reached[-1] + 2)[0], expected, 0)
    assert metrics(folder) == metrics(tmp_path / "unbroken")
    assert checkpoints(folder) == named(reached[-1] + 2)


def test_a_last_save_that_fails_is_not_reported_as_saved(tmp_path, capsys):
    def after(write):
        if write[0] == "save_file":
            raise OSError(errno.ENOSPC, "No space left on device")

    with watching_writes(tmp_path, after), pytest.raises(TrainingError, match="No space left"):
        fit(regressor(tmp_path))
    assert "Saved step" not in capsys.readouterr().err and not checkpoints(tmp_path)
