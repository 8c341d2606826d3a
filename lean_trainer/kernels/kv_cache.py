"""One layer's key-value cache for decoding. A prompt is stored once, and shared by its completions."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lean_trainer.kernels.attention import Options

T = TypeVar("T")


class CacheShape(NamedTuple):
    rows: int
    new_tokens: int
    prompts: int
    prompt_tokens: int

    @property
    def tokens(self) -> int:
        return self.rows * self.new_tokens + self.prompts * self.prompt_tokens


class LayerShape(NamedTuple):
    key_heads: int
    key_dim: int
    value_dim: int
    options: Options


@dataclass
class DecodeBatch:
    """Where the rows of one decoding step lie in the cache. All layers share it.

    A row is a completion, and its slot is its index in the completions' cache. To read a prompt's keys only once, the
    rows are also laid out on a grid of [prompts, rows per prompt].
    """

    slots: Tensor  # [rows], ascending
    positions: Tensor  # [rows]: where each row's newest token is in its slot, counted from the end of its prompt
    cell_of_row: Tensor  # [rows]
    row_of_cell: Tensor  # [prompts * rows per prompt]: any row, for an empty cell
    prompt_lengths: Tensor  # [prompts]
    prompt_of_row: Tensor  # [rows]
    span: int  # how many of each row's cached tokens to read: more than any position
    in_order: bool = False  # row i is in cell i, and no cell is empty
    derived: dict[Hashable, Any] = field(default_factory=dict)

    def by_cell(self, by_row: Tensor, dim: int) -> Tensor:
        return by_row if self.in_order else by_row.index_select(dim, self.row_of_cell)

    def by_row(self, by_cell: Tensor, dim: int) -> Tensor:
        return by_cell if self.in_order else by_cell.index_select(dim, self.cell_of_row)

    def visible_prompt_tokens(self, window: int | None) -> Tensor:
        """How many of its prompt's last tokens each row attends to."""
        lengths = self.prompt_lengths[self.prompt_of_row]
        return lengths if window is None else lengths.minimum(window - 1 - self.positions).clamp(min=0)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute a value in the step's first layer, and reuse it in the others."""
        if key not in self.derived:
            self.derived[key] = compute()
        return self.derived[key]


class LayerCache:
    """Its tensors are indexed [heads, prompts or rows, tokens, dim], and are only ever written in place.

    Attention doesn't depend on the order of its keys, so they are stored such that those in a sliding window always
    come first, and a step reads them where they lie. A prompt is stored backward, from its last token. A row's own
    tokens go round a ring that is no longer than the window.
    """

    def __init__(self, shape: CacheShape, layer: LayerShape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.layer = shape, layer
        reach = layer.options.window or shape.prompt_tokens + shape.new_tokens
        self.ring, self.prompt_span = min(shape.new_tokens, reach), min(shape.prompt_tokens, reach)
        self.allocate(partial(torch.zeros, layer.key_heads, device=device, dtype=dtype))

    def allocate(self, zeros: Callable[..., Tensor]) -> None:
        """`zeros` takes the sizes that follow the heads."""
        shape, dims = self.shape, (self.layer.key_dim, self.layer.value_dim)
        self.prompt_keys, self.prompt_values = (zeros(shape.prompts, shape.prompt_tokens, dim) for dim in dims)
        self.keys, self.values = (zeros(shape.rows, self.ring, dim) for dim in dims)

    def store_prompts(self, prompts: Tensor, from_end: Tensor, key: Tensor, value: Tensor) -> None:
        for cache, new in ((self.prompt_keys, key), (self.prompt_values, value)):
            cache[:, prompts, from_end] = new.transpose(0, 1).to(cache.dtype)

    def store_rows(self, slots: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        """A token's place is its position modulo `ring`."""
        for cache, new in ((self.keys, key), (self.values, value)):
            cache[:, slots, places] = new.transpose(0, 1).to(cache.dtype)

    def read_prompts(self, prompts: Tensor, from_end: Tensor) -> list[Tensor]:
        """The keys and the values, as they were stored: [tokens, heads, dim]."""
        return [cache[:, prompts, from_end].transpose(0, 1) for cache in (self.prompt_keys, self.prompt_values)]

    def read_rows(self, slots: Tensor, places: Tensor) -> list[Tensor]:
        return [cache[:, slots, places].transpose(0, 1) for cache in (self.keys, self.values)]

    def attend(self, batch: DecodeBatch, query: Tensor) -> Tensor:
        """Each row's attention over its prompt and its generated tokens, on [rows, heads, dim].

        The scores are in fp32: half precision would round large ones too much.
        """
        options, width, span = self.layer.options, self.prompt_span, min(batch.span, self.ring)
        grouped = query.unflatten(1, (self.layer.key_heads, -1)).transpose(0, 1)  # [key heads, rows, repeats, dim]
        grouped = grouped.to(self.keys.dtype, memory_format=torch.contiguous_format)
        prompt_scores = self._per_prompt(batch, grouped, self.prompt_keys[:, :, :width].mT)
        scores, scale = torch.cat([prompt_scores, self.own_scores(batch, grouped, span)], -1), options.scale
        if options.softcap:
            scores, scale = scores.mul_(scale / options.softcap).tanh_(), options.softcap
        bias = batch.once(("bias", options.window), lambda: self._bias(batch, span))
        weights = torch.add(bias, scores, alpha=scale, out=scores).softmax(-1).to(self.values.dtype)
        output = self.own_sums(batch, weights[..., width:])
        output += self._per_prompt(batch, weights[..., :width], self.prompt_values[:, :, :width])
        return output.transpose(0, 1).to(query.dtype, memory_format=torch.contiguous_format).flatten(1, 2)

    def own_scores(self, batch: DecodeBatch, query: Tensor, span: int) -> Tensor:
        return self._per_slot(batch, query, self.keys[:, :, :span].mT)

    def own_sums(self, batch: DecodeBatch, weights: Tensor) -> Tensor:
        return self._per_slot(batch, weights, self.values[:, :, : weights.shape[-1]])

    def _per_slot(self, batch: DecodeBatch, left: Tensor, right: Tensor) -> Tensor:
        """Multiply [heads, rows, repeats, n] by each row's [heads, n, m]. Idle slots take part, which saves a copy."""
        if len(batch.slots) == self.shape.rows:
            return _product(left, right)
        by_slot = left.new_zeros(*right.shape[:2], *left.shape[2:]).index_copy_(1, batch.slots, left)
        return _product(by_slot, right).index_select(1, batch.slots)

    def _per_prompt(self, batch: DecodeBatch, left: Tensor, right: Tensor) -> Tensor:
        """Multiply [heads, rows, repeats, n] by each row's prompt's [heads, n, m]."""
        return batch.by_row(_product(batch.by_cell(left, 1), right), 1)

    def _bias(self, batch: DecodeBatch, span: int) -> Tensor:
        """The additive mask: minus infinity at unused places, and outside the sliding window."""
        visible = batch.visible_prompt_tokens(self.layer.options.window)
        in_prompt, in_row = (torch.arange(n, device=visible.device) for n in (self.prompt_span, span))
        hidden = torch.cat([in_prompt >= visible[:, None], in_row > batch.positions[:, None]], 1)
        return torch.where(hidden, -torch.inf, 0.0).float()[:, None]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """[heads, rows, repeats, n] times [heads, count, n, m], in fp32. The rows are split evenly over the `count`.

    Only CUDA can give an fp32 product of half-precision factors, so other devices keep their cache in fp32.
    """
    factors = left.reshape(len(right) * right.shape[1], -1, left.shape[3]), right.flatten(0, 1)
    product = torch.bmm(*factors) if right.dtype == torch.float32 else torch.bmm(*factors, out_dtype=torch.float32)
    return product.view(*left.shape[:3], -1)
