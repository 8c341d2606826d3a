"""Faults that other trainers have had with denominators, lost gradients, hangs, rows, attention and random numbers."""

import json
import os
import socket
import threading
from contextlib import suppress
from functools import partial

import pytest
import torch
from forked import start_python
from helpers import (
    Regressor,
    adamw,
    assert_close,
    batches_of,
    decoder,
    plain_loss,
    plain_train,
    randomize,
    regression_loss,
    regression_rows,
    sgd,
    token_rows,
    weights,
)
from layouts import LAYOUTS
from ranks import run_ranks
from safetensors.torch import load_file
from torch import nn

from lean_trainer import DDP, FSDP2CP, TP, Learner, SingleDevice, Strategy, TrainConfig, Trainer, UsageError, load_model
from lean_trainer.checkpoint import files


def on(layout, function, *arguments):
    return run_ranks(LAYOUTS[layout][0], function, LAYOUTS[layout][1], *arguments)


def fit(make_strategy, plain_module):
    results = []
    for size in (1, 3, None):
        model, rows = (Regressor(), regression_rows(19)) if plain_module else (decoder(), token_rows(19))
        config = TrainConfig(batch_size=8, micro_batch_size=size, shuffle=False, lr=1e-3, eps=1e-5, weight_decay=0)
        trainer = Trainer(model, config, train_data=rows, strategy=make_strategy())
        results.append((trainer.fit()["step"], dict(trainer.learner.named_weights())))
    return results


@pytest.mark.parametrize("plain_module", [False, True])
@pytest.mark.parametrize("layout", ["single", "ddp2", "ddp3"])
def test_fit_equals_a_plain_loop_at_any_micro_batch_size(layout, plain_module):
    model, rows, loss = (
        (Regressor(), regression_rows(19), regression_loss) if plain_module else (decoder(), token_rows(19), plain_loss)
    )
    plain_train(model, batches_of(rows, 8), lambda p: torch.optim.AdamW(p, 1e-3, eps=1e-5, weight_decay=0), 1.0, loss)
    for rank in on(layout, fit, plain_module):
        assert_close(rank, [(3, weights(model))] * 3)


def test_the_denominator_is_the_global_batchs():
    learner = Learner(decoder(), optimizer=sgd, micro_batch_size=1)
    rows = [{"input_ids": [2, 3], "loss": 4.0}, {"input_ids": [2, 3, 4, 5], "loss": 0.0}]
    assert learner.forward_backward(rows, lambda logprobs, tokens: tokens["loss"] + 0 * logprobs)["loss"] == 1.0
    assert learner.forward_backward([{"input_ids": [2, 3, 4, 5, 6]}] * 2)["weight"] == 8


def counted(make_strategy):
    learner = Learner(decoder(), strategy=make_strategy(), optimizer=sgd)
    weight = learner.forward_backward(learner.strategy.shard([{"input_ids": [7] * 4}, {"input_ids": [8] * 12}]))[
        "weight"
    ]
    trainer = Trainer(decoder(), TrainConfig(batch_size=2), train_data=token_rows(16), strategy=make_strategy())
    return weight, trainer.fit()["step"]


@pytest.mark.parametrize("layout", ["dp2-cp2", "tp2"])
def test_a_model_parallel_group_counts_its_rows_once(layout):
    assert set(on(layout, counted)) == {(14, 8)}


AWKWARD = {
    "window": ("mistral", {}),
    "soft cap": ("gemma2", {}),
    "nine heads": ("llama", {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}),
    "one key head": ("llama", {"num_attention_heads": 8, "num_key_value_heads": 1}),
    "absolute positions": ("gpt2", {}),
}
SHORT_AND_LONG = [[{"input_ids": [5, 6]}], token_rows(4, longest=45)]


def awkward(cp):
    results = {}
    for name, (kind, options) in AWKWARD.items():
        learner = Learner(decoder(kind, **options), strategy=FSDP2CP(cp=cp), optimizer=sgd, max_grad_norm=0.5)
        for rows in SHORT_AND_LONG:
            learner.forward_backward(rows)
            learner.step()
        results[name] = dict(learner.named_weights())
    return results


@pytest.mark.parametrize("cp", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_context_parallelism_serves_any_length_window_and_head_count(cp):
    results = run_ranks(cp, awkward, cp)[-1]
    for name, (kind, options) in AWKWARD.items():
        plain_train(model := decoder(kind, **options), SHORT_AND_LONG, sgd, 0.5)
        assert_close(results[name], weights(model))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = randomize(nn.ModuleList(nn.Linear(5, 1) for _ in range(3)).apply(zero))

    def forward(self, x, y, expert):
        return torch.stack([(self.experts[e](row)[0] - t) ** 2 for row, t, e in zip(x, y, expert, strict=True)]).mean()


def zero(module):
    for parameter in module.parameters():
        nn.init.zeros_(parameter)


# Each rank takes its own branch, the second step leaves one out, and nothing ever takes the third.
BRANCHING = [row | {"expert": expert} for row, expert in zip(regression_rows(8), [0, 0, 1, 1, 0, 0, 0, 0], strict=True)]


def branches(make_strategy):
    config = TrainConfig(batch_size=4, shuffle=False, micro_batch_size=1, max_grad_norm=0)
    trainer = Trainer(Branches(), config, train_data=BRANCHING, strategy=make_strategy(), optimizer=adamw)
    trainer.fit()
    return dict(trainer.learner.named_weights())


ON_OLDER_TORCH = pytest.mark.skipif(torch.__version__ < "2.13", reason="refused there, as the next test shows")


@pytest.mark.parametrize("layout", ["ddp2", "dp2", pytest.param("fsdp2", marks=ON_OLDER_TORCH)])
def test_ranks_may_take_different_branches(layout):
    model = Branches()
    plain_train(
        model, batches_of(BRANCHING, 4), adamw, loss=lambda m, rows: m(**torch.utils.data.default_collate(rows))
    )
    assert_close(on(layout, branches)[-1], weights(model), 1e-6)


def branches_on_older_torch(make_strategy):
    with suppress(AttributeError):
        del torch.distributed.fsdp.FSDPModule.set_reduce_scatter_unused_params
    config = TrainConfig(batch_size=4, micro_batch_size=1)
    assert Trainer(Branches(), config, train_data=BRANCHING[4:], strategy=make_strategy()).fit()["step"] == 1
    with pytest.raises(UsageError, match="ranks used different weights"):
        branches(make_strategy)


def test_an_fsdp2_that_would_mix_up_branches_refuses_them_but_not_weights_that_no_rank_uses():
    on("fsdp2", branches_on_older_torch)


def mixed(make_strategy):
    results = {}
    for precision in ("bf16", "fp16"):
        model = decoder()
        frequencies = model.model.rotary_emb.inv_freq.clone()
        options = {"precision": precision, "activation_checkpointing": True, "micro_batch_size": 2}
        learner = Learner(model, strategy=make_strategy(), optimizer=lambda p: torch.optim.SGD(p, lr=1), **options)
        for _ in range(10):  # until the loss scale has fallen far enough
            learner.forward_backward(learner.strategy.shard(token_rows(6)))
            if (result := learner.step()).applied:
                break
        assert_close(model.model.rotary_emb.inv_freq, frequencies, 0)
        results[precision] = result.grad_norm, dict(learner.named_weights())
    return results


@pytest.mark.parametrize("layout", ["single", "ddp2", "dp2", "fsdp2", "cp2", "tp2"])
def test_half_precision_with_activation_checkpointing(layout):
    model, start = decoder(), weights(decoder())
    _, (norm,) = plain_train(model, [token_rows(6)], lambda p: torch.optim.SGD(p, lr=1))
    for precision, (actual_norm, actual) in on(layout, mixed)[-1].items():
        error = torch.cat([(actual[name] - tensor).flatten() for name, tensor in weights(model).items()]).norm() / norm
        assert 1e-5 < error < {"bf16": 0.03, "fp16": 0.005}[precision]
        assert actual_norm == pytest.approx(norm, rel=0.02)
        assert all(actual[name].dtype == torch.float32 and not torch.equal(actual[name], start[name]) for name in start)


def noisy(make_strategy):
    model, outputs = decoder("qwen2", attention_dropout=0.3), []
    learner = Learner(model, strategy=make_strategy(), optimizer=sgd)
    model.model.norm.register_forward_hook(lambda _, __, output: outputs.append(output.detach() + 0))
    learner.forward_backward(token_rows(2))  # the same rows on every rank
    return outputs[0]


def test_dropout_is_the_same_within_a_group_and_differs_between_data_parallel_ranks():
    first, its_peer, second, its_own_peer = on("dp2-tp2", noisy)
    assert torch.equal(first, its_peer)
    assert torch.equal(second, its_own_peer)
    assert not torch.allclose(first, second)


def unseeded(make_strategy):
    learner = Learner(decoder(seed=torch.distributed.get_rank()), strategy=make_strategy())
    return dict(learner.named_weights())


@pytest.mark.parametrize("layout", ["ddp2", "fsdp2", "tp2"])
def test_all_ranks_start_from_the_main_ranks_weights(layout):
    assert_close(on(layout, unseeded), [weights(decoder())] * 2, 0)


def refusals():
    experts = decoder("qwen3_moe")
    experts.config.base_model_tp_plan = {"layers.*.mlp.experts": "moe_tp_experts"}
    attempts = {
        "cp=3 doesn't divide the 2 rank": lambda: FSDP2CP(cp=3),
        "replicas=3 doesn't divide": lambda: FSDP2CP(replicas=3),
        "one of 2 ranks": SingleDevice,
        "num_key_value_heads": lambda: Learner(decoder(num_key_value_heads=1), strategy=TP()),
        "base_model_tp_plan": lambda: Learner(Regressor(), strategy=TP()),
        "TP doesn't support the style": lambda: Learner(experts, strategy=TP()),
        "Context parallelism can't serve": lambda: Learner(decoder("lfm2"), strategy=FSDP2CP(cp=2)),
        "Context parallelism needs a decoder": lambda: Learner(Regressor(), strategy=FSDP2CP(cp=2)),
        "Adafactor": lambda: Learner(decoder(), strategy=FSDP2CP(), optimizer=torch.optim.Adafactor),
    }
    for message, attempt in attempts.items():
        with pytest.raises(UsageError, match=message):
            attempt()
    return len(attempts)


def test_impossible_layouts_are_refused_before_any_step():
    assert run_ranks(2, refusals) == [9, 9]


def reloaded(make_strategy, source, target):
    files.FILE_BYTES = 20_000
    strategy = make_strategy()
    Learner(load_model(source, strategy=strategy), strategy=strategy).export(target)


@pytest.mark.parametrize(("layout", "kind"), [("fsdp2", "qwen3_moe"), ("tp2", "qwen2")])
def test_a_loaded_model_is_exported_in_several_files_under_its_stored_names(layout, kind, tmp_path):
    decoder(kind).bfloat16().save_pretrained(tmp_path / "source")
    on(layout, reloaded, tmp_path / "source", tmp_path / "target")
    parts = list((tmp_path / "target").glob("*.safetensors"))
    expected = {name: tensor.float() for name, tensor in load_file(tmp_path / "source/model.safetensors").items()}
    assert len(parts) > 2
    assert_close({name: tensor for part in parts for name, tensor in load_file(part).items()}, expected, 0)
    assert_close(
        weights(load_model(tmp_path / "target", strategy=SingleDevice())), weights(decoder(kind).bfloat16().float()), 0
    )


class AveragedAtTheStep(Strategy):
    """A user's own strategy: gradients are averaged by hand."""

    def __init__(self):
        super().__init__()
        self.join()

    def gradient_norm(self):
        for parameter in self.trained.values():
            torch.distributed.all_reduce(parameter.grad.div_(self.data_parallel_size))
        return super().gradient_norm()


def test_a_users_own_strategy():
    assert_close(run_ranks(2, fit, AveragedAtTheStep, False)[-1], fit(SingleDevice, False))


def test_shard_and_gather_are_inverses():
    assert run_ranks(3, round_trips) == [[[*range(count)] for count in range(8)]] * 3


def round_trips():
    strategy = DDP()
    return [strategy.gather(strategy.shard(range(count))) for count in range(8)]


@pytest.mark.slow
def test_two_nodes_match_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    recipe = ["-m", "lean_trainer.cli", "grpo_qwen", "--max-steps=2", "--eps=1e-5", "--device=cpu"]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    commands = [
        [*torchrun, f"--node-rank={n}", *recipe, "--strategy=fsdp2", f"--output-dir={tmp_path}/two"] for n in (0, 1)
    ]
    commands.append([*recipe, f"--output-dir={tmp_path}/one"])
    screen = tmp_path / "screen"
    jobs = [start_python(command, stdout=screen, stderr=screen) for command in commands]
    try:
        for job in jobs:
            job.join(300)
        assert [job.exitcode for job in jobs] == [0, 0, 0], screen.read_text()
    finally:
        for job in jobs:
            job.terminate()
    assert_close(*(load_file(tmp_path / name / "final/model.safetensors") for name in ("one", "two")))
    one, two = (
        [*map(json.loads, (tmp_path / name / "completions.jsonl").read_text().splitlines())] for name in ("one", "two")
    )
    assert one == two


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("it can't be pickled")
        self.lock = threading.Lock()


def outcomes_on_main():
    ranks, outcomes = DDP(device="cpu").ranks, []

    def fail(error):
        raise error

    outcomes.append(ranks.on_main(os.getpid) == ranks.collect(os.getpid())[0])
    for error in (UsageError("bad input"), FileNotFoundError(2, "absent"), HoldsALock(), SystemExit(3)):
        try:
            ranks.on_main(partial(fail, error))
        except BaseException as raised:
            outcomes.append((type(raised).__name__, str(raised)))
    return outcomes


def test_every_rank_gets_the_main_ranks_result_or_error():
    main, other = run_ranks(2, outcomes_on_main)
    shared = [True, ("UsageError", "bad input"), ("FileNotFoundError", "[Errno 2] absent")]
    assert main == [*shared, ("HoldsALock", "it can't be pickled"), ("SystemExit", "3")]
    assert other == [
        *shared,
        ("OtherRankFailed", "Rank 0 failed with HoldsALock: it can't be pickled"),
        ("OtherRankFailed", "Rank 0 failed with SystemExit: 3"),
    ]
