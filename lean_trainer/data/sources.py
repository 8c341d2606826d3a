"""Files, globs and Hub ids, opened as `datasets` datasets."""

import glob
import hashlib
import itertools
import os
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lean_trainer.data.columns import Pair, no_such_column, padded_after, pairs_found, read_pairs, rename
from lean_trainer.data.files.read import read_rows as read_rows  # MOVED
from lean_trainer.data.mixing import Part
from lean_trainer.data.nulls import unpadded
from lean_trainer.data.parse import PARSERS, parse_file
from lean_trainer.data.streams import map_stream
from lean_trainer.errors import UsageError, printable
from lean_trainer.private.datasets import stream_of

SUFFIXES = (*PARSERS, ".parquet")
ROWS_SEARCHED_FOR_COLUMNS = 100


def open_parts(
    sources: str | Sequence[str],
    *,
    split: str = "train",
    columns: Sequence[str] = (),
    streaming: bool = False,
    require_columns: bool = True,
) -> list[Part]:
    """A part for each file or dataset. A pair of `columns` applies to the parts that have its column."""
    pairs = read_pairs(columns)
    expected = [pair.theirs for pair in pairs]
    parts, first_rows, unused = [], [], list(pairs)
    for name, source in _expand(sources):
        rows = _open(name, split, expected, streaming)
        head = list(itertools.islice(rows, 1))
        if not any(head):
            raise UsageError(f"{printable(name)} has no rows.")
        if len(found := pairs_found(pairs, head)) < len(pairs):  # later rows may have columns that the first lacks
            found = pairs_found(pairs, list(itertools.islice(rows, ROWS_SEARCHED_FOR_COLUMNS)))
        unused = [pair for pair in unused if pair not in found]
        first_rows += head
        is_arrow_stream = streaming and Path(name).suffix.lower() not in PARSERS
        rows = _renamed_without_nulls(name, rows, found) if is_arrow_stream else rename(rows, found)
        parts.append(Part(printable(name), rows, source))
    if unused and require_columns:
        raise no_such_column(unused[0], first_rows)
    return parts


def _renamed_without_nulls(name: str, stream: Any, pairs: Sequence[Pair]) -> Any:
    """Arrow's nulls go now, since a stream's types are lost by the time it is tokenised."""
    from lean_trainer.data.parquet import parquet_features

    padded = padded_after(pairs, (parquet_features(Path(name)) if os.path.isfile(name) else stream.features) or {})
    return map_stream(rename(stream, pairs), lambda row, _: unpadded(row, padded))


def _expand(sources: str | Sequence[str]) -> list[tuple[str, int]]:
    """Each file or dataset, with the index of the source that names it."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not sources:
        raise UsageError("No source of data is named.")
    found: dict[str, tuple[str, int]] = {}
    for index, source in enumerate(map(os.path.expanduser, sources)):
        names = [source]
        # A Hub id may have brackets too, as in name::train[:100].
        is_glob = "*" in source or "?" in source or ("[" in source and Path(source).suffix.lower() in SUFFIXES)
        if is_glob and not os.path.exists(source):
            names = sorted(filter(os.path.isfile, glob.glob(source, recursive=True)))
            if not names:
                raise UsageError(f"No file matches {source}.")
        for name in names:
            if (real := os.path.realpath(name)) in found:
                raise UsageError(f"{printable(name)} is named twice. To see more of its rows, use --data-weights.")
            found[real] = name, index
    return list(found.values())


def _open(name: str, split: str, expected: Collection[str], streaming: bool) -> Any:
    path = Path(name)
    if os.path.isfile(name):
        return _open_file(path, expected, streaming)
    if path.suffix.lower() in SUFFIXES and not os.path.isdir(name):
        raise UsageError(f"There is no file {name}.")
    return _open_dataset(name, split, streaming)


def _open_file(path: Path, expected: Collection[str], streaming: bool) -> Any:
    from lean_trainer.data.cache import cached_rows, cached_tables
    from lean_trainer.data.parquet import parquet_rows, parquet_tables

    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(printable(f"Can't tell the format of {path}. Save it as one of {', '.join(SUFFIXES)}."))
    if not os.access(path, os.R_OK):
        raise UsageError(printable(f"No permission to read {path}."))
    read = parquet_rows if suffix == ".parquet" else partial(parse_file, columns=expected)
    if next(read(path), None) is None:
        raise UsageError(printable(f"{path} has no rows."))
    if streaming:
        return stream_of(partial(read, path.absolute()))
    with path.open("rb") as file:
        key = ["file", suffix, expected, hashlib.file_digest(file, "sha256").hexdigest()]
    if suffix == ".parquet":
        return cached_tables(key, partial(parquet_tables, path))[0]
    return cached_rows(key, partial(read, path), title=printable(str(path)))[0]


def _open_dataset(source: str, split: str, streaming: bool) -> Any:
    import datasets

    from lean_trainer.data.cache import use_exact_json

    name, _, rest = source.partition(":")
    config, _, named_split = rest.partition(":")
    try:
        if not config and len(configs := datasets.get_dataset_config_names(name)) > 1:
            # `datasets` picks a declared default by itself, and lists the configs when there is none.
            config = "main" if "main" in configs else ""
        rows = datasets.load_dataset(name, config or None, split=named_split or split, streaming=streaming)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error.__cause__ or error).split("Example of usage")[0].split())
        raise UsageError(
            f"{source} is not a file, and can't be opened as a dataset (name, name:config or name:config:split): "
            f"{printable(cause):.500}"
        ) from None
    use_exact_json(rows.info.features)
    return rows
