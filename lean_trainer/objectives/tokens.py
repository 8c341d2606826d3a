"""What a user's loss function sees of its rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lean_trainer.errors import UsageError


class Tokens(Mapping[str, Tensor]):
    """The columns of a micro-batch's rows, each as one value per target token.

    A row's scalar is spread over its targets, and a sequence must have one value per target.
    """

    def __init__(
        self, rows: Sequence[Mapping[str, Any]], indices: Sequence[int], lengths: Sequence[int], scores: Tensor
    ) -> None:
        self._rows, self._indices, self._lengths, self._scores = rows, indices, lengths, scores
        self.num_rows = len(rows)  # in the whole call: the size of a buffer that `row_index` indexes

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows[self._indices[0]])

    def __len__(self) -> int:
        return len(self._rows[self._indices[0]])

    def __getitem__(self, column: str) -> Tensor:
        pieces = []
        for index, length in zip(self._indices, self._lengths, strict=True):
            if column not in self._rows[index]:
                raise KeyError(f"row {index} has no column '{column}', only {list(self._rows[index])}")
            value = torch.as_tensor(self._rows[index][column])
            if value.ndim and len(value) != length:
                raise UsageError(
                    f"Row {index}'s '{column}' has {len(value)} values for {length} targets. "
                    "Give one number per row, or one per target."
                )
            pieces.append(value if value.ndim else value.expand(length))
        if len({piece.device for piece in pieces}) > 1:
            pieces = [self._send(piece) for piece in pieces]
        values = self._send(torch.cat(pieces))
        return values.float() if values.is_floating_point() else values

    @cached_property
    def row_index(self) -> Tensor:
        """Each target's row, as an index into the rows of the call. A row is never cut over micro-batches."""
        return self._send(torch.tensor(self._indices).repeat_interleave(torch.tensor(self._lengths)))

    @cached_property
    def row_length(self) -> Tensor:
        """For each target, how many targets its row has."""
        lengths = torch.tensor(self._lengths)
        return self._send(lengths.repeat_interleave(lengths))

    @property
    def entropy(self) -> Tensor:
        """The entropy of the distribution at each target. It carries gradients."""
        if self._scores.shape[1] < 2:
            raise UsageError("tokens.entropy is computed only on request: pass entropy=True.")
        return self._scores[:, 1]

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._scores.device, non_blocking=self._scores.is_cuda)
