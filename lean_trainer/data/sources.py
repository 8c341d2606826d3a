"""A file's name or a hub id, opened as a `datasets` dataset."""

import glob
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lean_trainer.data.parse import PARSERS, parse_file
from lean_trainer.errors import UsageError

SUFFIXES = (*PARSERS, ".parquet")


def read_rows(source: str, *, split: str = "train", columns: Sequence[str] = (), streaming: bool = False) -> Any:
    """Open a local file, or a hub dataset given as `name`, `name:config`, `name:config:split` or `name::split`.

    `columns` holds "ours=theirs" pairs, such as "prompt=query". Returns a Dataset, or an IterableDataset if streaming.
    """
    source = os.path.expanduser(source)
    path = Path(source)
    if path.is_file():
        rows = _open_file(path, streaming)
    elif path.suffix.lower() in SUFFIXES and not path.is_dir():
        raise UsageError(f"There is no file {source}.")
    else:
        rows = _open_dataset(source, split, streaming)
    first = next(iter(rows), None)
    if not first:
        raise UsageError(f"{source} has no rows.")
    return _rename(rows, columns, list(first), streaming) if columns else rows


def _open_file(path: Path, streaming: bool) -> Any:
    import datasets

    from lean_trainer.data.cache import cached_rows

    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"Can't tell the format of {path}. Save it as one of {', '.join(SUFFIXES)}.")
    if not os.access(path, os.R_OK):
        raise UsageError(f"No permission to read {path}.")
    if suffix == ".parquet":
        return _open_parquet(path, streaming)
    if next(parse_file(path), None) is None:
        raise UsageError(f"{path} has no rows.")
    if streaming:
        return datasets.IterableDataset.from_generator(parse_file, gen_kwargs={"path": path.resolve()})
    with path.open("rb") as file:
        contents = hashlib.file_digest(file, "sha256").hexdigest()
    return cached_rows(["file", suffix, contents], lambda: parse_file(path))[0]


def _open_parquet(path: Path, streaming: bool) -> Any:
    import datasets
    import pyarrow.parquet

    try:
        if pyarrow.parquet.read_metadata(path).num_rows == 0:
            raise UsageError(f"{path} has no rows.")
    except pyarrow.ArrowInvalid as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from None
    return datasets.load_dataset("parquet", data_files=glob.escape(str(path)), split="train", streaming=streaming)


def _open_dataset(source: str, split: str, streaming: bool) -> Any:
    import datasets

    name, _, rest = source.partition(":")
    config, _, named_split = rest.partition(":")
    try:
        if not config and len(configs := datasets.get_dataset_config_names(name)) > 1:
            # `datasets` picks a declared default by itself, and lists the configs when there is none.
            config = "main" if "main" in configs else ""
        return datasets.load_dataset(name, config or None, split=named_split or split, streaming=streaming)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error.__cause__ or error).split("Example of usage")[0].split())
        raise UsageError(
            f"{source} is not a file, and can't be opened as a dataset (name, name:config or name:config:split): "
            f"{cause:.500}"
        ) from None


def _rename(rows: Any, columns: Sequence[str], found: list[str], streaming: bool) -> Any:
    names: dict[str, str] = {}
    for pair in columns:
        ours, _, theirs = pair.partition("=")
        if not ours or not theirs:
            raise UsageError(f"--columns takes ours=theirs pairs such as prompt=query, not {pair!r}.")
        if theirs not in found:
            raise UsageError(f"--columns {pair}: there is no column {theirs!r}. The data has: {', '.join(found)}.")
        if theirs in names or ours in names.values():
            raise UsageError(f"--columns {pair}: one of these names is already used in another pair.")
        names[theirs] = ours
    if streaming:  # a stream's later rows may lack a column, which `rename_columns` won't have
        gone = [theirs for theirs in names if theirs not in names.values()]
        return rows.map(lambda row: {ours: row.get(theirs) for theirs, ours in names.items()}, remove_columns=gone)
    replaced = [ours for ours in names.values() if ours in found and ours not in names]
    return rows.remove_columns(replaced).rename_columns(names)
