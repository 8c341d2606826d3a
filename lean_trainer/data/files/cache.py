"""Arrow tables: read from Parquet or made of rows, written once to a cache, and memory-mapped from there."""

import errno
import functools
import hashlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from lean_trainer.data.dataset import Row, cleaned, hash_rows, padded_columns
from lean_trainer.data.rows import MAX_ROW_CHARACTERS
from lean_trainer.errors import UsageError, printable

MAX_COLUMNS = 500
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # a character takes up to 4 bytes
PLAIN_TYPES = {str: "string", int: "int64", float: "float64", bool: "bool"}
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)
Tables = Iterator[pa.Table]  # an empty one that carries the schema, then the rows


class ExactJson(datasets.Json):
    """The stock feature reads 0.3 back as 0.30000000000000004, and the string "42" as a number."""

    def encode_example(self, value: Any) -> str | None:
        return None if value is None else json.dumps(value, ensure_ascii=False, default=str)

    def decode_example(self, value: str | None, token_per_repo_id: Any = None) -> Any:
        return None if value is None else json.loads(value)


class CompactJson(ExactJson):
    """The bytes that the stock feature writes, for a column whose hash checkpoints hold."""

    def encode_example(self, value: Any) -> str:
        return json.dumps(value, separators=(",", ":"), default=str).replace("/", "\\/")


def use_exact_json(feature: Any) -> Any:
    """Replace each stock JSON feature, at any depth. Dicts and lists of features are changed in place."""
    if isinstance(feature, dict):
        for name, inner in feature.items():
            feature[name] = use_exact_json(inner)
    elif isinstance(feature, datasets.List | datasets.LargeList):
        feature.feature = use_exact_json(feature.feature)
    return ExactJson() if isinstance(feature, datasets.Json) else feature


def cached_rows(
    key: Any, make_rows: Callable[[], Iterable[Row]], *, title: str = "the data", **types: Any
) -> datasets.Dataset:
    """The rows stored under `key`. `title` names them in errors.

    They are made twice: to find the types of the columns that `types` doesn't name, then to write them.
    """
    return cached_tables(key, lambda: to_tables(make_rows(), _types_of(make_rows(), title) | types))[0]


def cached_tables(
    key: Any, make_tables: Callable[[], Tables], *, make_note: Callable[[], Any] = lambda: None
) -> tuple[datasets.Dataset, Any]:
    """The tables stored under `key`, and a JSON note that is made after them.

    One process writes while the others wait, and a damaged entry is written again.
    """
    path = cache_folder() / f"{hash_rows([_code_version(), key])}.arrow"
    entry = _read_entry(path)  # without the lock, which can't be taken in a read-only folder
    if entry is None:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock"), mode=0o600):
                entry = _read_entry(path) or _write_entry(path, make_tables(), make_note)
        except OSError as error:
            if error.errno not in CANNOT_WRITE:
                raise
            raise UsageError(
                f"Can't write the data cache {path}: {error.strerror}. "
                "Make room, or set HF_DATASETS_CACHE to another folder."
            ) from None
    rows = datasets.Dataset.from_file(str(path))
    use_exact_json(rows.info.features)
    return rows, json.loads(entry["note"])


def cache_folder() -> Path:
    """Only its owner may enter it, since it holds copies of files that may be private."""
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "lean_trainer"
    with suppress(OSError):  # writing an entry names the cause, and a read-only cache may need no writing
        if folder.exists() and folder.stat().st_uid != os.getuid():  # several users share HF_DATASETS_CACHE
            folder = folder.with_name(f"lean_trainer-{os.getuid()}")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # earlier releases left it open
    return folder


def _read_entry(path: Path) -> dict[str, str] | None:
    """The note and its checksum, or None if either file is missing or damaged."""
    try:
        entry = json.loads(path.with_suffix(".json").read_bytes())
        return entry if entry["sha256"] == _checksum(path, entry["note"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write_entry(path: Path, tables: Tables, make_note: Callable[[], Any]) -> dict[str, str]:
    partial = path.with_suffix(".partial")
    try:
        partial.touch(mode=0o600)
        with partial.open("wb") as file, pa.ipc.new_stream(file, next(tables).schema) as writer:
            for table in tables:
                writer.write_table(table)
        partial.replace(path)  # never write in place: another run may have the old file mapped
    finally:
        partial.unlink(missing_ok=True)
    note = json.dumps(make_note())
    entry = {"note": note, "sha256": _checksum(path, note)}
    path.with_suffix(".json").touch(mode=0o600)
    path.with_suffix(".json").write_text(json.dumps(entry))
    return entry


def _checksum(path: Path, note: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(note.encode())).hexdigest()


def to_tables(rows: Iterable[Row], features: dict[str, Any]) -> Tables:
    schema, rest = datasets.Features(features).arrow_schema, iter(rows)
    yield pa.Table.from_batches([], schema)
    while chunk := list(itertools.islice(rest, 1000)):
        columns = {name: [row.get(name) for row in chunk] for name in features}
        for name, feature in features.items():
            if isinstance(feature, ExactJson):
                columns[name] = [feature.encode_example(value) for value in columns[name]]
        yield pa.table(columns, schema=schema)


def _types_of(rows: Iterable[Row], title: str) -> dict[str, Any]:
    """Nested and mixed columns are kept as JSON, since Arrow would pad or convert their values to one type."""
    found: dict[str, set[str | None]] = defaultdict(set)
    for number, row in enumerate(rows):
        for name, value in row.items():
            kinds = found[name]
            if value is not None:
                too_big = type(value) is int and abs(value) >= 2**63
                kinds.add(None if too_big else PLAIN_TYPES.get(type(value)))
        if len(found) > MAX_COLUMNS:  # a table has a cell for every column in every row
            raise UsageError(
                f"Row {number} of {title} brings its column names to more than {MAX_COLUMNS}. "
                "Give all rows the same keys, and put those that vary inside one column."
            )
    plain = {name: kinds.pop() for name, kinds in found.items() if len(kinds) == 1}
    return {name: datasets.Value(plain[name]) if plain.get(name) else ExactJson() for name in found}


@functools.cache
def _code_version() -> str:
    """Part of every key, so that rows made by another version of this code are never reused."""
    return hash_rows(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


def parquet_features(path: Path) -> Any:
    return use_exact_json(datasets.Features.from_arrow_schema(next(parquet_tables(path)).schema))


def parquet_rows(path: Path) -> Iterator[Row]:
    features = parquet_features(path)
    padded = padded_columns(features)
    for table in parquet_tables(path):
        for row in table.to_pylist():
            yield cleaned(features.decode_example(row), padded)


def parquet_tables(path: Path) -> Tables:
    try:
        with pq.ParquetFile(path) as file:
            # `datasets` lacks some of Arrow's types, such as dictionaries, and has its own in their place.
            schema = datasets.Features.from_arrow_schema(file.schema_arrow).arrow_schema
            yield pa.Table.from_batches([], schema)
            first = 0
            for batch in file.iter_batches(batch_size=256):
                _require_small_rows(batch, first, path)
                yield datasets.table.table_cast(pa.Table.from_batches([batch]), schema)
                first += len(batch)
    except UsageError:
        raise
    except (OSError, ValueError, pa.ArrowNotImplementedError) as error:
        raise UsageError(printable(f"{path} is not a whole Parquet file of supported types: {error}")) from None


def _require_small_rows(batch: pa.RecordBatch, first: int, path: Path) -> None:
    if batch.nbytes <= MAX_ROW_BYTES:
        return
    for index in range(len(batch)):
        if batch.slice(index, 1).nbytes > MAX_ROW_BYTES:
            raise UsageError(
                f"Row {first + index} of {path} can't be read: it has more than {MAX_ROW_BYTES:,} bytes. "
                "Split it into several rows."
            )
