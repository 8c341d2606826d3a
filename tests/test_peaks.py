"""The bytes that a rank holds in each phase of a job. `pytest -s` prints the figures."""

import gc
import os
import shutil
from functools import partial

import pytest
import torch
import transformers
from helpers import decoder, tokenizer
from live_bytes import LiveBytes
from ranks import run_ranks

from lean_trainer import FSDP2CP, TP, DeepSpeedZeRO, Learner, load_model
from lean_trainer.checkpoint import files
from lean_trainer.rl import GRPOConfig, GRPOTrainer

WIDE = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32}
DENSE, MOE = partial(decoder, "qwen3", **WIDE), partial(decoder, "qwen3_moe", moe_intermediate_size=128, **WIDE)
# gloo's thread may still hold the last tensor that it sent, which comes to 0.53 bytes for each added parameter.
# The smallest copy that could grow with depth, a bf16 shard, comes to 1.
NOISE = 0.6
# DeepSpeed's buffers have fixed sizes, which by default hold all of a model as small as these.
BUFFERS = {"reduce_bucket_size": 70_000, "sub_group_size": 70_000, "prefetch_bucket_size": 20_000}
BUFFERS |= {"max_live_parameters": 70_000, "max_reuse_distance": 0, "param_persistence_threshold": 200}


def zero(stage):
    options = BUFFERS if stage == 3 else {"reduce_bucket_size": BUFFERS["reduce_bucket_size"]}
    return partial(DeepSpeedZeRO, config={"zero_optimization": {"stage": stage, **options}}, device="cpu")


def adamw(parameters):
    return torch.optim.AdamW(parameters, fused=True)


def job(make_strategy, source, precision):
    """Each phase's peak, for the model in `source`."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the counter doesn't see other threads
    files.FILE_BYTES = 2**18  # a rank holds one file's tensors while it writes
    strategy = make_strategy()
    with LiveBytes() as count:
        with count.phase("load"):
            model = load_model(source, strategy=strategy)
        with count.phase("prepare"):
            learner = Learner(model, strategy=strategy, optimizer=adamw, precision=precision, max_grad_norm=1e-3)
        with count.phase("step"):
            for _ in range(2):
                learner.forward_backward([{"input_ids": [5, 6]}])
                learner.step()
        with count.phase("evaluate"):
            learner.evaluate([{"input_ids": [5, 6]}])
        with count.phase("save"):
            learner.save(f"{source}-checkpoint")
        with count.phase("resume"):
            learner.load(f"{source}-checkpoint")
        with count.phase("export"):
            learner.export(f"{source}-export")
    return count.peaks


def grpo_job(make_strategy, source, precision):
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    strategy = make_strategy()
    config = GRPOConfig(kl_coefficient=0.1, max_new_tokens=1, group_size=2, batch_size=2, precision=precision)
    with LiveBytes() as count:
        model = load_model(source, strategy=strategy)
        with count.phase("reference"):
            trainer = GRPOTrainer(model, config, tokenizer=tokenizer(), rewards=no_reward, strategy=strategy)
        with count.phase("refresh"):
            for _ in range(2):
                trainer.evaluate([{"prompt": "a"}] * 2)
            trainer.reference.logprobs([{"input_ids": [5, 6]}])
    return count.peaks


def no_reward(completions, **_):
    return [0.0] * len(completions)


def at_each_depth(make_strategy, sources, precision):
    gc.freeze()  # or each collection would walk all that was imported
    warm_up = Learner(decoder(), strategy=make_strategy(), optimizer=adamw, precision=precision)
    warm_up.forward_backward([{"input_ids": [5, 6]}])  # kernels keep a few tensors from their first call on
    return [job(make_strategy, each, precision) | grpo_job(make_strategy, each, precision) for each in sources]


def bytes_per_parameter(make_strategy, folder, precision, model):
    """For each rank and phase, how much the peak grows for each parameter that a deeper model adds."""
    sizes = {}
    for depth in (3, 5):
        (saved := model(num_hidden_layers=depth).bfloat16()).save_pretrained(folder / str(depth))
        sizes[folder / str(depth)] = saved.num_parameters()
    small, large = sizes.values()
    ranks = run_ranks(2, at_each_depth, make_strategy, list(sizes), precision, deadline=400)
    return [{phase: (deep[phase] - shallow[phase]) / (large - small) for phase in deep} for shallow, deep in ranks]


def shares(*, kept, training, reference, sampler, loaded=0, starting=0, cast=0):
    """A rank's share in each phase, in bytes per parameter on two ranks. AdamW's two moments come to 4."""
    between_steps = dict.fromkeys(["save", "resume", "export"], kept + 4)
    scoring = {"evaluate": kept + 4 + cast, "refresh": kept + reference + sampler + cast}
    start = {"load": loaded, "prepare": kept + loaded + starting, "reference": kept + reference + loaded}
    return start | {"step": kept + 4 + training + cast} | between_steps | scoring


fsdp2, tp = partial(FSDP2CP, device="cpu"), partial(TP, device="cpu")
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make_strategy", "precision", "model", "expected"),
    [
        pytest.param(fsdp2, "fp32", DENSE, shares(kept=2, training=2, reference=2, sampler=4), id="fsdp2"),
        slow(tp, "bf16", DENSE, shares(kept=2, training=2, cast=1, reference=2, sampler=2), id="tp"),
        # ZeRO keeps bf16 weights (2, or 1 in stage 3) and fp32 masters (2). Stage 3 also keeps its gradients (2).
        slow(zero(3), "bf16", DENSE, shares(kept=5, training=0, reference=1, sampler=2), id="zero3"),
        # Stages 1 and 2 hold more for a moment as the engine starts, though less than in a step.
        slow(zero(2), "bf16", DENSE, shares(kept=4, starting=2, training=2, reference=2, sampler=2), id="zero2"),
        slow(zero(1), "bf16", DENSE, shares(kept=4, starting=2, training=6, reference=2, sampler=2), id="zero1"),
        # transformers fuses the experts as it loads them, so each rank holds those until they are sharded.
        slow(fsdp2, "bf16", MOE, shares(kept=2, training=2, reference=2, sampler=2, loaded=2), id="fsdp2-moe"),
    ],
)
def test_what_a_rank_holds_beyond_its_share_does_not_grow_with_depth(
    make_strategy, precision, model, expected, tmp_path
):
    first, second = bytes_per_parameter(make_strategy, tmp_path, precision, model)
    print(first, second)
    assert first["step"] > 8 - NOISE  # the counter sees at least the shards of the weights, gradients and moments
    for grown in (first, second):
        assert {phase: value for phase, value in grown.items() if value > expected[phase] + NOISE} == {}
    if make_strategy is tp:  # only one of the peers samples, and the other holds no copy for it
        assert second["refresh"] < expected["refresh"] - 2 + NOISE


def start(make_strategy, source):
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    strategy = make_strategy()
    with LiveBytes() as count, count.phase("start"):
        Learner(load_model(source, strategy=strategy), strategy=strategy, optimizer=adamw, precision="bf16")
    return count.peaks["start"]


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """The folder of a 200M Llama in bf16, and its size in fp32."""
    shape = {"hidden_size": 768, "intermediate_size": 2304, "num_hidden_layers": 24, "vocab_size": 32000}
    config = transformers.LlamaConfig(**shape, num_attention_heads=12, num_key_value_heads=12, tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.detach().copy_(torch.linspace(-0.02, 0.02, parameter.shape[-1]))
    model.save_pretrained(folder := tmp_path_factory.mktemp("large"))
    assert model.num_parameters() > 200e6
    yield folder, 4 * model.num_parameters()
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_strategy", "shards", "limit"),
    [
        pytest.param(fsdp2, 0.25, 0.4, id="fsdp2"),
        # A quarter each of the bf16 weights, the fp32 master weights and the fp32 gradients.
        pytest.param(partial(DeepSpeedZeRO, stage=3, device="cpu"), 0.625, 0.625 + 0.15, id="zero3"),
    ],
)
def test_a_200m_model_starts_on_four_ranks_in_little_more_than_its_shards(make_strategy, shards, limit, large_model):
    folder, size = large_model
    peaks = [peak / size for peak in run_ranks(4, start, make_strategy, folder, deadline=400)]
    print("Peaks, as shares of the fp32 model:", *(f"{peak:.3f}" for peak in peaks))
    assert all(shards <= peak < limit for peak in peaks)
