"""`Kernels` for a CPU, where the costs are memory traffic and Python overhead, and not kernel launches."""

import ctypes
import inspect
import math
import os
import platform
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.kernels.attention import AttentionOp, Options, Segments, batched_attention
from lean_trainer.kernels.kv_cache import CacheShape, DecodeBatch, LayerCache, LayerShape
from lean_trainer.kernels.portable import DecodingLinear, Kernels
from lean_trainer.runtime.private import prepack, prepacked_linear, softmax_backward

PREPACKED_FROM = 2**16  # smaller weights gain nothing
KEY_BLOCK = 64  # keys are stored in blocks of this many tokens, so that a step reads only the blocks in use
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
LARGE_BYTES = 2**25
ALIGNMENT = 64  # as torch's own buffers
MAX_SCORES = 2**18  # per head. The attention weights are saved for backward, so longer segments go to SDPA.

# oneDNN and torch's wrapper of it each keep kernels for 1,024 shapes, so with ragged lengths memory grows for hundreds
# of steps. With 64, decoding's own shapes are built again in each rollout. Both read this once, at their first product.
for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(name, "128")


class CpuKernels(Kernels):
    # Shrink the batch early: a finished row costs as much as a running one, and there is no graph to capture again.
    batch_size_ratio = 0.875
    smallest_batch = 1

    def attention(self, segments: Segments, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return _attention(segments, query, key, value, options)

    def forward_overrides(self, model: nn.Module, *, compiled: bool) -> dict[nn.Module, Callable[..., Tensor]]:
        norms = lean_norms(model) if self.dtype == torch.bfloat16 and not compiled else {}
        return pooled_embeddings(model) | norms

    def reusing_memory(self) -> AbstractContextManager[None]:
        return reusing_memory()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
        return large_empty(shape, dtype, like.device)

    def add_in_fp32(self, total: Tensor, part: Tensor) -> Tensor:
        return super().add_in_fp32(total, self.cast(part, torch.float32))  # adding mixed types makes an unpooled copy

    def layer_cache(self, shape: CacheShape, layer: LayerShape) -> LayerCache:
        return CpuLayerCache(shape, layer, self.device, self.cache_dtype())

    def capacity(self, new_tokens: int) -> int:
        return new_tokens + -new_tokens % min(KEY_BLOCK, new_tokens)

    def span(self, longest: int, capacity: int) -> int:
        return longest

    def decoding_linear(self, weight: Tensor, bias: Tensor | None) -> DecodingLinear:
        prepacked = prepack(weight) if weight.numel() >= PREPACKED_FROM else None
        return DecodingLinear(weight, bias) if prepacked is None else _PrepackedLinear(weight, bias, prepacked)


class _PrepackedLinear(DecodingLinear):
    """Without this, oneDNN repacks the weight in every call, which for a few rows takes as long as the matmul."""

    def __init__(self, weight: Tensor, bias: Tensor | None, prepacked: Tensor) -> None:
        super().__init__(weight, bias)
        self.prepacked = prepacked

    def refresh(self) -> None:
        prepacked = prepack(self.weight)
        assert prepacked is not None
        self.prepacked.copy_(prepacked)

    def __call__(self, rows: Tensor) -> Tensor:
        return prepacked_linear(rows, self.prepacked, self.bias)


# The decoding cache, where `embedding_bag` does many vector-matrix products twice as fast as `bmm`


class CpuLayerCache(LayerCache):
    """The keys are stored transposed, which is the order they are read in."""

    def allocate(self, zeros: Callable[..., Tensor]) -> None:
        shape, layer, self.block = self.shape, self.layer, min(KEY_BLOCK, self.ring)
        self.prompt_keys = zeros(shape.prompts, layer.key_dim, shape.prompt_tokens).mT
        self.prompt_values = zeros(shape.prompts, shape.prompt_tokens, layer.value_dim)
        self.keys = zeros(shape.rows, math.ceil(self.ring / self.block), layer.key_dim, self.block)
        self.values = zeros(shape.rows, self.ring, layer.value_dim)

    def store_rows(self, slots: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[:, slots, places // self.block, :, places % self.block] = key.float()
        self.values[:, slots, places] = value.transpose(0, 1).float()

    def read_rows(self, slots: Tensor, places: Tensor) -> list[Tensor]:
        keys = self.keys[:, slots, places // self.block, :, places % self.block]
        return [keys, self.values[:, slots, places].transpose(0, 1)]

    def own_scores(self, batch: DecodeBatch, query: Tensor, span: int) -> Tensor:
        weights = query[:, :, :, None].expand(-1, -1, -1, math.ceil(span / self.block), -1)
        return _weighted_sums(batch, self.keys.flatten(2, 3), weights).flatten(3)[..., :span]

    def own_sums(self, batch: DecodeBatch, weights: Tensor) -> Tensor:
        return _weighted_sums(batch, self.values, weights[:, :, :, None])[:, :, :, 0]


def _weighted_sums(batch: DecodeBatch, table: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of the lines of `table`, [heads, slots, lines, dim].

    `weights` is [heads, rows, repeats, runs, length]. Each run of `length` consecutive lines gives one sum.
    """
    heads, _, repeats, runs, length = weights.shape

    def find_lines() -> tuple[Tensor, Tensor]:
        firsts = (torch.arange(heads)[:, None] * table.shape[1] + batch.slots) * table.shape[2]
        lines = (firsts[:, :, None, None] + torch.arange(runs * length).expand(repeats, -1)).flatten()
        return lines, torch.arange(0, len(lines), length)

    lines, starts = batch.once((table.shape, weights.shape), find_lines)
    sums = F.embedding_bag(lines, table.flatten(0, 2), starts, mode="sum", per_sample_weights=weights.flatten())
    return sums.view(*weights.shape[:4], -1)


# Reusing memory while training. A new buffer's page faults cost far more than writing to it.


class _Pool:
    """Memory blocks for large buffers. A block is free again once the last tensor that uses it is gone."""

    def __init__(self) -> None:
        self.blocks: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []
        self.lock = threading.Lock()  # DP's replicas are threads

    def lend(self, size: int) -> np.ndarray:
        with self.lock:
            fitting = [block for block, loan in self.blocks if loan() is None and len(block) >= size + ALIGNMENT]
            if fitting:
                chosen = min(fitting, key=len)
                self.blocks = [(block, loan) for block, loan in self.blocks if block is not chosen]
            else:  # release the free blocks: they are all too small, and the new one replaces them
                self.blocks = [(block, loan) for block, loan in self.blocks if loan() is not None]
                chosen = np.empty(size + ALIGNMENT, dtype=np.uint8)
            start = -chosen.ctypes.data % ALIGNMENT
            lent = chosen[start : start + size]
            self.blocks.append((chosen, weakref.ref(lent)))
            return lent


_pools: list[_Pool] = []


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Pool large buffers within this context. Also tell glibc, for the rest of the process, to keep freed memory."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_TOP_PAD, 2**28)
        # Keep large buffers off the heap, which they would fragment: an aligned one seldom fits a freed gap.
        mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
    _pools.append(pool := _Pool())
    try:
        yield
    finally:
        _pools.remove(pool)


def is_pooled(size: int, device: torch.device) -> bool:
    return bool(_pools) and device.type == "cpu" and size >= LARGE_BYTES


def large_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if not is_pooled(size := math.prod(shape) * dtype.itemsize, device):
        return torch.empty(shape, dtype=dtype, device=device)
    # `resize_` and not `view`, because autograd doesn't accumulate into a view in place.
    return torch.frombuffer(_pools[-1].lend(size), dtype=dtype).resize_(shape)


# The input embedding, where each micro-batch would allocate a new gradient as large as the table


def pooled_embeddings(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """A forward for each plain `nn.Embedding`, whose backward pass writes a large gradient to a pooled buffer."""
    tables = [module for module in model.modules() if type(module) is nn.Embedding]
    return {table: partial(_pooled_lookup, table) for table in tables if not (table.scale_grad_by_freq or table.sparse)}


def _pooled_lookup(table: nn.Embedding, input: Tensor) -> Tensor:
    weight = table.weight  # read it here, since a sharded weight is gathered only during the forward pass
    if type(weight) is nn.Parameter and is_pooled(weight.nbytes, weight.device):
        return _Lookup.apply(weight, input, table)
    return nn.Embedding.forward(table, input)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, table: nn.Embedding) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding = weight.shape, table.padding_idx
        return nn.Embedding.forward(table, ids)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient = large_empty(ctx.shape, upstream.dtype, upstream.device).zero_()
        gradient.index_add_(0, ctx.saved_tensors[0].flatten(), upstream.reshape(-1, ctx.shape[1]))
        if ctx.padding is not None:
            gradient[ctx.padding] = 0
        return gradient, None, None


# RMSNorm in bf16, where transformers' version saves several fp32 copies of its input


@torch.no_grad()
def lean_norms(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """A faster forward for each module that, on a test input, matches plain RMSNorm over the last dimension.

    It computes in fp32 and returns bf16, so that the following layers don't each cast their own copy.
    """
    found: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for module in model.modules():
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not (type(module).__name__.endswith("RMSNorm") and epsilon):
            continue
        shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
        arguments = inspect.signature(module.forward).parameters
        if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or len(arguments) != 1:
            continue
        weight = torch.linspace(0.5, 2, shapes["weight"][0])
        rows = torch.stack([weight - 1, weight * epsilon**0.5])[None]  # the tiny second row checks the use of epsilon
        own = torch.func.functional_call(module, {"weight": weight}, (rows,))
        if torch.allclose(own, nn.functional.rms_norm(rows, weight.shape, weight, epsilon), atol=1e-6):
            found[module] = partial(_lean_norm, module, epsilon)
    return found


def _lean_norm(module: nn.Module, epsilon: float, hidden_states: Tensor) -> Tensor:
    return _RMSNorm.apply(hidden_states, module.weight, epsilon)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        exact = rows.float()
        length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
        scale = torch.full_like(length, epsilon).addcmul_(length, length, value=1 / weight.numel()).rsqrt_()
        ctx.save_for_backward(rows, weight, scale)
        return (exact * scale).mul_(weight).bfloat16()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weight, scale = (tensor.float() for tensor in ctx.saved_tensors)
        upstream, mean, needed = upstream.float(), torch.zeros_like(scale), [True, ctx.needs_input_grad[1], False]
        # Use LayerNorm's fused kernel with a mean of zero. It subtracts the gradient's mean, so add that back.
        gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, rows, weight.shape, mean, scale, weight, None, needed
        )
        return gradient.addcmul_((upstream @ weight)[..., None], scale, value=1 / weight.numel()), weight_gradient, None


# Attention for short bf16 segments, where plain matrix products are faster than SDPA's kernel


def short_or_batched(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    windowed = options.window is not None and options.window < key.shape[2]
    short = query.dtype == torch.bfloat16 and query.shape[2] * key.shape[2] <= MAX_SCORES
    if short and not (windowed or options.softcap or options.dropout):
        return ShortAttention.apply(query, key, value, options.scale)
    return batched_attention(query, key, value, options)


_attention = AttentionOp("cpu", short_or_batched)


@cache
def _causal_bias() -> Tensor:
    return torch.full((math.isqrt(MAX_SCORES),) * 2, -torch.inf).triu_(1)


class ShortAttention(torch.autograd.Function):
    """Causal attention on [segments, heads, tokens, dim], where the queries line up with the last keys."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.scale, ctx.shapes, own = scale, (query.shape, key.shape, value.shape), query.shape[2]
        key, value = key.flatten(0, 1).contiguous(), value.flatten(0, 1).contiguous()
        query = query.reshape(len(key), -1, query.shape[-1])  # heads that share a key head are stacked
        with torch.autocast("cpu", enabled=False):
            # Scores can reach the thousands, where bf16 rounds too much, so use fp32.
            scores = torch.bmm(query.float(), key.float().mul_(scale).mT)
            scores.view(-1, own, key.shape[1])[..., -own:].add_(_causal_bias()[:own, :own])
            weights = torch.softmax(scores, -1, out=scores).to(value.dtype)
            ctx.save_for_backward(query, key, value, weights)
            return torch.bmm(weights, value).view(*ctx.shapes[0][:-1], -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights = ctx.saved_tensors
        upstream = upstream.reshape(len(key), -1, value.shape[-1])
        scores = softmax_backward(torch.bmm(upstream, value.mT), weights)
        query_gradient, key_gradient = torch.bmm(scores, key), torch.bmm(scores.mT, query)
        gradients = query_gradient.mul_(ctx.scale), key_gradient.mul_(ctx.scale), torch.bmm(weights.mT, upstream)
        return *(gradient.view(shape) for gradient, shape in zip(gradients, ctx.shapes, strict=True)), None
