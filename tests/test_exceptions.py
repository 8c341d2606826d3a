"""An exception saves the last finished step wherever the ranks can still agree, and never hangs where they can't."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import Regressor, assert_close, decoder, plain_train, regression_rows, sgd, token_rows, tokenizer, weights
from layouts import LAYOUTS
from ranks import run_ranks
from resumable import checkpoints, fit, metrics, named, regressor

from lean_trainer import DDP, Learner, TrainConfig, Trainer, TrainingError
from lean_trainer.errors import Interrupted, OtherRankFailed
from lean_trainer.rl import GRPOConfig, GRPOTrainer

slow = pytest.mark.slow
PLACES = ("data", "collate", "callback", "metric")


def is_last_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def faulty(folder, strategy, place):
    """A run in which the last rank raises in `place`, once step 2 is finished."""

    def fault(here, step=2):
        if here == place and is_last_rank() and trainer.progress.step == step:
            raise ZeroDivisionError(f"a bug in the {here}")

    class Rows(torch.utils.data.Dataset):
        rows = regression_rows(20)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            fault("data")
            return self.rows[index]

    def collate(rows):
        if torch.is_grad_enabled():
            fault("collate")
        return torch.utils.data.default_collate(rows)

    trainer = Trainer(
        Regressor(),
        TrainConfig(output_dir=str(folder), batch_size=4, lr=0.01, max_steps=4, eval_every=2),
        train_data=Rows(),
        eval_data=regression_rows(3),
        strategy=strategy,
        collate=collate,
        metrics=lambda *_: fault("metric") or {},
        callbacks=[lambda *_: fault("callback")],
    )
    return trainer


def outcome(trainer):
    try:
        return fit(trainer)
    except Exception as error:
        return type(error), str(error), getattr(error, "__notes__", [])


def break_and_resume(folder, layout):
    results = {"unbroken": outcome(faulty(folder / "unbroken", LAYOUTS[layout][1](), None))}
    for place in PLACES:
        error = outcome(faulty(folder / place, LAYOUTS[layout][1](), place))
        saved = checkpoints(folder / place)
        results[place] = error, saved, outcome(faulty(folder / place, LAYOUTS[layout][1](), None))
    return results


def merged_metrics(folder):
    """An evaluation that is made up for after a resume has a line of its own."""
    steps = {}
    for line in metrics(folder):
        steps.setdefault(line["step"], {}).update(line)
    return steps


@pytest.mark.parametrize(
    "layout", ["single", "ddp2", *(pytest.param(x, marks=slow) for x in ("ddp3", "fsdp2", "zero3"))]
)
def test_one_ranks_exception_saves_the_last_finished_step(tmp_path, layout):
    ranks = run_ranks(LAYOUTS[layout][0], break_and_resume, tmp_path, layout)
    for place in PLACES:
        for rank, results in enumerate(ranks):
            (kind, message, notes), saved, resumed = results[place]
            assert kind is (ZeroDivisionError if rank == len(ranks) - 1 else OtherRankFailed), (place, message)
            assert f"a bug in the {place}" in message
            assert all(note.startswith("This happened while reading row") for note in notes)  # none about saving
            assert saved == named(2)
            assert_close(resumed, results["unbroken"], 0)
        assert merged_metrics(tmp_path / place) == merged_metrics(tmp_path / "unbroken")


def rewarded(folder, reward, layout="single", **options):
    config = GRPOConfig(output_dir=str(folder), batch_size=2, group_size=3, max_new_tokens=5, shuffle=False, **options)
    data = {"train_data": [{"prompt": f"Question {number}?", "number": number} for number in range(8)]}
    return GRPOTrainer(decoder(), config, tokenizer=tokenizer(), rewards=reward, strategy=LAYOUTS[layout][1](), **data)


def reward_fails_and_resumes(folder, layout):
    def make_reward(bad_row):
        def picky(completions, completion_ids, number):
            for text, row in zip(completions, number, strict=True):
                if row == bad_row:
                    raise ValueError(f"can't score {text!r}")
            return [sum(ids) % 7 for ids in completion_ids]

        return picky

    error = outcome(rewarded(folder / "run", make_reward(5), layout, lr=0.01))
    saved = checkpoints(folder / "run")
    runs = [outcome(rewarded(folder / name, make_reward(None), layout, lr=0.01)) for name in ("run", "unbroken")]
    return error, saved, *runs


@pytest.mark.parametrize("layout", ["fsdp2", *(pytest.param(x, marks=slow) for x in ("tp2", "dp2-cp2"))])
def test_a_reward_that_raises_is_named_with_its_row_and_completion(tmp_path, layout):
    ranks = run_ranks(LAYOUTS[layout][0], reward_fails_and_resumes, tmp_path, layout)
    assert [error[0] for error, *_ in ranks].count(TrainingError) == 1
    for (_, message, _), saved, resumed, unbroken in ranks:
        assert "The reward picky raised ValueError" in message and "test_exceptions.py" in message
        assert "a completion of row 5." in message
        assert saved == named(2)
        assert_close(resumed, unbroken, 0)


def test_an_async_reward_that_hangs_is_named(tmp_path):
    async def quick(completions):
        return [0.0] * len(completions)

    async def judge(completion_ids, number):
        await asyncio.sleep(600 * (4 in number))
        return [sum(ids) % 7 for ids in completion_ids]

    with pytest.raises(TrainingError, match=r"The reward judge took over 2 s \(reward_timeout\)"):
        fit(rewarded(tmp_path, [quick, judge], reward_timeout=2))
    assert checkpoints(tmp_path) == named(2)


def signalled_while_hanging(folder, layout, is_async):
    def hangs(number):
        if 5 in number:
            os.kill(os.getpid(), signal.SIGTERM)
        return 600 * (5 in number)

    def blocking(completion_ids, number):
        time.sleep(hangs(number))
        return [sum(ids) % 7 for ids in completion_ids]

    async def waiting(completion_ids, number):
        await asyncio.sleep(hangs(number))
        return [sum(ids) % 7 for ids in completion_ids]

    with mock.patch("lean_trainer.runtime.signals.GRACE_SECONDS", 0.1), pytest.raises(Interrupted):
        rewarded(folder, waiting if is_async else blocking, layout).fit()


@pytest.mark.parametrize(("layout", "is_async"), [("single", True), ("ddp2", False)])
def test_a_signal_ends_a_reward_that_hangs(tmp_path, layout, is_async):
    run_ranks(LAYOUTS[layout][0], signalled_while_hanging, tmp_path, layout, is_async)
    assert checkpoints(tmp_path) == named(2)


def fail_in_the_model(folder):
    def fault(*_):
        if is_last_rank() and trainer.progress.step == 3:
            raise ZeroDivisionError

    trainer = regressor(folder, "ddp2", save_every=2, save_buffer_gib=0)
    trainer.model.register_forward_pre_hook(fault)
    with mock.patch("lean_trainer.trainer.progress.PATIENCE_WITH_UNSAVED_STEPS", timedelta(seconds=1)):
        result = outcome(trainer)
    if is_last_rank():  # the other rank is still in its backward pass. A launcher would now end it.
        raise RuntimeError(result)


def test_a_rank_that_cant_reach_the_others_gives_up(tmp_path):
    with pytest.raises(AssertionError, match=r"rank 1 raised(.|\n)*ZeroDivisionError.*can't be reached"):
        run_ranks(2, fail_in_the_model, tmp_path)
    assert checkpoints(tmp_path) == named(2)


def test_a_half_applied_update_is_not_saved(tmp_path):
    def fault(*_):
        if trainer.progress.step == 3:
            raise ZeroDivisionError

    trainer = regressor(tmp_path, save_every=2)
    trainer.learner.optimizer.register_step_post_hook(fault)
    assert outcome(trainer)[0] is ZeroDivisionError
    assert checkpoints(tmp_path) == named(2)


def wait_too_long():
    strategy = DDP(device="cpu", timeout=2)
    dist.barrier()
    if strategy.is_main:
        with pytest.raises(OtherRankFailed, match=r"over 2 s.*--timeout"):
            strategy.gather([1])


def test_the_timeout_ends_a_wait_and_names_its_flag():
    run_ranks(2, wait_too_long)


def test_a_step_can_be_done_again_after_forward_backward_raises():
    rows, calls = token_rows(6), []

    def fails_midway(logprobs, _):
        calls.append(None)
        return -logprobs if len(calls) < 2 else 1 / 0

    learner, model = Learner(decoder(), optimizer=sgd, micro_batch_size=1), decoder()
    learner.forward_backward(rows[:3])
    with pytest.raises(ZeroDivisionError):
        learner.forward_backward(rows[3:], fails_midway)
    learner.forward_backward(rows[:3])
    learner.forward_backward(rows[3:])
    learner.step()
    plain_train(model, [rows], sgd)
    assert_close(weights(learner.model), weights(model))


def test_a_stopped_run_is_finished_with_a_last_evaluation(tmp_path):
    def run(**options):
        steps = []
        callbacks = [lambda trainer, record: (steps.append(record["step"]), record["step"] == 2 and trainer.stop())]
        trainer = regressor(tmp_path, callbacks=callbacks, eval_data=regression_rows(3), **options)
        fit(trainer)
        return steps, trainer, (tmp_path / "final/model.safetensors").read_bytes()

    steps, trainer, exported = run()
    assert steps == [1, 2]
    assert trainer.progress.record["eval_loss"] == metrics(tmp_path)[-1]["eval_loss"] == trainer.evaluate()["loss"]
    lines = metrics(tmp_path)
    assert run()[::2] == ([], exported) and metrics(tmp_path) == lines
    assert run(max_steps=3)[0] == [3]


@slow
def test_a_rank_that_raises_exits_without_the_clean_up_that_hangs_under_nccl(tmp_path):
    script = """
        import time, torch.distributed as dist, lean_trainer
        strategy = lean_trainer.DDP(device="cpu")
        dist.destroy_process_group = lambda: time.sleep(600)
        time.sleep(600) if strategy.is_main else 1 / 0
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = subprocess.run([*torchrun, *loopback, tmp_path / "job.py"], capture_output=True, text=True, timeout=240)
    assert job.returncode == 1 and "ZeroDivisionError" in job.stderr
