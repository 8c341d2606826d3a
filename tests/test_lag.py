"""Sampling ahead: which weights a rollout gets, and checkpoints, signals and failures with rollouts in flight."""

import os
import random
import signal
import threading
import time
from functools import cache

import pytest
import torch
from episodes import ROWS, Guess, Seeded, ids_of, plain_sgd, records_of, spread, trainer_for
from helpers import assert_close, decoder, plain_logprobs, weights
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer import TrainingError
from lean_trainer.errors import Interrupted
from lean_trainer.rl import LocalSampler
from lean_trainer.runtime import signals

NAME = "model.norm.weight"
SMALL = {"group_size": 2, "max_new_tokens": 2}


class Watched(LocalSampler):
    """Keeps the weights and the results of each rollout, and fails if two threads are ever in it."""

    def __init__(self, pause=lambda: None):
        super().__init__(decoder())
        self.pause, self.rollouts, self.lock = pause, [], threading.Lock()

    def load_weights(self, named_tensors):
        assert self.lock.acquire(blocking=False)
        self.weights = dict(named_tensors)
        super().load_weights(self.weights.items())
        self.lock.release()

    def sample(self, prompts, settings, seeds):
        assert self.lock.acquire(blocking=False)
        try:
            self.pause()
            groups = super().sample(prompts, settings, seeds)
            self.rollouts += [(self.weights[NAME], prompts, groups)] if settings.temperature else []
            return groups
        finally:
            self.lock.release()


@pytest.mark.parametrize(("lag", "updates"), [(1, 1), (2, 1), (1, 2)])
def test_rollout_n_has_the_weights_after_rollout_n_less_lag_less_one(lag, updates):
    after = [weights(decoder())[NAME]]
    options = {"max_lag": lag, "updates_per_rollout": updates, "epochs": 3, "eval_data": ROWS, "eval_every": 2}
    trainer = trainer_for(rewards=spread, sampler=Watched(), **SMALL, **options)
    trainer.callbacks.append(lambda _, record: record["step"] and after.append(weights(trainer.model)[NAME]))
    records = records_of(trainer)[1:]
    assert len(trainer.sampler.rollouts) == 6 and len(records) == 6 * updates
    for number, (used, _, _) in enumerate(trainer.sampler.rollouts):
        assert torch.equal(used, after[max(0, number - lag) * updates])
    assert [record["lag"] for record in records] == [
        min(n, lag) * updates + u for n in range(6) for u in range(updates)
    ]
    assert all(record["trainer_wait_seconds"] >= 0 <= record["sampler_wait_seconds"] for record in records)


def test_with_no_weights_the_ratio_is_taken_against_the_samplers_logprobs():
    trainer, model = trainer_for(rewards=spread, sampler=Watched(), max_lag=1, epochs=2, importance_cap=0), decoder()
    assert records_of(trainer)[-1]["clipped_share"] > 0
    optimizer = plain_sgd(model.parameters())
    for _, prompts, groups in trainer.sampler.rollouts:
        values = []
        for prompt, group in zip(prompts, groups, strict=True):
            rewards = torch.tensor(spread([each.token_ids for each in group]))
            for each, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
                row = {"input_ids": prompt + each.token_ids, "labels": [-100] * len(prompt) + each.token_ids}
                ratio = (plain_logprobs(model, row) - torch.tensor(each.logprobs)).exp()
                values.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
        torch.cat(values).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(weights(trainer.model), weights(model))


def test_sampling_and_rewards_overlap_with_the_update():
    """Each waits for the other, which would never end if they took turns."""
    scoring, updating, calls = threading.Event(), threading.Event(), []

    def reward(completion_ids):
        calls.append(threading.current_thread())
        if len(calls) == 2:
            scoring.set()
            assert updating.wait(30)
        return spread(completion_ids)

    trainer = trainer_for(rewards=reward, max_lag=1)

    def before_the_update(*_):
        assert scoring.wait(30)
        updating.set()

    trainer.learner.optimizer.register_step_pre_hook(before_the_update)
    trainer.fit()
    assert scoring.is_set() and threading.main_thread() not in calls


def lagged(layout="single", folder=None, steps=5, **options):
    options |= {"max_lag": 2, "max_steps": steps, "output_dir": folder and str(folder), "kl_coefficient": 0.1}
    options["importance_cap"] = 0  # one rule, whichever sampler a part of the run has
    trainer = trainer_for(**{"rewards": spread} | SMALL | options, strategy=LAYOUTS[layout][1]())
    trainer.fit()
    return dict(trainer.learner.named_weights())


unbroken = cache(lagged)


@pytest.mark.parametrize(
    "layout", ["fsdp2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("zero3", "dp2-tp2", "cp2", "ddp3"))]
)
def test_the_result_is_the_same_under_each_strategy_and_after_a_resume(layout, tmp_path):
    run_ranks(LAYOUTS[layout][0], lagged, layout, tmp_path, 2)
    assert_close(lagged(folder=tmp_path), unbroken(), 1e-4)


def test_timing_decides_nothing():
    class Drawing(torch.utils.data.Dataset):
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, number):
            time.sleep(0.002)
            return ROWS[number] | {"scale": random.random()}

    def run(pause):
        def noisy(completion_ids, scale):
            return [(time.sleep(pause / 20), value * random.random() * scale[0])[1] for value in spread(completion_ids)]

        return lagged(rewards=noisy, sampler=Watched(lambda: time.sleep(pause)), train_data=Drawing())

    assert_close(run(0), run(0.03), 0)


@pytest.mark.parametrize("options", [{}, {"environment": Guess, "updates_per_rollout": 2, "max_turns": 3}])
def test_a_resumed_run_equals_the_unbroken_one(options, tmp_path, capsys):
    lagged(folder=tmp_path, steps=3, **options)
    assert_close(lagged(folder=tmp_path, **options), unbroken(**options), 0)
    assert "sampled again" not in capsys.readouterr().err


def test_a_signal_waits_for_the_rollouts_in_flight(tmp_path):
    def signal_at_step_2(_, record):
        if record["step"] == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted):
        lagged(folder=tmp_path, sampler=Watched(lambda: time.sleep(0.1)), callbacks=[signal_at_step_2])
    assert_close(lagged(folder=tmp_path), unbroken(), 0)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_rollout_that_cant_finish_is_sampled_again(fault, is_stream, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.1)
    release = threading.Event()

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    def fail_in_the_fourth():
        if len(sampler.rollouts) == 3:
            if fault == "raises":
                raise TrainingError("It is down.")
            os.kill(os.getpid(), signal.SIGTERM)
            release.wait()

    sampler, data = Watched(fail_in_the_fourth), Stream() if is_stream else ROWS
    with pytest.raises(TrainingError if fault == "raises" else Interrupted):
        lagged(folder=tmp_path, sampler=sampler, train_data=data)
    release.set()
    (saved,) = (int(path.name[5:]) for path in tmp_path.glob("checkpoints/step-*"))
    assert saved == 3 if fault == "raises" else saved in (1, 2)
    lagged(folder=tmp_path, sampler=(again := Seeded()), train_data=data)
    if saved > 1:
        assert "sampled again" in capsys.readouterr().err
    assert again.calls[0][0] == ids_of("u:Q???<eos>a:")  # the fourth batch


def one_rank_fails(folder):
    def reward(completion_ids):
        calls.append(1)
        assert os.environ["RANK"] == "0" or len(calls) < 4
        return spread(completion_ids)

    calls = []
    with pytest.raises(TrainingError, match="AssertionError"):
        lagged("ddp2", folder, rewards=reward)


def test_a_reward_that_raises_ahead_on_one_rank_loses_no_step(tmp_path):
    run_ranks(2, one_rank_fails, tmp_path)
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-000003"]
