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
from lean_trainer.kernels import cuda
from lean_trainer.rl import LocalSampler, SamplingSettings
from lean_trainer.sampling.drawing import exponential_noise, stream_of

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
    """Uncompiled unless it says otherwise, since each compile takes many seconds."""
    return Learner(model, strategy=SingleDevice(device=DEVICE), precision=precision, **{"compile": False} | options)


def rollout_rows():
    """Two groups, each with a long prompt in common, and ragged rows besides."""
    prompts = [row["input_ids"] * 4 for row in token_rows(2, seed=1)]
    ends = [row["input_ids"] for row in token_rows(3, seed=2)]
    return [{"input_ids": p + end, "labels": [-100] * len(p) + end} for p in prompts for end in ends] + token_rows(5)


def distance(actual, expected):
    """Relative, over all tensors together."""
    actual, expected = (torch.cat([each[name].flatten().cpu() for name in expected]) for each in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.fixture(autouse=True)
def nothing_steps_aside(caplog):
    yield
    assert not [record.message for record in caplog.get_records("call") if "failed its check" in record.message]


@pytest.mark.parametrize("compile", [False, None])
def test_graphs_replay_across_refills_and_new_weights(compile):
    models = [decoder("qwen2", seed) for seed in (0, 1)]
    sampler = LocalSampler(models[0], device=DEVICE, dtype=torch.bfloat16, max_rows=32, compile=compile)
    prompts, recorded = [row["input_ids"] for row in token_rows(12)], []
    settings = SamplingSettings(group_size=8, max_new_tokens=48, stop_token_ids=tuple(range(8)))
    for model in models:
        sampler.load_weights(model.named_parameters())
        for prompt, (*_, completion) in zip(prompts, sampler.sample(prompts, settings, range(12)), strict=True):
            expected = plain_logprobs(model, {"input_ids": prompt + completion.token_ids})[len(prompt) - 1 :]
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=2 * TOLERANCE["bf16"], rtol=0)
        if CUDA:
            assert type(sampler._runner.caches[0]) is cuda.FlashLayerCache
            assert sampler._runner.compiled == (compile is None)
            recorded.append(sampler._runner.steps[32, 48, False].graph)
    assert not CUDA or recorded[0] is recorded[1] is not None


def test_the_device_draws_the_cpus_random_numbers():
    streams, positions = torch.tensor([stream_of(seed, 0) for seed in range(64)]), torch.arange(64)
    noise = exponential_noise(streams.to(DEVICE), positions.to(DEVICE), 780)
    assert_close(noise, exponential_noise(streams, positions, 780))


def test_blocks_are_compiled_by_default_once_for_all_packs():
    model, plain, batches = decoder("qwen2"), decoder("qwen2"), [rollout_rows(), token_rows(3), token_rows(1)]
    learner = learner_for(model, "bf16", optimizer=sgd, compile=None)
    assert (learner._fast_paths.block_compiler is not None) == CUDA
    for index, rows in enumerate(batches):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            learner.forward_backward(rows, normalize=100)
        (-sum(plain_logprobs(plain, row).sum() for row in rows) / 100).backward()
    assert (
        distance(*({name: p.grad for name, p in each.named_parameters()} for each in (model, plain)))
        < TOLERANCE["bf16"]
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["qwen2", "mistral"])  # mistral has a window
def test_the_variable_length_kernel_is_used_and_matches_the_padded_forward(kind, precision, monkeypatch):
    rows, plain, model = rollout_rows(), decoder(kind), decoder(kind)
    learner = learner_for(model, precision, optimizer=sgd)
    packs, kernel = [], cuda.packed_attention
    monkeypatch.setattr(cuda, "packed_attention", lambda pack, *rest: packs.append(pack) or kernel(pack, *rest))

    expected = [plain_logprobs(plain, row).detach() for row in rows]
    torch.testing.assert_close(learner.logprobs(rows), expected, atol=TOLERANCE[precision], rtol=0)
    if CUDA:
        assert len(packs) == model.config.num_hidden_layers
        assert packs[0].host_offsets[1, -1] > packs[0].host_offsets[0, -1], "no prefix was shared"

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
        compile=None if (name, precision) == ("fsdp2", "bf16") else False,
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
@pytest.mark.parametrize("kind", ["qwen2", "mistral", "gemma2"])  # a window, and a soft cap, which flash lacks
def test_the_sampler_and_the_trainer_give_the_same_logprobs(kind, precision):
    model = decoder(kind)
    learner = learner_for(model, precision)
    sampler = LocalSampler(model, device=learner.strategy.device, dtype=learner.dtype, compile=False)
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
    from lean_trainer.learner.passes import Pass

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
