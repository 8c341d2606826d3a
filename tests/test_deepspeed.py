"""DeepSpeed's real engine on real ranks, against plain PyTorch. The functions that `run_ranks` runs do the checking."""

import math
import sys

import peft
import pytest
import torch
from helpers import (
    adamw,
    assert_close,
    batches_of,
    decoder,
    plain_logprobs,
    plain_loss,
    plain_train,
    randomize,
    regression_rows,
    sgd,
    token_rows,
    weights,
)
from ranks import run_ranks
from torch import nn
from torch.nn import functional as F

from lean_trainer import DeepSpeedZeRO, Learner, TrainingError, UsageError, load_model
from lean_trainer.models import add_lora
from lean_trainer.strategies.optimizers import LossScale

ROWS = token_rows(16)
CPU = {"device": "cpu"}
SMALL_BUCKETS = {"reduce_bucket_size": 1000, "param_persistence_threshold": 40, "sub_group_size": 3000}
LAYOUTS = {
    "0": {"stage": 0},
    "1": {"stage": 1},
    "2": {"stage": 2, "reduce_bucket_size": 1000, "round_robin_gradients": True, "overlap_comm": True},
    "3": {"stage": 3, **SMALL_BUCKETS},
    "1-offload": {"stage": 1, "offload_optimizer": CPU},
    "2-offload": {"stage": 2, "offload_optimizer": CPU},
    "3-offload": {"stage": 3, "offload_optimizer": CPU, "offload_param": CPU, **SMALL_BUCKETS},
    "0-tp": {"stage": 0},
    "1-tp": {"stage": 1},
    "2-tp": {"stage": 2},
}


def zero(layout):
    return DeepSpeedZeRO(config={"zero_optimization": LAYOUTS[layout]}, tp=2 if "tp" in layout else None, device="cpu")


def layouts(*quick, among=LAYOUTS):
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in among]
    return pytest.mark.parametrize("layout", cases)


def ranks_for(layout):
    return 4 if layout in ("0-tp", "1-tp") else 2


def train(learner, batches):
    norms = []
    for rows in batches:
        learner.forward_backward(learner.strategy.shard(rows))
        norms.append(learner.step().grad_norm)
    return norms


def state(learner):
    return {name: tensor.clone() for name, tensor in learner.strategy.save()}


def masters(learner):
    return {name: learner.strategy.weight(name).clone() for name in learner.strategy.weight_specs}


def accumulate_and_skip(layout):
    options = {"optimizer": adamw, "max_grad_norm": 0.01, "micro_batch_size": 1, "activation_checkpointing": True}
    learner = Learner(decoder(), strategy=zero(layout), dropout=False, **options)
    strategy, norms = learner.strategy, []
    for rows in batches_of(ROWS, 8):
        for part in (rows[:1], rows[1:]):
            learner.forward_backward(strategy.shard(part))
            learner.logprobs(strategy.shard(rows[:2]))
        norms.append(learner.step().grad_norm)
        before = state(learner)
        # The square root's value at 0 is finite and its slope isn't: a bad gradient, on one data-parallel rank only.
        for loss in (lambda logprobs, _: (logprobs * 0).sqrt(), lambda logprobs, _: logprobs + math.nan):
            learner.forward_backward(strategy.shard(rows[:1]), loss)
            result = learner.step()
            assert not result.applied and not math.isfinite(result.grad_norm)
        assert_close(state(learner), before, 0)
    model = decoder()
    assert_close(norms, plain_train(model, batches_of(ROWS, 8), adamw, 0.01)[1])
    assert_close(masters(learner), weights(model))


@layouts("2-offload")
def test_micro_batches_and_calls_add_up_and_bad_steps_leave_no_trace(layout):
    run_ranks(ranks_for(layout), accumulate_and_skip, layout)


def half_precision(layout, precision):
    model, plain, strategy = decoder("qwen2"), decoder("qwen2"), zero(layout)
    if precision == "fp16":  # torch computes fp16 on any CPU, and DeepSpeed would refuse most of them
        sys.modules["deepspeed"].get_accelerator().is_fp16_supported = lambda: True
    for each in (model, plain):
        each.model.norm.requires_grad_(False)
    frequencies = model.model.rotary_emb.inv_freq.clone()
    learner = Learner(model, strategy=strategy, optimizer=adamw, precision=precision, micro_batch_size=2)
    assert_close(masters(learner), weights(plain), 0)
    assert model.model.embed_tokens.weight.dtype == (learner.dtype if layout[0] != "0" else torch.float32)
    if precision == "fp16":
        strategy.loss_scale = LossScale(2.0**40)
        learner.forward_backward(strategy.shard(ROWS[:1]))
        assert learner.step().rescaled and strategy.loss_scale.value == 2.0**39
        strategy.loss_scale = LossScale(2.0**8)
    norms = train(learner, [ROWS[:8]])
    plain_loss(plain, ROWS[:8]).backward()
    gradient = torch.cat([p.grad.flatten() for p in plain.parameters() if p.requires_grad])
    saved = state(learner)
    moment = torch.cat([tensor.flatten() for name, tensor in saved.items() if name.endswith("/exp_avg")])
    assert norms[0] == pytest.approx(gradient.norm().item(), rel=0.02)
    assert (moment * 10 - gradient).norm() < 0.02 * gradient.norm()
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
    assert_close(saved["model/model.norm.weight"], plain.model.norm.weight.detach(), 0)
    assert_close(model.model.rotary_emb.inv_freq, frequencies, 0)

    # In half precision, adding a thousandth of the sum so far would add nothing.
    sums = []
    for factors in ([1.0], [1.0] + [2.0**-12] * 4):
        for factor in factors:
            learner.forward_backward(strategy.shard(ROWS[:2]), lambda logprobs, _, f=factor: logprobs * f, normalize=16)
        sums.append(learner.step(lr=0.0).grad_norm)
    assert sums[1] / sums[0] - 1 == pytest.approx(2.0**-10, rel=0.05)


@layouts("2", "3")
def test_bf16_keeps_masters_gradients_and_buffers_in_fp32(layout):
    run_ranks(ranks_for(layout), half_precision, layout, "bf16")


@layouts()
def test_fp16_scales_the_loss_and_skips_an_overflow_on_every_rank(layout):
    run_ranks(ranks_for(layout), half_precision, layout, "fp16")


class Branches(nn.Module):
    """A row's sign picks its layer. It also has a scalar weight, a frozen one, and a buffer."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.stem, self.left, self.right = nn.Linear(5, 7), nn.Linear(7, 1), nn.Linear(7, 1)
            self.register_buffer("shift", torch.randn(()))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.stem.bias.requires_grad_(False)

    def forward(self, x, y):
        head = self.left if y[0] > 0 else self.right
        return F.mse_loss(head(self.stem(x).tanh())[:, 0] * self.gain + self.shift, y)


def branch_rows(*signs):
    return [row | {"y": row["y"].abs() * sign} for row, sign in zip(regression_rows(len(signs)), signs, strict=True)]


def branch_loss(model, rows):
    return sum(model(row["x"][None], row["y"][None]) for row in rows) / len(rows)


def two_groups(kind, **options):
    def build(parameters):
        parameters = [entry[1] if isinstance(entry, tuple) else entry for entry in parameters]
        groups = [{"params": [p for p in parameters if (p.ndim > 1) == matrix]} for matrix in (True, False)]
        return kind([groups[0], groups[1] | {"weight_decay": 0.0}], lr=0.05, weight_decay=0.1, **options)

    return build


def move_state(folder):
    # The right layer gets its first gradient after the checkpoint, and the left one then rests for a step.
    batches = [branch_rows(1, 1, 1, 1), branch_rows(-1, -1), branch_rows(1, 1, 1)]
    names = ["0", "1", "2", "3", "3-offload", "2-offload"]
    for optimizer in (two_groups(torch.optim.AdamW, eps=1e-5, fused=True), two_groups(torch.optim.SGD, momentum=0.9)):
        model = Branches()
        plain_train(model, batches, optimizer, loss=branch_loss)
        for first, second in zip(names, names[1:] + names[:1], strict=True):
            rank = torch.distributed.get_rank()
            learner = Learner(Branches(rank), strategy=zero(first), optimizer=optimizer)
            assert_close(state(learner), {f"model/{n}": t for n, t in Branches().state_dict().items()}, 0)
            train(learner, batches[:1])
            learner.save(folder / "state")
            train(learner, batches[1:])
            for layout in (first, second):
                resumed = Learner(Branches(9), strategy=zero(layout), optimizer=optimizer)
                train(resumed, batches[1:2])  # state that the checkpoint lacks must go
                resumed.load(folder / "state")
                train(resumed, batches[1:])
                assert_close(masters(resumed), dict(model.state_dict()))
                assert_close(state(resumed), state(learner), 0 if layout == first else 1e-5)
        names = ["2", "3"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_state_moves_between_stages_and_resumes_exactly(ranks, tmp_path):
    run_ranks(ranks, move_state, tmp_path)


def resume_decoder(layout, folder):
    def start(seed, precision):
        return Learner(decoder("qwen2", seed), strategy=zero(layout), optimizer=adamw, precision=precision)

    learner, resumed, moved = start(0, "bf16"), start(1, "bf16"), start(1, "fp32")
    train(learner, [ROWS[:4]])
    learner.save(folder / "half")
    resumed.evaluate(resumed.strategy.shard(ROWS[:2]))  # leaves weights gathered
    resumed.load(folder / "half")
    assert train(resumed, [ROWS[4:8]]) == train(learner, [ROWS[4:8]])
    assert_close(state(resumed), state(learner), 0)
    moved.load(folder / "single")
    train(moved, [ROWS[4:8]])
    return state(moved)


@layouts("3")
def test_a_decoder_resumes_exactly_and_from_one_process(layout, tmp_path):
    single = Learner(decoder("qwen2"), optimizer=adamw, precision="fp32")
    train(single, [ROWS[:4]])
    single.save(tmp_path / "single")
    train(single, [ROWS[4:8]])
    for result in run_ranks(ranks_for(layout), resume_decoder, layout, tmp_path):
        assert_close(result, state(single))


def different_branches():
    rows = branch_rows(1, -1)
    for layout in ("0", "1", "1-offload"):
        learner, model = Learner(Branches(), strategy=zero(layout), optimizer=sgd), Branches()
        assert_close(train(learner, [rows] * 2), plain_train(model, [rows] * 2, sgd, loss=branch_loss)[1])
        assert_close(masters(learner), dict(model.state_dict()))
    for layout in ("2", "3"):
        with pytest.raises(TrainingError, match=f"different branches.*stage {layout}.*Use stage 0 or 1"):
            train(Learner(Branches(), strategy=zero(layout), optimizer=sgd), [rows])
    scorer = Learner(Branches(), strategy=zero("3"))
    with pytest.raises(TrainingError, match="different branches"):
        scorer.evaluate(scorer.strategy.shard(rows))


def test_ranks_on_different_branches_agree_or_stop():
    run_ranks(2, different_branches, deadline=90)


def clipping_left_out():
    rows = branch_rows(10, 10)
    for limit in (0.1, None):
        learner = Learner(Branches(), strategy=zero("2"), optimizer=torch.optim.SGD, max_grad_norm=limit)
        before = masters(learner)
        learner.forward_backward(learner.strategy.shard(rows))
        norm = learner.step(lr=1.0).grad_norm
        moved = nn.utils.get_total_norm([tensor - before[name] for name, tensor in masters(learner).items()])
        assert norm > 2
        assert_close(moved.item(), limit or norm)


def test_a_config_with_no_clipping_clips_only_when_asked():
    run_ranks(2, clipping_left_out)


def adapted():
    return randomize(add_lora(decoder("qwen2"), 2))


def lora(layout, folder):
    learner = Learner(adapted(), strategy=zero(layout), optimizer=sgd, activation_checkpointing=True)
    norms = train(learner, batches_of(ROWS[:8], 4))
    learner.export(folder / "adapter")
    return norms, masters(learner)


@layouts("3", among=[name for name in LAYOUTS if "tp" not in name])
def test_lora(layout, tmp_path):
    model = adapted()
    _, norms = plain_train(model, batches_of(ROWS[:8], 4), sgd)
    for result in run_ranks(2, lora, layout, tmp_path):
        assert_close(result, (norms, weights(model)))
    assert_close(weights(peft.PeftModel.from_pretrained(adapted().unload(), tmp_path / "adapter")), weights(model))


def other_architecture(kind, layout):
    learner, model = Learner(decoder(kind), strategy=zero(layout), optimizer=sgd), decoder(kind)
    assert_close(train(learner, batches_of(ROWS, 8)), plain_train(model, batches_of(ROWS, 8), sgd)[1])
    assert_close(masters(learner), weights(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [*((kind, "3") for kind in ("gpt2", "qwen3_moe", "lfm2", "mamba")), ("gemma2", "2-tp"), ("qwen3_moe", "2-tp")],
)
def test_other_architectures(kind, layout):
    run_ranks(2, other_architecture, kind, layout)


def load_in_blocks(folder):
    strategy = zero("3")
    model, held = load_model(folder, strategy=strategy), []
    deepspeed, whole = sys.modules["deepspeed"], sum(p.numel() for p in model.parameters())
    partition = deepspeed.zero.Init

    def watched(**options):
        held.append(sum(p.numel() for p in model.parameters() if p.dtype == torch.float32))
        partition(**options)

    deepspeed.zero.Init = watched
    scorer = Learner(model, strategy=strategy)
    assert 0 < max(held) < whole / 4
    plain = decoder(num_hidden_layers=6).bfloat16().float()
    plain.model.rotary_emb = decoder().model.rotary_emb
    assert_close(masters(scorer), weights(plain), 0)
    rows = strategy.shard(ROWS[:3])
    assert_close(scorer.logprobs(rows), [plain_logprobs(plain, row).detach() for row in rows])
    assert sum(p.numel() + p.ds_tensor.numel() for p in model.parameters()) < 0.6 * whole


def test_stage_3_never_holds_the_whole_fp32_model(tmp_path):
    decoder(num_hidden_layers=6).bfloat16().save_pretrained(tmp_path)
    run_ranks(2, load_in_blocks, tmp_path)


def refusals():
    def refused(message, model, strategy, **options):
        with pytest.raises(UsageError, match=message):
            Learner(model, strategy=strategy, **options)

    for options, message in (({"tp": 3}, "tp=3 doesn't divide the 2 rank"), ({"tp": 2, "stage": 3}, "stages 0 to 2")):
        with pytest.raises(UsageError, match=message):
            DeepSpeedZeRO(**options, device="cpu")
    refused("can't cut LoRA", adapted(), zero("2-tp"))
    refused(r"num_key_value_heads \(1\)", decoder(num_key_value_heads=1), zero("2-tp"))
    refused("GPT2LMHeadModel has none", decoder("gpt2"), zero("2-tp"))
    refused("update of Adafactor", Branches(), zero("1"), optimizer=torch.optim.Adafactor)
    stated = DeepSpeedZeRO(config={"optimizer": {"type": "AdamW"}}, device="cpu")
    refused(r"\(SGD\) contradicts 'adamw'", Branches(), stated, optimizer=sgd)
    sys.modules["deepspeed"].get_accelerator().is_fp16_supported = lambda: False
    refused("fp16 on this CPU", Branches(), zero("2"), precision="fp16")

    learner, model = Learner(Branches(), strategy=zero("0"), optimizer=torch.optim.Adafactor), Branches()
    train(learner, [branch_rows(1, 1)])  # stage 0 flattens nothing
    plain_train(model, [branch_rows(1, 1)], torch.optim.Adafactor, loss=branch_loss)
    assert_close(masters(learner), dict(model.state_dict()))

    # Last, since an AutoTP engine's groups stay for good.
    for style, message in (("packed_colwise", "the style 'packed_colwise'"), ("colwise", "divide dimension 0")):
        model = decoder(hidden_size=31)
        model.config.base_model_tp_plan = {"layers.*.mlp.down_proj": style}
        refused(message, model, zero("2-tp"))


def test_refusals():
    run_ranks(2, refusals)


def test_a_missing_deepspeed_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(UsageError, match="`deepspeed` extra"):
        DeepSpeedZeRO(device="cpu")
