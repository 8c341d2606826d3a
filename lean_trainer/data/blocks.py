"""A stream of texts cut into blocks of tokens, for pretraining."""

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

from lean_trainer.data.chat.messages import as_text
from lean_trainer.data.chat.renderer import Renderer, end_token, with_opening
from lean_trainer.data.encoding import about_row
from lean_trainer.data.files.rows import iter_rows, numbered, row_name
from lean_trainer.data.rows import Row, UnwantedRow
from lean_trainer.errors import UsageError
from lean_trainer.runtime.seeding import derive_seed, seeded_host

Block = dict[str, list[int]]
MOST_UNUSED = 20
TEXTS_PER_SEED = 64  # seeding the global generators takes longer than reading a text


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
            text = self._text(Row(values))
        except UnwantedRow:
            return []
        except UsageError as error:
            raise about_row(row_name(values, number, "the texts"), error) from None
        if starts and ends and not text.strip():
            return []
        ids = with_opening(self._renderer.bos if starts else [], self._renderer.ids(text))
        return [*ids, self._eos] if ends and ids[-1:] != [self._eos] else ids

    def _text(self, row: Row) -> str:
        if "text" not in row.columns:
            raise UsageError(f"It has no text column, only {row.names()}. Map one with --columns text=THEIRS.")
        row.require_switched_on()
        row.take("continues")
        if text := as_text(row.take("text")):
            self.unused_columns.update(row.unused()[: MOST_UNUSED - len(self.unused_columns)])
        return text
