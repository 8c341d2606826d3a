"""The default correction for a sampler whose probabilities aren't the trainer's."""

from functools import cache

import pytest
import torch
from episodes import Seeded, plain_sgd, spread, trained_rows, trainer_for
from helpers import assert_close, decoder, plain_logprobs, plain_train, weights
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer.rl import LocalSampler


class Mismatched(Seeded):
    """Its probabilities are made up: some are far above the trainer's, and some far below."""

    def sample(self, *arguments):
        groups = super().sample(*arguments)
        for group in groups:
            for each in group:
                each.logprobs = [-4.0 - token % 3 for token in each.token_ids]
        return groups


def reinforce(logprobs, tokens):
    return -tokens["advantage"] * logprobs


def trainer(layout="single", **options):
    defaults = {"rewards": spread, "sampler": Mismatched(), "max_steps": 1, "batch_size": 2, "importance_cap": None}
    return trainer_for(strategy=LAYOUTS[layout][1](), **defaults | options)


def trained(layout="single", **options):
    (own := trainer(layout, **options)).fit()
    return dict(own.learner.named_weights())


@cache
def plain(*, per_episode=False, updates=1, kl=0.0):
    rows = trained_rows(trainer(loss=reinforce))  # an own loss gets every row
    with torch.no_grad():
        first = [plain_logprobs(decoder(), row) for row in rows]
    ratios = [(old - torch.tensor(row["sampler_logprobs"])).exp() for row, old in zip(rows, first, strict=True)]
    assert torch.cat(ratios).min() < 0.5 and torch.cat(ratios).max() > 2.5

    def loss(model, _):
        values = []
        for row, old, mismatch in zip(rows, first, ratios, strict=True):
            ratio, advantage = (plain_logprobs(model, row) - old).exp(), row["advantage"]
            clipped = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            values.append(mismatch.clamp(max=2) * (clipped + kl * ratio * (1 / ratio + ratio.log() - 1)))
        return (torch.stack([each.mean() for each in values]) if per_episode else torch.cat(values)).mean()

    plain_train(model := decoder(), [None] * updates, plain_sgd, loss=loss)
    return weights(model)


@pytest.mark.parametrize("loss", ["dapo", "cispo", "gspo", reinforce])
def test_each_tokens_gradient_has_its_own_weight_and_no_pass_is_added(loss):
    own = trainer(loss=loss)
    own.learner.logprobs = lambda *_, **__: pytest.fail("a further forward pass")
    own.fit()
    assert_close(weights(own.model), plain(per_episode=loss == "gspo"))


@pytest.mark.parametrize("updates", [1, 2])
def test_with_a_lag_the_mismatch_is_corrected_once(updates):
    assert_close(trained(max_lag=1, updates_per_rollout=updates, max_steps=updates), plain(updates=updates))


def two_updates(layout):
    return trained(layout, updates_per_rollout=2, max_steps=2, kl_coefficient=0.5, micro_batch_size=3)


@pytest.mark.parametrize("layout", ["single", "cp2", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_later_updates_clip_against_the_trainer_and_keep_the_weights(layout):
    actual = two_updates(layout) if layout == "single" else run_ranks(2, two_updates, layout)[0]
    assert_close(actual, plain(updates=2, kl=0.5))


@pytest.mark.parametrize(
    ("dtype", "precision", "cap"), [(None, "fp32", 0), (torch.bfloat16, "fp32", 2), (None, "bf16", 2)]
)
def test_the_built_in_sampler_is_corrected_only_in_16_bits(dtype, precision, cap):
    def run(cap):
        sampler = dtype and LocalSampler(decoder(), dtype=dtype)
        return trained(sampler=sampler, precision=precision, importance_cap=cap, group_size=2, max_new_tokens=3)

    default, other = run(None), run(2 - cap)
    assert_close(default, run(cap), 0)
    assert any(not torch.equal(default[name], other[name]) for name in default)


def test_a_resumed_run_goes_on_correcting(tmp_path):
    options = {"max_lag": 1, "updates_per_rollout": 2}
    trained(output_dir=str(tmp_path), **options)
    assert_close(trained(output_dir=str(tmp_path), max_steps=3, **options), trained(max_steps=3, **options), 0)
