"""A user's own `Algorithm`: the one in examples/, and one that takes a varying number of batches."""

import runpy
from pathlib import Path

import pytest
import torch
from helpers import Regressor, assert_close, decoder, regression_rows, token_rows, weights
from layouts import LAYOUTS
from ranks import run_ranks
from resumable import fit, metrics

from lean_trainer import Algorithm, TrainConfig, Trainer, UsageError

EXAMPLE = str(Path(__file__).parents[1] / "examples/algorithm.py")


def distil(folder, layout, steps, lr=1e-2):
    names, teacher = runpy.run_path(EXAMPLE), decoder(seed=1)
    with torch.no_grad():
        # The teacher prefers the same few tokens everywhere, which a student can learn in a few steps.
        teacher.lm_head.bias = torch.nn.Parameter(6.0 * (torch.arange(len(teacher.lm_head.weight)) % 8 == 3))
    config = TrainConfig(output_dir=str(folder), batch_size=6, max_steps=steps, lr=lr, eps=1e-5)
    prompts = [{"input_ids": row["input_ids"][:3]} for row in token_rows(6)]
    return dict(names["distil"](decoder(), teacher, prompts, config, LAYOUTS[layout][1]()).learner.named_weights())


@pytest.mark.slow
def test_the_student_moves_toward_the_teacher(tmp_path):
    distil(tmp_path, "single", 40)
    kl = [line["kl"] for line in metrics(tmp_path)]
    assert sum(kl[-5:]) < 0.5 * sum(kl[:5])


@pytest.mark.slow
def test_the_example_resumes_under_another_strategy(tmp_path):
    distil(tmp_path / "run", "single", 1, 1e-3)
    expected = distil(tmp_path / "unbroken", "single", 3, 1e-3)
    for result in run_ranks(2, distil, tmp_path / "run", "cp2", 3, 1e-3):
        assert_close(result, expected)


class ReadsAhead(Algorithm):
    """Keeps a batch in hand, as an algorithm that samples ahead does."""

    def __init__(self):
        self.held, self.learned = [], []

    def learn(self, batches):
        self.queue = list(self.held)
        while len(self.queue) < 2 and (batch := next(batches, None)):
            self.queue.append(list(batch.numbers))
        self.learned += self.queue[0]
        return self.run.learner.forward_backward([regression_rows(10)[number] for number in self.queue[0]])

    def after_step(self, record):
        self.held = self.queue[1:]
        return record

    @property
    def has_pending(self):
        return bool(self.held)

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def test_rows_that_were_taken_ahead_are_learned_once_across_a_resume(tmp_path):
    def run(folder, algorithm, signal_at=None):
        config = TrainConfig(output_dir=str(tmp_path / folder), batch_size=3, lr=0.01)
        return fit(Trainer(Regressor(), config, algorithm=algorithm, train_data=regression_rows(10)), signal_at)

    parts = [ReadsAhead() for _ in range(3)]
    results = [run("run", algorithm, step) for algorithm, step in zip(parts, (1, 3, None), strict=True)]
    assert sorted(number for part in parts for number in part.learned) == list(range(10))
    assert_close(results[-1], run("supervised", None), 0)
    assert not torch.equal(results[-1]["layers.0.bias"], weights(Regressor())["layers.0.bias"])


def test_misuse_is_refused():
    class Forgetful(Algorithm):
        def learn(self, batches):
            self.run.learner.forward_backward(next(batches).rows)

    rows = regression_rows(4)
    with pytest.raises(UsageError, match="must return forward_backward's result"):
        Trainer(Regressor(), TrainConfig(), algorithm=Forgetful(), train_data=rows).fit()
    with pytest.raises(UsageError, match="Forgetful has no `evaluate`"):
        Trainer(Regressor(), TrainConfig(), algorithm=Forgetful(), train_data=rows, eval_data=rows).fit()
    with pytest.raises(UsageError, match="To name the optimizer"):
        Trainer(Regressor(), TrainConfig(), algorithm="sgd")
