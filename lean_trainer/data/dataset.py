"""Taking rows out of a dataset, naming them in errors, and hashing them.

Arrow gives each object in a column every key that any of them has, with None for those that it lacked. A chat template
would print those nulls, so they are dropped here, as a row leaves its dataset. Other code gets its rows from
`iter_rows`, `rows_at`, `map_stream` or the Loader, and never sees them.
"""

import dataclasses
import hashlib
import itertools
import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lean_trainer.data.rows import TEMPLATE_COLUMNS, fold
from lean_trainer.errors import UsageError

Row = dict[str, Any]
ORIGIN = "_origin"  # a column such as "Row 46 of train.jsonl", which stays true when rows are mixed or left out
NOTE = "This happened while reading "


class SourcedRow(dict[str, Any]):
    """A row whose origin column has become an attribute, so that no model or reward function is given it."""

    origin = ""


def iter_rows(data: Iterable[Any]) -> Iterator[Any]:
    return map(row_cleaner(data), data)


def rows_at(data: Any, numbers: Sequence[int]) -> list[Any]:
    in_one_call = is_arrow(data) and len(numbers) > 1  # much faster than row by row
    rows = data.__getitems__(list(numbers)) if in_one_call else [data[number] for number in numbers]
    return list(map(row_cleaner(data), rows))


def row_at(data: Any, number: int) -> Any:
    return rows_at(data, [number])[0]


def map_stream(rows: Any, convert: Callable[[Row, int], Row]) -> Any:
    """An IterableDataset of `convert(row, number)` for each row of another, which still reshuffles each epoch."""
    clean = row_cleaner(rows)
    # `map` merges its result into the row, so the result travels in one column while the others are dropped.
    boxed = rows.map(lambda row, number: {"__row__": convert(clean(row), number)}, with_indices=True)
    return boxed.select_columns("__row__").map(lambda box: box["__row__"], remove_columns="__row__")


def row_cleaner(data: Any) -> Callable[[Any], Any]:
    """The function that makes a row of `data` fit to hand on."""
    return partial(cleaned, padded=padded_columns(data))


def cleaned(row: Any, padded: Collection[str]) -> Any:
    """The row without its origin column, and without nulls in those `padded` columns that a template reads."""
    if not isinstance(row, dict):
        return row
    if shown := [name for name in row if fold(name) in padded and fold(name) in TEMPLATE_COLUMNS] if padded else []:
        row = row | {name: _without_nulls(row[name]) for name in shown}
    if ORIGIN in row:
        row = SourcedRow(row)
        row.origin = row.pop(ORIGIN)
    return row


def padded_columns(data: Any) -> frozenset[str]:
    """The columns in which Arrow may have put nulls, in lower case."""
    datasets = sys.modules.get("datasets")  # importing it is slow, and a Dataset can't exist unless it is imported
    if datasets is None or not isinstance(data, datasets.Dataset | datasets.IterableDataset | datasets.Features):
        return frozenset()
    features = data if isinstance(data, datasets.Features) else data.features
    if features is None:  # a stream of unknown types has come through Arrow, unless a generator makes it
        return frozenset() if data.info.builder_name == "generator" else TEMPLATE_COLUMNS
    exact = datasets.Json | datasets.Value  # these, and lists of them, stay as they were written
    items = {name: getattr(kind, "feature", kind) for name, kind in features.items()}
    return frozenset(fold(name) for name, kind in items.items() if not isinstance(kind, exact))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def row_name(row: Any, number: int, title: str) -> str:
    """How a message names a row: by its place in the user's file if that is known, or else as `number` of `title`."""
    return row.origin if isinstance(row, SourcedRow) else f"Row {number} of {title}"


def short_row_name(row: Any, number: int) -> str:
    """The same inside a sentence: "row 46 of train.jsonl", or "row 46"."""
    return f"row {row.origin.removeprefix('Row ') if isinstance(row, SourcedRow) else number}"


def numbered(rows: Iterable[Any], title: str) -> Iterator[tuple[int, Any]]:
    """Like `enumerate`, but an exception from the rows says which one was being read."""
    iterator, end = iter(rows), object()
    for number in itertools.count():
        with reading(number, title):
            row = next(iterator, end)
        if row is end:
            return
        yield number, row


@contextmanager
def reading(number: int, title: str) -> Iterator[None]:
    """Add the row's number to an exception, which keeps its type and traceback. The innermost reader's note stays."""
    try:
        yield
    except Exception as error:
        if not any(note.startswith(NOTE) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{NOTE}row {number} of {title}.")
        raise


def is_arrow(data: Any) -> bool:
    datasets = sys.modules.get("datasets")  # importing it is slow, and a Dataset can't exist unless it is imported
    return datasets is not None and isinstance(data, datasets.Dataset)


def hash_contents(rows: Any) -> str:
    """A hash of all that `iter_rows` gives, after any format or transform that is set on a Dataset."""
    is_plain = is_arrow(rows) and rows.format["type"] is None
    return hash_rows([sorted(padded_columns(rows)), hash_arrow(rows) if is_plain else hash_rows(rows)])


def hash_rows(rows: Iterable[Any]) -> str:
    """The same in any process and in every release, since checkpoints store it."""
    digest = hashlib.sha256()
    encoder = json.JSONEncoder(default=_describe, skipkeys=True)
    for number, row in enumerate(rows):
        ordered = sorted(row.items(), key=lambda item: str(item[0])) if isinstance(row, Mapping) else row
        try:
            digest.update(encoder.encode(ordered).encode() + b"\n")
        except (RecursionError, ValueError):
            raise UsageError(
                f"Row {number} can't be used: it is nested too deeply, or has an integer of thousands of digits."
            ) from None
    return digest.hexdigest()[:32]


def hash_arrow(dataset: Any) -> str:
    """`datasets`' own fingerprint depends on paths and modification times, so hash the columns' bytes."""
    if ORIGIN in dataset.column_names:  # a file may be renamed between runs
        dataset = dataset.remove_columns(ORIGIN)
    digest = hashlib.sha256(repr(dataset.column_names).encode())
    for table in dataset.with_format("arrow").iter(batch_size=1000):
        # `take` copies into fresh buffers, whose bytes don't depend on how the file was chunked.
        for batch in table.combine_chunks().take(np.arange(len(table))).to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()[:32]


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        return [value.shape, _describe(flat.view(torch.uint8).numpy().tobytes())]
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):  # NumPy's values, and images
        array = np.asarray(value)
        return array.tolist() if array.dtype == object else [array.shape, _describe(array.tobytes())]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return type(value).__name__  # not its repr, which may hold a memory address
