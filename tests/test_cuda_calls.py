"""CUDA's side with no GPU: its calls on meta tensors, and its arithmetic on a stand-in for the flash kernel.

tests/test_gpu.py runs the real ones.
"""

import gc
from functools import partial
from string import ascii_lowercase
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pretend_cuda
import pytest
import torch
from helpers import assert_close, decoder, plain_logprobs, plain_loss, sgd, token_rows, tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from lean_trainer import Learner
from lean_trainer.kernels import CpuKernels, CudaKernels, Kernels, cuda
from lean_trainer.kernels.attention import Options
from lean_trainer.kernels.kv_cache import CacheShape, DecodeBatch, LayerShape
from lean_trainer.objectives import base
from lean_trainer.objectives.causal_lm.packing import build_pack
from lean_trainer.objectives.causal_lm.probe import enable_packing
from lean_trainer.rl import LocalSampler, SamplingSettings
from lean_trainer.sampling import local
from lean_trainer.sampling.engine.network import Network
from lean_trainer.sampling.engine.runner import Runner
from lean_trainer.sampling.protocol import Request

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def a_gpus_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    cuda.packed_kernel_works.cache_clear()
    cuda.cache_works.cache_clear()


@pytest.fixture
def flash_calls():
    with pretend_cuda.cuda_only_operators() as calls:
        yield calls


def cuda_side(device, dtype, use_flash=True):
    """It takes flash attention in fp32 too, so that results can be compared closely."""
    kernels = CudaKernels(device, torch.float32)
    kernels.flash, kernels.records_steps, kernels.compiles_by_default = use_flash, False, False
    kernels.dtype = dtype
    return kernels


@pytest.mark.parametrize(("kind", "use_flash"), [("qwen2", True), ("mistral", True), ("mistral", False)])
def test_training_gives_the_models_own_gradients_and_repeats_no_key(kind, use_flash, flash_calls, monkeypatch):
    monkeypatch.setattr(base, "kernels_for", partial(cuda_side, use_flash=use_flash))
    model, reference, rows = decoder(kind), decoder(kind), token_rows(7)
    Learner(model, optimizer=sgd).forward_backward(rows)
    plain_loss(reference, rows).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))
    assert flash_calls == [(torch.float32, 2)] * 2 * use_flash


@pytest.mark.slow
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


@pytest.mark.parametrize(("kind", "flashes"), [("qwen2", True), ("gpt2", True), ("mistral", True), ("gemma2", False)])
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


@pytest.mark.parametrize("check", [cuda.packed_kernel_works, partial(cuda.cache_works, cuda.FlashLayerCache)])
def test_a_kernels_check_passes_a_right_one_and_warns_of_a_wrong_one(check, flash_calls, monkeypatch, caplog):
    assert check(CPU, torch.bfloat16) and flash_calls
    right = pretend_cuda.plain_flash
    monkeypatch.setattr(pretend_cuda, "plain_flash", lambda q, k, v, *rest: right(q, k.roll(1, 0), v, *rest))
    assert not check(CPU, torch.float16) and "failed its check" in caplog.text


def test_a_gpu_without_the_kernel_uses_the_portable_twin(caplog):
    kernels = CudaKernels(CPU, torch.bfloat16)
    assert not kernels.flash and kernels.cache_dtype() == torch.float32 and caplog.text.count("failed its check") == 2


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
    monkeypatch.setattr(cuda, "cache_works", lambda *_: True)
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


# Sliding windows

SIDES = {"flash": cuda_side, "no flash": partial(cuda_side, use_flash=False), "portable": Kernels, "cpu": CpuKernels}


class Traffic(TorchDispatchMode):
    """Counts the bytes that operators read and write. One that picks from a table reads only what it picks."""

    def __init__(self):
        super().__init__()
        self.bytes = self.largest_result = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if operator.is_view or name == "_unsafe_view":
            return result
        read, written = ([t.nbytes for t in pretend_cuda.tensors_in(*each)] for each in (args, [result]))
        if name == "_flash_attention_forward":
            read[1:3] = [int(kwargs["seqused_k"].sum()) * cached[0].nbytes for cached in args[1:3]]
        elif name.startswith("_embedding_bag"):
            read[0] = len(args[1].unique()) * args[0][0].nbytes
        elif name in ("index", "index_select"):
            read[0] = written[0]
        self.bytes, self.largest_result = self.bytes + sum(read + written), max([self.largest_result, *written])
        return result


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("position", [0, 100, 1000])
def test_a_windowed_layers_step_moves_at_most_twice_its_windows_bytes(side, position, flash_calls):
    rows, group, window, heads, dim = 8, 4, 256, 2, 256  # the heads are Gemma 3's, with two query heads for each
    layer = LayerShape(heads, dim, dim, Options(0.1, window=window))
    cache = SIDES[side](CPU, torch.bfloat16).layer_cache(CacheShape(rows, 1024, rows // group, 1024), layer)
    assert cache.keys.dtype == (torch.bfloat16 if "flash" in side else torch.float32)
    slots, lengths = torch.arange(rows - 1), torch.tensor([1024, 700])  # one slot is idle
    batch = DecodeBatch(slots, slots + position, slots, torch.arange(rows) % 7, lengths, slots // group, span=1024)
    query = torch.ones(len(slots), 2 * heads, dim, dtype=torch.bfloat16)
    with Traffic() as traffic:
        cache.attend(batch, query)
    window_bytes = len(slots) * window * heads * 2 * dim * cache.keys.itemsize
    assert window_bytes / 2 < traffic.bytes <= 2 * window_bytes
    assert traffic.largest_result < window_bytes / 16  # no copy of the cache, in any type


class Turns:
    """A dialogue that adds some tokens to each reply, and keeps every turn's prompt and completion."""

    def __init__(self, requests, additions):
        self.prompts = {context: request.prompt for request in requests for context in request.contexts}
        self.additions = {context: list(additions) for context in self.prompts}
        self.turns, self.ready = [], {}

    @property
    def unanswered(self):
        return len(self.ready)

    def reply(self, context, completion):
        self.turns.append((self.prompts[context], completion))
        self.ready[context] = None
        if self.additions[context]:
            self.prompts[context] = self.prompts[context] + completion.token_ids + self.additions[context].pop()
            self.ready[context] = Request(self.prompts[context], 0, 12, [context])

    def answers(self, **_):
        ready, self.ready = self.ready, {}
        return ready


@pytest.mark.parametrize("side", SIDES)
def test_turns_past_the_window_equal_generate(side, flash_calls, monkeypatch):
    """Prompts, replies and additions are both shorter and longer than the window. Some replies end at a string."""
    monkeypatch.setattr(local, "kernels_for", SIDES[side])
    windows = {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    model = decoder("qwen3", **windows).eval()
    sampler = LocalSampler(model, tokenizer=tokenizer())
    sampler.load_weights(model.named_parameters())
    requests = [Request(list(range(9, 9 + length)), 0, 12, [length]) for length in (1, 4, 13)]
    dialogue = Turns(requests, additions=[[7], [8], list(range(40, 52))])
    settings = SamplingSettings(temperature=0, max_new_tokens=12, stop_strings=tuple(ascii_lowercase))
    sampler.converse(requests, settings, dialogue, 64)
    assert {completion.finished for _, completion in dialogue.turns} == {True, False}
    for prompt, completion in dialogue.turns:
        options = {"max_new_tokens": len(completion.token_ids), "eos_token_id": None, "return_dict_in_generate": True}
        expected = model.generate(torch.tensor([prompt]), output_logits=True, **options)
        assert completion.token_ids == expected.sequences[0, len(prompt) :].tolist()
        assert_close(torch.tensor(completion.logprobs), torch.cat(expected.logits).log_softmax(-1).amax(-1))
