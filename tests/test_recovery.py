"""Every strategy recovers from a pass that raised, and passes its timeout to every process group."""

from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from helpers import adamw, assert_close, batches_of, decoder, plain_train, token_rows, weights
from layouts import LAYOUTS
from ranks import run_ranks
from test_deepspeed import LAYOUTS as ZERO_LAYOUTS
from test_deepspeed import Branches, branch_loss, branch_rows, ranks_for, state, train, zero

from lean_trainer import FSDP2CP, TP, DeepSpeedZeRO, Learner
from lean_trainer.learner.learner import _Pending

ALL = {name: layout for name, layout in LAYOUTS.items() if not name.startswith("zero")}
ALL |= {f"zero{name}": (ranks_for(name), partial(zero, name)) for name in ZERO_LAYOUTS}
QUICK = ("single", "ddp2")
# These discard their gradients with the same code as a layout that is tested.
COVERED = {"ddp3", "hsdp2x2", "dp2-cp2", "tp2", "zero0-tp", "zero1-tp", "zero1-offload"}
BATCHES = batches_of(token_rows(32), 8)


class Fault(Exception):
    pass


def fail(*_):
    raise Fault


@contextmanager
def failing(learner, module, where, call):
    """Make the module's `call`-th forward pass, or its backward pass, raise. Then discard the step."""
    calls = iter(range(1, 100))

    def hook(module, inputs, output):
        if next(calls) == call:
            fail() if where == "forward" else output.register_hook(fail)

    with module.register_forward_hook(hook), pytest.raises(Fault):
        yield
    learner.strategy.discard_gradients()
    learner._pending = _Pending()


def steps_with_faults(make_strategy, precision, recompute):
    def start():
        options = {"precision": precision, "activation_checkpointing": recompute, "micro_batch_size": 1}
        return Learner(decoder("qwen2"), strategy=make_strategy(), optimizer=adamw, **options)

    learner, unbroken = start(), start()
    norms, norm = [], learner.model.model.layers[0].post_attention_layernorm
    faults = [("forward", 1), ("backward", 1), ("forward", 2), ("backward", 2)]
    for rows, (where, call) in zip(BATCHES, faults, strict=True):
        before = state(learner)
        with failing(learner, norm, where, 1 if recompute else call):
            learner.forward_backward(learner.strategy.shard(rows[::-1]))
        assert_close(state(learner), before, 0)
        norms += train(learner, [rows])
    train(unbroken, BATCHES)
    if len(learner.strategy.devices) == 1:  # DP adds its replicas' gradients in no fixed order
        assert_close(state(learner), state(unbroken), 0)
    return norms, dict(learner.named_weights())


@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in ALL if n not in COVERED]
)
def test_a_step_redone_after_a_fault_gives_the_plain_result(layout):
    model = decoder("qwen2")
    _, norms = plain_train(model, BATCHES, adamw)
    ranks, make_strategy = ALL[layout]
    assert_close(run_ranks(ranks, steps_with_faults, make_strategy, "fp32", False)[-1], (norms, weights(model)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp2", "fsdp2", "zero1", "zero2", "zero2-offload", "zero3"])
def test_a_fault_leaves_no_trace_in_bf16_with_activation_checkpointing(layout):
    ranks, make_strategy = ALL[layout]
    run_ranks(ranks, steps_with_faults, make_strategy, "bf16", True)


def one_branch_discarded():
    for layout in ("ddp2", "fsdp2", "zero0", "zero1", "zero2", "zero3"):
        model, plain = Branches(), Branches()
        for each in (model, plain):
            each.gain.data = each.gain.data[None]  # FSDP2 shards no scalar
        learner = Learner(model, strategy=ALL[layout][1](), optimizer=adamw, micro_batch_size=1)
        with failing(learner, model.left, "backward", 2):
            learner.forward_backward(learner.strategy.shard(branch_rows(1, 1, 1, 1)))
        train(learner, [branch_rows(-1, -1)])
        plain_train(plain, [branch_rows(-1, -1)], adamw, loss=branch_loss)
        assert_close(dict(learner.named_weights()), dict(plain.state_dict()), 1e-6)


def test_a_weight_that_only_the_discarded_pass_used_is_not_decayed():
    run_ranks(2, one_branch_discarded)


def group_timeouts(make_strategy):
    """The timeouts of all groups after a step. The test made the world group, so it sets that one itself."""
    dist.group.WORLD.set_timeout(timedelta(seconds=77))
    model, strategy = decoder(), make_strategy(timeout=77)
    if isinstance(strategy, DeepSpeedZeRO):
        model.model.layerdrop = 0.1  # so that it makes its group for comparing branches
    train(Learner(model, strategy=strategy, optimizer=adamw), BATCHES[:1])
    groups = dist.distributed_c10d._world.pg_map
    return {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}


@pytest.mark.parametrize(
    ("ranks", "make_strategy"),
    [
        (2, partial(FSDP2CP, replicas=2, cp=2)),
        (2, TP),
        (2, partial(DeepSpeedZeRO, stage=3, device="cpu")),
        (2, partial(DeepSpeedZeRO, tp=2, device="cpu")),
    ],
)
def test_every_group_has_the_timeout(ranks, make_strategy):
    assert run_ranks(ranks, group_timeouts, make_strategy) == [{77}] * ranks
