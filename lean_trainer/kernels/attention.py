"""Attention over packed sequences in plain PyTorch, with one SDPA call for each segment, and as a custom operator."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lean_trainer.runtime.seeding import seeded_torch


class Options(NamedTuple):
    scale: float
    dropout: float = 0.0
    window: int | None = None  # the sliding window's size, including the token itself
    softcap: float | None = None


@dataclass(frozen=True)
class Segments:
    """The sequences in a pack. With a shared prefix a segment has more keys than queries, and its queries come last.

    It holds tensors and not Python lists, because each new list would make a compiled block recompile.
    """

    offsets: Tensor  # [2, segments + 1]: where each segment starts: queries in row 0, keys in row 1
    host_offsets: Tensor  # a CPU copy of `offsets`, which can be read with no device sync
    key_index: Tensor  # each key's position in the pack. A shared prefix is repeated for each segment that uses it.
    max_queries: int  # upper bounds for one segment
    max_keys: int

    def to(self, device: torch.device, non_blocking: bool = False) -> "Segments":
        offsets, key_index = (t.to(device, non_blocking=non_blocking) for t in (self.offsets, self.key_index))
        return replace(self, offsets=offsets, key_index=key_index)

    def gather(self, keys: Tensor) -> Tensor:
        """The pack's keys or values in segment order, with shared prefixes repeated."""
        # Compiled code always gathers, so that one graph serves packs with and without shared prefixes.
        if torch.compiler.is_compiling() or len(self.key_index) != len(keys):
            return keys.index_select(0, self.key_index)
        return keys


def by_segment(
    attend: Callable[..., Tensor], offsets: Tensor, query: Tensor, key: Tensor, value: Tensor, options: Options
) -> Tensor:
    """Call `attend` on [segments, heads, tokens, dim], batching consecutive segments of the same shape."""
    runs = [(len(list(run)), *shape) for shape, run in groupby(offsets.diff().T.tolist())]

    def attend_run(run: tuple[int, ...], *tensors: Tensor) -> Tensor:
        batch = (t.view(run[0], -1, *t.shape[1:]).transpose(1, 2) for t in tensors)
        return attend(*batch, options).transpose(1, 2).flatten(0, 1)

    if len(runs) == 1:  # splitting and joining would copy the output and each gradient
        return attend_run(runs[0], query, key, value)
    query_sizes, key_sizes = ([run[0] * run[side] for run in runs] for side in (1, 2))
    return torch.cat([*map(attend_run, runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes))])


def batched_attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """Causal attention on [segments, heads, tokens, dim], where the queries line up with the last keys."""
    own, reused = query.shape[2], key.shape[2] - query.shape[2]
    windowed = options.window is not None and options.window < key.shape[2]
    mask = None
    if windowed or options.softcap or reused > own // 4:
        mask = torch.ones(own, key.shape[2], dtype=torch.bool, device=query.device).tril(reused)
        mask = mask.triu(reused - options.window + 1) if options.window else mask
    elif reused:  # padding the queries lets SDPA use `is_causal`, which is cheaper than a dense mask
        query = F.pad(query, (0, 0, reused, 0))
    if options.softcap:
        return soft_capped_attention(query, key, value, mask, options)
    output = F.scaled_dot_product_attention(
        query, key, value, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=True
    )
    return output[:, :, -own:]


def soft_capped_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    assert options.softcap
    heads = query.shape[:3]
    stacked = query.reshape(*key.shape[:2], -1, query.shape[-1])  # stack the query heads that share a key head
    scores = torch.tanh((stacked @ key.mT).view(*heads, -1) * (options.scale / options.softcap)) * options.softcap
    if mask is not None:
        hidden = torch.finfo(scores.dtype).min
        scores = scores.masked_fill(~mask, hidden) if mask.dtype == torch.bool else scores + mask
    weights = F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), options.dropout)
    return (weights.reshape(*stacked.shape[:3], -1) @ value).view(*heads, -1)


class AttentionOp:
    """Runs `attend` on each segment of a pack. The compiler sees one opaque call, so there is no graph break.

    An operator can only save tensors whose shapes the compiler knows, so the backward pass recomputes `attend`.
    """

    def __init__(self, name: str, attend: Callable[[Tensor, Tensor, Tensor, Options], Tensor]) -> None:
        self.attend = attend
        arguments = "Tensor offsets, Tensor query, Tensor key, Tensor value, float scale, float dropout, int? window"
        arguments += ", float? softcap"
        self.forward: Any = torch.library.custom_op(
            f"lean_trainer::{name}_attention",
            self._forward,
            mutates_args=(),
            schema=f"({arguments}) -> (Tensor, Tensor)",
        )
        self.backward: Any = torch.library.custom_op(
            f"lean_trainer::{name}_attention_backward",
            self._backward,
            mutates_args=(),
            schema=f"(Tensor upstream, Tensor seed, {arguments}) -> (Tensor, Tensor, Tensor)",
        )
        self.forward.register_fake(_forward_shapes)
        self.backward.register_fake(_backward_shapes)
        self.forward.register_autograd(self._differentiate, setup_context=_save)

    def __call__(self, segments: Segments, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        key, value = segments.gather(key), segments.gather(value)
        if torch.compiler.is_compiling():
            return self.forward(segments.host_offsets, query, key, value, *options)[0]
        return by_segment(self.attend, segments.host_offsets, query, key, value, options)

    def _forward(self, offsets: Tensor, query: Tensor, key: Tensor, value: Tensor, *values: Any) -> tuple[Tensor, ...]:
        options = Options(*values)
        seed = torch.randint(2**62, (), device="cpu") if options.dropout else torch.zeros((), dtype=torch.int64)
        return self._seeded(seed, offsets, [query, key, value], options).contiguous(), seed

    def _backward(self, upstream: Tensor, seed: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        with torch.inference_mode(False):  # turns autograd back on, which is off inside an operator
            inputs = [tensor.detach().requires_grad_() for tensor in rest[:3]]
            output = self._seeded(seed, offsets, inputs, Options(*rest[3:]))
            return tuple(gradient.contiguous() for gradient in torch.autograd.grad(output, inputs, upstream))

    def _seeded(self, seed: Tensor, offsets: Tensor, inputs: list[Tensor], options: Options) -> Tensor:
        """Seed dropout, so that the recomputation draws the same mask as the forward pass."""
        query, key, value = inputs
        with seeded_torch(int(seed), [query.device]) if options.dropout else nullcontext():
            return by_segment(self.attend, offsets, query, key, value, options)

    def _differentiate(self, ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *self.backward(upstream, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.options = inputs[4:]


def _forward_shapes(offsets: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.shape[2]), offsets.new_empty((), dtype=torch.int64)


def _backward_shapes(upstream: Tensor, seed: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in rest[:3])
