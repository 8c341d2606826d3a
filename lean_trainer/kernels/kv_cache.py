"""One layer's key-value cache for decoding. A prompt is stored once, and shared by its completions."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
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
    row_prompt_lengths: Tensor  # [rows]
    span: int  # how many of each row's cached tokens to read: more than any position
    in_order: bool = False  # row i is in cell i, and no cell is empty
    derived: dict[Hashable, Any] = field(default_factory=dict)

    def by_cell(self, by_row: Tensor, dim: int) -> Tensor:
        return by_row if self.in_order else by_row.index_select(dim, self.row_of_cell)

    def by_row(self, by_cell: Tensor, dim: int) -> Tensor:
        return by_cell if self.in_order else by_cell.index_select(dim, self.cell_of_row)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute a value in the step's first layer, and reuse it in the others."""
        if key not in self.derived:
            self.derived[key] = compute()
        return self.derived[key]


class LayerCache:
    """Its tensors are indexed [heads, prompts or rows, tokens, dim], and are only ever written in place."""

    def __init__(self, shape: CacheShape, layer: LayerShape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.layer = shape, layer

        def zeros(count: int, tokens: int, dim: int) -> Tensor:
            # In memory the heads come after the tokens, as flash attention reads them.
            return torch.zeros(count, tokens, layer.key_heads, dim, device=device, dtype=dtype).permute(2, 0, 1, 3)

        self.prompt_keys = zeros(shape.prompts, shape.prompt_tokens, layer.key_dim)
        self.prompt_values = zeros(shape.prompts, shape.prompt_tokens, layer.value_dim)
        self.keys = zeros(shape.rows, shape.new_tokens, layer.key_dim)
        self.values = zeros(shape.rows, shape.new_tokens, layer.value_dim)

    def store_prompts(self, prompts: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        for cache, new in ((self.prompt_keys, key), (self.prompt_values, value)):
            cache[:, prompts, positions] = new.transpose(0, 1).to(cache.dtype)

    def store_rows(self, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        for cache, new in ((self.keys, key), (self.values, value)):
            cache[:, slots, positions] = new.transpose(0, 1).to(cache.dtype)

    def read_prompts(self, prompts: Tensor, positions: Tensor) -> list[Tensor]:
        """The keys and the values, as they were stored: [tokens, heads, dim]."""
        return [cache[:, prompts, positions].transpose(0, 1) for cache in (self.prompt_keys, self.prompt_values)]

    def read_rows(self, slots: Tensor, positions: Tensor) -> list[Tensor]:
        return [cache[:, slots, positions].transpose(0, 1) for cache in (self.keys, self.values)]

    def attend(self, batch: DecodeBatch, query: Tensor) -> Tensor:
        """Each row's attention over its prompt and its generated tokens, on [rows, heads, dim].

        It computes in fp32: half precision would round large scores too much.
        """
        options, width = self.layer.options, self.shape.prompt_tokens
        grouped = query.unflatten(1, (self.layer.key_heads, -1)).transpose(0, 1)  # [key heads, rows, repeats, dim]
        grouped = grouped.to(torch.float32, memory_format=torch.contiguous_format)
        scores = torch.cat([self._per_prompt(batch, grouped, self.prompt_keys.mT), self.own_scores(batch, grouped)], -1)
        scale = options.scale
        if options.softcap:
            scores, scale = torch.tanh(scores * (scale / options.softcap)), options.softcap
        bias = batch.once(("bias", options.window), lambda: self._bias(batch))
        weights = torch.add(bias, scores, alpha=scale, out=scores).softmax(-1)
        output = self.own_sums(batch, weights[..., width:])
        output += self._per_prompt(batch, weights[..., :width], self.prompt_values)
        return output.transpose(0, 1).to(query.dtype, memory_format=torch.contiguous_format).flatten(1, 2)

    def own_scores(self, batch: DecodeBatch, query: Tensor) -> Tensor:
        return query @ self.keys[:, batch.slots, : batch.span].float().mT

    def own_sums(self, batch: DecodeBatch, weights: Tensor) -> Tensor:
        return weights @ self.values[:, batch.slots, : batch.span].float()

    def _per_prompt(self, batch: DecodeBatch, left: Tensor, right: Tensor) -> Tensor:
        """Multiply [heads, rows, repeats, n] by each row's prompt's [heads, n, m]."""
        heads, _, repeats, inner = left.shape
        stacked = batch.by_cell(left, 1).reshape(heads * self.shape.prompts, -1, inner)
        product = torch.bmm(stacked, right.float().flatten(0, 1))
        return batch.by_row(product.view(heads, len(batch.row_of_cell), repeats, -1), 1)

    def _bias(self, batch: DecodeBatch) -> Tensor:
        """The additive mask: minus infinity at unused cache positions, and outside the sliding window."""
        positions, lengths = batch.positions[:, None], batch.row_prompt_lengths[:, None]
        in_prompt, in_row = (torch.arange(n, device=positions.device) for n in (self.shape.prompt_tokens, batch.span))
        hidden = torch.cat([in_prompt >= lengths, in_row > positions], 1)
        if window := self.layer.options.window:
            hidden |= torch.cat([lengths + positions - in_prompt, positions - in_row], 1) >= window
        return torch.where(hidden, -torch.inf, 0.0).float()[:, None]
