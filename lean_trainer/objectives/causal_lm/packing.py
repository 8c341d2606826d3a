"""Packs rows end to end with no padding, and runs a transformers model on a pack.

A prefix that a row shares with the one before it is stored once.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lean_trainer.kernels.attention import Options, Segments, soft_capped_attention
from lean_trainer.models.structure import find_blocks

ATTENTION_NAME = "lean_trainer"  # under which transformers knows `_attention`
# Sharing a shorter prefix costs more, in gathering its keys, than it saves.
MIN_SHARED = 4
# A reused token costs only a copy of its keys and values. About this many cost as much as one computed token.
REUSED_PER_TOKEN = 16
# torch.compile specialises on sizes of 1, so smaller sizes are padded to this.
MIN_SIZE = 2
# Packs of the default size grow where that saves this share of the work, by computing shared prefixes less often.
WORTH_GROWING = 0.1
GROWN_ACTIVATION_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Pack:
    input_ids: Tensor
    position_ids: Tensor
    segments: Segments

    def to(self, device: torch.device, non_blocking: bool = False) -> "Pack":
        ids, positions = (t.to(device, non_blocking=non_blocking) for t in (self.input_ids, self.position_ids))
        return Pack(ids, positions, self.segments.to(device, non_blocking))


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    if first[:MIN_SHARED].tobytes() != second[:MIN_SHARED].tobytes():  # a quick test for the usual case
        return 0
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    length = int(differences[0]) if len(differences) else length
    return length if length >= MIN_SHARED else 0


def build_pack(rows: Sequence[np.ndarray], *, share: bool, multiple: int = 1) -> tuple[Pack, list[np.ndarray]]:
    """Return the pack, padded to a multiple of `multiple` tokens, and the indices of each row's tokens in it."""
    tokens, positions, keys = [], [], []
    places: list[np.ndarray] = []
    size = 0

    def append_row(row: np.ndarray, reused: np.ndarray) -> np.ndarray:
        nonlocal size
        own = len(row) - len(reused)
        place = np.concatenate([reused, np.arange(size, size + own)])
        if own:
            tokens.append(row[len(reused) :])
            positions.append(np.arange(len(reused), len(row)))
            keys.append(place)
        size += own
        return place

    no_prefix = np.empty(0, dtype=np.int64)
    for index, row in enumerate(rows):
        prefix = places[-1][: shared_length(rows[index - 1], row)] if share and index else no_prefix
        places.append(append_row(row, prefix))
    padding = max(-size % multiple, MIN_SIZE * multiple - size)
    append_row(np.zeros(padding, dtype=np.int64), no_prefix)

    query_lengths, key_lengths = [len(own) for own in tokens], [len(place) for place in keys]
    offsets = torch.from_numpy(np.cumsum([[0, *query_lengths], [0, *key_lengths]], axis=1, dtype=np.int32))
    ids, position_ids, key_index = (torch.from_numpy(np.concatenate(parts)) for parts in (tokens, positions, keys))
    segments = Segments(offsets, offsets, key_index, max(MIN_SIZE, *query_lengths), max(MIN_SIZE, *key_lengths))
    return Pack(ids, position_ids, segments), places


def grown_pack_tokens(model: Any) -> int:
    """How far a pack may grow: as many tokens as have `GROWN_ACTIVATION_BYTES` of fp32 activations, in a Llama."""
    width, layers = model.get_input_embeddings().weight.shape[1], len(find_blocks(model)) or 1
    inner = getattr(model.config.get_text_config(), "intermediate_size", None) or 4 * width  # may be a list, by layer
    return GROWN_ACTIVATION_BYTES // (4 * layers * (10 * width + 4 * int(np.max(inner))))


def plan_packs(
    rows: Sequence[np.ndarray],
    *,
    share: bool,
    max_tokens: int,
    grown_tokens: int = 0,
    max_rows: int | None = None,
    parts: int = 1,
    groups: Sequence[list[int]] | None = None,
) -> list[list[int]]:
    """Group row indices into packs of about equal cost, aiming at a multiple of `parts` packs.

    Each of `groups` stays in one pack, in its own order. A row or group that is past the limits gets a pack to itself.
    Each pack computes its rows' shared prefix again. If larger packs save much of that, they hold up to `grown_tokens`.
    """
    if not rows:
        return []
    order = list(groups or ([index] for index in range(len(rows))))
    if share:  # sorting brings rows with a common prefix together
        order.sort(key=lambda group: rows[group[0]].tobytes())

    def cost_after(previous: int, index: int) -> int:
        reused = shared_length(rows[previous], rows[index]) if share else 0
        return len(rows[index]) - reused + reused // REUSED_PER_TOKEN

    # A group's first row costs less if it follows the previous group in a pack. Its other rows always cost the same.
    rests = [sum(starmap(cost_after, pairwise(group))) for group in order]
    firsts = [0, *(cost_after(before[-1], group[0]) for before, group in pairwise(order))]

    def fill(limit: int) -> list[list[int]]:
        packs: list[list[int]] = []
        used = 0
        for group, first, rest in zip(order, firsts, rests, strict=True):
            if packs and used + first + rest <= limit and len(packs[-1]) + len(group) <= (max_rows or len(rows)):
                packs[-1] += group
                used += first + rest
            else:
                packs.append(list(group))
                used = len(rows[group[0]]) + rest
        return packs

    def fill_evenly(limit: int) -> list[list[int]]:
        """Binary search for the smallest limit that needs no more packs. That evens them out, and saves memory."""
        count = math.ceil(len(packs := fill(limit)) / parts) * parts
        if count == 1:
            return packs
        return fill(bisect_left(range(int(limit)), True, key=lambda smaller: len(fill(smaller)) <= count))

    def cost(packs: list[list[int]]) -> int:
        return sum(len(rows[pack[0]]) + sum(starmap(cost_after, pairwise(pack))) for pack in packs)

    packs = fill_evenly(max_tokens)
    if share and len(packs) > 1 and grown_tokens > max_tokens:
        grown = fill_evenly(grown_tokens)
        return grown if cost(grown) <= (1 - WORTH_GROWING) * cost(packs) else packs
    return packs


def run_backbone(backbone: nn.Module, input_ids: Tensor, position_ids: Tensor, attend: Any) -> Tensor:
    """Hidden states of a pack. Each layer calls `attend(query, key, value, options)` on [tokens, heads, dim]."""
    return backbone_outputs(backbone, input_ids, position_ids, attend)[0][0]


def backbone_outputs(backbone: nn.Module, input_ids: Tensor, position_ids: Tensor, attend: Any) -> Any:
    # transformers passes a 4-D mask through unchanged. With None it would build a dense one, and sync with the host.
    no_mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=input_ids.device)
    inputs = {"input_ids": input_ids[None], "position_ids": position_ids[None], "attention_mask": no_mask}
    return backbone(**inputs, use_cache=False, lean_attend=attend)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """For a pack, the `attend` that `backbone_outputs` passed along. For other inputs, SDPA."""
    attend = kwargs.pop("lean_attend", None)
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, kwargs.get("dropout", 0.0), kwargs.get("sliding_window"), kwargs.get("softcap"))
    if attend is not None:
        for name in ("s_aux", "position_bias"):
            if kwargs.get(name) is not None:
                raise NotImplementedError(f"its attention takes '{name}'")
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        output = attend(*(t[0].transpose(0, 1).to(value.dtype) for t in (query, key, value)), options)
        return output.contiguous()[None], None
    if options.softcap is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    if attention_mask is None and query.shape[2] > 1:  # transformers omits a plain causal mask
        attention_mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    return soft_capped_attention(query, key, value, attention_mask, options).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, AttentionMaskInterface()["sdpa"])
