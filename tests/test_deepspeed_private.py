"""One test for each use of DeepSpeed's private names, so that a new version fails here and says where."""

import os
from functools import cache

import pytest
import torch
from helpers import Regressor, assert_close, decoder, plain_train, regression_loss, regression_rows, sgd, token_rows
from ranks import run_ranks
from torch.nn import functional as F

from lean_trainer import DeepSpeedZeRO, Learner
from lean_trainer.strategies.deepspeed import private

ROWS = regression_rows(4)


def started(stage, **zero):
    strategy = DeepSpeedZeRO(config={"zero_optimization": {"stage": stage, **zero}}, device="cpu")
    return Learner(Regressor(), strategy=strategy, optimizer=sgd), strategy


def check_pieces(stage, **zero):
    (learner, strategy), plain, gradients = started(stage, **zero), Regressor(), {}
    regression_loss(plain, ROWS).backward()
    for name, piece in strategy.pieces.items():
        assert_close(piece.master, plain.get_parameter(name).detach().flatten()[piece.span], 0)
    assert strategy.reduce([sum(len(piece.master) for piece in strategy.pieces.values())]) == [50]
    learner.optimizer.register_step_pre_hook(
        lambda *_: gradients.update({name: piece.gradient().clone() for name, piece in strategy.pieces.items()})
    )
    learner.forward_backward(strategy.shard(ROWS))
    learner.step()
    for name, piece in strategy.pieces.items():
        assert_close(gradients[name], plain.get_parameter(name).grad.flatten()[piece.span])


def need_no_compiler():
    from deepspeed.ops.op_builder.builder import OpBuilder

    built = []
    OpBuilder.jit_load = lambda builder, *_, **__: built.append(builder.name)
    started(3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"})
    assert not built


def partition_of():
    learner, strategy = started(3)
    span, values = private.partition_of(learner.model.layers[0].weight, strategy.data_parallel_rank)
    assert span == [slice(0, 18), slice(18, 35)][strategy.data_parallel_rank]
    assert_close(values, Regressor().layers[0].weight.detach().flatten()[span], 0)


def pieces_of_flat_partition():
    check_pieces(1)
    check_pieces(2, round_robin_gradients=True)


def pieces_of_sub_groups():
    check_pieces(3, sub_group_size=20)


def fill_missing_gradients():
    learner, strategy = started(1)
    private.fill_missing_gradients(strategy.engine.optimizer, learner.model.parameters())
    assert all(not parameter.grad.any() for parameter in learner.model.parameters())


def check_forgetting(stage, forget):
    (learner, strategy), plain = started(stage), Regressor()
    learner.forward_backward(strategy.shard(ROWS[:2]), normalize=4)
    forget(strategy.engine.optimizer)
    learner.forward_backward(strategy.shard(ROWS), normalize=4)
    assert_close([learner.step().grad_norm], plain_train(plain, [ROWS], sgd, loss=regression_loss)[1])


def forget_flat_gradients():
    check_forgetting(1, private.forget_flat_gradients)
    check_forgetting(2, private.forget_flat_gradients)


def forget_sub_group_gradients():
    check_forgetting(3, private.forget_sub_group_gradients)


def lend_groups():
    assert started(2)[1].engine.data_parallel_group is torch.distributed.group.WORLD


def announce_collectives():
    for stage in (2, 3):
        (learner, strategy), heard = started(stage), []
        private.announce_collectives(strategy.engine.optimizer, stage, lambda *numbers, to=heard: to.append(numbers))
        learner.forward_backward(strategy.shard(ROWS))
        assert any(len(numbers) == 4 for numbers in heard)  # a bucket of all four gradients
        assert {numbers[0] for numbers in heard if numbers and numbers[0] < 0} == ({-1, -2} if stage == 3 else set())


def stage3_linear():
    weight, original = torch.ones(2, 2, requires_grad=True), F.linear
    started(3)
    with private.stage3_linear():
        output = F.linear(torch.ones(1, 2), weight)
    assert any(saved is weight for saved in output.grad_fn.saved_tensors)
    assert F.linear is original is torch._C._nn.linear


def skip_input_check():
    learner = Learner(decoder(), strategy=DeepSpeedZeRO(tp=2, device="cpu"))
    learner.predict(token_rows(1), output=lambda logits: logits[:, 0])


# The first must see the engine start, and AutoTP's groups stay for good, so it comes last.
CHECKS = [need_no_compiler, partition_of, pieces_of_flat_partition, pieces_of_sub_groups, fill_missing_gradients]
CHECKS += [forget_flat_gradients, forget_sub_group_gradients, lend_groups]
CHECKS += [announce_collectives, stage3_linear, skip_input_check]


def run_checks():
    os.environ["DS_ACCELERATOR"] = "cpu"
    for check in CHECKS:
        check()
    return [check.__name__ for check in CHECKS]


@cache
def checked():
    return run_ranks(2, run_checks)[0]


@pytest.mark.parametrize(
    "name", [n for n, f in vars(private).items() if getattr(f, "__module__", "") == private.__name__ and n[0].islower()]
)
def test_private_name(name):
    assert name in checked()
