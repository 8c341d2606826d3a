"""Saves that overlap training, the memory that they take, and what they refuse to write."""

import math
import mmap
import os
import threading
import time
from contextlib import suppress
from unittest import mock

import pytest
import torch
from helpers import Regressor, assert_close, decoder
from layouts import LAYOUTS
from ranks import run_ranks
from resumable import checkpoints, contents, fit, language_model, named, regressor, watching_writes
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lean_trainer import Learner, TrainingError
from lean_trainer.checkpoint import files, saving
from lean_trainer.checkpoint.run import RunFolder

slow = pytest.mark.slow


def tensors_in(checkpoint):
    return {name: tensor for path in checkpoint.glob("*.safetensors") for name, tensor in load_file(path).items()}


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end, "it hangs"
        time.sleep(0.01)


def overlapping(folder, layout):
    """Step 2's files are held up until step 4, which then lasts until the checkpoint appears."""
    go, write = threading.Event(), files.save_file

    def held_up(tensors, path, **options):
        assert "step-000002" not in str(path) or go.wait(60)
        write(tensors, path, **options)

    def callback(trainer, record):
        if record["step"] == 2:
            trainer.learner.save(folder / "expected")
        if record["step"] == 4:
            assert not (folder / "run/checkpoints/step-000002").exists()
            trainer.strategy.ranks.agree()
            go.set()
            wait_until((folder / "run/checkpoints/step-000002").exists)

    files.FILE_BYTES, files.save_file = 20_000, held_up
    trainer = language_model(folder / "run", layout, max_steps=4, save_every=2)
    trainer.callbacks.append(callback)
    fit(trainer)


@pytest.mark.parametrize("layout", ["single", "fsdp2", pytest.param("zero3", marks=slow)])
def test_a_checkpoint_holds_its_own_step_and_appears_during_a_later_one(tmp_path, layout):
    run_ranks(LAYOUTS[layout][0], overlapping, tmp_path, layout)
    saved = tmp_path / "run/checkpoints/step-000002"
    assert_close(tensors_in(saved), tensors_in(tmp_path / "expected"), 0)
    assert sorted(os.listdir(saved)) == sorted(os.listdir(tmp_path / "expected"))


def failing_on_rank_1(folder):
    def after(write):
        if write[0] == "save_file" and "step-000006" in write[1] and os.environ["RANK"] == "1":
            raise OSError("The disk is full")

    def let_it_fail(_, record):
        if record["step"] == 7 and os.environ["RANK"] == "1":
            wait_until(lambda: "lean_trainer-save" not in [thread.name for thread in threading.enumerate()])

    trainer = regressor(folder, "ddp2", max_steps=12, save_every=3, keep_last=1, callbacks=[let_it_fail])
    with watching_writes(folder, after), pytest.raises(TrainingError, match=r"step-000006: The disk is full"):
        fit(trainer)
    return trainer.progress.step


def test_a_failed_write_is_raised_at_the_next_step_on_all_ranks(tmp_path):
    assert run_ranks(2, failing_on_rank_1, tmp_path) == [7, 7]
    assert checkpoints(tmp_path) in (named(3), named(7))  # the trainer may save the step that it had finished


def failing_while_the_other_waits(folder):
    """Rank 1 raises with step 1's save unsettled, and the main rank hears of it while waiting for that save."""

    def callback(trainer, record):
        if record["step"] == 2:
            if not trainer.strategy.is_main:
                raise KeyError
            trainer.folder.writer.wait()

    with pytest.raises((KeyError, RuntimeError)):
        fit(regressor(folder, "ddp2", save_every=1, callbacks=[callback]))


def test_a_failure_during_the_wait_for_a_save_leaves_the_ranks_in_step(tmp_path):
    run_ranks(2, failing_while_the_other_waits, tmp_path, deadline=60)
    assert checkpoints(tmp_path) == named(1, 2)


def leaving_alone(folder, peer_writes):
    """The main rank leaves the folder with a save under way, and the other rank makes no call that it could meet."""
    learner = Learner(Regressor(), strategy=LAYOUTS["ddp2"][1]())
    run, write = RunFolder(folder, learner.strategy.ranks), files.save_file
    files.FILE_BYTES, saving.SECONDS_FOR_OTHER_RANKS = 100, 60 if peer_writes else 0.1
    if not (learner.strategy.is_main or peer_writes):
        files.save_file = lambda *arguments, **options: (
            wait_until((folder / "left").exists),
            write(*arguments, **options),
        )
    with suppress(KeyError), run.locked():
        assert run.checkpoints.is_dir()
        run.save({"": learner}, {"step": 1}, prune=False, background=True)
        if learner.strategy.is_main:
            raise KeyError
        wait_until((folder / "left").exists)
    (folder / "left").touch()
    return threading.active_count()


@pytest.mark.parametrize("peer_writes", [True, False])
def test_one_rank_can_leave_during_a_save(tmp_path, peer_writes):
    assert run_ranks(2, leaving_alone, tmp_path, peer_writes, deadline=50) == [1, 1]
    assert checkpoints(tmp_path) == (named(1) if peer_writes else [".step-000001.partial"])


def measured(folder, layout, limit, free=None):
    """The bytes that this rank mapped for snapshots, and the most that its thread had to write for one checkpoint."""
    mapped, deferred, write, map_memory = [], {}, files.save_file, mmap.mmap

    def counted(tensors, path, **options):
        if threading.current_thread() is not threading.main_thread():
            deferred[path.parent] = deferred.get(path.parent, 0) + sum(
                t.untyped_storage().nbytes() for t in tensors.values()
            )
        write(tensors, path, **options)

    with (
        mock.patch.multiple(files, FILE_BYTES=20_000, save_file=counted),
        mock.patch.object(saving.mmap, "mmap", lambda file, size: (mapped.append(size), map_memory(file, size))[1]),
        mock.patch.object(saving, "free_memory", lambda: free),
    ):
        fit(language_model(folder, layout, max_steps=3, save_every=1, save_buffer_gib=limit and limit / 2**30))
    return sum(mapped), max(deferred.values(), default=0)


def around_the_bound(folder, layout):
    strategy = LAYOUTS[layout][1]()
    mapped, deferred = measured(folder / "ample", layout, 2**30)
    assert deferred <= mapped <= 1.02 * deferred  # one buffer serves every save, and is no larger than it must be
    sizes = strategy.ranks.collect(mapped)
    assert measured(folder / "exact", layout, max(sizes)) == (mapped, deferred)
    assert measured(folder / "short", layout, max(sizes) - 1) == (0, 0)
    assert measured(folder / "none", layout, 0) == (0, 0)
    assert measured(folder / "half-free", layout, None, free=2 * sum(sizes)) == (mapped, deferred)
    assert measured(folder / "crowded", layout, None, free=2 * sum(sizes) - 1) == (0, 0)
    return deferred


@pytest.mark.parametrize("layout", ["single", *(pytest.param(name, marks=slow) for name in ("fsdp2", "zero2"))])
def test_a_snapshot_stays_within_its_bound(tmp_path, layout):
    deferred = run_ranks(LAYOUTS[layout][0], around_the_bound, tmp_path, layout)
    expected = tensors_in(tmp_path / "none/checkpoints/step-000002")
    assert sum(deferred) == sum(tensor.nbytes for tensor in expected.values())
    for name in ("exact", "short"):
        assert_close(tensors_in(tmp_path / name / "checkpoints/step-000002"), expected, 0)


def test_a_buffer_that_turns_out_too_small_loses_nothing(tmp_path):
    fit(language_model(tmp_path / "plain", max_steps=3, save_every=1, save_buffer_gib=0))
    with mock.patch("lean_trainer.checkpoint.saving.snapshot_bytes", return_value=30_000):
        assert measured(tmp_path / "small", "single", 2**30) == (30_000, 0)
    assert_close(*(tensors_in(tmp_path / name / "checkpoints/step-000002") for name in ("small", "plain")), 0)


@pytest.mark.parametrize(
    ("line", "root", "names", "unlimited"),
    [
        ("0::/job/task", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "4:memory:/job/task",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**62,
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path, monkeypatch, line, root, names, unlimited):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    for group, limit in (("job", 1000), ("job/task", unlimited)):
        (folder := tmp_path / root / group).mkdir(parents=True)
        for name, text in ((names[0], limit), (names[1], 700), ("memory.stat", f"anon 500\n{names[2]} 200")):
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(saving, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(saving, "CGROUP_ROOT", tmp_path)
    assert saving.free_memory() == 1000 - 700 + 200


# Non-finite state


def saved_files(folder):
    return {path: data for path, data in contents(folder).items() if {"checkpoints", "final"} & set(path.parts)}


def diverge(folder, layout, options):
    for _ in ("the run", "and the same command again"):
        with pytest.raises(TrainingError, match=r"was not written, because .* is not finite"):
            fit(
                language_model(
                    folder, layout, accept_changes=True, keep_last=1, schedule="constant", warmup=0, **options
                )
            )


@pytest.mark.parametrize("layout", ["single", pytest.param("zero3", marks=slow)])
def test_a_step_that_ruins_the_weights_replaces_nothing(tmp_path, layout):
    fit(language_model(tmp_path, max_steps=2, keep_last=1))
    before = saved_files(tmp_path)
    run_ranks(LAYOUTS[layout][0], diverge, tmp_path, layout, {"max_steps": 3, "lr": 1e39})
    assert saved_files(tmp_path) == before and checkpoints(tmp_path) == named(2)


@pytest.mark.parametrize("save_every", [500, None])
def test_an_eps_of_zero_writes_no_model(tmp_path, save_every):
    with pytest.raises(TrainingError, match=r"embed_tokens\.weight is not finite"):  # unused rows get 0 / 0
        fit(language_model(tmp_path, model=decoder("llama"), max_steps=1, warmup=0, eps=0, save_every=save_every))
    assert not saved_files(tmp_path)


def spoil_one_shard(folder):
    trainer = regressor(None, "fsdp2")
    fit(trainer)
    if os.environ["RANK"] == "1":
        trainer.learner.optimizer.state[trainer.strategy.trained["layers.0.bias"]]["exp_avg_sq"][0] = math.inf
    with pytest.raises(TrainingError, match=r"the optimizer's exp_avg_sq of layers\.0\.bias is not finite"):
        trainer.learner.save(folder / "saved")


def test_one_ranks_optimizer_state_stops_a_save_on_all(tmp_path):
    run_ranks(2, spoil_one_shard, tmp_path)
    assert not list(tmp_path.iterdir())


def test_masks_and_large_weights_are_saved_and_ruined_statistics_are_not(tmp_path):
    model = Regressor()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.frozen = torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    model.large = torch.nn.Parameter(torch.full((4,), 3e38))  # its sum overflows
    model.norm = torch.nn.BatchNorm1d(2)
    learner = Learner(model)
    learner.save(tmp_path / "saved")
    learner.export(tmp_path / "exported")
    assert load_file(tmp_path / "exported/model.safetensors")["mask"].tolist() == [0, -math.inf]
    for name, tensor in (("norm.running_var", model.norm.running_var), ("frozen", model.frozen)):
        tensor[0] = math.nan
        with pytest.raises(TrainingError, match=f"{name} is not finite"):
            learner.export(tmp_path / "exported")


# best/


def scored(folder, layout="single", keep_best="max:eval_score", **options):
    options = {"schedule": "constant", "eval_every": 1, "save_every": 1, "max_steps": 5} | options
    options["metrics"] = lambda *_: {"score": [9, 1, 4, math.nan, 4, 2][trainer.progress.step]}
    trainer = language_model(folder, layout, keep_best=keep_best, **options)
    return trainer


def assert_best_is(folder, step):
    saved = tensors_in(folder / "checkpoints" / named(step)[0])
    opened = dict(AutoModelForCausalLM.from_pretrained(folder / "best").named_parameters())
    assert_close(opened, {name: saved[f"model/{name}"] for name in opened}, 0)
    assert f'"step": {step},' in (folder / "best.json").read_text()


def stopped_and_resumed(folder):
    fit(scored(folder, "fsdp2", keep_last=1), signal_at=3)
    fit(scored(folder, "fsdp2", keep_last=1))


@slow
def test_best_holds_the_first_of_the_best_steps_across_a_resume(tmp_path):
    run_ranks(2, stopped_and_resumed, tmp_path)
    assert checkpoints(tmp_path) == named(2, 5)
    assert_best_is(tmp_path, 2)


def test_a_resume_makes_best_from_an_earlier_checkpoint_and_goes_on_from_the_newest(tmp_path):
    expected = fit(scored(tmp_path / "unbroken"))
    fit(scored(tmp_path / "run", keep_best=None, keep_last=5), signal_at=4)
    assert not (tmp_path / "run/best").exists()
    assert_close(fit(scored(tmp_path / "run", keep_last=5)), expected, 0)
    assert_best_is(tmp_path / "run", 2)
    fit(scored(tmp_path / "run", keep_best="min:eval_score"))
    assert_best_is(tmp_path / "run", 1)
