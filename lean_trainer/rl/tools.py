"""Tools: answering a model's calls with the user's functions, and a calculator."""

import ast
import inspect
import json
import operator
from collections.abc import Awaitable, Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from lean_trainer.data.chat.messages import Message
from lean_trainer.errors import TrainingError, UsageError, masked
from lean_trainer.rl.call_parser import ToolCall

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
        return {"role": "tool", "name": name or "error", "tool_call_id": call["id"], "content": content}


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
