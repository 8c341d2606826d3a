"""`load_splits`: how every recipe gets its training and held-out rows.

Held-out rows are spread over each source, and nothing is left in training that gives their answers away.
"""

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lean_trainer.data.dataset import ORIGIN, Row, hash_rows, iter_rows, numbered, rows_at
from lean_trainer.data.files import mix
from lean_trainer.data.files.mix import Part, Say
from lean_trainer.data.files.parse import CONTINUES
from lean_trainer.data.files.read import PIECE_BYTES, STREAMED_PIECE_BYTES, open_parts
from lean_trainer.data.rows import CHAT_COLUMNS, PASSAGE_COLUMNS, PROMPT_COLUMNS, fold
from lean_trainer.errors import UsageError, printable
from lean_trainer.models.structure import IGNORE

Sources = str | Sequence[str]
HELD_OUT_ROWS = 64
MOST_LEFT_OUT = 0.05
SHARED_BY_DESIGN = 0.9  # if more rows than this have a held-out prompt, the task has a few prompts with many replies
ADDED_TOKENS = 8  # room beside a piece of text for those that a tokenizer adds, such as BOS
MAX_SHARE = 10  # at most one row in this many is held out
# A prompt that opens more than this many rows, and more than this share of them, is an instruction and no question.
INSTRUCTION_ROWS, INSTRUCTION_SHARE = 16, 0.05
WINDOW_ROWS, WINDOW_CHARACTERS = 50_000, 20_000_000  # how far streams are read ahead for held-out texts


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
    or `by_line`. With only `eval_data`, and no `built_in`, its rows are returned as both.
    """
    names = [data] if isinstance(data, str | os.PathLike) else list(data or ())
    mix.check_weights(weights, len(names))
    say: Say = (lambda line: None) if quiet else (lambda line: print(printable(line)))
    piece_bytes = None if by_line else min(max((max_length or PIECE_BYTES) - ADDED_TOKENS, 8), PIECE_BYTES)
    read = partial(open_parts, columns=columns, streaming=streaming, piece_bytes=piece_bytes)
    if eval_data and not names and built_in is None:
        parts = []
    elif names or built_in is None:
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

    held_out: Any
    if not parts:
        if not eval_parts:
            raise UsageError("--eval-rows 0 leaves no rows of --eval-data, and there is no --data.")
        if streaming:
            held_out = list(prepare(_split_streams([], eval_parts, eval_rows, (), say)[1]))
        else:
            eval_parts = _prepared(eval_parts, prepare, "Held out", allow_left_out, say)
            held_out = _evaluated(mix.join_with_origins(eval_parts), eval_rows, _sources(eval_parts), say)
        return held_out, held_out
    if streaming:
        stream, texts = _split_streams(parts, eval_parts, eval_rows, weights, say)
        return prepare(stream), list(prepare(texts)) or None
    parts = _prepared(parts, prepare, "Data", allow_left_out, say)
    eval_parts = _prepared(eval_parts, prepare, "Held out", allow_left_out, say)
    table, sources = mix.join_with_origins(parts), _sources(parts)
    if eval_parts:
        is_held_out = _overlap(parts, eval_parts, say)
        held_out = _evaluated(mix.join_with_origins(eval_parts), eval_rows, _sources(eval_parts), say)
    elif eval_rows:
        is_held_out = _hold_out(_question_keys(parts), sources, eval_rows, last=not names)
        if is_held_out.any():
            say(f"Held out: {is_held_out.sum():,} of those rows")
        chosen = table.select(np.flatnonzero(is_held_out), keep_in_memory=True)
        held_out = _evaluated(chosen, eval_rows, sources[is_held_out], say)
    else:
        is_held_out, held_out = np.zeros(len(table), dtype=bool), None
    order = np.flatnonzero(~is_held_out)
    if weights:
        sizes = np.bincount(sources[order], minlength=len(names)).tolist()
        order = order[mix.weighted_order(names, sizes, weights, say)]
    return table.select(order, keep_in_memory=True), held_out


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
            rows = cached_rows(["rows", hash_rows(result)], result.copy) if isinstance(result, list) else result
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


def _sources(parts: Sequence[Part]) -> np.ndarray:
    return np.repeat([part.source for part in parts], [len(part.rows) for part in parts])


def _evaluated(table: Any, most: int | None, sources: np.ndarray, say: Say) -> Any:
    """At most `most` rows, divided evenly among the sources and spread over each. None if there are none."""
    if most is None or most >= len(table):
        return table if len(table) else None
    say(f"  {most:,} of them are evaluated (--eval-rows)")
    by_size = sorted((np.flatnonzero(sources == source) for source in np.unique(sources)), key=len)
    kept: list[int] = []
    for done, own in enumerate(by_size):  # what a small source can't give, the larger ones do
        kept.extend(own[_spread(len(own), (most - len(kept)) // (len(by_size) - done))])
    return table.select(np.sort(kept), keep_in_memory=True)


def _overlap(parts: list[Part], eval_parts: list[Part], say: Say) -> np.ndarray:
    """A mask of the training rows that are held out too, or that ask what a held-out row asks."""
    count = sum(len(part.rows) for part in parts)
    keys, eval_keys = np.split(_question_keys([*parts, *eval_parts]), [count])
    if np.isin(keys, eval_keys).mean() > SHARED_BY_DESIGN:
        say("  --eval-data has nearly all the prompts of --data, so only whole rows are compared")
        keys, eval_keys = np.split(_question_keys([*parts, *eval_parts], whole_rows=True), [count])
    if not (overlap := np.isin(keys, eval_keys)).all():
        if overlap.any():
            say(f"  {overlap.sum():,} rows of --data repeat a held-out row or its question, and are not trained on")
        return overlap
    if not np.isin(eval_keys, keys).all():
        raise UsageError("Every row of --data is in --eval-data too, which leaves none to train on.")
    say("  --data and --eval-data are the same rows, so these are trained on")
    return np.zeros(count, dtype=bool)


def _split_streams(
    parts: list[Part], eval_parts: list[Part], most: int | None, weights: Sequence[float], say: Say
) -> tuple[Any, list[Row]]:
    """The stream to train on, in which no held-out text occurs, and the held-out texts."""
    if most is None:
        texts = [row for part in eval_parts for row in _with_origin(part)]
    else:
        texts = _sample_texts(eval_parts, most, max_share=1) if eval_parts else _sample_texts(parts, most)
    held_out = set(map(_text_of, texts))
    files, eval_files = (set(mix.checksums(each).values()) for each in (parts, eval_parts))
    if files and files == eval_files:
        say("--data and --eval-data are the same texts, so the held-out ones are trained on")
        held_out, eval_files = set(), set()

    def training_texts(part: Part) -> Iterable[Row]:
        own = set(mix.checksums([part]).values())
        return () if own and own <= eval_files else _documents(_with_origin(part), held_out)

    stream = mix.mix_streams(parts, weights, training_texts)
    # A resumed run must leave out the same texts. Other --eval-data that shares no file with --data changes nothing.
    stream.info.download_checksums["held out"] = hash_rows(sorted(files & eval_files if eval_parts else held_out))
    return stream, list(_documents(texts, ()))


def _with_origin(stream: Part) -> Iterator[Row]:
    for number, row in numbered(iter_rows(stream.rows), stream.name):
        yield row | {ORIGIN: f"Row {number} of {stream.name}"}


def _documents(rows: Iterable[Row], left_out: Container[str]) -> Iterator[Row]:
    """The rows whose texts aren't `left_out`, with the pieces of a text file joined again. A gap ends a document."""
    begun: Row | None = None
    for row in rows:
        if _text_of(row) in left_out:
            if begun:
                yield begun | {CONTINUES: False}
            begun = None
            continue
        if begun:
            row = row | {"text": begun["text"] + _text_of(row), ORIGIN: begun[ORIGIN]}
        begun = row if row.get(CONTINUES) and len(_text_of(row)) < STREAMED_PIECE_BYTES else None
        if not begun:
            yield row
    if begun:
        yield begun


def _hold_out(keys: np.ndarray, sources: np.ndarray, most: int, *, last: bool = False) -> np.ndarray:
    """A mask of about `most` rows, divided evenly among the sources. Rows with equal keys are held out together.

    They are spread over each source, or with `last`, they are its last rows.
    """
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    picked = []
    for source, share in enumerate(_divide(most, sources[-1] + 1)):
        own = groups[sources == source]
        room = len(own) // MAX_SHARE
        candidates = own[np.sort(np.unique(own, return_index=True)[1])]  # each group once, in the file's order
        # A group that is larger than the share would cost training rows, so it is taken only if all are that large.
        candidates = candidates[sizes[candidates] <= min(max(share, sizes[candidates].min()), room)]
        if not share or not len(candidates):
            continue
        count = max(round(min(share, room) / sizes[candidates].mean()), 1)
        for group in candidates[::-1][:count] if last else candidates[_spread(len(candidates), count)]:
            if sizes[group] <= room:
                picked.append(group)
                room -= sizes[group]
    return np.isin(groups, picked)


def _spread(total: int, count: int) -> np.ndarray:
    """An index from each of `count` equal stretches of `range(total)`, the same in every run."""
    count = min(count, total)
    edges = np.arange(count + 1) * total // max(count, 1)
    # Not the middle of each, which in a file of alternating topics could always be the same topic.
    return np.random.RandomState(0).randint(edges[:-1], edges[1:])


def _divide(total: int, ways: int) -> list[int]:
    return [total * (index + 1) // ways - total * index // ways for index in range(ways)]


def _question_keys(parts: Sequence[Part], *, whole_rows: bool = False) -> np.ndarray:
    """A number for each row of prepared Datasets, which is equal for rows that ask the same thing.

    Rows that share an instruction, such as "Write a poem", are compared whole. With `whole_rows`, all are.
    """
    keys = np.array([_key(question) for part in parts for question in _questions(part.rows)], dtype=np.int64)
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    is_instruction = sizes[groups] > max(INSTRUCTION_ROWS, INSTRUCTION_SHARE * len(keys))
    start = 0
    for part in parts:
        own = keys[start : start + len(part.rows)]
        numbers = np.flatnonzero(is_instruction[start : start + len(own)] | whole_rows).tolist()
        for chunk in (numbers[at : at + 1000] for at in range(0, len(numbers), 1000)):
            own[chunk] = [_key(hash_rows([row]).encode()) for row in rows_at(part.rows, chunk)]
        own[:] = own[np.searchsorted(part.numbers, part.numbers)]  # the rows made of one chat stay together
        start += len(own)
    return keys


def _questions(rows: Any) -> Iterator[bytes]:
    """For each row its prompt, or its tokens before the first reply. A row that has neither is taken whole."""
    import datasets

    side = "chosen_" if "chosen_input_ids" in rows.column_names else ""
    ids, labels = f"{side}input_ids", f"{side}labels"
    if not all(isinstance(rows.features.get(name), datasets.List) for name in (ids, labels)):
        # An agent's rows are as the file has them, with no `prompt` made of their columns.
        asking = [
            name for name in rows.column_names if fold(name) in (*CHAT_COLUMNS, *PROMPT_COLUMNS, *PASSAGE_COLUMNS)
        ]
        prompts = rows.select_columns(["prompt"] if "prompt" in asking else asking or rows.column_names)
        yield from (hash_rows([row]).encode() for row in iter_rows(prompts))
        return
    is_encoder_input = "attention_mask" in rows.column_names  # its labels are a text of their own
    for table in rows.with_format("arrow").iter(batch_size=1000):
        for tokens, targets in zip(table[ids].to_numpy(), table[labels].to_numpy(), strict=True):
            first_target = 0 if is_encoder_input else (targets != IGNORE).argmax()
            yield (tokens[:first_target] if first_target > 1 else tokens).tobytes()  # plain text has at most a BOS


def _key(contents: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(contents, digest_size=8).digest(), signed=True)


def _text_of(row: Row) -> str:
    """What is compared of a streamed row."""
    text = next((value for name, value in row.items() if fold(name) == "text"), None)
    return text if isinstance(text, str) else repr(text)


def _sample_texts(streams: Sequence[Part], most: int, *, max_share: int = MAX_SHARE) -> list[Row]:
    """Different texts, divided evenly among the sources and spread over the beginning of each of their files."""
    sources, picked = mix.by_source(streams), {}
    for files, share in zip(sources, _divide(most, len(sources)), strict=True):
        least = max_share * math.ceil(share / len(files))
        window = (row for part in files if share for row in _window(_with_origin(part), least, len(streams)))
        distinct = list({text: row for row in window if (text := _text_of(row)).strip()}.values())
        for index in _spread(len(distinct), min(share, len(distinct) // max_share)):
            picked[_text_of(distinct[index])] = distinct[index] | {CONTINUES: False}
    return list(picked.values())


def _window(rows: Iterable[Row], least: int, files: int) -> Iterator[Row]:
    """A file's first rows: its share of the window, or `least` if that is more."""
    characters = 0
    for count, row in enumerate(itertools.islice(rows, max(WINDOW_ROWS // files, least)), 1):
        yield row
        characters += len(_text_of(row))
        if count >= least and characters >= WINDOW_CHARACTERS // files:
            return
