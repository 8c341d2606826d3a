"""Rows written once to an Arrow file in `datasets`' cache folder, and memory-mapped from there."""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from filelock import FileLock

from lean_trainer.data.fingerprint import hash_rows
from lean_trainer.errors import UsageError

PLAIN_TYPES = {str: "string", int: "int64", float: "float64", bool: "bool"}


class ExactJson(datasets.Json):
    """The stock feature reads 0.3 back as 0.30000000000000004, and the string "42" as a number."""

    def encode_example(self, value: Any) -> str | None:
        return None if value is None else json.dumps(value, ensure_ascii=False, default=str)

    def decode_example(self, value: str | None, token_per_repo_id: Any = None) -> Any:
        return None if value is None else json.loads(value)


def cached_rows(
    key: Any,
    make_rows: Callable[[], Iterable[dict[str, Any]]],
    *,
    features: Any = None,
    make_note: Callable[[], Any] = lambda: None,
) -> tuple[datasets.Dataset, Any]:
    """The rows stored under `key`, and a note made after them. One process writes while the others wait."""
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "lean_trainer"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{hash_rows([_code_version(), key])}.arrow"
    with FileLock(path.with_suffix(".lock")):
        if not (path.exists() and path.with_suffix(".json").exists()):
            partial = path.with_suffix(".partial")
            try:
                _write(partial, make_rows(), features or _features_of(make_rows()))
                path.with_suffix(".json").write_text(json.dumps(make_note()))
                partial.replace(path)
            except UnicodeEncodeError as error:
                near = error.object[max(error.start - 30, 0) : error.end]
                raise UsageError(f"The data holds half of a Unicode character, at the end of {near!a}.") from None
            finally:
                partial.unlink(missing_ok=True)
    rows = datasets.Dataset.from_file(str(path))
    for name, feature in rows.info.features.items():
        if isinstance(feature, datasets.Json):
            rows.info.features[name] = ExactJson()
    return rows, json.loads(path.with_suffix(".json").read_text())


def _write(path: Path, rows: Iterable[dict[str, Any]], features: Any) -> None:
    schema, rest = features.arrow_schema, iter(rows)
    with pa.ipc.new_stream(str(path), schema) as writer:
        while chunk := list(itertools.islice(rest, 1000)):
            columns = {name: [row.get(name) for row in chunk] for name in features}
            for name, feature in features.items():
                if isinstance(feature, ExactJson):
                    columns[name] = [feature.encode_example(value) for value in columns[name]]
            writer.write_table(pa.table(columns, schema=schema))


def _features_of(rows: Iterable[dict[str, Any]]) -> Any:
    """Nested and mixed columns are kept as JSON, since Arrow would pad or convert their values to one type."""
    found: dict[str, set[str | None]] = defaultdict(set)
    for row in rows:
        for name, value in row.items():
            kinds = found[name]
            if value is not None:
                too_big = type(value) is int and abs(value) >= 2**63
                kinds.add(None if too_big else PLAIN_TYPES.get(type(value)))
    plain = {name: kinds.pop() for name, kinds in found.items() if len(kinds) == 1}
    return datasets.Features({name: datasets.Value(plain[name]) if plain.get(name) else ExactJson() for name in found})


@functools.cache
def _code_version() -> str:
    """Part of every key, so that rows made by other code are never reused."""
    return hash_rows(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
