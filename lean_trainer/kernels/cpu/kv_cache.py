"""The decoding cache on a CPU, where `embedding_bag` does many vector-matrix products twice as fast as `bmm`."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from lean_trainer.kernels.kv_cache import CacheShape, DecodeBatch, LayerCache, LayerShape

BLOCK = 64  # keys are stored in blocks of this many tokens, so that a step reads only the blocks in use


def block_size(new_tokens: int) -> int:
    return min(BLOCK, new_tokens)


class CpuLayerCache(LayerCache):
    """In fp32, with the heads first and the keys transposed, which is the order they are read in."""

    def __init__(self, shape: CacheShape, layer: LayerShape) -> None:
        self.shape, self.layer = shape, layer
        heads, dtype = layer.key_heads, torch.float32
        self.prompt_keys = torch.zeros(heads, shape.prompts, layer.key_dim, shape.prompt_tokens, dtype=dtype).mT
        self.prompt_values = torch.zeros(heads, shape.prompts, shape.prompt_tokens, layer.value_dim, dtype=dtype)
        self.block = block_size(shape.new_tokens)
        blocks = math.ceil(shape.new_tokens / self.block)
        self.keys = torch.zeros(heads, shape.rows, blocks, layer.key_dim, self.block, dtype=dtype)
        self.values = torch.zeros(heads, shape.rows, shape.new_tokens, layer.value_dim, dtype=dtype)

    def store_rows(self, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[:, slots, positions // self.block, :, positions % self.block] = key.float()
        self.values[:, slots, positions] = value.transpose(0, 1).float()

    def read_rows(self, slots: Tensor, positions: Tensor) -> list[Tensor]:
        keys = self.keys[:, slots, positions // self.block, :, positions % self.block]
        return [keys, self.values[:, slots, positions].transpose(0, 1)]

    def own_scores(self, batch: DecodeBatch, query: Tensor) -> Tensor:
        blocks = math.ceil(batch.span / self.block)
        weights = query[:, :, :, None].expand(-1, -1, -1, blocks, -1)
        return _weighted_sums(batch, self.keys.flatten(2, 3), weights).flatten(3)[..., : batch.span]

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
