"""Compiled blocks and heads: whole, once for all packs, and with plain PyTorch's results."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from helpers import Regressor, assert_close, decoder, plain_loss, plain_train, sgd, token_rows, weights
from layouts import LAYOUTS
from ranks import run_ranks
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters

from lean_trainer import DP, Learner, SingleDevice
from lean_trainer.kernels import kernels_for
from lean_trainer.kernels.attention import Options
from lean_trainer.kernels.cpu import CpuKernels
from lean_trainer.kernels.scoring import LogitRule, fusable_score, score
from lean_trainer.models import add_lora
from lean_trainer.objectives.causal_lm.packing import build_pack

STOCK_COMPILE = torch.compile
# The first has as many tokens as the model is wide, in one segment. Then shared prefixes, and a single token.
BATCHES = [[{"input_ids": list(range(2, 35))}], token_rows(6), token_rows(2, seed=1), [{"input_ids": [5, 6]}]]


def compile_with(backend):
    """The graphs that are compiled from now on. aot_eager traces as inductor does, and needs no C++ compiler."""
    graphs = []

    def noting(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    torch.compiler.reset()
    counters.clear()
    torch.compile = partial(STOCK_COMPILE, backend=noting)
    return graphs


@pytest.fixture(autouse=True)
def stock_compile_afterwards():
    yield
    torch.compile = STOCK_COMPILE


def train(kind, make_strategy=SingleDevice, backend=aot_eager, **options):
    graphs = compile_with(backend)
    learner = Learner(decoder(kind), strategy=make_strategy(), optimizer=sgd, max_grad_norm=0.5, **options)
    for rows in BATCHES:
        learner.forward_backward(learner.strategy.shard(rows))
        learner.step()
    return len(graphs), list(counters["graph_break"]), dict(learner.named_weights())


def plain_weights(kind):
    model = decoder(kind)
    plain_train(model, BATCHES, sgd, 0.5)
    return weights(model)


@pytest.mark.parametrize(
    ("kind", "recompute", "graphs"),
    [
        ("qwen2", False, 2),  # the blocks' and the head's
        pytest.param("qwen3", True, 2, marks=pytest.mark.slow),
        pytest.param("gemma2", False, 3, marks=pytest.mark.slow),  # layers with a window, and without
        pytest.param("gpt2", False, 2, marks=pytest.mark.slow),
    ],
)
def test_blocks_compile_whole_and_new_packs_compile_nothing(kind, recompute, graphs):
    count, breaks, trained = train(kind, compile=True, activation_checkpointing=recompute)
    assert (count, breaks) == (graphs, [])
    assert_close(trained, plain_weights(kind))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp2", "fsdp2", "cp2", "tp2", "zero2"])
def test_they_do_under_each_strategy(layout):
    for count, breaks, trained in run_ranks(LAYOUTS[layout][0], train_under, layout, deadline=400):
        assert (count, breaks) == (2, [])
        assert_close(trained, plain_weights("qwen2"))


def train_under(layout):
    CpuKernels.compiles_by_default = True
    strategy = LAYOUTS[layout][1]()
    assert strategy.allows_compile == (layout not in ("cp2", "tp2"))
    return train("qwen2", lambda: strategy, compile=None if strategy.allows_compile else True)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_inductors_kernels_give_the_same_update(precision, tolerance, monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "compiles_by_default", True)
    torch.compiler.reset()
    learner = Learner(
        decoder("qwen2"), optimizer=sgd, max_grad_norm=0.5, precision=precision, activation_checkpointing=True
    )
    for index, rows in enumerate(BATCHES):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            learner.forward_backward(rows)
        learner.step()
    start, actual, expected = (
        torch.cat([t.flatten() for t in each.values()])
        for each in (weights(decoder("qwen2")), weights(learner.model), plain_weights("qwen2"))
    )
    assert (actual - expected).norm() < tolerance * (expected - start).norm()
    assert "failed its check" not in caplog.text


@pytest.mark.slow
def test_lora_and_dropout_compile_by_default(monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "compiles_by_default", True)
    graphs = compile_with(aot_eager)
    learner = Learner(add_lora(decoder(attention_dropout=0.2), 2), optimizer=sgd, precision="bf16")
    losses = [(learner.forward_backward(token_rows(4))["loss"], learner.step())[0] for _ in range(5)]
    assert graphs and not counters["graph_break"] and "failed its check" not in caplog.text
    assert losses[-1] < losses[0]


def broken(graph, inputs):
    raise RuntimeError("no C compiler")


def wrong_gradient(graph, inputs):
    return lambda *args: [1.5 * out - 0.5 * out.detach() for out in graph(*args)]


@pytest.mark.parametrize(("backend", "cause"), [(broken, "no C compiler"), (wrong_gradient, "off by 50%")])
def test_the_default_steps_aside_with_a_warning(backend, cause, monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "compiles_by_default", True)
    assert_close(train("qwen2", backend=backend)[2], plain_weights("qwen2"))
    assert caplog.text.count("failed its check") == 1 and cause in caplog.text


def test_the_heads_gradient_is_checked_though_its_first_call_takes_none(monkeypatch, caplog):
    def wrong(raw, labels, upstream, *rest):
        return score(raw, labels, None if upstream is None else 2 * upstream, *rest)

    monkeypatch.setattr(CpuKernels, "compiles_by_default", True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: wrong if function is fusable_score else function)
    model, reference, rows = decoder(), decoder(), token_rows(3)
    Learner(model, optimizer=sgd).forward_backward(rows, lambda logprobs, _: -logprobs)
    plain_loss(reference, rows).backward()
    assert "the head failed its check" in caplog.text
    assert_close(model.lm_head.weight.grad, reference.lm_head.weight.grad)


def test_a_compile_that_was_asked_for_fails_aloud():
    with pytest.raises(Exception, match="no C compiler"):
        train("qwen2", backend=broken, compile=True)


def test_the_default_follows_the_device_the_strategy_and_the_model(monkeypatch):
    assert train("qwen2")[0] == 0
    monkeypatch.setattr(CpuKernels, "compiles_by_default", True)
    assert train("qwen2", compile=False)[0] == 0
    assert train("qwen2", partial(DP, devices=["cpu", "cpu"]))[0] == 0
    assert train("lfm2")[0] == 1  # on the padded path, the head alone
    Learner(Regressor())  # it has no blocks, which is refused only if compiling was asked for


def test_the_model_comes_back_as_it_was():
    model = decoder()
    classes, buffers = [type(module) for module in model.modules()], dict(model.named_buffers()).keys()
    Learner(model, optimizer=sgd, precision="bf16", activation_checkpointing=True).forward_backward(token_rows(3))
    assert classes == [type(module) for module in model.modules()]
    assert buffers == dict(model.named_buffers()).keys()
    rows = token_rows(1)
    assert_close(plain_loss(pickle.loads(pickle.dumps(copy.deepcopy(model))), rows), plain_loss(model, rows))


def test_the_operators_backward_pass_drops_what_its_forward_pass_dropped():
    segments = build_pack([np.arange(9), np.arange(3, 8)], share=False)[0].segments
    attend = partial(kernels_for(torch.device("cpu"), torch.float32).attention, segments)
    query, key, value = (torch.randn(14, 2, 8, requires_grad=True) for _ in range(3))
    output = torch.compile(attend, backend="aot_eager", fullgraph=True)(query, key, value, Options(0.3, dropout=0.5))
    assert not torch.allclose(output, attend(query, key, value, Options(0.3)))
    # The output is linear in the values, so their gradient gives it back only if the weights are the same.
    assert_close((torch.autograd.grad(output.sum(), value)[0] * value).sum(), output.sum(), 1e-4)


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(0.5, 2.0)])
def test_the_fusable_form_of_the_head_equals_the_plain_one(rule, entropy):
    generator = torch.Generator().manual_seed(0)
    raw, upstream = torch.randn(4, 31, generator=generator), torch.randn(4, 1 + entropy, generator=generator)
    arguments = torch.tensor([0, 30, -100, 7]), upstream, rule, 0.7, entropy
    assert_close(fusable_score(raw.clone(), *arguments), score(raw.clone(), *arguments))
