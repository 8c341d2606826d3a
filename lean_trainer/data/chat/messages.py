"""A chat, and its turns, content parts and tool calls as read from the forms in common use."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from lean_trainer.data.rows import (
    CALL_KEYS,
    CONTENT_KEYS,
    LOSS_KEYS,
    PART_KEYS,
    REASONING_KEYS,
    ROLE_KEYS,
    BadRow,
    RowReader,
    check_size,
    check_turns,
    columns_of,
    fold,
    is_switched_on,
    too_deep,
)
from lean_trainer.errors import UsageError

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
PLAIN_KEYS = {"role", "content", "weight"}
# What each type of content part holds.
PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
}
TURNS_AS_JSON = re.compile(r'\[\s*\{\s*"(role|from|content|value)"\s*:')


@dataclass
class Chat:
    messages: list[Message]  # an assistant's turn with "weight": 0 is not learned
    tools: list[Any] | None = None
    is_pair: bool = False  # from a prompt column, which may be plain text for a base model, or already rendered
    arguments: dict[str, Any] = field(default_factory=dict)  # the row's own, for the chat template

    @property
    def is_plain(self) -> bool:
        """Whether it has only roles and texts."""
        return not (self.tools or self.arguments) and all(turn.keys() <= PLAIN_KEYS for turn in self.messages)


def turns_in_text(value: Any) -> Any:
    """The turns that a string holds as JSON, as a CSV cell must. Any other value is returned as it is."""
    if isinstance(value, str) and TURNS_AS_JSON.match(value):
        with contextlib.suppress(BadRow):
            turns = parse_json(value, "the messages")
            if all(
                isinstance(turn, dict) and fold(str(turn.get("role") or turn.get("from"))) in ROLES for turn in turns
            ):
                return turns
    return value


def is_turns(value: Any) -> bool:
    """Whether a value is a list of turns, as opposed to text or a list of content parts."""
    return isinstance(value, list) and not (value and all(_is_part(item) for item in value))


def read_messages(row: RowReader, turns: Any) -> list[Message]:
    turns = parse_json(turns, "the messages")
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise BadRow("the messages are not a list of objects")
    check_turns(len(turns))
    messages = []
    for turn in map(_fields, turns):
        if "human" in turn:
            messages.append({"role": "user", "content": as_text(turn.pop("human"), row)})
            turn |= {"role": "assistant", "content": turn.pop("assistant", "")}
        messages.append(_read_turn(row, turn))
    return messages


def _read_turn(row: RowReader, turn: dict[str, Any]) -> Message:
    """Keys that aren't read here stay on the message, for the template."""
    if len(turn) == 2 and turn.get("role") in ("user", "assistant") and isinstance(turn.get("content"), str):
        return {"role": turn["role"], "content": turn["content"]}  # most turns, in a fraction of the time
    speaker = as_text(_pop(turn, ROLE_KEYS)).strip().lower()
    if speaker not in ROLES:
        raise BadRow(f"a turn has the unknown role {speaker!r:.30}" if speaker else "a turn has no role")
    role, content, calls = ROLES[speaker], _pop(turn, CONTENT_KEYS), _pop(turn, CALL_KEYS)
    if speaker == "function_call":
        content, calls = None, content
    elif content is None and not calls:
        raise BadRow("a turn has no content")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    is_on = is_switched_on(turn, "turn's key")
    if is_on and role != "assistant":
        raise UsageError(
            f"A {role} turn is marked to be learned, and only an assistant's turns can be. Remove the mark, "
            "or put the rendered chat in a `text` column to learn all of it."
        )
    others = {name: value for name, value in turn.items() if name not in LOSS_KEYS}
    message: Message = {"role": role, "content": content, **others}
    if is_on is False and role == "assistant":
        message["weight"] = 0
    if calls := parse_json(calls or None, "the tool calls"):
        message["tool_calls"] = [_read_call(call, row) for call in (calls if isinstance(calls, list) else [calls])]
    return message if isinstance(content, str) else with_text_content(message, row)


def with_text_content(message: Message, row: RowReader | None = None) -> Message:
    """The message with text for its content. An assistant's reasoning and calls move from its parts to their keys."""
    content = message.get("content")
    if message.get("role") != "assistant" or not _are_parts(content):
        return {**message, "content": as_text(content, row)}
    parts = [_read_part(part, row) for part in content]
    message = {**message, "content": "".join(value for kind, value in parts if kind == "text")}
    if thoughts := [value for kind, value in parts if kind == "reasoning"]:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls := [value for kind, value in parts if kind == "call"]:
        message["tool_calls"] = message.get("tool_calls") or calls  # a turn that has both lists its calls twice
    return message


def as_text(value: Any, row: RowReader | None = None) -> str:
    """Text, a number, or a list of content parts. `row` collects the parts' unused keys."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if not _are_parts(value):
        raise BadRow(f"a {type(value).__name__} stands where text is expected")
    parts = [_read_part(part, row) for part in value]
    if any(kind != "text" for kind, _ in parts):
        raise BadRow("reasoning or a tool call stands outside an assistant's turn")
    return "".join(text for _, text in parts)


def _read_part(given: dict[str, Any], row: RowReader | None) -> tuple[str, Any]:
    """What the part holds, and its value."""
    part = _fields(given)
    name = part.pop("type", "text")
    if (kind := PARTS.get(str(name))) is None:
        raise BadRow(f"a content part has the type {name!r:.30}, and only text is trained on (remove such parts)")
    if is_switched_on(part, "content part's key") is False:
        raise UsageError("A content part is masked, and only whole turns can be. Make it a turn of its own.")
    value = _pop(part, (name, *PART_KEYS))
    if kind == "call" and value is None:  # the part's own keys are the call's
        return kind, _read_call(part, row)
    if value is None:
        raise BadRow("a content part has no text")
    if row is not None:
        row.unused_inside |= {f"{key} (in a content part)" for key in part.keys() - LOSS_KEYS}
    return kind, _read_call(parse_json(value, "a tool call"), row) if kind == "call" else as_text(value, row)


def _are_parts(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and all(isinstance(part, dict) for part in value)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("type")) in PARTS and not any(map(value.get, ROLE_KEYS))


def reasoning_of(message: Message) -> str:
    """A reply's reasoning, from a key of its own or from <think> tags in its content."""
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    thoughts = [*(message.get(key) for key in REASONING_KEYS), inline]
    return next((thought.strip() for thought in thoughts if isinstance(thought, str) and thought.strip()), "")


def with_inline_reasoning(message: Message) -> str:
    """A reply's content, after its reasoning in <think> tags."""
    content, reasoning = message["content"], reasoning_of(message)
    return content if "</think>" in content or not reasoning else f"<think>\n{reasoning}\n</think>\n\n{content}"


def _read_call(call: Any, row: RowReader | None) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    given = {name for name, value in (call | function).items() if value is not None}
    # Llama's and Anthropic's files have their own names for the arguments.
    source = next((name for name in ("arguments", "parameters", "input", "args") if name in given), "arguments")
    if row is not None:
        row.unused_inside |= {f"{name} (in a tool call)" for name in given - {"id", "type", "function", "name", source}}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | tool_call(function["name"], function.get(source) or {})


def tool_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def with_arguments(message: Message, *, as_json: bool) -> Message:
    """The message with its tool calls' arguments as JSON strings, or as objects. Files hold either."""

    def convert(call: Any) -> Any:
        if not isinstance(call, dict) or "arguments" not in call.get("function", ()):
            return call
        arguments, text = call["function"]["arguments"], None
        while isinstance(arguments, str):  # some files have encoded them twice
            arguments, text = parse_json(arguments, "a tool call's arguments"), arguments
        if not isinstance(arguments, dict):
            raise BadRow("a tool call's arguments are not an object")
        if as_json:
            arguments = text or json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [convert(call) for call in calls]} if calls else message


def _fields(given: dict[str, Any]) -> dict[str, Any]:
    """Templates test whether a key is there, so one that holds None must go. OpenAI's files have many."""
    return {name: value for name, value in columns_of(given).items() if value is not None}


def _pop(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def parse_json(value: Any, what: str) -> Any:
    """CSV cells, and OpenAI's files, hold lists and objects as JSON strings."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except ValueError:
        raise BadRow(f"{what} can't be read as JSON") from None
    except RecursionError:
        raise too_deep() from None
    check_size(parsed)
    return parsed
