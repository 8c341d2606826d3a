"""The Learner as an RL codebase drives it."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    VOCABULARY,
    adamw,
    assert_close,
    batches_of,
    decoder,
    plain_logprobs,
    plain_loss,
    plain_train,
    sgd,
    token_rows,
    tokenizer,
    weights,
)
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer import DDP, DeepSpeedZeRO, Learner, TrainConfig, Trainer, UsageError
from lean_trainer.trainer import supervised


def weighted(logprobs, tokens):
    return -tokens["scale"] * logprobs


@pytest.mark.parametrize("normalize", ["tokens", "rows", 40])
def test_several_calls_equal_one_under_each_normalisation(normalize):
    rows = [row | {"scale": torch.linspace(0, 1, len(plain_logprobs(decoder(), row)))} for row in token_rows(5)]
    divisor = {"tokens": sum(len(row["scale"]) for row in rows), "rows": 5}.get(normalize, normalize)
    model = decoder()
    plain_train(
        model, [rows], sgd, loss=lambda m, _: -sum((r["scale"] * plain_logprobs(m, r)).sum() for r in rows) / divisor
    )
    learner = Learner(decoder(), optimizer=lambda parameters: torch.optim.SGD(parameters, lr=9))
    for part in ([], rows[:1], rows[1:]):
        learner.forward_backward(part, weighted, normalize=normalize)
    assert learner.step(lr=0.5).applied
    assert_close(weights(learner.model), weights(model))


def test_tokens_line_up_with_the_targets_of_multi_turn_rows():
    rows = [
        {"input_ids": [9, 3, 4, 5, 6, 7], "labels": [-100, 3, -100, -100, 6, 7], "turn": [1, 2, 2], "reward": 0.5},
        {"input_ids": [2, 3], "labels": [-100, -100], "turn": [], "reward": 9.0},
        {"input_ids": [2, 3, 4], "labels": [-100, -100, 4], "turn": [7], "reward": 1},
    ]
    seen = []

    def loss(logprobs, tokens):
        columns = (tokens.row_index, tokens["turn"], tokens["reward"], tokens.row_length)
        seen.extend(zip(*(column.tolist() for column in columns), strict=True))
        return -logprobs

    result = Learner(decoder(), optimizer=sgd).forward_backward(rows, loss)
    assert sorted(seen) == [(0, 1, 0.5, 3), (0, 2, 0.5, 3), (0, 2, 0.5, 3), (2, 7, 1.0, 1)]
    assert_close(result["loss"], plain_loss(decoder(), rows).item())


def test_misuse_is_refused():
    learner, rows = Learner(decoder(), optimizer=sgd), [{"input_ids": [2, 3, 4], "scale": [1.0, 1.0, 1.0]}]
    with pytest.raises(UsageError, match="'scale' has 3 values for 2 targets"):
        learner.forward_backward(rows, weighted)
    with pytest.raises(UsageError, match="one value per target"):
        learner.forward_backward(rows, lambda logprobs, _: logprobs.mean())
    with pytest.raises(UsageError, match="can't be named 'weight'"):
        learner.forward_backward(rows, lambda logprobs, _: (logprobs, {"weight": logprobs}))
    learner.forward_backward(rows)
    with pytest.raises(UsageError, match="can't mix"):
        learner.forward_backward(rows, normalize="rows")
    with pytest.raises(UsageError, match="no optimizer"):
        Learner(decoder()).forward_backward(rows)


def test_a_step_with_no_targets_moves_nothing():
    learner = Learner(decoder(), optimizer=adamw)
    learner.forward_backward([{"input_ids": [2, 3], "labels": [-100, -100]}])
    assert not learner.step().applied
    assert_close(weights(learner.model), weights(decoder()), 0)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_weights_are_listed_as_they_are_streamed(kind):
    learner = Learner(decoder(kind))
    streamed = [(name, t.shape, t.dtype) for name, t in learner.named_weights(dtype=torch.bfloat16)]
    learner.strategy.consolidate = None  # a gather would now fail
    assert learner.weight_specs(dtype=torch.bfloat16) == streamed
    names = [name for name, _, _ in streamed]
    assert ("lm_head.weight" in names) == ("model.layers.0.mlp.experts.3.up_proj.weight" in names) == (kind != "qwen2")


def test_too_many_logits_are_refused(monkeypatch):
    monkeypatch.setattr(supervised, "MAX_LOGITS_BYTES", 4 * VOCABULARY * 50)
    trainer = Trainer(decoder(), TrainConfig(batch_size=2))
    assert len(trainer.predict(token_rows(2), output="logits")) == 2
    with pytest.raises(UsageError, match="output='tokens' or 'logprobs'"):
        trainer.predict(token_rows(9), output="logits")


def inside_a_program():
    import logging
    import random
    import signal

    import numpy as np

    from lean_trainer.rl import LocalSampler, SamplingSettings

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        return generators, handlers, list(logging.root.handlers), logging.root.level, torch.distributed.group.WORLD

    model = decoder(attention_dropout=0.5)
    before = state()
    learner = Learner(model, strategy=DDP(), optimizer=sgd)
    learner.forward_backward(token_rows(2))
    learner.step()
    sampler = LocalSampler(model)
    sampler.load_weights(learner.named_weights())
    sampler.sample([[3, 4]], SamplingSettings(max_new_tokens=2), [0])
    del learner
    return state() == before


def test_a_learner_changes_no_global_state():
    assert run_ranks(2, inside_a_program) == [True, True]


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    code = (
        "import sys, lean_trainer.rl; print({'deepspeed', 'datasets', 'matplotlib', 'peft', 'tyro'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def documented_loop(make_strategy):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples/learner_loop.py"))["train"](make_strategy())


@pytest.mark.parametrize("layout", ["single", pytest.param("cp2", marks=pytest.mark.slow)])
def test_the_documented_rl_loop_learns(layout):
    for rewards in run_ranks(LAYOUTS[layout][0], documented_loop, LAYOUTS[layout][1]):
        assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.3


def test_an_export_replaces_an_earlier_one_but_no_other_file(tmp_path):
    learner = Learner(decoder())
    learner.export(tmp_path, tokenizer=tokenizer())
    learner.export(tmp_path)
    assert not (tmp_path / "tokenizer.json").exists()
    (tmp_path / "notes.md").write_text("mine")
    with pytest.raises(UsageError, match=r"notes\.md"):
        learner.export(tmp_path)


def test_a_loops_state_is_saved_with_the_weights(tmp_path):
    learner, state = Learner(decoder(), optimizer=sgd), {"step": 3, "seen": {"2": [0.5, None], "10": "é"}}
    learner.save(tmp_path / "with", state=state)
    learner.save(tmp_path / "without")
    for bad, message in (({"seen": [{2: 1}]}, "the key 2 would come back as a string"), (torch.ones(1), "Tensor")):
        with pytest.raises(UsageError, match=message):
            learner.save(tmp_path / "with", state=bad)
    learner.forward_backward(token_rows(2))
    assert learner.load(tmp_path / "with") == state
    assert not learner.step().applied  # the gradients were those of other weights
    assert learner.load(tmp_path / "without") is None


def muon_and_adamw(parameters):
    hidden = {name: p for name, p in parameters if p.ndim == 2 and "layers" in name}
    return [torch.optim.Muon(hidden.values(), lr=0.02), adamw([pair for pair in parameters if pair[0] not in hidden])]


def with_two_optimizers(make_strategy, folder):
    """Three steps beside plain PyTorch. Returns its weights, the learner's, and those of a resumed learner."""
    learner = Learner(decoder(), strategy=make_strategy(), optimizer=muon_and_adamw, max_grad_norm=0.5)
    strategy, plain = learner.strategy, decoder()
    optimizers = muon_and_adamw(list(plain.named_parameters()))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (learner.optimizer, *optimizers)]

    def share_gradients(*_):
        """Muon works in bf16, which magnifies a gradient's last bit. From equal gradients, its updates are equal."""
        for name, parameter in plain.named_parameters():
            gradient = strategy.consolidate(name, strategy.trained[name].grad)
            assert_close(gradient, parameter.grad)
            parameter.grad.copy_(gradient)

    learner.optimizer.register_step_pre_hook(share_gradients)
    for rows in batches_of(token_rows(24), 8):
        learner.save(folder, state=[group["lr"] for group in learner.optimizer.param_groups])
        plain_loss(plain, rows).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item()
        assert norm > 0.5
        learner.forward_backward(strategy.shard(rows))
        assert_close(learner.step().grad_norm, norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for schedule in schedules:
            schedule.step()

    resumed = Learner(decoder(seed=1), strategy=strategy, optimizer=muon_and_adamw, max_grad_norm=0.5)
    rates = resumed.load(folder)
    for group, rate in zip(resumed.optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    resumed.forward_backward(strategy.shard(rows))
    resumed.step()
    return weights(plain), dict(learner.named_weights()), dict(resumed.named_weights())


@pytest.mark.parametrize(
    "layout",
    ["single", "fsdp2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp2", "hsdp2x2", "tp2", "zero0"))],
)
def test_muon_with_adamw_steps_clips_schedules_and_resumes(layout, tmp_path):
    for plain, unbroken, resumed in run_ranks(LAYOUTS[layout][0], with_two_optimizers, LAYOUTS[layout][1], tmp_path):
        assert_close(resumed, unbroken, 0)
        for name, expected in plain.items():
            by_muon = expected.ndim == 2 and "layers" in name
            assert_close(unbroken[name], expected, 0 if by_muon else 1e-7)


def test_the_trainer_schedules_and_resumes_several_optimizers(tmp_path):
    def trained(folder, *, stop_at=None):
        config = TrainConfig(output_dir=str(tmp_path / folder), batch_size=4, max_steps=3, schedule="linear")
        trainer = Trainer(decoder(), config, train_data=token_rows(12), optimizer=muon_and_adamw)
        trainer.callbacks.append(lambda trainer, record: record["step"] == stop_at and 1 / 0)
        trainer.fit()
        return trainer

    unbroken = trained("unbroken")
    assert [group["lr"] for group in unbroken.learner.optimizer.param_groups] == pytest.approx([0.02 / 3, 1e-3 / 3])
    with pytest.raises(ZeroDivisionError):
        trained("broken", stop_at=2)
    assert (tmp_path / "broken/checkpoints").exists() and any((tmp_path / "broken/checkpoints").iterdir())
    assert_close(weights(trained("broken").model), weights(unbroken.model), 0)


def refused_on_two_ranks(folder):
    with pytest.raises(UsageError, match=r"update of Muon\. Use DDP or FSDP2CP"):
        Learner(decoder(), strategy=DeepSpeedZeRO(stage=2, device="cpu"), optimizer=muon_and_adamw)
    strategy = DDP(device="cpu")
    with pytest.raises(UsageError, match="differs between the ranks"):
        Learner(decoder(), strategy=strategy).save(folder, state=strategy.shard([1, 2]))
    return list(folder.iterdir())


@pytest.mark.slow
def test_muon_on_flat_shards_and_a_state_for_each_rank_are_refused(tmp_path):
    assert run_ranks(2, refused_on_two_ranks, tmp_path) == [[], []]


def test_optimizers_that_overlap_or_differ_from_the_saved_ones_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"embed_tokens\.weight is in both SGD and AdamW"):
        Learner(decoder(), optimizer=lambda parameters: [sgd(parameters), adamw(parameters)])
    with pytest.raises(UsageError, match="must return an optimizer, or a list of them"):
        Learner(decoder(), optimizer=lambda parameters: [])
    Learner(decoder(), optimizer=lambda parameters: [sgd(parameters[:1]), adamw(parameters[1:])]).save(tmp_path)
    with pytest.raises(UsageError, match=r"AdamW\+Muon can't go on"):
        Learner(decoder(), optimizer=muon_and_adamw).load(tmp_path)
