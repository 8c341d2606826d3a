"""Rows for reinforcement learning: a prompt to sample from, and an answer for the rewards."""

from collections.abc import Iterator
from typing import Any

from lean_trainer.data.fingerprint import hash_contents
from lean_trainer.data.shapes import CHAT_COLUMNS, BadRow, Chat, columns_of, first_of, read_shape
from lean_trainer.errors import UsageError

ANSWER_COLUMNS = ("answer", "ground_truth", "solution")


def prompt_rows(rows: Any) -> Any:
    """Rows with `prompt`, a list of messages, and `answer` if the data has one. Other columns are kept.

    A Dataset gives a Dataset, an IterableDataset gives an IterableDataset, and anything else gives a list.
    """
    import datasets

    from lean_trainer.data.cache import cached_rows

    def convert() -> Iterator[dict[str, Any]]:
        for number, row in enumerate(rows):
            try:
                yield _prompt_row(row)
            except BadRow as reason:
                raise UsageError(f"Row {number} can't be used: {reason}.") from None

    if isinstance(rows, datasets.IterableDataset):
        return datasets.IterableDataset.from_generator(convert)
    if isinstance(rows, datasets.Dataset) and len(rows):
        return cached_rows(["prompts", hash_contents(rows)], convert)[0]
    return list(convert())


def _prompt_row(row: Any) -> dict[str, Any]:
    columns = columns_of(row)
    answer = first_of(columns, ANSWER_COLUMNS)
    # An answer is for the rewards and needn't be text, so it is kept out of the chat.
    chat = read_shape({name: None if name in ANSWER_COLUMNS else row[name] for name in row}, needs_reply=False)
    if isinstance(chat, str):
        chat = Chat([{"role": "user", "content": chat}], None, is_pair=True)
    messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in chat.messages]
    if messages and messages[-1]["role"] == "assistant":
        reply = messages.pop()["content"]
        answer = reply if answer is None else answer
    if not any(message["content"].strip() for message in messages):
        raise BadRow("the prompt is empty")
    # The chat's own column goes: it would be a second copy of the prompt.
    result = {**{name: value for name, value in row.items() if name not in CHAT_COLUMNS}, "prompt": messages}
    if answer is not None:
        result["answer"] = answer
    if chat.tools:
        result["tools"] = chat.tools
    return result
