"""The input embedding on a CPU, where each micro-batch would fault in a gradient of the whole table's size."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer.allocator import is_pooled, large_empty
from lean_trainer.models import standing_in


def pooled_gradient(table: nn.Module) -> AbstractContextManager[None]:
    """Within the block, a plain and large `nn.Embedding` makes its gradient in a buffer that is reused."""
    if type(table) is not nn.Embedding or table.scale_grad_by_freq or table.sparse:
        return nullcontext()

    def forward(input: Tensor) -> Tensor:
        weight = table.weight  # a sharded one is whole only now
        if type(weight) is nn.Parameter and is_pooled(weight.nbytes, weight.device):
            return _Lookup.apply(weight, input, table)
        return nn.Embedding.forward(table, input)

    return standing_in({table: forward})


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
