"""Text files as rows. `datasets`' own parsers guess types, and so turn `00000`, `NA` and dates into other values."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from lean_trainer.errors import UsageError

Row = dict[str, Any]
CHUNK_CHARACTERS = 1 << 20
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # files joined end to end have byte-order marks inside


def parse_file(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            yield from PARSERS[path.suffix.lower()](file)
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8').") from None
        except UsageError as error:
            raise UsageError(f"{path}, {error}") from None


def _json_rows(file: TextIO) -> Iterator[Row]:
    """Objects one after another or inside an array, without holding the whole file."""
    decoder = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
    text, at, lines_dropped, in_array = "", 0, 0, False

    def problem(position: int, what: str) -> UsageError:
        line = lines_dropped + text.count("\n", 0, position) + 1
        return UsageError(f"line {line}: {what}.")

    while True:
        at = BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            row, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if maybe_cut and (more := file.read(max(CHUNK_CHARACTERS, len(text) - at))):
                text, at, lines_dropped = text[at:] + more, 0, lines_dropped + text.count("\n", 0, at)
                continue
            if at < len(text):
                near = text[max(at, error.pos - 20) : error.pos + 20]
                raise problem(error.pos, f"not valid JSON ({error.msg}) near {near!r}") from None
            if in_array:
                raise problem(at, "the file ends before its array is closed") from None
            return
        if not isinstance(row, dict):
            raise problem(at, f'a row must be an object such as {{"text": "..."}}, not {json.dumps(row):.40}')
        yield row
        at = end


def _table_rows(file: TextIO) -> Iterator[Row]:
    records = _records(file)
    line, header = next(records, (0, []))
    header = [name.strip() for name in header]
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise UsageError(f"line {line}: the header repeats a column's name: {', '.join(named)}.")
    for line, cells in records:
        # A first column with no name is the index that pandas and R write.
        unnamed = any(cell.strip() and not name for name, cell in zip(header[1:], cells[1:], strict=False))
        if unnamed or len(cells) < len(header) or any(cells[len(header) :]):
            raise UsageError(
                f"line {line}: {len(cells)} cells, but the header names {len(named)} ({', '.join(named):.200}). "
                "The first line must name every column, and a cell that holds the separator needs quotes."
            )
        if [cell.strip("\ufeff ") for cell in cells] != header:  # joined files repeat their header
            yield {name: cell.replace("\r\n", "\n") for name, cell in zip(header, cells, strict=False) if name}


def _records(file: TextIO) -> Iterator[tuple[int, list[str]]]:
    """The records that aren't blank, each with the line that it starts on."""
    start, first = next(((number, line) for number, line in enumerate(file, 1) if line.strip()), (0, ""))
    # Spreadsheets separate by locale. With one column there is nothing to see, and the file's name decides.
    separator = max("\t,;|" if file.name.lower().endswith(".tsv") else ",;\t|", key=first.count)
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', first):
        separator, first = declared[1], "\n"
    csv.field_size_limit(2**31 - 1)
    spaced = f"{separator} " in first  # otherwise a cell's leading space is part of its text
    reader = csv.reader(itertools.chain([first], file), delimiter=separator, skipinitialspace=spaced, strict=True)
    line = start
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise UsageError(f'line {line}: broken quoting ({error}). Inside a quoted cell, write " as "".') from None


def _line_rows(file: TextIO) -> Iterator[Row]:
    return ({"text": line.rstrip("\r\n")} for line in file if line.strip())


PARSERS: dict[str, Callable[[TextIO], Iterator[Row]]] = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _table_rows,
    ".tsv": _table_rows,
    ".txt": _line_rows,
    ".md": _line_rows,
}
