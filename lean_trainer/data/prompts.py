"""Rows for reinforcement learning: a prompt to sample from, and an answer for the rewards."""

from collections.abc import Iterator, Mapping
from typing import Any

from lean_trainer.data.chat.messages import Chat, Message, with_arguments
from lean_trainer.data.chat.renderer import Renderer, renderer_of
from lean_trainer.data.chat.shapes import Text, read_shape
from lean_trainer.data.dataset import hash_contents, iter_rows, map_stream
from lean_trainer.data.encoding import about_row, tokenizer_state
from lean_trainer.data.rows import ANSWER_COLUMNS, CHAT_COLUMNS, BadRow, RowReader
from lean_trainer.errors import UsageError


def prompt_rows(rows: Any, tokenizer: Any = None, *, instruction: str = "") -> Any:
    """Rows with `prompt`, and `answer` if the data has one. Other columns are kept.

    The prompt is messages, the last of which ends with the `instruction`. For a `tokenizer` with no chat template it is
    text. A Dataset gives a Dataset, an IterableDataset gives an IterableDataset, and anything else gives a list.
    """
    import datasets

    from lean_trainer.data.files.cache import CompactJson, cached_rows

    renderer = None if tokenizer is None else renderer_of(tokenizer)

    def convert(values: Any, number: int) -> dict[str, Any]:
        try:
            return prompt_row(RowReader(values), renderer, instruction)
        except UsageError as error:
            raise about_row(number, error) from None

    def convert_all() -> Iterator[dict[str, Any]]:
        return (convert(values, number) for number, values in enumerate(iter_rows(rows)))

    if isinstance(rows, datasets.IterableDataset):
        return map_stream(rows, convert)
    if isinstance(rows, datasets.Dataset) and len(rows):
        state = None if tokenizer is None else tokenizer_state(tokenizer)
        return cached_rows(["prompts", hash_contents(rows), state, instruction], convert_all, prompt=CompactJson())
    return list(convert_all())


def prompt_row(row: RowReader, renderer: Renderer | None, instruction: str) -> dict[str, Any]:
    row.require_switched_on()
    answer = _take_answer(row)
    chat = read_shape(row, needs_reply=False)
    is_opening = isinstance(chat, Text) and answer is None and not instruction
    if isinstance(chat, Text):
        chat = Chat([{"role": "user", "content": chat.reply}])
    turns = (with_arguments(turn, as_json=False) for turn in chat.messages)
    messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in turns]
    reply = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None
    if answer is None and reply is not None:
        row.require_approval()
        answer = reply
    if not any(message["content"].strip() for message in messages):
        raise BadRow("the prompt is empty")
    # The chat's own column goes: it would be a second copy of the prompt.
    result = {name: value for name, value in row.values.items() if name not in CHAT_COLUMNS}
    if renderer and not renderer.template.exists and is_opening:
        result["prompt"] = messages[0]["content"]  # to be continued, as plain text is in supervised learning
    elif renderer and not renderer.template.exists:
        example = reply or (answer if isinstance(answer, str) else "")
        result["prompt"] = _plain_prompt(renderer, chat, messages, instruction, example)
    elif renderer and renderer.is_rendered(messages):
        before, header, after = messages[0]["content"].rpartition(renderer.reply_header)
        result["prompt"] = [messages[0] | {"content": _lines(before, instruction) + header + after}]
        result["prompt_is_rendered"] = True  # so that a run which wrapped it in a second turn sees changed data
    else:
        result["prompt"] = [*messages[:-1], messages[-1] | {"content": _lines(messages[-1]["content"], instruction)}]
    given = {"answer": answer, "tools": chat.tools, "chat_template_kwargs": chat.arguments or None}
    return result | {name: value for name, value in given.items() if value is not None}


def _take_answer(row: RowReader) -> Any:
    """An answer is for the rewards and needn't be text, so it is kept out of the chat."""
    column, verl = row.find(*ANSWER_COLUMNS), row.columns.get("reward_model")
    nested = verl.get("ground_truth") if isinstance(verl, Mapping) else None
    answer = row.columns[column] if column else nested
    row.columns |= {name: None for name in ANSWER_COLUMNS if name in row.columns}
    return answer


def _plain_prompt(renderer: Renderer, chat: Chat, messages: list[Message], instruction: str, reply: str) -> str:
    """The prompt as supervised learning would put it before `reply`."""
    if chat.tools:
        raise BadRow("tools need a chat template")
    last = messages[-1]["content"]
    if last.rstrip(" ").endswith((":", "=")):  # a cue such as "A: " must stay at the end, for the model to continue
        last = _lines(instruction, last)
    elif instruction:
        last, reply = _lines(last, instruction), ""
    return renderer.plain_prompt([*messages[:-1], messages[-1] | {"content": last}], reply)[0]


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
