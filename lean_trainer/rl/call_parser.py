"""Reading a reply as a message with tool calls, in the format that the chat template writes them."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from lean_trainer.data.chat.messages import Chat, Message, tool_call
from lean_trainer.data.chat.renderer import renderer_of
from lean_trainer.data.chat.replies import shared_length
from lean_trainer.data.chat.template import QUESTION
from lean_trainer.data.rows import REASONING_KEYS, BadRow
from lean_trainer.errors import UsageError
from lean_trainer.rl.call_formats import CALL_FORMATS, CallFormat

ToolCall = dict[str, Any]  # as in transformers' messages. One that can't be read has an `error`, and no name.
TOOL_NAME = re.compile(r"[\w .:/-]+")  # some templates show it beside the result, so it must hold no markup
PROMPT_TAIL = 32  # tokens, enough to hold a tag that opens the reasoning
UNREADABLE = "the call is malformed or unfinished"

PROBE_ARGUMENTS = {"text": "a b", "count": 2}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "A text."},
                "count": {"type": "integer", "description": "A number."},
            },
            "required": ["text", "count"],
        },
    },
}


class ToolCallParser:
    """Without a `response_template`, it takes the first that reads back a call which the chat template has rendered.

    The tokenizer's own is tried first. It is also the last resort, since a chat template may render no calls.
    """

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], response_template: Mapping[str, Any] | None) -> None:
        self._tokenizer, self._stop_ids, self._template = tokenizer, stop_ids, renderer_of(tokenizer).template
        self._template.require()
        if "tools" not in self._template.variables:
            raise UsageError("The chat template doesn't show the model its tools. Pass another --chat-template.")
        formats = []
        if given := response_template or getattr(tokenizer, "response_template", None):
            try:
                tokenizer.parse_response("", given, prefix="")
            except (ValueError, TypeError, LookupError) as error:
                raise UsageError(f"The response_template can't be used: {error}") from None
            formats.append(CallFormat(dict(given), UNREADABLE))
        if not response_template:
            formats = self._reading_the_probe([*formats, *CALL_FORMATS]) or formats
        if not formats:
            raise UsageError(
                "Tool calls can't be read: the tokenizer has no `response_template`, and the chat template doesn't "
                "write them as Qwen, Llama 3.1, Mistral, GLM, Gemma 4 or gpt-oss do. Pass response_template= "
                "(--response-template), or write an environment."
            )
        self._format = formats[0]

    def parse(self, reply: list[int] | str, context: list[int], schemas: list[Any], *, finished: bool) -> Message:
        """The reply's `content`, `reasoning_content` and `tool_calls`, as far as they can be told apart.

        A call has an `id` only if the model wrote one.
        """
        if self._format not in CALL_FORMATS:
            message = self._read(self._format, reply or "", context, schemas)
            if not finished and "tool_calls" in message:  # this response template may take half a call for a whole one
                message["tool_calls"][-1] = _unreadable(self._format)
            return message
        # Ours name no stop token, so that any will do. Text is parsed far faster than ids if many tokens are special.
        if not isinstance(reply, str):
            reply = self._tokenizer.decode(reply[:-1] if reply and reply[-1] in self._stop_ids else reply)
        return self._read(self._format, reply, self._tokenizer.decode(context[-PROMPT_TAIL:]), schemas)

    def _read(self, form: CallFormat, reply: list[int] | str, prompt: list[int] | str, schemas: list[Any]) -> Message:
        try:
            parsed = self._tokenizer.parse_response(reply, form.response_template, prefix=prompt, tools=schemas)
        except Exception:  # it parses whatever the model wrote
            return {"tool_calls": [_unreadable(form)]}
        message: Message = {}
        if "content" in form.response_template["fields"]:
            message["content"] = str(parsed.get("content") or "").strip()
        if reasoning := "".join(str(parsed.get(key) or "") for key in REASONING_KEYS).strip():
            message["reasoning_content"] = reasoning
        if calls := parsed.get("tool_calls"):
            calls = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [_checked_call(call, form, schemas) for call in calls]
        return message

    def _reading_the_probe(self, formats: list[CallFormat]) -> list[CallFormat]:
        call = tool_call("probe", PROBE_ARGUMENTS)
        turn = {"role": "assistant", "content": "", "tool_calls": [call | {"id": "call00001"}]}
        chat = self._template.adapted(Chat([QUESTION, turn], [PROBE_TOOL]))
        try:
            prompt, text = self._template.render(chat, [QUESTION], as_prompt=True), self._template.render(chat)
        except BadRow:
            return []
        start = shared_length(text, prompt)
        if start < len(prompt):  # the prompt ends with a tag that the reply lacks, and they may part inside it
            start = max(text.rfind("<", 0, start + 1), 0)
        stops = "|".join(re.escape(self._tokenizer.decode([token])) or "(?!)" for token in self._stop_ids) or "(?!)"
        reply, *rest = re.split(f"({stops})", text[start:], maxsplit=1)

        def reads_it(form: CallFormat) -> bool:
            sampled = reply if form in CALL_FORMATS else reply + "".join(rest[:1])
            calls = self._read(form, sampled, text[:start], [PROBE_TOOL]).get("tool_calls", ())
            return [each["function"] for each in calls] == [call["function"]]

        return [*filter(reads_it, formats)]


def _checked_call(parsed: Any, form: CallFormat, schemas: list[Any]) -> ToolCall:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) and parsed.get("end") != "" else None
    if not (isinstance(function, dict) and function.keys() <= {"name", "arguments", "id"}):
        return _unreadable(form)
    name, arguments = function.get("name"), function.get("arguments", {})
    if not (isinstance(name, str) and TOOL_NAME.fullmatch(name) and isinstance(arguments, dict)):
        return _unreadable(form)
    if form.has_bare_values:
        functions = (schema.get("function", schema) for schema in schemas)
        parameters = next((each.get("parameters") for each in functions if each.get("name") == name), None) or {}
        arguments = {key: _typed(value, key, parameters) for key, value in arguments.items()}
    # Mistral's models write an id of nine letters and digits, and expect it with the result.
    has_id = isinstance(parsed.get("id"), str) and re.fullmatch("[a-zA-Z0-9]{9}", parsed["id"])
    return tool_call(name, arguments) | ({"id": parsed["id"]} if has_id else {})


def _unreadable(form: CallFormat) -> ToolCall:
    return tool_call("", {}) | {"error": form.advice}


def _typed(value: Any, key: str, parameters: dict[str, Any]) -> Any:
    """transformers casts a value only to a type that its schema names in place, and only from JSON.

    pydantic puts a nested object behind a `$ref`, and Qwen3-Coder's first template writes lists as Python does.
    """
    try:
        is_text = _allows_text(parameters["properties"][key], parameters)
    except (LookupError, TypeError, AttributeError, RecursionError):  # an agent's schema may be anything
        is_text = True
    if isinstance(value, str) and not is_text:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value)))  # only data is read, and no code is run
    return value


def _allows_text(schema: Any, parameters: dict[str, Any]) -> bool:
    schema = parameters.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)
    if any(isinstance(choice, str) for choice in schema.get("enum", ())) or "string" in schema.get("type", ()):
        return True
    return any(_allows_text(choice, parameters) for choice in schema.get("anyOf") or schema.get("oneOf") or ())
