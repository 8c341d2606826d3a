"""Text files as rows. `datasets`' own parsers guess types, and so turn `00000`, `NA` and dates into other values."""

import bz2
import csv
import gzip
import itertools
import json
import lzma
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from lean_trainer.data.dataset import Row
from lean_trainer.data.rows import MAX_DEPTH, MAX_ROW_CHARACTERS, SHAPE_COLUMNS, broken_unicode
from lean_trainer.errors import UsageError, printable

TEXT_SUFFIXES = (".txt", ".md")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *TEXT_SUFFIXES)
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
CONTINUES = "continues"  # the column that is true where the next row goes on with the same text
MAX_TITLE_LINES = 20
MAX_HEADER_CHARACTERS = 100_000  # the search for a header stops at a longer line
CHUNK_CHARACTERS = 1 << 20
TOO_LARGE = f"it has more than {MAX_ROW_CHARACTERS:,} characters. Split it into several rows"
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # concatenated files have byte-order marks inside
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class _RefusedRow(Exception):
    """The row being read is past a limit. The arguments are its line and the reason."""


def format_of(path: str | Path) -> str:
    """The suffix that names a file's format, which in a compressed text file is the one before the last."""
    path = Path(str(path).lower())
    inner = Path(path.stem).suffix
    return inner if path.suffix in DECOMPRESSORS and inner in SUFFIXES else path.suffix


def parse_file(path: Path, *, columns: Collection[str], piece_bytes: int | None) -> Iterator[Row]:
    """`columns` are names that the caller expects, which help to find a table's header below a title.

    Plain text comes in pieces of at most `piece_bytes`, or line by line if that is None.
    """
    suffix, open_file, count = format_of(path), DECOMPRESSORS.get(path.suffix.lower(), open), 0
    try:
        with open_file(path, "rt", encoding="utf-8-sig", newline=None if suffix in TEXT_SUFFIXES else "") as file:
            if suffix in TEXT_SUFFIXES:
                rows = _text_pieces(file, piece_bytes) if piece_bytes else _text_lines(file)
            elif suffix in (".csv", ".tsv"):
                rows = _table_rows(_records(file, suffix, SHAPE_COLUMNS | {name.lower() for name in columns}))
            else:
                rows = _json_rows(file)
            for row in rows:
                yield row
                count += 1
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(printable(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.")) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8').") from None
    except _RefusedRow as error:
        line, reason = error.args
        raise UsageError(f"Row {count} of {path} (line {line}) can't be read: {reason}.") from None
    except UsageError as error:
        raise UsageError(printable(f"{path}, {error}")) from None


def _json_rows(file: TextIO) -> Iterator[Row]:
    """Objects one after another or inside an array, without holding the whole file."""
    decoder = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
    text, at, lines_dropped, in_array = "", 0, 0, False

    def line(position: int) -> int:
        return lines_dropped + text.count("\n", 0, position) + 1

    while True:
        at = BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            row, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            held = len(text) - at
            if maybe_cut and held > MAX_ROW_CHARACTERS:
                raise _RefusedRow(line(at), TOO_LARGE) from None
            # Each try parses the row from its start, so double the buffer to keep the total work linear.
            if maybe_cut and (more := file.read(max(CHUNK_CHARACTERS, min(held, MAX_ROW_CHARACTERS - held)))):
                text, at, lines_dropped = text[at:] + more, 0, line(at) - 1
                continue
            if held:
                near = text[max(at, error.pos - 20) : error.pos + 20]
                raise UsageError(f"line {line(error.pos)}: not valid JSON ({error.msg}) near {near!r}.") from None
            if in_array:
                raise UsageError(f"line {line(at)}: the file ends before its array is closed.") from None
            return
        except RecursionError:
            raise _RefusedRow(line(at), TOO_DEEP) from None
        except ValueError:  # Python's limit on the length of an integer
            reason = f"it has an integer of more than {sys.get_int_max_str_digits():,} digits. Put that in quotes"
            raise _RefusedRow(line(at), reason) from None
        if problem := _json_problem(row, text[at:end]):
            raise _RefusedRow(line(at), problem)
        if not isinstance(row, dict):
            example = '{"text": "..."}'
            raise UsageError(f"line {line(at)}: a row must be an object such as {example}, not {json.dumps(row):.40}.")
        yield row
        at = end


def _json_problem(row: Any, source: str) -> str | None:
    """Why a parsed row is refused, or None. Cheap tests on its text skip the slow checks for most rows."""
    if len(source) > MAX_ROW_CHARACTERS:
        return TOO_LARGE
    if source.count("[") + source.count("{") > MAX_DEPTH and _depth(row) > MAX_DEPTH:
        return TOO_DEEP
    if SURROGATE_ESCAPE.search(source) and (near := broken_unicode(json.dumps(row, ensure_ascii=False))):
        return f"it holds half of a Unicode character, at the end of {near}"
    return None


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
    return depth


def _table_rows(records: Iterator[tuple[int, list[str]]]) -> Iterator[Row]:
    line, header = next(records, (0, []))
    header = [name.strip() for name in header]
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise UsageError(f"line {line}: the header repeats a column's name: {', '.join(named):.200}.")
    for line, cells in records:
        # A first column with no name is the index that pandas and R write.
        unnamed = any(cell.strip() and not name for name, cell in zip(header[1:], cells[1:], strict=False))
        if unnamed or len(cells) < len(header) or any(cells[len(header) :]):
            raise UsageError(
                f"line {line}: {len(cells)} cells, but the header names {len(named)} ({', '.join(named):.200}). "
                "The first line must name every column, and a cell that holds the separator needs quotes."
            )
        if [cell.strip("\ufeff ") for cell in cells] != header:  # concatenated files repeat their header
            yield {name: cell.replace("\r\n", "\n") for name, cell in zip(header, cells, strict=False) if name}


def _records(file: TextIO, suffix: str, known: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """The header and the later records that aren't blank, each with the line that it starts on."""
    csv.field_size_limit(2**31 - 1)
    # Spreadsheets choose the separator by locale. If the header has only one column, the file's name decides.
    separators = "\t,;|" if suffix == ".tsv" else ",;\t|"
    lines = _lines(file)
    head: list[tuple[int, str]] = []
    for number, text in itertools.dropwhile(lambda line: not line[1].strip(), lines):
        head.append((number, text))
        if len(head) > MAX_TITLE_LINES or len(text) > MAX_HEADER_CHARACTERS:
            break
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0][1])):
        separators, head = declared[1], head[1:]
    head = head[_header_index([text for _, text in head], separators, known) :]
    if not head:
        return
    start, size = head[0][0], 0

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        for _, text in itertools.chain(head, lines):
            size += len(text)
            if size > MAX_ROW_CHARACTERS:
                raise _RefusedRow(start, f"{TOO_LARGE}, or look for a quote that is never closed")
            yield text

    reader = csv.reader(bounded_lines(), strict=True, **_dialect(head[0][1], separators))
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start, size = head[0][0] + reader.line_num, 0
    except csv.Error as error:
        raise UsageError(f'line {start}: broken quoting ({error}). Inside a quoted cell, write " as "".') from None


def _dialect(header: str, separators: str) -> dict[str, Any]:
    separator = max(separators, key=header.count)
    # Unless the header has a space after its separator, a cell's leading space is part of its text.
    return {"delimiter": separator, "skipinitialspace": f"{separator} " in header}


def _header_index(lines: list[str], separators: str, known: Collection[str]) -> int:
    """The index of the first line that names a known column, if the lines above it look like a title. Otherwise 0."""
    titles: list[list[str]] = []
    for index, line in enumerate(lines):
        cells = next(csv.reader([line[:MAX_HEADER_CHARACTERS]], **_dialect(line, separators)), [])
        names = [cell.strip().lower() for cell in cells if cell.strip()]
        if matches := sum(name in known for name in names):
            # A row of data may hold a word such as "question" too, so one match isn't enough.
            widest = max(map(len, titles), default=0)
            is_below_narrow_lines = widest < len(names) and (widest <= 1 or matches > 1)
            is_below_prose = matches == len(names) and any(" " in cell for title in titles[:1] for cell in title)
            return index if is_below_narrow_lines or is_below_prose else 0
        titles.append(names)
    return 0


def _text_pieces(file: TextIO, size: int) -> Iterator[Row]:
    """One document, whose pieces join to the whole text. Sizes are in bytes, since no token is shorter than one."""
    rest = file.read(size + 1).encode()
    while len(rest) > size:
        last_word = len(rest.rstrip()) - 1  # cut before it, so that the last piece isn't blank
        end = _best_cut(rest, min(size, max(last_word, size // 2)))
        yield {"text": rest[:end].decode(), CONTINUES: True}
        rest = rest[end:]
        if len(rest) <= size:
            rest += file.read(size + 1).encode()
    if rest.strip():
        yield {"text": rest.decode()}


def _best_cut(text: bytes, limit: int) -> int:
    """Where to cut, at `limit` or not far before it: after a paragraph, after a line, or before a word or character."""
    for separator, kept in ((b"\n\n", 2), (b"\n", 1), (b" ", 0)):
        if (at := text.rfind(separator, limit // 2, limit)) > 0:
            return at + kept
    return len(text[:limit].decode(errors="ignore").encode())


def _text_lines(file: TextIO) -> Iterator[Row]:
    for number, line in _lines(file):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _RefusedRow(number, TOO_LARGE)
        if line.strip():
            yield {"text": line.rstrip("\n")}


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Numbered lines. One that is over the limit comes in pieces, so that it can be refused without holding it all."""
    return enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1)
