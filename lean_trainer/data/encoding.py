"""Tokenising a whole dataset: once, in several processes and into the cache; or as a stream of blocks."""

import gc
import itertools
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import transformers
from tqdm import tqdm

from lean_trainer.data.chat.messages import as_text
from lean_trainer.data.chat.renderer import Renderer, added_tokens, end_token, with_opening
from lean_trainer.data.dataset import hash_contents, is_arrow, iter_rows, numbered, row_name, rows_at
from lean_trainer.data.loader import read_ahead
from lean_trainer.data.rows import BadRow, RowReader, UnwantedRow
from lean_trainer.errors import UsageError, printable
from lean_trainer.models.structure import IGNORE
from lean_trainer.runtime.seeding import derive_seed, seeded_host

Example = dict[str, Any]  # the columns of one row to train on
Encoded = tuple[list[Example], bool]  # what a row gives, and whether that was cut
Outcome = tuple[Encoded | UsageError, list[str], list[str]]  # a row's result, its notes, and its unused keys
Block = dict[str, list[int]]
CHUNK = 500  # rows that a process encodes at a time
ROWS_PER_PROCESS = 2500  # with fewer, starting a process costs more than it saves
MOST_PROCESSES = 8
MOST_SHOWN = 20
TEXTS_PER_SEED = 64  # seeding the global generators takes longer than reading a text


@dataclass
class Summary:
    """An account of tokenised data: what was kept, cut, left out or not used. Rows are numbered as they were read."""

    rows_read: int = 0
    rows: int = 0  # in the result
    tokens: int = 0
    targets: int = 0
    cut: int = 0
    unusable: int = 0  # rows that were left out though nobody asked for it
    left_out: dict[str, list[int]] = field(default_factory=dict, repr=False)  # the rows' indexes, by reason
    noted: dict[str, list[int]] = field(default_factory=dict, repr=False)  # those kept, by what was noticed in them
    extra_rows: list[int] = field(default_factory=list, repr=False)  # an index, for each row it gave after its first
    unused: dict[str, None] = field(default_factory=dict)  # the columns and keys that nothing read, in order

    def count_kept(self, examples: list[Example], was_cut: bool, notes: list[str], unused: list[str]) -> None:
        self.rows += len(examples)
        self.extra_rows += [self.rows_read] * (len(examples) - 1)
        self.cut += was_cut
        for example in examples:
            for name, values in example.items():
                if name.endswith("input_ids"):
                    self.tokens += len(values)
                elif name.endswith("labels"):
                    self.targets += len(values) - values.count(IGNORE)
        for note in notes:
            self.noted.setdefault(note, []).append(self.rows_read)
        self.unused |= dict.fromkeys(unused)

    @property
    def left_out_rows(self) -> list[int]:
        return [number for numbers in self.left_out.values() for number in numbers]

    def row_numbers(self) -> list[int]:
        """For each row of the result, the index of the row that it came from."""
        return sorted([*set(range(self.rows_read)).difference(self.left_out_rows), *self.extra_rows])

    def __str__(self) -> str:
        are_prompts = self.rows and not self.targets
        counts = " in prompts;" if are_prompts else f", {self.targets:,} targets; {self.cut:,} rows cut,"
        lines = [f"{self.rows:,} rows, {self.tokens:,} tokens{counts} {len(self.left_out_rows):,} left out"]
        lines += _first_few([f"{len(rows):,} (first: row {rows[0]}): {why}" for why, rows in self.left_out.items()])
        lines += [f"{len(rows):,} kept (first: row {rows[0]}): {note}" for note, rows in self.noted.items()]
        if self.unused:
            title = "Only for the rewards" if are_prompts else "Not used"
            lines.append(f"{title}: {', '.join(_first_few([f'{name:.60}' for name in self.unused]))}")
        return "\n  ".join(printable(line).replace("\n", "\\n") for line in lines)


@dataclass
class Tokenized:
    """The `rows` that can be trained on, and a printable `summary` that counts those that were cut or left out."""

    rows: Any  # a memory-mapped `datasets.Dataset`
    summary: Summary


def _first_few(items: list[str]) -> list[str]:
    return items if len(items) <= MOST_SHOWN else [*items[:MOST_SHOWN], f"and {len(items) - MOST_SHOWN:,} more"]


def encode_rows(
    rows: Any,
    tokenizer: Any,
    encode: Callable[[RowReader], Encoded],
    *,
    settings: list[Any],
    columns: Sequence[str],
    text_columns: Sequence[str] = (),
) -> Tokenized:
    """`settings` is all else that `encode` depends on. Rows for which it raises BadRow are left out and counted."""
    import datasets

    from lean_trainer.data.files.cache import cached_tables, to_tables

    rows, summary = readable_again(rows), Summary()

    def attempt(values: Any) -> Outcome:
        try:
            row = RowReader(values)
            return encode(row), sorted(row.notes), row.unused()
        except UsageError as error:
            return error.with_traceback(None), [], []

    def examples() -> Iterator[Example]:
        total = len(rows) if hasattr(rows, "__len__") else None
        outcomes = tqdm(_map(attempt, rows), "Tokenising", total, unit=" rows", delay=2, leave=False, disable=None)
        for result, notes, unused in outcomes:
            if isinstance(result, BadRow):
                summary.left_out.setdefault(str(result), []).append(summary.rows_read)
                summary.unusable += not isinstance(result, UnwantedRow)
            elif isinstance(result, UsageError):
                raise about_row(summary.rows_read, result)
            else:
                summary.count_kept(*result, notes, unused)
                yield from result[0]
            summary.rows_read += 1
        if not summary.rows:
            raise UsageError(f"No row can be used: {summary}" if summary.left_out else "The data has no rows.")

    features = {name: datasets.List(datasets.Value("int32")) for name in columns}
    features |= {name: datasets.Value("string") for name in text_columns}
    # Unfrozen, the collector walks all of torch's objects again and again, which takes a fifth of the time.
    if freezing := not gc.get_freeze_count():  # a freeze of the caller's must outlast this call
        gc.freeze()
    try:
        key = [list(features), settings, hash_contents(rows), tokenizer_state(tokenizer)]
        result, note = cached_tables(key, lambda: to_tables(examples(), features), make_note=lambda: vars(summary))
    finally:
        if freezing:
            gc.unfreeze()
    return Tokenized(result, Summary(**note))


def readable_again(rows: Any) -> Any:
    """Rows are read twice: for the cache's key, then for their tokens."""
    return list(rows) if isinstance(rows, Iterator) else rows


def about_row(row: int | str, error: UsageError) -> UsageError:
    """`row` is its number, or its whole name."""
    name, reason = row if isinstance(row, str) else f"Row {row}", printable(str(error)).removesuffix(".")
    return UsageError(f"{name} can't be used: {reason[:1].lower()}{reason[1:]}.")


def _map(function: Callable[[Any], Outcome], rows: Any) -> Iterator[Outcome]:
    """The function's result for each row, in order. A list or a Dataset is shared out among processes."""
    if not (is_arrow(rows) or isinstance(rows, list)):
        yield from map(function, iter_rows(rows))
        return

    def map_chunks(first: int, step: int) -> Iterator[list[Outcome]]:
        for start in range(first * CHUNK, len(rows), step * CHUNK):
            yield [function(row) for row in rows_at(rows, range(start, min(start + CHUNK, len(rows))))]

    def in_worker(number: int) -> Iterator[list[Outcome]]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads don't survive a fork
        return map_chunks(number, processes)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = min(cores, MOST_PROCESSES, len(rows) // ROWS_PER_PROCESS)
    if processes > 1 and not multiprocessing.current_process().daemon:  # a daemon may not have children
        chunks: Iterator[list[Outcome]] = read_ahead([partial(in_worker, number) for number in range(processes)])
    else:
        chunks = map_chunks(0, 1)
    for outcomes in chunks:
        yield from outcomes


def tokenizer_state(tokenizer: Any) -> list[Any]:
    """Everything about a tokenizer that can change the tokens."""
    framing = [added_tokens(tokenizer, target=True), added_tokens(tokenizer)]
    model: Any
    if tokenizer.is_fast:
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()  # each call of the tokenizer sets these two anew
        backend.no_padding()
        model = backend.to_str()
    else:
        model = dict(sorted(tokenizer.get_vocab().items()))
    settings = [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    return [transformers.__version__, type(tokenizer).__name__, model, *settings, *framing]


def text_blocks(rows: Any, tokenizer: Any, *, length: int) -> "TextBlocks":
    """The rows' `text`, each followed by EOS, as a stream of {"input_ids": `length` tokens}.

    The last block may be shorter. Rows with `"weight": 0` are left out.
    """
    if length < 2:
        raise UsageError(f"A block needs 2 tokens or more, not {length}.")
    if isinstance(rows, Iterator):
        raise UsageError("text_blocks needs rows that can be read again: a list or a dataset, not an iterator.")
    return TextBlocks(rows, tokenizer, length)


class TextBlocks:
    def __init__(self, rows: Any, tokenizer: Any, length: int) -> None:
        self.source, self._length = rows, length
        self._renderer, self._eos = Renderer(tokenizer), end_token(tokenizer)
        self.unused_columns: set[str] = set()  # the first few, among the rows read so far

    def __iter__(self) -> Iterator[Block]:
        return (block for block, _ in self.rows_from(None))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def rows_from(self, state: list[int] | None) -> Iterator[tuple[Block, list[int]]]:
        """The blocks after `state`, each with the state after it.

        A state is [a text's index, how many of its tokens are already served, the seed for reading the texts].
        """
        # The loader seeds `random` from the run's seed and the epoch. Older checkpoints have no seed in their state.
        first_text, used, seed = [*state, 0][:3] if state else (0, 0, random.getrandbits(63))
        block: list[int] = []
        is_continued = False
        for number, row in self._texts(seed):
            starts, is_continued = not is_continued, isinstance(row, Mapping) and bool(row.get("continues"))
            if number < first_text:
                continue
            ids = self._tokens(row, number, starts=starts, ends=not is_continued)
            while used < len(ids):
                piece = ids[used : used + self._length - len(block)]
                block += piece
                used += len(piece)
                if len(block) == self._length:
                    yield {"input_ids": block}, [number, used, seed]
                    block = []
            used = 0
        if len(block) > 1:  # nothing predicts a block's first token, so one alone teaches nothing
            yield {"input_ids": block}, [number + 1, 0, seed]

    def _texts(self, seed: int) -> Iterator[tuple[int, Any]]:
        """Numbered rows, read under fixed seeds so that a random stream gives the same ones after a resume."""
        rows = numbered(iter_rows(self.source), "the texts")
        for chunk in itertools.count():
            ahead: list[tuple[int, Any]] = []
            try:
                with seeded_host(derive_seed(seed, chunk)):
                    ahead.extend(itertools.islice(rows, TEXTS_PER_SEED))
            except Exception:
                yield from ahead  # the texts before the failure can still be trained on
                raise
            if not ahead:
                return
            yield from ahead

    def _tokens(self, values: Any, number: int, *, starts: bool, ends: bool) -> list[int]:
        """A text file comes as several rows, of which one `starts` the document and one `ends` it."""
        try:
            row = RowReader(values)
            if "text" not in row.columns:
                raise UsageError(f"It has no text column, only {row.names()}. Map one with --columns text=THEIRS.")
            row.require_switched_on()
            row.take("continues")
            text = as_text(row.take("text"))
        except UnwantedRow:
            return []
        except UsageError as error:
            raise about_row(row_name(values, number, "the texts"), error) from None
        if text:
            self.unused_columns.update(row.unused()[: MOST_SHOWN - len(self.unused_columns)])
        if starts and ends and not text.strip():
            return []
        ids = with_opening(self._renderer.bos if starts else [], self._renderer.ids(text))
        return [*ids, self._eos] if ends and ids[-1:] != [self._eos] else ids
