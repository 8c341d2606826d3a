"""Tools: reading the calls in a reply, answering them with the user's functions, and a calculator."""

import ast
import inspect
import json
import operator
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from lean_trainer.data.chat.messages import Message, with_arguments
from lean_trainer.data.chat.renderer import renderer_of
from lean_trainer.data.chat.template import QUESTION
from lean_trainer.errors import TrainingError, UsageError, masked
from lean_trainer.rl.answers import reply_after_reasoning

TAGGED = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
FORM = 'a call must be JSON such as {"name": ..., "arguments": {...}}'
ToolCall = dict[str, Any]  # as in transformers' messages. One that can't be read has an `error`, and no name.

# The calculator's limits and operations.
MAX_CHARACTERS, MAX_BITS = 200, 1000
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


class ToolCallParser:
    def __init__(self, tokenizer: Any, response_template: Mapping[str, Any] | None) -> None:
        self._tokenizer = tokenizer
        self._response_template = response_template or getattr(tokenizer, "response_template", None)
        template = renderer_of(tokenizer).template
        template.require()
        if "tools" not in template.variables:
            raise UsageError("The chat template doesn't show the model its tools. Pass another --chat-template.")
        if self._response_template:
            try:
                tokenizer.parse_response("", self._response_template, prefix="")
            except (ValueError, TypeError, LookupError) as error:
                raise UsageError(f"The response_template can't be used: {error}") from None
            return
        call = _call_of({"name": "tool", "arguments": {"key": 1}})
        reply = {"role": "assistant", "content": "", "tool_calls": [call | {"id": "call00001"}]}
        text = template.try_render([QUESTION, with_arguments(reply, as_json=template.wants_json_arguments)])
        if call not in _tagged_calls(text):
            raise UsageError(
                "Tool calls can't be read: the tokenizer has no `response_template`, and the chat template doesn't "
                "write JSON in <tool_call> tags. Pass response_template= (--response-template), or write an "
                "environment."
            )

    def parse(self, text: str, ids: list[int], context: list[int], schemas: list[Any]) -> Message:
        """The reply's `tool_calls` and the `content` beside them, or nothing if it makes no call."""
        if not self._response_template:
            content, calls = TAGGED.sub("", text).strip(), _tagged_calls(text)
        else:
            try:
                message = self._tokenizer.parse_response(ids, self._response_template, prefix=context, tools=schemas)
                content, calls = message.get("content") or "", [*map(_call_of, message.get("tool_calls") or [])]
            except Exception as error:  # it parses whatever the model wrote
                content, calls = text, [_unreadable(f"the reply can't be read ({error!s:.200})")]
        # Mistral's templates want ids of nine letters and digits.
        calls = [{"id": f"call{number:05d}"} | call for number, call in enumerate(calls, start=1)]
        return {"content": content, "tool_calls": calls} if calls else {}


def _tagged_calls(text: str) -> list[ToolCall]:
    """A call that is only mentioned in the reasoning is not made."""
    calls = []
    for body, closing in TAGGED.findall(reply_after_reasoning(text)):
        try:
            calls.append(_call_of(json.loads(body)) if closing else _unreadable("</tool_call> is missing"))
        except (ValueError, RecursionError):
            calls.append(_unreadable(FORM))
    return calls


def _call_of(value: Any) -> ToolCall:
    value = value.get("function", value) if isinstance(value, dict) else value
    if isinstance(value, dict) and isinstance(value.get("name"), str) and value.keys() <= {"name", "arguments", "id"}:
        arguments = value.get("arguments", {})
        if isinstance(arguments, dict):
            return {"type": "function", "function": {"name": value["name"], "arguments": arguments}}
    return _unreadable(FORM)


def _unreadable(problem: str) -> ToolCall:
    return {"type": "function", "function": {"name": "", "arguments": {}}, "error": problem}


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        if not isinstance(functions, Sequence):
            raise UsageError("`tools` must be a list of functions.")
        self.schemas = [schema_of(function) for function in functions]
        self.functions = {each["function"]["name"]: f for each, f in zip(self.schemas, functions, strict=True)}
        if len(self.functions) < len(functions):
            raise UsageError(f"Two tools have the same name. The names are: {', '.join(self.functions)}.")

    async def answer(self, call: ToolCall, run: Callable[..., Awaitable[Any]]) -> Message:
        """The model is told of its own mistakes, and of a tool's exception."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if "error" in call:
            content = f"Error: {call['error']}."
        elif name not in self.functions:
            content = f"Error: there is no tool named {name!r:.100}. The tools are: {', '.join(self.functions)}."
        else:
            try:
                result = await run(self.functions[name], **arguments)
            except Exception as error:
                result = masked(f"Error: {type(error).__name__}: {error}")
            content = _as_text(name, result)
        content = content.encode(errors="replace").decode()  # JSON's escapes let a model write half a character
        return {"role": "tool", "name": name if name in self.functions else "error", "content": content}


def _as_text(name: str, result: Any) -> str:
    def as_json_value(value: Any) -> Any:
        kind = type(value)
        has_no_text = kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__
        if has_no_text or isinstance(value, bytes | bytearray | memoryview | Iterator) or inspect.isasyncgen(value):
            raise TypeError(f"a {kind.__name__} has no text to show")
        if isinstance(value, set | frozenset):
            return sorted(value, key=str)
        return value.tolist() if hasattr(value, "tolist") else str(value)  # an array's text leaves out its middle

    try:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=as_json_value)
    except (TypeError, ValueError) as error:
        raise TrainingError(f"The tool {name} must return text or JSON values: {error}.") from None


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise UsageError(f"A tool must be a function or a method, not {function!r:.100}.")
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UsageError(
            f"The tool {function.__name__} can't be described: {error} It needs type hints, and a docstring with Args."
        ) from None


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // % **, such as "(17 + 4) * 2.5".
    """
    text = str(expression).strip()
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {MAX_CHARACTERS} characters")
    value = _calculate(ast.parse(text, "expression", mode="eval").body)
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"


def _calculate(node: ast.expr) -> Fraction:
    """It walks the syntax tree, so nothing that a model writes is run as code."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            result = Fraction(str(number))
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            result = OPERATORS[type(op)](_calculate(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            first, second = _calculate(left), _calculate(right)
            if isinstance(op, ast.Pow) and abs(second) > MAX_BITS:
                raise ValueError("the power is too large")
            result = Fraction(OPERATORS[type(op)](first, second))
        case _:
            raise ValueError("only numbers, brackets and + - * / // % ** can be used")
    if max(result.numerator.bit_length(), result.denominator.bit_length()) > MAX_BITS:
        raise ValueError("the result has too many digits")
    return result
