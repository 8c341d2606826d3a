"""Runs an encoder over every row, once: in several processes, into the cache, and with a summary."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import transformers
from tqdm import tqdm

from lean_trainer.data.chat.renderer import added_tokens
from lean_trainer.data.files.rows import hash_contents, is_arrow, iter_rows, rows_at
from lean_trainer.data.loader import read_ahead
from lean_trainer.data.rows import BadRow, Row, UnwantedRow
from lean_trainer.errors import UsageError, printable
from lean_trainer.models.structure import IGNORE

Example = dict[str, Any]  # the columns of one row to train on
Encoded = tuple[list[Example], bool]  # what a row gives, and whether that was cut
CHUNK = 500  # rows that a process encodes at a time
ROWS_PER_PROCESS = 2500  # with fewer, starting a process costs more than it saves
MOST_PROCESSES = 8
MOST_SHOWN = 20


@dataclass
class Summary:
    """An account of tokenised data: what was kept, cut, left out or not used. Rows are numbered as they were read."""

    rows_read: int = 0
    rows: int = 0  # in the result
    tokens: int = 0
    targets: int = 0
    cut: int = 0
    unusable: int = 0  # rows that were left out though nobody asked for it
    left_out: dict[str, int] = field(default_factory=dict)  # rows, by reason
    first_left_out: dict[str, int] = field(default_factory=dict)  # the first such row's index, by reason
    left_out_rows: list[int] = field(default_factory=list, repr=False)  # every such row's index
    extra_rows: list[int] = field(default_factory=list, repr=False)  # an index, for each row it gave after its first
    noted: dict[str, int] = field(default_factory=dict)  # rows that were kept, by what was noticed in them
    first_noted: dict[str, int] = field(default_factory=dict)
    unused: dict[str, int] = field(default_factory=dict)  # rows, by the column or key that nothing read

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
            self.noted[note] = self.noted.get(note, 0) + 1
            self.first_noted.setdefault(note, self.rows_read)
        for name in unused:
            self.unused[name] = self.unused.get(name, 0) + 1
        self.rows_read += 1

    def count_left_out(self, error: BadRow) -> None:
        self.left_out[str(error)] = self.left_out.get(str(error), 0) + 1
        self.first_left_out.setdefault(str(error), self.rows_read)
        self.left_out_rows.append(self.rows_read)
        self.unusable += not isinstance(error, UnwantedRow)
        self.rows_read += 1

    def row_numbers(self) -> list[int]:
        """For each row of the result, the index of the row that it came from."""
        return sorted([*set(range(self.rows_read)).difference(self.left_out_rows), *self.extra_rows])

    def __str__(self) -> str:
        are_prompts = self.rows and not self.targets
        counts = " in prompts;" if are_prompts else f", {self.targets:,} targets; {self.cut:,} rows cut,"
        lines = [f"{self.rows:,} rows, {self.tokens:,} tokens{counts} {len(self.left_out_rows):,} left out"]
        reasons = [f"{rows:,} (first: row {self.first_left_out[why]}): {why}" for why, rows in self.left_out.items()]
        notes = [f"{rows:,} kept (first: row {self.first_noted[note]}): {note}" for note, rows in self.noted.items()]
        lines += [*_first_few(reasons), *notes]
        if self.unused:
            title = "Only for the rewards" if are_prompts else "Not used"
            lines.append(f"{title}: {', '.join(_first_few([f'{name:.60}' for name in self.unused]))}")
        return "\n  ".join(printable(line).replace("\n", "\\n") for line in lines)


@dataclass
class Tokenized:
    rows: Any  # a memory-mapped `datasets.Dataset`
    summary: Summary


def _first_few(items: list[str]) -> list[str]:
    return items if len(items) <= MOST_SHOWN else [*items[:MOST_SHOWN], f"and {len(items) - MOST_SHOWN:,} more"]


class Outcome(NamedTuple):
    result: Encoded | UsageError
    notes: list[str]
    unused: list[str]


def encode_rows(
    rows: Any,
    tokenizer: Any,
    encode: Callable[[Row], Encoded],
    *,
    settings: list[Any],
    columns: Sequence[str],
    text_columns: Sequence[str] = (),
) -> Tokenized:
    """`settings` is all else that `encode` depends on. Rows for which it raises BadRow are left out and counted."""
    import datasets

    from lean_trainer.data.files.cache import cached_rows

    rows, summary = readable_again(rows), Summary()

    def attempt(values: Any) -> Outcome:
        try:
            row = Row(values)
            return Outcome(encode(row), sorted(row.notes), row.unused())
        except UsageError as error:
            return Outcome(error.with_traceback(None), [], [])

    def examples() -> Iterator[Example]:
        total = len(rows) if hasattr(rows, "__len__") else None
        outcomes = tqdm(_map(attempt, rows), "Tokenising", total, unit=" rows", delay=2, leave=False, disable=None)
        for result, notes, unused in outcomes:
            if isinstance(result, BadRow):
                summary.count_left_out(result)
            elif isinstance(result, UsageError):
                raise about_row(summary.rows_read, result)
            else:
                summary.count_kept(*result, notes, unused)
                yield from result[0]
        if not summary.rows:
            raise UsageError(f"No row can be used: {summary}" if summary.left_out else "The data has no rows.")

    features = {name: datasets.List(datasets.Value("int32")) for name in columns}
    features |= {name: datasets.Value("string") for name in text_columns}
    gc.freeze()  # or the collector walks all of torch's objects again and again, which takes a fifth of the time
    try:
        key = [list(features), settings, hash_contents(rows), tokenizer_state(tokenizer)]
        result, note = cached_rows(
            key, examples, features=datasets.Features(features), make_note=lambda: asdict(summary)
        )
    finally:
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
