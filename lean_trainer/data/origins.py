"""Which row of which file a row is, so that an error can name it after rows were held out or mixed."""

from collections.abc import Mapping
from typing import Any

from lean_trainer.data.files.rows import SourcedRow as SourcedRow  # MOVED
from lean_trainer.data.files.rows import row_name as row_name  # MOVED
from lean_trainer.data.files.rows import short_row_name as short_row_name  # MOVED


def with_origin(row: Mapping[str, Any], origin: str) -> SourcedRow:
    sourced = SourcedRow(row)
    sourced.origin = origin
    return sourced


def sourced(data: Any, number: int, row: Any) -> Any:
    """`row`, which is `data[number]`, with its origin if the data has `row_origins`."""
    origins = getattr(data, "row_origins", None)
    # A filtered copy of a Dataset keeps the attribute, which then describes other rows.
    if origins is None or len(origins) != len(data):
        return row
    return with_origin(row, origins[number])
