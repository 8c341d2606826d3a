"""Files, globs, folders and Hub ids, opened as `datasets` datasets with our names for their columns."""

import dataclasses
import glob
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lean_trainer.data.dataset import Row, cleaned, hash_contents, is_arrow, iter_rows, map_stream, padded_columns
from lean_trainer.data.files import parse
from lean_trainer.data.files.mix import Part, join, mix_streams
from lean_trainer.data.rows import fold
from lean_trainer.errors import UsageError, printable
from lean_trainer.runtime.private import stream_of

Parse = partial[Iterator[Row]]  # `parse_file`, given all but the path
SUFFIXES = (*parse.SUFFIXES, ".parquet")
ROWS_SEARCHED_FOR_COLUMNS = 100
PIECE_BYTES = 4000  # of a text file, for one row
STREAMED_PIECE_BYTES = 100_000  # a stream's texts are cut into blocks later, so most files can stay whole
SAMPLES, SAMPLE_BYTES = 256, 16_384  # what is hashed of a streamed file
MISSING = object()


def read_rows(
    source: str | Sequence[str],
    *,
    split: str = "train",
    columns: Sequence[str] = (),
    streaming: bool = False,
    by_line: bool = False,
) -> Any:
    """Open a file, a glob, or a Hub dataset given as `name`, `name:config`, `name:config:split` or `name::split`.

    Several sources are joined, or take turns if streaming. `columns` holds "ours=theirs" pairs, such as
    "prompt=query". A text file is one document, unless `by_line`. Returns a Dataset, or an IterableDataset if
    streaming.
    """
    size = STREAMED_PIECE_BYTES if streaming else PIECE_BYTES
    parts = open_parts(source, split=split, columns=columns, streaming=streaming, piece_bytes=None if by_line else size)
    if len(parts) == 1:
        return parts[0].rows
    return mix_streams(parts) if streaming else join([part.rows for part in parts])


def open_parts(
    sources: str | Sequence[str],
    *,
    split: str,
    columns: Sequence[str],
    streaming: bool,
    piece_bytes: int | None,
    require_columns: bool = True,
) -> list[Part]:
    """A part for each file or dataset. A pair of `columns` applies to the parts that have its column."""
    pairs = [Pair.parse(text) for text in columns]
    if any(pair.theirs == "text" != pair.ours for pair in pairs):  # as in prompt=text: a text file is then a list
        piece_bytes = None
    read = partial(parse.parse_file, columns=[pair.theirs for pair in pairs], piece_bytes=piece_bytes)
    parts, first_rows, unused = [], [], list(pairs)
    for name, source in _expand(sources):
        rows = _open(name, split, read, streaming)
        head = list(itertools.islice(rows, 1))
        if not any(head):
            raise UsageError(f"{printable(name)} has no rows.")
        if len(found := _pairs_found(pairs, head)) < len(pairs):  # later rows may have columns that the first lacks
            found = _pairs_found(pairs, list(itertools.islice(rows, ROWS_SEARCHED_FOR_COLUMNS)))
        unused = [pair for pair in unused if pair not in found]
        first_rows += head
        parts.append(Part(printable(name), _rename(rows, found, name), source))
    if unused and require_columns:
        raise _no_such_column(unused[0], first_rows)
    return parts


def _expand(sources: str | Sequence[str]) -> list[tuple[str, int]]:
    """Each file or dataset, with the index of the source that names it."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not sources:
        raise UsageError("No source of data is named.")
    found: dict[str, tuple[str, int]] = {}
    for index, source in enumerate(map(os.path.expanduser, sources)):
        names = [source]
        # A Hub id may have brackets too, as in name::train[:100].
        is_glob = "*" in source or "?" in source or ("[" in source and parse.format_of(source) in SUFFIXES)
        if is_glob and not os.path.exists(source):
            names = sorted(filter(os.path.isfile, glob.glob(source, recursive=True)))
            if not names:
                raise UsageError(f"No file matches {source}.")
        for name in names:
            if (real := os.path.realpath(name)) in found:
                raise UsageError(f"{printable(name)} is named twice. To see more of its rows, use --data-weights.")
            found[real] = name, index
    return list(found.values())


def _open(name: str, split: str, read: Parse, streaming: bool) -> Any:
    if os.path.isfile(name):
        return _open_file(Path(name), read, streaming)
    if parse.format_of(name) in SUFFIXES and not os.path.isdir(name):
        raise UsageError(f"There is no file {name}.")
    return _open_dataset(name, split, read, streaming)


def _open_file(path: Path, read: Parse, streaming: bool) -> Any:
    from lean_trainer.data.files.cache import cached_rows, cached_tables, parquet_rows, parquet_tables

    suffix = parse.format_of(path)
    if suffix not in SUFFIXES:
        raise UsageError(printable(f"Can't tell the format of {path}. Save it as one of {', '.join(SUFFIXES)}."))
    if not os.access(path, os.R_OK):
        raise UsageError(printable(f"No permission to read {path}."))
    make_rows = partial(parquet_rows if suffix == ".parquet" else read, path.absolute() if streaming else path)
    if streaming:
        return _with_checksums(stream_of(make_rows), [str(path)])
    with path.open("rb") as file:
        key = ["file", suffix, read.keywords, hashlib.file_digest(file, "sha256").hexdigest()]
    if suffix == ".parquet":
        return cached_tables(key, partial(parquet_tables, path))[0]
    return cached_rows(key, make_rows, title=printable(str(path)))


def _open_dataset(source: str, split: str, read: Parse, streaming: bool) -> Any:
    import datasets

    from lean_trainer.data.files.cache import cache_folder, use_exact_json

    name, _, rest = source.partition(":")
    config, _, named_split = rest.partition(":")
    split, is_folder = named_split or split, os.path.isdir(name)
    try:
        if not config and len(configs := datasets.get_dataset_config_names(name)) > 1:
            # `datasets` picks a declared default by itself, and lists the configs when there is none.
            config = "main" if "main" in configs else ""
        where = {"path": name, "name": config or None, "cache_dir": str(cache_folder()) if is_folder else None}
        settings = datasets.load_dataset_builder(**where).config
        files = settings.data_files or {}
        if is_folder and _are_ours_to_parse(settings) and (rows := _open_split(files, split, read, streaming)):
            return rows
        load = partial(datasets.load_dataset, **where, split=split, streaming=streaming)
        if (rows := load()).info.builder_name == "csv":  # read it again, with every cell as the text that it is
            names = list(next(iter(rows), ()))
            rows = load(features=datasets.Features(dict.fromkeys(names, datasets.Value("string"))), na_filter=False)
    except UsageError:
        raise
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error.__cause__ or error).split("Example of usage")[0].split())
        raise UsageError(
            f"{source} is not a file, and can't be opened as a dataset (name, name:config or name:config:split): "
            f"{printable(cause):.500}"
        ) from None
    use_exact_json(rows.info.features)
    return _with_checksums(rows, files.get(split, [])) if streaming else rows


def _are_ours_to_parse(settings: Any) -> bool:
    """Whether a folder has only formats that we parse, and its card gives `datasets` no options for reading them."""
    import datasets

    general = {field.name for field in dataclasses.fields(datasets.BuilderConfig)} | {"features"}
    options = [field for field in dataclasses.fields(settings) if field.name not in general]
    suffixes = {parse.format_of(file) for files in settings.data_files.values() for file in files}
    return suffixes <= set(parse.SUFFIXES) and all(getattr(settings, each.name) == each.default for each in options)


def _open_split(files: Mapping[str, list[str]], split: str, read: Parse, streaming: bool) -> Any:
    """A folder's split, such as `train` or `train[:10%]+test`, with each file read as it is alone; or None."""
    import datasets

    names = [term.partition("[")[0].strip() for term in split.split("+")]
    if not files.keys() >= set(names) or (streaming and split not in files):
        return None
    opened = {name: [_open_file(Path(file), read, streaming) for file in files[name]] for name in names}
    if streaming:
        return _with_checksums(stream_of(lambda: itertools.chain(*opened[split])), files[split])
    whole = {name: join(tables) for name, tables in opened.items()}
    terms = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(rows) for name, rows in whole.items()})
    return join([whole[term.splitname].select(range(term.from_, term.to)) for term in terms])


def _with_checksums(stream: Any, files: Sequence[str]) -> Any:
    """Note what a stream is read from, for `Loader.corpus_fingerprint`. A Hub file's address names its commit."""
    stream.info.download_checksums = {file: _sampled_hash(file) if os.path.isfile(file) else file for file in files}
    return stream


def _sampled_hash(path: str) -> str:
    """A corpus may be too large to read at each start, so hash its size and samples, which cover a small one."""
    size = os.path.getsize(path)
    digest = hashlib.sha256(str(size).encode())
    with open(path, "rb") as file:
        for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


@dataclass(frozen=True)
class Pair:
    """One mapping of `--columns`."""

    ours: str
    theirs: str  # a column's name, or a path into a column such as reward_model.ground_truth or answers.0

    @classmethod
    def parse(cls, text: str) -> "Pair":
        ours, _, theirs = text.partition("=")
        if not ours or not theirs:
            raise UsageError(
                f'--columns takes ours=theirs pairs such as prompt=query or "prompt=My Query", not {text!r}.'
            )
        return cls(ours, theirs)

    def __str__(self) -> str:
        return printable(f"--columns {self.ours}={self.theirs}")

    def find(self, row: Mapping[str, Any]) -> Any:
        """The value in the row, or MISSING."""
        if self.theirs in row:
            return row[self.theirs]
        value: Any = row
        for step in self.theirs.split("."):
            if isinstance(value, Mapping) and step in value:
                value = value[step]
            elif (
                isinstance(value, list) and step.removeprefix("-").isdecimal() and -len(value) <= int(step) < len(value)
            ):
                value = value[int(step)]
            else:
                return MISSING
        return value


def _pairs_found(pairs: Sequence[Pair], head: Sequence[Mapping[str, Any]]) -> list[Pair]:
    """The pairs that apply to a file, judged by its first rows."""
    found: list[Pair] = []
    for pair in pairs:
        if any(pair.find(row) is not MISSING for row in head):
            if any(pair.ours == other.ours or pair.theirs == other.theirs for other in found):
                raise UsageError(f"{pair}: one of these names is already used in another pair.")
            found.append(pair)
    return found


def _no_such_column(pair: Pair, rows: Sequence[Mapping[str, Any]]) -> UsageError:
    names = dict.fromkeys(name for row in rows for name in row)
    outer = pair.theirs.partition(".")[0]
    names |= {f"{outer}.{name}": None for row in rows if isinstance(row.get(outer), Mapping) for name in row[outer]}
    return UsageError(printable(f"{pair}: there is no column {pair.theirs!r}. The data has: {', '.join(names):.300}."))


def _rename(rows: Any, pairs: Sequence[Pair], source: str) -> Any:
    """A Dataset or an IterableDataset, with its columns under our names. A column that a path leads into is kept."""
    from lean_trainer.data.files.cache import cached_rows, parquet_features

    if not pairs:
        return rows
    is_parquet = os.path.isfile(source) and parse.format_of(source) == ".parquet"
    padded = padded_columns(parquet_features(Path(source)) if is_parquet else rows)  # our own streams have no types
    names = {pair.theirs: pair.ours for pair in pairs}
    # The new rows have no Arrow types to tell which values are padded, so those are cleaned as they are moved.
    moved = {fold(ours) for theirs, ours in names.items() if fold(theirs.partition(".")[0]) in padded}

    def renamed(row: Row) -> Row:
        kept = {name: value for name, value in row.items() if name not in names and name not in names.values()}
        values = {pair.ours: pair.find(row) for pair in pairs}
        return cleaned(kept | {name: None if value is MISSING else value for name, value in values.items()}, moved)

    if not is_arrow(rows):
        return map_stream(rows, lambda row, _: renamed(row))
    if names.keys() <= set(rows.column_names):  # nothing is nested, so no row has to be copied
        replaced = [ours for ours in names.values() if ours in rows.column_names and ours not in names]
        return rows.remove_columns(replaced).rename_columns(names)
    return cached_rows(["columns", list(names.items()), hash_contents(rows)], lambda: map(renamed, iter_rows(rows)))
