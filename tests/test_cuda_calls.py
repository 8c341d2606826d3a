"""CUDA's side with no GPU: its calls on meta tensors, and its arithmetic on a stand-in for the flash kernel.

tests/test_gpu.py runs the real ones.
"""

import gc
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_close, decoder, plain_logprobs, plain_loss, sgd, token_rows
from torch.library import _scoped_library
from torch.utils._python_dispatch import TorchDispatchMode

from lean_trainer import Learner
from lean_trainer.kernels import CudaKernels, cuda
from lean_trainer.kernels.attention import Options
from lean_trainer.kernels.kv_cache import CacheShape
from lean_trainer.objectives import base
from lean_trainer.objectives.causal_lm.packing import build_pack
from lean_trainer.objectives.causal_lm.probe import enable_packing
from lean_trainer.rl import LocalSampler, SamplingSettings
from lean_trainer.sampling import local
from lean_trainer.sampling.engine.network import Network
from lean_trainer.sampling.engine.runner import Runner

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def a_gpus_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    cuda.packed_kernel_works.cache_clear()
    cuda.decoding_kernel_works.cache_clear()


def plain_flash(query, key, value, starts, key_starts, max_q, max_k, causal, scale, left, used=None):
    """FlashAttention 2's variable-length forward pass, as its C++ source defines it."""
    for numbers in (starts, key_starts, *([] if used is None else [used])):
        assert numbers.dtype == torch.int32 and numbers.is_contiguous()
    assert len(starts) == len(key_starts) and all(t.stride(-1) == 1 for t in (query, key, value))
    outputs, log_sums = [], []
    for index, (first, last) in enumerate(pairwise(starts.tolist())):
        count = int(key_starts[index + 1] - key_starts[index] if used is None else used[index])
        assert last - first <= max_q and 0 < count <= max_k
        keys, values = (t.narrow(0, key_starts[index], count).float() for t in (key, value))
        keys, values = (t.repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query[first:last].float(), keys) * scale
        behind = torch.arange(count - (last - first), count)[:, None] - torch.arange(count)
        if causal:
            scores = scores.masked_fill((behind < 0) | (behind > (left if left >= 0 else count)), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(query.dtype), torch.cat(log_sums, 1)


@pytest.fixture
def flash_calls():
    """Gives torch's flash operators a CPU kernel. Lists how many key heads each forward call had."""
    calls = []

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, seqused_k=None, **window):
        calls.append(k.shape[1])
        causal, left = causal or window.get("window_size_right") == 0, window.get("window_size_left", -1)
        return *plain_flash(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, left, seqused_k), *torch.empty(3, 0)

    def backward(upstream, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, *_, scale, window_size_left, **__):
        with torch.inference_mode(False):
            inputs = [t.detach().requires_grad_() for t in (q, k, v)]
            output, _ = plain_flash(*inputs, cu_q, cu_k, max_q, max_k, True, scale, window_size_left)
            return torch.autograd.grad(output, inputs, upstream)

    with _scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def cuda_side(device, dtype, use_flash=True):
    """It takes flash attention in fp32 too, so that results can be compared closely."""
    kernels = CudaKernels(device, torch.float32)
    kernels.flash, kernels.records_steps, kernels.compiles_by_default = use_flash, False, False
    kernels.dtype = kernels.cache_dtype = dtype
    return kernels


@pytest.mark.parametrize(("kind", "use_flash"), [("qwen2", True), ("mistral", True), ("mistral", False)])
def test_training_gives_the_models_own_gradients_and_repeats_no_key(kind, use_flash, flash_calls, monkeypatch):
    monkeypatch.setattr(base, "kernels_for", partial(cuda_side, use_flash=use_flash))
    model, reference, rows = decoder(kind), decoder(kind), token_rows(7)
    Learner(model, optimizer=sgd).forward_backward(rows)
    plain_loss(reference, rows).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))
    assert flash_calls == [2, 2] * use_flash


def test_a_block_with_flash_attention_is_one_graph_for_all_packs(flash_calls, monkeypatch):
    monkeypatch.setattr(base, "kernels_for", cuda_side)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    torch.compiler.reset()
    model, reference = decoder("qwen2"), decoder("qwen2")
    learner = Learner(model, optimizer=sgd, compile=True)
    batches = [[{"input_ids": list(range(2, 35))}], token_rows(6), [{"input_ids": [5, 6]}]]
    for index, rows in enumerate(batches):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            learner.forward_backward(rows, normalize=50)
        (-sum(plain_logprobs(reference, row).sum() for row in rows) / 50).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))
    assert len(flash_calls) == 6


@pytest.mark.parametrize(("kind", "flashes"), [("qwen2", True), ("gpt2", True), ("mistral", False), ("gemma2", False)])
def test_decoding_gives_the_models_own_logprobs(kind, flashes, flash_calls, monkeypatch, caplog):
    monkeypatch.setattr(local, "kernels_for", cuda_side)
    sampler, prompts = LocalSampler(model := decoder(kind), max_rows=17), [row["input_ids"] for row in token_rows(9)]
    sampler.load_weights(model.named_parameters())
    settings = SamplingSettings(group_size=3, max_new_tokens=20, stop_token_ids=tuple(range(12)))
    for prompt, group in zip(prompts, sampler.sample(prompts, settings, range(9)), strict=True):
        for completion in group:
            expected = plain_logprobs(model, {"input_ids": prompt + completion.token_ids})[len(prompt) - 1 :]
            assert_close(torch.tensor(completion.logprobs), expected)
    assert (len(flash_calls) > 40) == flashes and "failed its check" not in caplog.text


@pytest.mark.parametrize("check", [cuda.packed_kernel_works, cuda.decoding_kernel_works])
def test_a_kernels_check_passes_a_right_one_and_warns_of_a_wrong_one(check, flash_calls, monkeypatch, caplog):
    assert check(CPU, torch.bfloat16) and flash_calls
    right = plain_flash
    monkeypatch.setitem(globals(), "plain_flash", lambda q, k, v, *rest: right(q, k.roll(1, 0), v, *rest))
    assert not check(CPU, torch.float16) and "failed its check" in caplog.text


def test_a_gpu_without_the_kernel_uses_the_portable_twin(caplog):
    assert not CudaKernels(CPU, torch.bfloat16).flash and "failed its check" in caplog.text


def test_flash_attention_runs_forward_and_backward_on_meta_tensors():
    segments = build_pack([np.arange(9), np.arange(12)], share=True)[0].segments.to("meta")
    inputs = [
        torch.empty(12, heads, 64, device="meta", dtype=torch.bfloat16, requires_grad=True) for heads in (6, 2, 2)
    ]
    output = cuda.packed_attention(segments, *inputs, Options(0.1, window=4))
    assert [each.shape for each in torch.autograd.grad(output.sum(), inputs)] == [each.shape for each in inputs]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.devices = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__)
        self.devices |= {result.device.type} if isinstance(result, torch.Tensor) else set()
        return result


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "gemma2"])
def test_a_decoding_step_runs_on_meta_tensors_and_never_touches_the_host(kind, monkeypatch):
    """A meta tensor raises wherever a value is read."""
    monkeypatch.setattr(cuda, "decoding_kernel_works", lambda *_: True)
    rule, meta = enable_packing(model := decoder(kind).eval()).rule, torch.device("meta")
    settings = SamplingSettings(group_size=4, max_new_tokens=16, temperature=0.7)
    with torch.no_grad():
        network = Network(model.to(meta, torch.bfloat16), rule)
        runner = Runner(network, cuda_side(meta, torch.bfloat16), CacheShape(8, 16, 3, 10), settings)
        with Operators() as seen:
            runner.decode_step(6, 16, False)
    assert seen.devices == {"meta"} and runner.caches[0].keys.dtype == torch.bfloat16
    assert seen.names.count("_flash_attention_forward.default") == (0 if kind == "gemma2" else 4)


def test_a_graph_runs_its_step_once_before_the_capture_and_then_replays(monkeypatch):
    """The mocks have the signatures of torch's own."""
    log = mock.Mock()
    for name in ("CUDAGraph", "graph", "graph_pool_handle", "current_stream", "stream", "device"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    monkeypatch.setattr(cuda, "_capture_stream", mock.Mock())
    torch.cuda.graph.return_value.__enter__.side_effect = log.begin
    torch.cuda.graph.return_value.__exit__.side_effect = lambda *_: log.end() and None
    torch.cuda.CUDAGraph.return_value.replay.side_effect = log.replay
    step = CudaKernels(torch.device("cuda:0"), torch.float32).recorder()(log.step)
    collecting = []
    log.step.side_effect = lambda: collecting.append(gc.isenabled())
    for _ in range(3):
        step()
    assert collecting == [True, False] and gc.isenabled()  # a graph that was freed would spoil the capture
    assert [call[0] for call in log.mock_calls] == ["step", "begin", "step", "end", "replay", "replay"]
