"""`load_splits`: how every recipe gets its training and held-out rows."""

import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lean_trainer.data.files.holdout import at_most, hold_out, question_keys, sample_texts, text_of
from lean_trainer.data.files.mix import Part, checksums, join, mix_streams, rows_per_epoch, weighted_order
from lean_trainer.data.files.parse import CONTINUES
from lean_trainer.data.files.read import PIECE_BYTES, STREAMED_PIECE_BYTES, open_parts
from lean_trainer.data.files.rows import ORIGIN, Row, hash_rows, iter_rows, numbered
from lean_trainer.errors import UsageError, printable

Sources = str | Sequence[str]
Say = Callable[[str], None]
HELD_OUT_ROWS = 64
MOST_LEFT_OUT = 0.05
SHARED_BY_DESIGN = 0.9  # if more rows than this have a held-out prompt, the task has a few prompts with many replies
ADDED_TOKENS = 8  # room beside a piece of text for those that a tokenizer adds, such as BOS


def load_splits(
    data: Sources | None,
    *,
    prepare: Callable[[Any], Any],
    built_in: Callable[[], Any] | None = None,
    eval_data: Sources | None = None,
    eval_rows: int | None = None,
    weights: Sequence[float] = (),
    columns: Sequence[str] = (),
    streaming: bool = False,
    max_length: int | None = None,
    by_line: bool = False,
    allow_left_out: bool = False,
    quiet: bool = False,
) -> tuple[Any, Any]:
    """The training rows, and the held-out ones or None. Prints what each has, unless `quiet`.

    `prepare` is called on each file's rows, so files may differ in shape, and returns rows or a `Tokenized`. If
    `streaming`, it is called on the mixed stream and on the held-out texts. Without `data`, `built_in()` gives shuffled
    rows, or a task's own training and held-out rows, which are used as they are. The rows held out are all of
    `eval_data` or 64 of `data`, unless `eval_rows` says how many. A text file is read in pieces that fit `max_length`,
    or `by_line`.
    """
    names = [data] if isinstance(data, str | os.PathLike) else list(data or ())
    _check_weights(weights, len(names))
    say: Say = (lambda line: None) if quiet else (lambda line: print(printable(line)))
    piece_bytes = None if by_line else min(max((max_length or PIECE_BYTES) - ADDED_TOKENS, 8), PIECE_BYTES)
    read = partial(open_parts, columns=columns, streaming=streaming, piece_bytes=piece_bytes)
    if names or built_in is None:
        parts = read(names, split="train")
    elif columns and not eval_data:
        raise UsageError("--columns names the columns of --data, which isn't given.")
    elif isinstance(rows := built_in(), tuple):
        if eval_data:
            raise UsageError("--eval-data needs --data: the built-in task has held-out rows of its own.")
        say(f"Data: {len(rows[0]):,} rows")
        return rows[0], rows[1][:eval_rows] or None
    else:
        parts = [Part("the built-in task", rows)]
    # A --columns mapping may be meant for --data only, so it is no error if these files lack the column.
    eval_parts = read(eval_data, split="test", require_columns=not names) if eval_data and eval_rows != 0 else []
    if eval_rows is None and not eval_parts:
        eval_rows = HELD_OUT_ROWS

    if streaming:
        stream, texts = _split_streams(parts, eval_parts, eval_rows, weights, say)
        return prepare(stream), list(prepare(texts)) or None
    parts = _prepared(parts, prepare, "Data", allow_left_out, say)
    eval_parts = _prepared(eval_parts, prepare, "Held out", allow_left_out, say)
    table, sources = _with_origins(parts), _sources(parts)
    if eval_parts:
        is_held_out = _overlap(parts, eval_parts, say)
        held_out = _evaluated(_with_origins(eval_parts), eval_rows, _sources(eval_parts), say)
    elif eval_rows:
        is_held_out = hold_out(question_keys(parts), sources, eval_rows, last=not names)
        if is_held_out.any():
            say(f"Held out: {is_held_out.sum():,} of those rows")
        held_out = _evaluated(_select(table, np.flatnonzero(is_held_out)), eval_rows, sources[is_held_out], say)
    else:
        is_held_out, held_out = np.zeros(len(table), dtype=bool), None
    order = np.flatnonzero(~is_held_out)
    if weights:
        order = order[_mixed_order(names, np.bincount(sources[order], minlength=len(names)).tolist(), weights, say)]
    return _select(table, order), held_out


def _check_weights(weights: Sequence[float], sources: int) -> None:
    if weights and len(weights) != sources:
        raise UsageError(
            f"--data-weights has {len(weights)} values, and --data has {sources} sources. "
            "A glob counts as one source if it is in quotes."
        )
    if not all(0 < weight < math.inf for weight in weights):
        raise UsageError(f"--data-weights must be numbers above 0, not {' '.join(map(str, weights))}.")


def _prepared(
    parts: list[Part], prepare: Callable[[Any], Any], title: str, allow_left_out: bool, say: Say
) -> list[Part]:
    from lean_trainer.data.files.cache import cached_rows

    prepared, summaries = [], []
    for part in parts:
        try:
            result = prepare(part.rows)
        except UsageError as error:
            raise UsageError(f"In {part.name}: {error}") from error.__cause__
        if summary := getattr(result, "summary", None):
            summaries.append((part.name, summary))
            rows, numbers = result.rows, summary.row_numbers()
        else:
            rows = cached_rows(["rows", hash_rows(result)], result.copy)[0] if isinstance(result, list) else result
            numbers, summary = range(len(rows)), f"{len(rows):,} rows"
        prepared.append(replace(part, rows=rows, numbers=numbers))
        say(f"{title}: {summary}" if len(parts) == 1 else f"{title}: {part.name}: {summary}")
    unusable, total = sum(summary.unusable for _, summary in summaries), sum(len(part.rows) for part in parts)
    if unusable > MOST_LEFT_OUT * total and not allow_left_out:
        name, worst = max(summaries, key=lambda each: each[1].unusable)
        raise UsageError(
            f"{unusable:,} of {total:,} rows can't be used, which is more than a twentieth. Fix them, or pass "
            f"--allow-left-out to go on without them. In {name}: {worst}"
        )
    return prepared


def _with_origins(parts: Sequence[Part]) -> Any:
    """The parts as one Dataset, with a column that says where each row is from."""
    import datasets
    import pyarrow as pa

    from lean_trainer.data.files.cache import use_exact_json

    table = join([part.rows for part in parts])
    if len(table) != len(table.data):  # a selection, which `add_column` would copy to a file that all ranks write
        table = datasets.Dataset(table.with_format("arrow")[:].combine_chunks(), info=table.info)
    table = table.add_column(ORIGIN, pa.array(f"Row {n} of {part.name}" for part in parts for n in part.numbers))
    use_exact_json(table.info.features)
    return table


def _sources(parts: Sequence[Part]) -> np.ndarray:
    return np.repeat([part.source for part in parts], [len(part.rows) for part in parts])


def _select(table: Any, numbers: np.ndarray) -> Any:
    return table.select(numbers, keep_in_memory=True)


def _evaluated(table: Any, most: int | None, sources: np.ndarray, say: Say) -> Any:
    if most is not None and most < len(table):
        say(f"  {most:,} of them are evaluated (--eval-rows)")
        table = _select(table, at_most(most, sources))
    return table if len(table) else None


def _overlap(parts: list[Part], eval_parts: list[Part], say: Say) -> np.ndarray:
    """A mask of the training rows that are held out too, or that ask what a held-out row asks."""
    count = sum(len(part.rows) for part in parts)
    keys, eval_keys = np.split(question_keys([*parts, *eval_parts]), [count])
    if np.isin(keys, eval_keys).mean() > SHARED_BY_DESIGN:
        say("  --eval-data has nearly all the prompts of --data, so only whole rows are compared")
        keys, eval_keys = np.split(question_keys([*parts, *eval_parts], whole_rows=True), [count])
    if not (overlap := np.isin(keys, eval_keys)).all():
        if overlap.any():
            say(f"  {overlap.sum():,} rows of --data repeat a held-out row or its question, and are not trained on")
        return overlap
    if not np.isin(eval_keys, keys).all():
        raise UsageError("Every row of --data is in --eval-data too, which leaves none to train on.")
    say("  --data and --eval-data are the same rows, so these are trained on")
    return np.zeros(count, dtype=bool)


def _mixed_order(names: Sequence[str], sizes: list[int], weights: Sequence[float], say: Say) -> np.ndarray:
    if 0 in sizes:
        raise UsageError(
            f"Every row of {names[sizes.index(0)]} is held out, so it can't have a share of --data-weights."
        )
    counts = rows_per_epoch(sizes, weights)
    for name, size, count in zip(names, sizes, counts, strict=True):
        say(f"Mixed: {name} is {count / sum(counts):.1%} of an epoch: {size:,} rows x {count / size:.3g}")
    return weighted_order(sizes, counts)


def _split_streams(
    parts: list[Part], eval_parts: list[Part], most: int | None, weights: Sequence[float], say: Say
) -> tuple[Any, list[Row]]:
    """The stream to train on, in which no held-out text occurs, and the held-out texts."""
    named, eval_named = ([replace(part, rows=_Named(part)) for part in each] for each in (parts, eval_parts))
    if most is None:
        texts = [row for part in eval_named for row in part.rows]
    else:
        texts = sample_texts(eval_named, most, max_share=1) if eval_parts else sample_texts(named, most)
    held_out = set(map(text_of, texts))
    files, eval_files = (set(checksums(each).values()) for each in (parts, eval_parts))
    if files and files == eval_files:
        say("--data and --eval-data are the same texts, so the held-out ones are trained on")
        held_out, eval_files = set(), set()

    def training_texts(part: Part) -> Iterable[Row]:
        own = set(checksums([part]).values())
        return () if own and own <= eval_files else _documents(_Named(part), held_out)

    stream = mix_streams(parts, weights, training_texts)
    # A resumed run must leave out the same texts. Other --eval-data that shares no file with --data changes nothing.
    stream.info.download_checksums["held out"] = hash_rows(sorted(files & eval_files if eval_parts else held_out))
    return stream, list(_documents(texts, ()))


@dataclass
class _Named:
    """A stream's rows, each with its origin."""

    part: Part

    def __iter__(self) -> Iterator[Row]:
        for number, row in numbered(iter_rows(self.part.rows), self.part.name):
            yield row | {ORIGIN: f"Row {number} of {self.part.name}"}


def _documents(rows: Iterable[Row], left_out: Container[str]) -> Iterator[Row]:
    """The rows whose texts aren't `left_out`, with the pieces of a text file joined again. A gap ends a document."""
    begun: Row | None = None
    for row in rows:
        if text_of(row) in left_out:
            if begun:
                yield begun | {CONTINUES: False}
            begun = None
            continue
        if begun:
            row = row | {"text": begun["text"] + text_of(row), ORIGIN: begun[ORIGIN]}
        begun = row if row.get(CONTINUES) and len(text_of(row)) < STREAMED_PIECE_BYTES else None
        if not begun:
            yield row
    if begun:
        yield begun
