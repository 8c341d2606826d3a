"""Calling users' reward functions, which have TRL's signature."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from lean_trainer.errors import TrainingError, UsageError

Reward = Callable[..., Any]
STANDARD = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class Score:
    total: float | None  # None if no function scored the completion
    parts: dict[str, float | None]
    not_finite: int


class Rewards:
    def __init__(self, functions: Reward | Sequence[Reward], weights: Sequence[float]) -> None:
        functions = [functions] if callable(functions) else list(functions)
        if not functions or not all(map(callable, functions)):
            raise UsageError("`rewards` must be one or more functions.")
        if weights and len(weights) != len(functions):
            raise UsageError(f"reward_weights has {len(weights)} values for {len(functions)} reward functions.")
        self.weights = list(weights) or [1.0] * len(functions)
        self.functions: dict[str, Reward] = {}
        for index, function in enumerate(functions):
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            self.functions[f"{name}_{index}" if name in self.functions else name] = function
        self.runner: asyncio.Runner | None = None

    def check(self, columns: Collection[str]) -> None:
        """Refuse a function that requires something it won't be given."""
        offered = [*STANDARD, *(column for column in columns if column != "prompt")]
        for name, function in self.functions.items():
            for parameter in inspect.signature(function).parameters.values():
                named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
                if named and parameter.default is parameter.empty and parameter.name not in offered:
                    raise UsageError(
                        f"The reward {name} requires '{parameter.name}', which is no column of the data. "
                        f"A reward can take: {', '.join(offered)}."
                    )

    def score(self, rows: Sequence[dict[str, Any]], texts: list[str], ids: list[list[int]]) -> list[Score]:
        """Score completion i of rows[i]. A chat's completion is passed as a list of one message."""
        if not rows:
            return []
        arguments: dict[str, list[Any]] = {
            column: [row.get(column) for row in rows] for column in {c: None for row in rows for c in row}
        }
        prompts = arguments.pop("prompt")
        chats = [
            t if isinstance(p, str) else [{"role": "assistant", "content": t}]
            for p, t in zip(prompts, texts, strict=True)
        ]
        arguments |= {"prompts": prompts, "completions": chats, "completion_ids": ids}
        results = {name: _call(name, function, arguments) for name, function in self.functions.items()}
        if waiting := {name: result for name, result in results.items() if inspect.isawaitable(result)}:
            # One event loop for the whole run, as clients bind to theirs. In a thread, as the caller may have one.
            self.runner = self.runner or asyncio.Runner()
            with ThreadPoolExecutor(1) as thread:
                results |= thread.submit(self.runner.run, _await_all(waiting)).result()
        columns = [_numbers(name, result, len(rows)) for name, result in results.items()]
        return [self._combine(values) for values in zip(*columns, strict=True)]

    def _combine(self, values: Sequence[float | None]) -> Score:
        usable = [value if value is not None and math.isfinite(value) else None for value in values]
        terms = [weight * value for weight, value in zip(self.weights, usable, strict=True) if value is not None]
        parts = dict(zip(self.functions, usable, strict=True))
        return Score(math.fsum(terms) if terms else None, parts, usable.count(None) - list(values).count(None))


def _call(name: str, function: Reward, arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        return function(**{key: list(value) for key, value in arguments.items() if takes_all or key in parameters})
    except Exception as error:
        raise _failure(name, error) from error


async def _await_all(waiting: dict[str, Any]) -> dict[str, Any]:
    results = dict(zip(waiting, await asyncio.gather(*waiting.values(), return_exceptions=True), strict=True))
    for name, result in results.items():
        if isinstance(result, Exception):
            raise _failure(name, result) from result
    return results


def _failure(name: str, error: Exception) -> TrainingError:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return TrainingError(f"The reward {name} raised {error!r} at {place.filename}:{place.lineno}.")


def _numbers(name: str, result: Any, count: int) -> list[float | None]:
    try:
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise TrainingError(f"The reward {name} must return a list of numbers or None, not {result!r:.80}.") from None
    if len(values) != count:
        raise TrainingError(f"The reward {name} returned {len(values)} values for {count} completions.")
    return values
