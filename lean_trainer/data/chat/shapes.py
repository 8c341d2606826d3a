"""The row shapes in common use, each read as a chat, a plain text, or two of either for a preference pair."""

import json
import re
from typing import Any, NamedTuple

from lean_trainer.data.chat.messages import (
    Chat,
    Message,
    as_text,
    is_turns,
    parse_json,
    read_messages,
    turns_in_text,
    with_text_content,
)
from lean_trainer.data.chat.replies import shared_length
from lean_trainer.data.rows import (
    CHAT_COLUMNS,
    PASSAGE_COLUMNS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    SIDES,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    BadRow,
    RowReader,
    check_turns,
    fold,
    is_blank,
)
from lean_trainer.errors import UsageError

HH_REPLY = "\n\nAssistant:"  # what comes before a reply in Anthropic's HH-RLHF transcripts


class Text(NamedTuple):
    """Plain text that needs no template, of which `reply` is learned."""

    prompt: str
    reply: str


def read_shape(row: RowReader, *, needs_reply: bool) -> Chat | Text:
    prompt = row.find(*PROMPT_COLUMNS)
    if row.find(*CHAT_COLUMNS) and not (prompt and row.find("completion")):
        messages = read_messages(row, row.take(*CHAT_COLUMNS))
        roles = [message["role"] for message in messages]
        if prompt and roles[:1] == ["assistant"] and "user" not in roles:  # the chat is only the reply
            messages = _with_reply(_read_prompt(row), messages)
        elif needs_reply and roles[-1:] != ["assistant"] and (reply := row.take("completion", "response")) is not None:
            messages = _with_reply(messages, _read_reply(row, reply))
        return _make_chat(row, messages, is_pair=False)
    if prompt and (row.find(*REPLY_COLUMNS) or not needs_reply):
        messages = _read_prompt(row)
        if (reply := row.take(*REPLY_COLUMNS)) is not None:
            messages = _with_reply(messages, _read_reply(row, reply))
        return _make_chat(row, messages, is_pair=_is_one_turn(row.columns[prompt]))
    if row.find("text"):
        return Text("", as_text(row.take("text"), row))
    names = row.columns.keys()
    if names & {"text", *CHAT_COLUMNS} or (names & PROMPT_COLUMNS and (names & REPLY_COLUMNS or not needs_reply)):
        raise BadRow("a value is missing")
    raise UsageError(
        f"Can't tell what it holds from its columns: {row.names()}. Expected messages, conversations, "
        "prompt + completion, question + answer, instruction + output, or text. "
        "Map other names with --columns prompt=THEIRS completion=THEIRS."
    )


def _make_chat(row: RowReader, messages: list[Message], *, is_pair: bool) -> Chat:
    """The messages, with the row's system text, tools and template arguments."""
    check_turns(len(messages))
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        raise BadRow("a user's turn is empty")
    if messages and messages[0]["role"] == "system":
        if row.columns.get("system") == messages[0]["content"]:
            row.take("system")  # only a copy. One that differs is left unused, and so named in the summary
    elif (system := as_text(row.take(*SYSTEM_COLUMNS), row)).strip():
        messages = [{"role": "system", "content": system}, *messages]
    if not row.find(*TOOL_COLUMNS, "chat_template_kwargs"):
        return Chat(messages, is_pair=is_pair)
    tools = parse_json(row.take(*TOOL_COLUMNS) or [], "the tools") or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow("the tools are not a list of objects")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    arguments = parse_json(row.take("chat_template_kwargs") or {}, "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise BadRow("chat_template_kwargs is not an object")
    return Chat(messages, tools or None, is_pair, arguments)


def _read_prompt(row: RowReader) -> list[Message]:
    """The turns before a row's reply: Alpaca's history, then the prompt."""
    messages = _read_history(row) if row.find("history") else []
    column, prompt = row.find(*PROMPT_COLUMNS), turns_in_text(row.take(*PROMPT_COLUMNS))
    if is_turns(prompt):
        return messages + read_messages(row, prompt)
    text = as_text(prompt, row)
    if "instruction" in row.columns and (column == "input" or (column == "instruction" and not text.strip())):
        raise BadRow("the instruction is missing (to use the input alone, pass --columns prompt=input)")
    if not text.strip():
        raise BadRow("the prompt is empty")
    return [*messages, {"role": "user", "content": _with_details(row, text, is_instruction=column == "instruction")}]


def _with_details(row: RowReader, text: str, *, is_instruction: bool) -> str:
    """A prompt's text, with the other columns that it is about."""
    if is_instruction:  # they come after an instruction, as in Alpaca
        questions = _texts(row, ("question", "query", "problem"), unless_in=text)
        return "\n\n".join([text, *_texts(row, PASSAGE_COLUMNS), *questions, *_texts(row, ("input",))])
    if isinstance(row.columns.get("input"), str):  # any other input is for the rewards, like a program's tests
        text = "\n\n".join([text, *_texts(row, ("input",), unless_in=text)])
    return "\n\n".join([*_texts(row, PASSAGE_COLUMNS, unless_in=text), text]) if row.find(*PASSAGE_COLUMNS) else text


def _texts(row: RowReader, names: tuple[str, ...], *, unless_in: str = "") -> list[str]:
    """The columns' texts, without those that are blank, or that the prompt holds already."""
    texts = []
    for value in [row.take(name) for name in names if name in row.columns]:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            texts += value
        elif isinstance(value, dict) or is_turns(value):
            texts.append(json.dumps(value, ensure_ascii=False, default=str))
        else:
            texts.append(as_text(value, row))
    return [text for text in texts if text.strip() and not _holds(unless_in, text.strip())]


def _holds(prompt: str, text: str) -> bool:
    """A short text, such as "a", may be inside a word by chance, so it counts only where it stands alone."""
    if text not in prompt:
        return False
    return len(text) > 20 or bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", prompt, re.ASCII))


def _is_one_turn(prompt: Any) -> bool:
    turns = turns_in_text(prompt)
    return not is_turns(turns) or len(turns) == 1


def _read_history(row: RowReader) -> list[Message]:
    history = parse_json(row.take("history") or [], "the history")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRow("the history is not a list of [prompt, reply] pairs")
    return read_messages(row, [{"human": asked or "", "assistant": answered} for asked, answered in history])


def _read_reply(row: RowReader, reply: Any) -> list[Message]:
    """A reply given as text, as content parts, as one turn or as several."""
    turns = [reply] if isinstance(reply, dict) else turns_in_text(reply)
    if is_turns(turns):
        return read_messages(row, turns)
    return [with_text_content({"role": "assistant", "content": reply}, row)]


def _with_reply(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """The prompt's turns, none of them learned, then the reply's, which may begin with a copy of them."""
    context = [{**message, "weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return context + (reply[len(prompt) :] if reply[: len(prompt)] == prompt else reply)


def read_preference(row: RowReader) -> list[Chat] | list[Text]:
    """The chosen side and the rejected one."""
    sides = _read_sides(row)
    if _are_transcripts(row, sides):
        end = len(row.take(*PROMPT_COLUMNS) or "") or _end_of_shared_prompt(*sides)
        return [Text(side[:end], side[end:]) for side in sides]
    replies = [_read_reply(row, side) for side in sides]
    column = row.find(*PROMPT_COLUMNS)
    if _is_whole_chat(row, replies[0]):
        prompt, column = [], None
    else:
        prompt = _read_prompt(row) if column else read_messages(row, row.take(*CHAT_COLUMNS) or [])
    chats = [_with_reply(prompt, reply) for reply in replies]
    shared = 0
    while shared < min(map(len, chats)) - 1 and chats[0][shared] == chats[1][shared]:
        shared += 1
    if any(len(chat) == shared or chat[shared]["role"] != "assistant" for chat in chats):
        raise BadRow("the two sides differ before the assistant's reply, so they answer different prompts")
    if not shared:
        raise BadRow("the two sides share no prompt")
    is_pair = column is not None and _is_one_turn(row.columns[column])
    return [_make_chat(row, _with_reply(chat[:shared], chat), is_pair=is_pair) for chat in chats]


def _read_sides(row: RowReader) -> list[Any]:
    sides = [turns_in_text(row.take(*names)) for names in SIDES.values()]
    if all(map(is_blank, sides)):
        raise BadRow(
            f"both sides are missing from {row.names()} (map other names with --columns chosen=THEIRS rejected=THEIRS)"
        )
    for name, side in zip(SIDES, sides, strict=True):
        if is_blank(side) or (isinstance(side, str) and side.isspace()):
            raise BadRow(f"the {name} side is missing")
    if sides[0] == sides[1]:
        raise BadRow("the chosen and rejected sides are the same")
    return sides


def _are_transcripts(row: RowReader, sides: list[Any]) -> bool:
    """Whether the sides are texts that hold their own prompt, with or without a copy of it beside them."""
    if row.find(*CHAT_COLUMNS) or not all(isinstance(side, str) for side in sides):
        return False
    if (column := row.find(*PROMPT_COLUMNS)) is None:
        return True
    prompt = row.columns[column]
    return isinstance(prompt, str) and bool(prompt.strip()) and all(side.startswith(prompt) for side in sides)


def _is_whole_chat(row: RowReader, side: list[Message]) -> bool:
    """Whether a side holds its own prompt, so that a text prompt or `messages` beside it is only a copy."""
    column = row.find(*PROMPT_COLUMNS)
    return side[0]["role"] != "assistant" and not (column and is_turns(turns_in_text(row.columns[column])))


def _end_of_shared_prompt(chosen: str, rejected: str) -> int:
    """The prompt is what two transcripts share: up to the last reply in HH's format, else up to a word's start."""
    shared = chosen[: shared_length(chosen, rejected)]
    if HH_REPLY in shared:
        end = shared.rindex(HH_REPLY) + len(HH_REPLY)
    else:
        end = max(shared.rfind(" "), shared.rfind("\n") + 1) or len(shared)  # some scripts have no spaces
    if not shared[:end].strip():
        raise BadRow("the two sides share no prompt")
    return end


def refuse_preference(row: RowReader) -> None:
    """Supervised learning has no use for a rejected side. Says how to train on the chosen one."""
    if (column := row.find(*SIDES["chosen"])) is None:
        return
    if row.columns.keys().isdisjoint(SIDES["rejected"]) and row.find("text", "messages", "target", "completion"):
        return
    chosen = turns_in_text(row.take(column))
    if _are_transcripts(row, [chosen]):
        ours = "text"
    else:
        ours = "messages" if is_blank(chosen) or _is_whole_chat(row, _read_reply(row, chosen)) else "completion"
    theirs = next(name for name in row.values if fold(name) == column)
    raise UsageError(
        f"It is a preference pair (columns {row.names()}). Train on such rows with the dpo recipe, "
        f"or on their chosen side with --columns {ours}={theirs}."
    )
