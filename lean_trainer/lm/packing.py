"""Rows laid end to end with no padding. A prefix that a row shares with the one before it is laid down once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

# A shorter prefix saves less than gathering its keys costs.
MIN_SHARED = 4
# A reused token costs only a copy of its keys and values: about this many of them weigh as much as a computed one.
REUSED_PER_TOKEN = 16


@dataclass(frozen=True)
class Pack:
    """Segment i has `query_lengths[i]` tokens of its own, which attend causally to `key_lengths[i]` keys."""

    input_ids: Tensor
    position_ids: Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    offsets: Tensor  # the two lists' running sums, as kernels take them
    key_index: Tensor | None  # where the segments' keys lie, or None if nothing is shared

    def to(self, device: torch.device, non_blocking: bool = False) -> "Pack":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: t.to(device, non_blocking=non_blocking) for name, t in tensors.items()})  # type: ignore[arg-type]


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    if first[:MIN_SHARED].tobytes() != second[:MIN_SHARED].tobytes():  # the usual case, found cheaply
        return 0
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    length = int(differences[0]) if len(differences) else length
    return length if length >= MIN_SHARED else 0


def build_pack(rows: Sequence[np.ndarray], *, share: bool, multiple: int = 1) -> tuple[Pack, list[np.ndarray]]:
    """Return the pack, and for each row the places of its tokens in it. Its length is a multiple of `multiple`."""
    tokens, positions, keys = [], [], []
    places: list[np.ndarray] = []
    size = 0

    def lay_down(row: np.ndarray, reused: np.ndarray) -> np.ndarray:
        nonlocal size
        own = len(row) - len(reused)
        place = np.concatenate([reused, np.arange(size, size + own)])
        if own:
            tokens.append(row[len(reused) :])
            positions.append(np.arange(len(reused), len(row)))
            keys.append(place)
        size += own
        return place

    nothing = np.empty(0, dtype=np.int64)
    for index, row in enumerate(rows):
        places.append(lay_down(row, places[-1][: shared_length(rows[index - 1], row)] if share and index else nothing))
    lay_down(np.zeros(-size % multiple, dtype=np.int64), nothing)

    query_lengths, key_lengths = [len(own) for own in tokens], [len(place) for place in keys]
    offsets = np.cumsum([[0, *query_lengths], [0, *key_lengths]], axis=1, dtype=np.int32)
    pack = Pack(
        input_ids=torch.from_numpy(np.concatenate(tokens)),
        position_ids=torch.from_numpy(np.concatenate(positions)),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        offsets=torch.from_numpy(offsets),
        key_index=None if query_lengths == key_lengths else torch.from_numpy(np.concatenate(keys)),
    )
    return pack, places


def plan_packs(
    rows: Sequence[np.ndarray], *, share: bool, max_tokens: int, max_rows: int | None = None, parts: int = 1
) -> list[list[int]]:
    """Group row indices into packs of about equal cost, aiming at a multiple of `parts` packs.

    A row longer than `max_tokens` gets a pack to itself.
    """
    if not rows:
        return []
    # Sorting brings rows with a common prefix together.
    order = sorted(range(len(rows)), key=lambda index: rows[index].tobytes()) if share else list(range(len(rows)))
    costs = [len(rows[index]) for index in order]
    for place in range(1, len(order)) if share else ():
        reused = shared_length(rows[order[place - 1]], rows[order[place]])
        costs[place] -= reused - reused // REUSED_PER_TOKEN

    def fill(limit: int) -> list[list[int]]:
        packs: list[list[int]] = []
        used = 0
        for index, cost in zip(order, costs, strict=True):
            if packs and used + cost <= limit and len(packs[-1]) != max_rows:
                packs[-1].append(index)
                used += cost
            else:
                packs.append([index])
                used = len(rows[index])
        return packs

    count = math.ceil(len(packs := fill(max_tokens)) / parts) * parts
    if count == 1:
        return packs
    # The smallest limit that needs no more packs evens them out, and lowers the peak of memory.
    low, high = 0, max_tokens
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if len(fill(middle)) <= count else (middle, high)
    return fill(high)
