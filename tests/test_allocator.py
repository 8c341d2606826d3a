"""Pooled buffers change no result, and none is lent twice at once."""

import psutil
import pytest
import torch
from helpers import assert_close, decoder, plain_logprobs, plain_loss, sgd, token_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_ranks

from lean_trainer import Learner
from lean_trainer.kernels import cpu
from lean_trainer.kernels.cpu import large_empty, reusing_memory

CPU = torch.device("cpu")


@pytest.fixture(autouse=True, scope="module")
def every_buffer_is_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "LARGE_BYTES", 1)
        yield


def test_a_buffer_is_reused_only_when_its_last_view_is_gone():
    with reusing_memory():
        first = large_empty((8, 8), torch.float32, CPU)
        address, view = first.data_ptr(), first.detach()[2]
        del first
        second = large_empty((8, 8), torch.float32, CPU)
        assert second.data_ptr() != address
        del view
        assert large_empty((4, 8), torch.bfloat16, CPU).data_ptr() == address


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 500)), min_size=1, max_size=40))
def test_live_buffers_keep_their_values_and_the_pool_stays_small(requests):
    live = {}
    with reusing_memory():
        for mark, (slot, size) in enumerate(requests):
            live.pop(slot, None)
            live[slot] = (large_empty((size,), torch.float32, CPU).fill_(mark), mark)
            assert len(cpu._pools[-1].blocks) <= len(live)
    assert all((tensor == mark).all() and tensor.data_ptr() % 64 == 0 for tensor, mark in live.values())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("custom", [False, True])
def test_pooled_gradients_equal_the_models_own(tied, custom):
    model, reference = (decoder(tie_word_embeddings=tied, pad_token_id=5) for _ in range(2))
    rows = [*token_rows(7), {"input_ids": [4, 5, 4, 5, 6], "labels": [4, 5, 4, 5, 6]}]
    learner = Learner(model, optimizer=sgd, micro_batch_tokens=30)
    with reusing_memory():
        learner.forward_backward(rows, (lambda logprobs, _: -logprobs) if custom else None)
        assert cpu._pools[-1].blocks
        assert_close(learner.logprobs(rows), [plain_logprobs(reference, row) for row in rows])
    plain_loss(reference, rows).backward()
    assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (model, reference)))
    assert "forward" not in vars(model.get_input_embeddings())


def resident_bytes_after(shape_counts):
    linear = cpu.CpuKernels(CPU, torch.float32).decoding_linear(torch.ones(256, 256), None)
    found = []
    for count in range(1, max(shape_counts) + 1):
        linear(torch.ones(1001 - count, 256))  # each input fits where the last one was, so only kernels take memory
        found += [psutil.Process().memory_info().rss] * (count in shape_counts)
    return found


@pytest.mark.slow
def test_kernels_for_new_shapes_dont_pile_up():
    ((early, late),) = run_ranks(1, resident_bytes_after, (300, 1000))
    assert late - early < 100 * 2**20  # with a kernel kept for every shape, it is 400 MiB
