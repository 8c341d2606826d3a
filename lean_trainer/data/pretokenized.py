"""Rows that already have `input_ids`, brought to the columns that tokenised text has."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lean_trainer.data.chat.messages import parse_json
from lean_trainer.data.files.rows import iter_rows
from lean_trainer.data.rows import MAX_ROW_CHARACTERS, SIDES, BadRow, Row, fold
from lean_trainer.errors import UsageError
from lean_trainer.models.outputs import IGNORE
from lean_trainer.objectives.rows import MASKS, PER_TOKEN, document_starts, without_padding

Columns = dict[str, np.ndarray]
UNLABELLED = ("input_ids", "attention_mask")


def read_tokens(row: Row, vocabulary: int) -> dict[str, list[int]]:
    """A decoder's `input_ids` without padding, `labels` with the masks applied, and `position_ids`."""
    return _labelled(_pop(row, *PER_TOKEN, "seq_lengths"), vocabulary)


def read_pair_tokens(row: Row, vocabulary: int) -> tuple[list[int], list[int]]:
    """An encoder-decoder's `input_ids` and `labels`, without padding."""
    if (labels := _pop(row, "labels").get("labels")) is None:
        raise UsageError("It has `input_ids` and no `labels`. An encoder-decoder needs the target's tokens too.")
    if not len(targets := np.flatnonzero(labels != IGNORE)):
        raise BadRow("`labels` has no target")
    _require_known(labels[targets], vocabulary)
    return _labelled(_pop(row, *UNLABELLED), vocabulary)["input_ids"], labels[: targets[-1] + 1].tolist()


def read_preference_tokens(row: Row, vocabulary: int) -> list[tuple[list[int], list[int]]]:
    """Each side's ids and labels. A side with no labels or mask is the reply to `prompt_input_ids`."""
    prompt, sides = _pop(row, *UNLABELLED, prefix="prompt_"), []
    for side in SIDES:
        given = _pop(row, *UNLABELLED, "labels", *MASKS, prefix=f"{side}_")
        if "input_ids" not in given:
            raise BadRow(f"the {side} side is missing")
        if given.keys().isdisjoint(("labels", *MASKS)):
            if "input_ids" not in prompt:
                raise UsageError(f"It needs `{side}_labels` or `prompt_input_ids`, to tell the reply from the prompt.")
            start, reply = without_padding(prompt)["input_ids"], without_padding(given)["input_ids"]
            given = {"input_ids": np.append(start, reply), "labels": np.append(np.full_like(start, IGNORE), reply)}
        columns = _labelled(given, vocabulary)
        sides.append((columns["input_ids"], columns["labels"]))
    return sides


def _pop(row: Row, *names: str, prefix: str = "") -> Columns:
    return {name: _integers(row.pop(prefix + name), prefix + name) for name in names if row.find(prefix + name)}


def _integers(value: Any, name: str) -> np.ndarray:
    value = parse_json(value, f"`{name}`")
    if isinstance(value, list) and len(value) > MAX_ROW_CHARACTERS:
        raise UsageError(f"It has more than {MAX_ROW_CHARACTERS:,} tokens. Split or remove it.")
    with contextlib.suppress(ValueError):  # lists of uneven shapes
        array = np.asarray(value)
        if array.ndim == 1 and array.dtype.kind in "iubf" and (array % 1 == 0).all():
            return array.astype(np.int64)
    raise UsageError(f"Its `{name}` must be a flat list of integers.")


def _labelled(given: Columns, vocabulary: int) -> dict[str, list[int]]:
    columns = without_padding(given)
    ids, labels = columns["input_ids"], columns.get("labels", columns["input_ids"]).copy()
    if not len(ids):
        raise BadRow("`input_ids` is empty")
    for name in columns.keys() & MASKS:
        if columns[name] is None or not np.isin(columns[name], (0, 1)).all():
            raise UsageError(f"Its `{name}` must have a 0 or a 1 for each of its input_ids.")
        labels[columns[name] == 0] = IGNORE
    _require_known(np.concatenate([ids, labels[labels != IGNORE]]), vocabulary)
    starts = document_starts(columns)
    labels[starts] = IGNORE  # nothing predicts a document's first token
    positions = np.arange(len(ids)) - np.repeat(starts, np.diff([*starts, len(ids)]))
    return {"input_ids": ids.tolist(), "labels": labels.tolist(), "position_ids": positions.tolist()}


def _require_known(ids: np.ndarray, vocabulary: int) -> None:
    if len(unknown := ids[(ids < 0) | (ids >= vocabulary)]):
        raise UsageError(
            f"It has the token id {unknown[0]}, and the tokenizer has {vocabulary} tokens. "
            "Use the model whose tokenizer made these rows."
        )


def may_be_packed(rows: Any) -> bool:
    """Whether some row may hold several documents, so that the result needs a `position_ids` column."""
    names = getattr(rows, "column_names", None)
    if names is not None and "input_ids" not in map(fold, names):
        return False
    return any(_may_be_packed(Row(values)) for values in iter_rows(rows) if isinstance(values, Mapping))


def _may_be_packed(row: Row) -> bool:
    if not row.find("input_ids"):
        return False
    try:
        numbers_documents = any((mask > 1).any() for mask in _pop(row, "attention_mask").values())
    except UsageError:  # it is raised again, with the row's number, when the row is read
        return False
    return numbers_documents or bool(row.find("position_ids", "seq_lengths"))
