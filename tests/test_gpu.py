"""What only a CUDA device can show. `LEAN_TEST_DEVICE=cpu pytest -m gpu` dry-runs the portable parts."""

import math
import os
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from helpers import adamw, assert_close, batches_of, decoder, plain_logprobs, plain_loss, plain_train, sgd, token_rows
from ranks import run_ranks

from lean_trainer import DDP, DP, FSDP2CP, TP, DeepSpeedZeRO, Learner, SingleDevice
from lean_trainer.lm import attention
from lean_trainer.lm.sampler import LocalSampler, SamplingSettings

DEVICE = os.environ.get("LEAN_TEST_DEVICE", "cuda")
CUDA = DEVICE == "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(CUDA and not torch.cuda.is_available(), reason="no CUDA device")]

# Of a log-probability, against fp32. Attending to a wrong token moves it by tenths.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.05, "fp16": 0.01}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
STRATEGIES = {
    "single": partial(SingleDevice, device=DEVICE),
    "ddp": partial(DDP, device=DEVICE),
    "dp": partial(DP, devices=[DEVICE]),
    "dp-twice": partial(DP, devices=[DEVICE, DEVICE]),
    "fsdp2": partial(FSDP2CP, device=DEVICE),
    "tp": partial(TP, device=DEVICE),
    **{f"zero{stage}": partial(DeepSpeedZeRO, stage=stage, device=DEVICE) for stage in range(4)},
    "zero2-offload": partial(DeepSpeedZeRO, config={"zero_optimization": {"stage": 2} | OFFLOAD}, device=DEVICE),
    "zero3-offload": partial(
        DeepSpeedZeRO,
        config={"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}} | OFFLOAD},
        device=DEVICE,
    ),
}


def learner_for(model, precision, **options):
    return Learner(model, strategy=SingleDevice(device=DEVICE), precision=precision, **options)


def rollout_rows():
    """Two groups, each with a long prompt in common, and ragged rows besides."""
    prompts = [row["input_ids"] * 4 for row in token_rows(2, seed=1)]
    ends = [row["input_ids"] for row in token_rows(3, seed=2)]
    return [{"input_ids": p + end, "labels": [-100] * len(p) + end} for p in prompts for end in ends] + token_rows(5)


def distance(actual, expected):
    """Relative, over all tensors together."""
    actual, expected = (torch.cat([each[name].flatten().cpu() for name in expected]) for each in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["qwen2", "mistral"])  # mistral has a window
def test_the_variable_length_kernel_is_used_and_matches_the_padded_forward(kind, precision, monkeypatch):
    rows, plain, model = rollout_rows(), decoder(kind), decoder(kind)
    learner = learner_for(model, precision, optimizer=sgd)
    packs, kernel = [], attention._variable_length
    monkeypatch.setattr(attention, "_variable_length", lambda pack, *rest: packs.append(pack) or kernel(pack, *rest))

    expected = [plain_logprobs(plain, row).detach() for row in rows]
    torch.testing.assert_close(learner.logprobs(rows), expected, atol=TOLERANCE[precision], rtol=0)
    if CUDA:
        assert len(packs) == model.config.num_hidden_layers
        assert sum(packs[0].key_lengths) > sum(packs[0].query_lengths), "no prefix was shared"

    learner.strategy.loss_scale = None  # so that the gradients can be read as they are
    learner.forward_backward(rows)
    plain_loss(plain, rows).backward()
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (model, plain)]
    assert distance(*gradients) < TOLERANCE[precision]


@pytest.mark.parametrize("activation_checkpointing", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_steps_follow_fp32(precision, activation_checkpointing):
    rows, model = token_rows(8), decoder()
    learner = learner_for(model, precision, optimizer=adamw, activation_checkpointing=activation_checkpointing)
    losses = []
    for _ in range(20):  # fp16 may skip steps until it has found its scale
        loss, result = learner.forward_backward(rows)["loss"], learner.step()
        assert result.applied or result.rescaled
        losses += [loss] * result.applied
    expected, _ = plain_train(decoder(), [rows] * len(losses), adamw)
    assert len(losses) >= 10 and losses[-1] < losses[0] - 0.2
    assert losses == pytest.approx(expected, abs=TOLERANCE[precision])
    assert {(p.dtype, p.device.type) for p in model.parameters()} == {(torch.float32, DEVICE)}


def train_on_one_rank(name, precision, folder):
    learner = Learner(
        decoder(),
        strategy=STRATEGIES[name](),
        optimizer=sgd,
        precision=precision,
        max_grad_norm=1.0,
        micro_batch_size=2,
    )
    losses = []
    for rows in batches_of(token_rows(18), 6):
        losses.append(learner.forward_backward(rows)["loss"])
        learner.step()
        if len(losses) == 2:
            learner.save(folder)
            learner.load(folder)
    return losses, {name: tensor.cpu() for name, tensor in learner.named_weights()}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_each_strategy_on_one_rank_learns_what_plain_pytorch_does(name, precision, tmp_path):
    if name.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed isn't installed")
    # In a process of its own, since engines leave process groups and patches behind.
    ((losses, weights),) = run_ranks(1, train_on_one_rank, name, precision, tmp_path / "checkpoint")
    start, plain = decoder().state_dict(), decoder()
    expected, _ = plain_train(plain, batches_of(token_rows(18), 6), sgd, max_grad_norm=1.0)
    assert losses == pytest.approx(expected, abs=TOLERANCE[precision])
    moves = [{name: end[name] - start[name] for name in weights} for end in (weights, plain.state_dict())]
    assert distance(*moves) < 2 * TOLERANCE[precision]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["qwen2", "mistral"])
def test_the_sampler_and_the_trainer_give_the_same_logprobs(kind, precision):
    model = decoder(kind)
    learner = learner_for(model, precision)
    sampler = LocalSampler(model, device=learner.strategy.device, dtype=learner.dtype)
    sampler.load_weights(learner.named_weights(dtype=learner.dtype))
    prompts = [row["input_ids"] for row in token_rows(3)]
    settings = SamplingSettings(group_size=4, max_new_tokens=24, temperature=0.8, stop_token_ids=tuple(range(8)))
    groups = sampler.sample(prompts, settings, [0, 1, 2])
    pairs = [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]
    assert len({len(completion.token_ids) for _, completion in pairs}) > 2, "no row was dropped on the way"
    rows = [{"input_ids": p + c.token_ids, "labels": [-100] * len(p) + c.token_ids} for p, c in pairs]
    sampled = [torch.tensor(completion.logprobs) for _, completion in pairs]
    torch.testing.assert_close(learner.logprobs(rows, temperature=0.8), sampled, atol=2 * TOLERANCE[precision], rtol=0)


@contextmanager
def no_host_sync():
    if CUDA:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if CUDA:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("loss", [None, lambda logprobs, tokens: -tokens["advantage"] * logprobs], ids=["sft", "rl"])
def test_a_micro_batch_never_waits_for_the_device(loss, monkeypatch):
    from lean_trainer.passes import Pass

    rows = [row | {"advantage": 1.0} for row in rollout_rows()]
    learner = learner_for(decoder("qwen2"), "bf16", optimizer=sgd, micro_batch_size=4)
    expected = learner.forward_backward(rows, loss)["loss"]  # first uses may wait
    rounds, plain_round = [], Pass.round

    @contextmanager
    def guarded_round(self, index):
        """The forward pass, the loss and the backward pass."""
        rounds.append(index)
        with no_host_sync(), plain_round(self, index) as outputs:
            yield outputs

    monkeypatch.setattr(Pass, "round", guarded_round)
    actual = learner.forward_backward(rows, loss)["loss"]
    assert len(rounds) > 1 and math.isfinite(actual)
    assert_close(actual, expected, 1e-3)
