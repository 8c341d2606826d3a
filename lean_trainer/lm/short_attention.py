"""Attention for short bf16 segments on a CPU, where plain matrix products are faster than SDPA's kernel."""

from typing import Any

import torch
from torch import Tensor

MAX_SCORES = 2**18  # per head. The weights are kept for the backward pass, so longer segments go to SDPA.


class ShortAttention(torch.autograd.Function):
    """Tensors are [segments, heads, tokens, dim]. `bias` [queries, keys] is minus infinity where a key is hidden."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        ctx.scale, ctx.shapes = scale, (query.shape, key.shape, value.shape)
        key, value = key.flatten(0, 1).contiguous(), value.flatten(0, 1).contiguous()
        query = query.reshape(len(key), -1, query.shape[-1])  # heads that share a key head are stacked
        with torch.autocast("cpu", enabled=False):
            scores = torch.bmm(query.float(), key.float().mT)  # scores can run into the thousands: too coarse in bf16
            by_head = scores.view(-1, *bias.shape)
            torch.add(bias, by_head, alpha=scale, out=by_head)
            weights = scores.softmax(-1).to(value.dtype)
            ctx.save_for_backward(query, key, value, weights)
            return torch.bmm(weights, value).view(*ctx.shapes[0][:-1], -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights = ctx.saved_tensors
        upstream = upstream.reshape(len(key), -1, value.shape[-1])
        scores = torch.bmm(upstream, value.mT).mul_(weights)
        scores.addcmul_(weights, scores.sum(-1, keepdim=True), value=-1)
        query_gradient, key_gradient = torch.bmm(scores, key), torch.bmm(scores.mT, query)
        gradients = query_gradient.mul_(ctx.scale), key_gradient.mul_(ctx.scale), torch.bmm(weights.mT, upstream)
        return *(gradient.view(shape) for gradient, shape in zip(gradients, ctx.shapes, strict=True)), None, None
