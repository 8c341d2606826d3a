"""A stream of texts cut into blocks of tokens, for pretraining."""

import itertools
from collections.abc import Iterator
from typing import Any

from lean_trainer.data.chat import added_bos, end_token, with_bos
from lean_trainer.data.shapes import BadRow, as_text, columns_of
from lean_trainer.errors import UsageError

Block = dict[str, list[int]]


def text_blocks(rows: Any, tokenizer: Any, *, length: int) -> "TextBlocks":
    """The rows' `text`, each followed by EOS, as a stream of {"input_ids": `length` tokens}.

    The tokens after the last whole block are left out, unless they are all there is.
    """
    if length < 2:
        raise UsageError(f"A block needs 2 tokens or more, not {length}.")
    if isinstance(rows, Iterator):
        raise UsageError("text_blocks needs rows that can be read again: a list or a dataset, not an iterator.")
    return TextBlocks(rows, tokenizer, length)


class TextBlocks:
    def __init__(self, rows: Any, tokenizer: Any, length: int) -> None:
        self._rows, self._tokenizer, self._length = rows, tokenizer, length
        self._bos, self._eos = added_bos(tokenizer), end_token(tokenizer)

    def __iter__(self) -> Iterator[Block]:
        return (block for block, _ in self.rows_from(None))

    def rows_from(self, state: list[int] | None) -> Iterator[tuple[Block, list[int]]]:
        """The blocks after `state`, each with the state after it: a text's index, and its tokens already used."""
        first_text, used = state or (0, 0)
        block: list[int] = []
        whole_blocks = state is not None
        for number, row in enumerate(itertools.islice(self._rows, first_text, None), first_text):
            ids = self._tokens(row, number)
            while used < len(ids):
                piece = ids[used : used + self._length - len(block)]
                block += piece
                used += len(piece)
                if len(block) == self._length:
                    yield {"input_ids": block}, [number, used]
                    block, whole_blocks = [], True
            used = 0
        if block and not whole_blocks:
            yield {"input_ids": block}, [number + 1, 0]

    def _tokens(self, row: Any, number: int) -> list[int]:
        columns = columns_of(row)
        if "text" not in columns:
            found = f"{', '.join(map(repr, row)):.300}"
            raise UsageError(f"Row {number} has no text column, only {found}. Map one with --columns text=THEIRS.")
        try:
            text = as_text(columns["text"])
        except BadRow as reason:
            raise UsageError(f"Row {number} can't be used: {reason}.") from None
        if not text.strip():
            return []
        ids = with_bos(self._bos, self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        return ids if ids[-1:] == [self._eos] else [*ids, self._eos]
