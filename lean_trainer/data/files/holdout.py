"""Choosing held-out rows: spread over each source, and with nothing left in training that gives their answers away."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lean_trainer.data.files.mix import Part, by_source
from lean_trainer.data.files.parse import CONTINUES
from lean_trainer.data.files.rows import Row, hash_rows, iter_rows, rows_at
from lean_trainer.data.rows import fold
from lean_trainer.models.structure import IGNORE

MAX_SHARE = 10  # at most one row in this many is held out
# A prompt that opens more than this many rows, and more than this share of them, is an instruction and no question.
INSTRUCTION_ROWS, INSTRUCTION_SHARE = 16, 0.05
WINDOW_ROWS, WINDOW_CHARACTERS = 50_000, 20_000_000  # how far streams are read ahead for held-out texts


def hold_out(keys: np.ndarray, sources: np.ndarray, most: int, *, last: bool = False) -> np.ndarray:
    """A mask of about `most` rows, divided evenly among the sources. Rows with equal keys are held out together.

    They are spread over each source, or with `last`, they are its last rows.
    """
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    picked = []
    for source, share in enumerate(divide(most, sources[-1] + 1)):
        own = groups[sources == source]
        room = len(own) // MAX_SHARE
        candidates = own[np.sort(np.unique(own, return_index=True)[1])]  # each group once, in the file's order
        # A group that is larger than the share would cost training rows, so it is taken only if all are that large.
        candidates = candidates[sizes[candidates] <= min(max(share, sizes[candidates].min()), room)]
        if not share or not len(candidates):
            continue
        count = max(round(min(share, room) / sizes[candidates].mean()), 1)
        for group in candidates[::-1][:count] if last else candidates[spread(len(candidates), count)]:
            if sizes[group] <= room:
                picked.append(group)
                room -= sizes[group]
    return np.isin(groups, picked)


def at_most(most: int, sources: np.ndarray) -> np.ndarray:
    """The numbers of `most` rows, divided evenly among the sources and spread over each."""
    by_size = sorted((np.flatnonzero(sources == source) for source in np.unique(sources)), key=len)
    kept: list[int] = []
    for done, own in enumerate(by_size):  # what a small source can't give, the larger ones do
        kept.extend(own[spread(len(own), (most - len(kept)) // (len(by_size) - done))])
    return np.sort(kept)


def spread(total: int, count: int) -> np.ndarray:
    """An index from each of `count` equal stretches of `range(total)`, the same in every run."""
    count = min(count, total)
    edges = np.arange(count + 1) * total // max(count, 1)
    # Not the middle of each, which in a file of alternating topics could always be the same topic.
    return np.random.RandomState(0).randint(edges[:-1], edges[1:])


def divide(total: int, ways: int) -> list[int]:
    return [total * (index + 1) // ways - total * index // ways for index in range(ways)]


def question_keys(parts: Sequence[Part], *, whole_rows: bool = False) -> np.ndarray:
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
        prompts = rows.select_columns("prompt") if "prompt" in rows.column_names else rows
        yield from (hash_rows([row]).encode() for row in iter_rows(prompts))
        return
    is_encoder_input = "attention_mask" in rows.column_names  # its labels are a text of their own
    for table in rows.with_format("arrow").iter(batch_size=1000):
        for tokens, targets in zip(table[ids].to_numpy(), table[labels].to_numpy(), strict=True):
            first_target = 0 if is_encoder_input else (targets != IGNORE).argmax()
            yield (tokens[:first_target] if first_target > 1 else tokens).tobytes()  # plain text has at most a BOS


def _key(contents: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(contents, digest_size=8).digest(), signed=True)


def text_of(row: Row) -> str:
    """What is compared of a streamed row."""
    text = next((value for name, value in row.items() if fold(name) == "text"), None)
    return text if isinstance(text, str) else repr(text)


def sample_texts(streams: Sequence[Part], most: int, *, max_share: int = MAX_SHARE) -> list[Row]:
    """Different texts, divided evenly among the sources and spread over the beginning of each of their files."""
    sources, picked = by_source(streams), {}
    for files, share in zip(sources, divide(most, len(sources)), strict=True):
        least = max_share * math.ceil(share / len(files))
        window = (row for part in files if share for row in _window(part.rows, least, len(streams)))
        distinct = list({text: row for row in window if (text := text_of(row)).strip()}.values())
        for index in spread(len(distinct), min(share, len(distinct) // max_share)):
            picked[text_of(distinct[index])] = distinct[index] | {CONTINUES: False}
    return list(picked.values())


def _window(rows: Iterable[Row], least: int, files: int) -> Iterator[Row]:
    """A file's first rows: its share of the window, or `least` if that is more."""
    characters = 0
    for count, row in enumerate(itertools.islice(rows, max(WINDOW_ROWS // files, least)), 1):
        yield row
        characters += len(text_of(row))
        if count >= least and characters >= WINDOW_CHARACTERS // files:
            return
