"""A tokenised row: its real tokens, targets and documents for a decoder, and its columns for a loss function."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lean_trainer.errors import UsageError
from lean_trainer.models.structure import IGNORE
from lean_trainer.objectives.base import OutputSpec

# One value for each token. 0 takes the token out of the targets.
MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "target_mask", "response_mask")
PER_TOKEN = ("input_ids", "labels", "attention_mask", "position_ids", *MASKS)
# Columns that would change the loss, and that CausalLM can't use.
OTHER_INPUTS = ("pixel_values", "pixel_values_videos", "images", "input_features", "inputs_embeds")
OTHER_TARGETS = ("shift_labels", "loss_weight", "loss_weights", "sample_weight")
KNOWN_COLUMNS = frozenset({*PER_TOKEN, "seq_lengths", *OTHER_INPUTS, *OTHER_TARGETS})


class Document(NamedTuple):
    """Tokens that attend only to each other. Most rows are one document."""

    ids: np.ndarray  # the tokens to run: those after the last needed position are left off
    sources: np.ndarray  # the positions whose logits are needed
    labels: np.ndarray  # one for each source
    length: int


def read_documents(
    row: Any, spec: OutputSpec, *, vocabulary: int, positions: int | None, whole: bool = False
) -> list[Document]:
    """With `whole`, the tokens after the last target are run too."""
    if not isinstance(row, Mapping) or "input_ids" not in row:
        found = f"the columns {list(row)}" if isinstance(row, Mapping) else f"a {type(row).__name__}"
        raise UsageError(f"a row needs `input_ids`, and this is {found}. Tokenize it, or pass `collate`.")
    if column := first_present(row, OTHER_INPUTS):
        raise UsageError(f"it has `{column}`, and CausalLM reads tokens alone. Pass objective=ModelLoss().")
    if spec.output == "loss" and (column := first_present(row, OTHER_TARGETS)):
        raise UsageError(f"cross-entropy would ignore its `{column}`. Use it in a loss function, or drop the column.")
    row = without_padding(row)
    ids, labels = row["input_ids"], _masked_labels(row, spec)
    documents = []
    for start, end in pairwise([*document_starts(row), len(ids)]):
        (targets,) = (labels[start + 1 : end] != IGNORE).nonzero()
        own, wanted = ids[start:end], labels[start + 1 : end][targets]
        used = np.concatenate([own, wanted])
        if len(bad := used[used.view(np.uint64) >= vocabulary]):  # read as unsigned, a negative id is huge
            raise UsageError(f"token id {bad[0]} is outside the model's vocabulary of {vocabulary}.")
        if positions and len(own) > positions:
            raise UsageError(f"its {len(own)} tokens are more than the model's {positions} positions.")
        if spec.at_targets:
            needed = targets[-1] + 1 if len(targets) else 0
            documents.append(Document(own if whole else own[:needed], targets, wanted, len(own)))
        else:
            documents.append(Document(own, np.arange(len(own)), own, len(own)))
    return documents


def first_present(row: Mapping[str, Any], columns: Collection[str]) -> str | None:
    """The first of the columns that holds something. Arrow fills a missing value with None or an empty list."""
    for column in columns:
        if (value := row.get(column)) is not None and not (isinstance(value, list) and not value):
            return column
    return None


def without_padding(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row's known columns. Those with one value per token become arrays, of the real tokens only."""
    known = {column: value for column, value in row.items() if column in KNOWN_COLUMNS and value is not None}
    length = len(_integers(row, "input_ids"))
    real = _integers(row, "attention_mask") != 0 if "attention_mask" in known else None
    if real is not None and len(real) != length:
        raise UsageError(f"its attention_mask has {len(real)} values for {length} input_ids. They must line up.")
    for column in known.keys() & PER_TOKEN:
        values = _array(row[column]) if column in MASKS else _integers(row, column)
        if values.shape == (length,):
            known[column] = values if real is None else values[real]
        elif column in MASKS:  # a loss function may read it, as one value for each target
            known[column] = None
        else:
            raise UsageError(f"it has {len(values)} {column} for {length} input_ids. They must line up.")
    return known


def _masked_labels(row: Mapping[str, Any], spec: OutputSpec) -> np.ndarray:
    labels = row.get("labels", row["input_ids"])
    for column in row.keys() & MASKS:
        if (mask := row[column]) is not None and np.isin(mask, (0, 1)).all():
            labels = np.where(mask, labels, IGNORE)
        elif mask is not None or spec.output == "loss":
            raise UsageError(f"its `{column}` must have a 0 or a 1 for each of its input_ids.")
    return labels


def document_starts(row: Mapping[str, Any]) -> list[int]:
    """A packed row marks its documents with `position_ids`, `seq_lengths`, or an `attention_mask` of 1s, 2s, 3s..."""
    length, starts = len(row["input_ids"]), {0}
    if "position_ids" in row:
        positions = row["position_ids"]
        if not ((positions == 0) | (positions == np.append(-1, positions[:-1])[:length] + 1)).all():
            raise UsageError("its `position_ids` must count up from 0 in each document. Fix or drop the column.")
        starts.update(np.flatnonzero(positions == 0).tolist())
    if "seq_lengths" in row:
        lengths = _integers(row, "seq_lengths")
        if lengths.sum() != length or (lengths < 1).any():
            raise UsageError(f"its `seq_lengths` must be positive, and add up to its {length} tokens.")
        starts.update(lengths.cumsum()[:-1].tolist())
    if "attention_mask" in row:
        starts.update((np.flatnonzero(np.diff(row["attention_mask"])) + 1).tolist())
    return sorted(starts)


def _array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def _integers(row: Mapping[str, Any], column: str) -> np.ndarray:
    array = _array(row[column])
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iub"):
        raise UsageError(
            f"`{column}` must be a flat list of integers, and has shape {array.shape}, type {array.dtype}."
        )
    return array.astype(np.int64, copy=False)


class Tokens(Mapping[str, Tensor]):
    """The columns of a micro-batch's rows, each as one value per target token.

    A row's scalar is spread over its targets, and a sequence must have one value per target.
    Each target also has a `row_index` and a `row_length`, and an `entropy` if the call asked for it.
    """

    def __init__(
        self, rows: Sequence[Mapping[str, Any]], indices: Sequence[int], lengths: Sequence[int], scores: Tensor
    ) -> None:
        self._rows, self._indices, self._lengths, self._scores = rows, indices, lengths, scores
        self.num_rows = len(rows)  # in the whole call: the size of a buffer that `row_index` indexes
        self._added: dict[str, Tensor] = {}

    def with_column(self, column: str, values: Tensor) -> "Tokens":
        """A copy in which `column` is `values`: one for each target, on the device."""
        tokens = copy.copy(self)
        tokens._added = self._added | {column: values}
        return tokens

    def __contains__(self, column: object) -> bool:
        return column in self._added or all(column in self._rows[index] for index in self._indices)

    def __iter__(self) -> Iterator[str]:
        return (column for column in {**self._rows[self._indices[0]], **self._added} if column in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, column: str) -> Tensor:
        if column in self._added:
            return self._added[column]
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
