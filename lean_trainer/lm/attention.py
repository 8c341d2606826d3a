"""One attention function for transformers' models: it serves packs, and outside a pack it is stock SDPA."""

import logging
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from lean_trainer.lm.packing import Pack, build_pack
from lean_trainer.lm.short_attention import MAX_SCORES, ShortAttention

ATTENTION_NAME = "lean_trainer"
logger = logging.getLogger("lean_trainer")


class Options(NamedTuple):
    scale: float
    dropout: float = 0.0
    window: int | None = None  # counts the token itself
    softcap: float | None = None


def register_attention() -> None:
    AttentionInterface.register(ATTENTION_NAME, _attention)
    AttentionMaskInterface.register(ATTENTION_NAME, AttentionMaskInterface()["sdpa"])


def run_backbone(backbone: nn.Module, input_ids: Tensor, position_ids: Tensor, attend: Any) -> Tensor:
    """Hidden states of flat tokens, each layer calling `attend(query, key, value, options)` on [tokens, heads, dim]."""
    # transformers hands a 4-D mask on untouched. With None it would build a dense one, and sync with the host.
    no_mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=input_ids.device)
    inputs = {"input_ids": input_ids[None], "position_ids": position_ids[None], "attention_mask": no_mask}
    return backbone(**inputs, use_cache=False, lean_attend=attend)[0][0]


@torch.compiler.disable  # a pack's lengths are Python values, and would be compiled in
def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    attend = kwargs.pop("lean_attend", None)
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, kwargs.get("dropout", 0.0), kwargs.get("sliding_window"), kwargs.get("softcap"))
    if attend is not None:
        for name in ("s_aux", "position_bias"):
            if kwargs.get(name) is not None:
                raise NotImplementedError(f"its attention takes '{name}'")
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        return attend(*(t[0].transpose(0, 1).to(value.dtype) for t in (query, key, value)), options)[None], None
    if options.softcap is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    if attention_mask is None and query.shape[2] > 1:  # transformers leaves a plain causal mask out
        attention_mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    return _soft_capped(query, key, value, attention_mask, options).transpose(1, 2).contiguous(), None


def packed_attention(
    pack: Pack, query: Tensor, key: Tensor, value: Tensor, options: Options, *, kernel: bool
) -> Tensor:
    """Attention within each of the pack's segments, at the cost of the sum of their squares."""
    if pack.key_index is not None:
        key, value = key.index_select(0, pack.key_index), value.index_select(0, pack.key_index)
    dim = query.shape[-1]
    if kernel and not options.dropout and not options.softcap and dim == value.shape[-1] <= 256 and dim % 8 == 0:
        return _variable_length(pack, query, key, value, options)
    # Neighbouring segments of one shape go as a batch.
    runs = [(len(list(run)), *shape) for shape, run in groupby(zip(pack.query_lengths, pack.key_lengths, strict=True))]

    def attend(run: tuple[int, ...], *tensors: Tensor) -> Tensor:
        batch = (t.view(run[0], -1, *t.shape[1:]).transpose(1, 2) for t in tensors)
        return _segments(*batch, options=options).transpose(1, 2).flatten(0, 1)

    if len(runs) == 1:  # splitting and joining would copy the output and each gradient
        return attend(runs[0], query, key, value)
    query_sizes, key_sizes = ([run[0] * run[side] for run in runs] for side in (1, 2))
    return torch.cat([*map(attend, runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes))])


def _segments(query: Tensor, key: Tensor, value: Tensor, *, options: Options) -> Tensor:
    """Causal attention on [segments, heads, tokens, dim], where the queries are the last of the keys' tokens."""
    own, reused = query.shape[2], key.shape[2] - query.shape[2]
    windowed = options.window is not None and options.window < key.shape[2]
    short = query.is_cpu and query.dtype == torch.bfloat16 and own * key.shape[2] <= MAX_SCORES
    if short and not (windowed or options.softcap or options.dropout):
        return ShortAttention.apply(query, key, value, options.scale)
    mask = None
    if windowed or options.softcap or reused > own // 4:
        mask = torch.ones(own, key.shape[2], dtype=torch.bool, device=query.device).tril(reused)
        mask = mask.triu(reused - options.window + 1) if options.window else mask
    elif reused:  # a few idle queries cost less than a dense mask
        query = F.pad(query, (0, 0, reused, 0))
    if options.softcap:
        output = _soft_capped(query, key, value, mask, options)
    else:
        if query.is_cuda:  # with grouped queries CUDA may fall back to a kernel of quadratic memory
            key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        output = F.scaled_dot_product_attention(
            query, key, value, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=True
        )
    return output[:, :, -own:]


def _soft_capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    assert options.softcap
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = torch.tanh(query @ key.mT * (options.scale / options.softcap)) * options.softcap
    if mask is not None:
        hidden = torch.finfo(scores.dtype).min
        scores = scores.masked_fill(~mask, hidden) if mask.dtype == torch.bool else scores + mask
    return F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), options.dropout) @ value


def _variable_length(pack: Pack, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """torch's flash kernel. It aligns causality bottom-right, which is what a reused prefix needs."""
    from torch.nn.attention.varlen import varlen_attn

    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    lengths = max(pack.query_lengths), max(pack.key_lengths)
    window = (options.window - 1 if options.window else -1, 0)
    output = varlen_attn(
        query.contiguous(),
        key,
        value,
        pack.offsets[0],
        pack.offsets[1],
        *lengths,
        scale=options.scale,
        window_size=window,
    )
    assert isinstance(output, Tensor)
    return output


@cache
@torch.inference_mode(False)  # the sampler asks too
def kernel_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the CUDA kernel runs here, and gives the portable path's outputs and gradients."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    rows = [np.arange(40), np.concatenate([np.arange(25), np.zeros(9, dtype=np.int64)]), np.arange(7, 20)]
    pack = build_pack(rows, share=True)[0].to(device)
    generator = torch.Generator().manual_seed(0)
    query, key, value, upstream = (
        torch.randn(len(pack.input_ids), heads, 64, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)
    )

    def results(options: Options, kernel: bool) -> list[Tensor]:
        inputs = [t.clone().requires_grad_() for t in (query, key, value)]
        output = packed_attention(pack, inputs[0], inputs[1], inputs[2], options, kernel=kernel)
        return [output, *torch.autograd.grad(output, inputs, upstream)]

    try:
        with torch.enable_grad():
            for options in (Options(0.1), Options(0.1, window=8)):
                torch.testing.assert_close(results(options, True), results(options, False), atol=0.06, rtol=0.03)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        logger.warning("The variable-length attention kernel failed its check, so SDPA runs per row: %s", error)
        return False
    return True
