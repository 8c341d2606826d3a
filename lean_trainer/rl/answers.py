"""Rewards for questions with one checkable answer, such as GSM8K's."""

import re
from decimal import Decimal
from typing import Any

INSTRUCTION = "Reason step by step, then end with a line of the form '#### <answer>'."
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)")


def text_of(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def with_instruction(row: dict[str, Any]) -> dict[str, Any]:
    *earlier, last = row["prompt"]
    return {"prompt": [*earlier, last | {"content": f"{last['content']}\n{INSTRUCTION}"}]}


def answer_reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 if what follows '####' is the answer. With no such mark, a number is looked for at the end of the text."""
    return [
        None if a is None else float(_matches(text_of(c), str(a))) for c, a in zip(completions, answer, strict=True)
    ]


def format_reward(completions: list[Any], **_: Any) -> list[float]:
    """Half for one '####', and half for ending on such a line. A weak model earns the halves before the whole."""
    texts = [text_of(completion).strip() for completion in completions]
    return [((text.count("####") == 1) + bool(re.search(r"#### *\S.*\Z", text))) / 2 for text in texts]


def _matches(text: str, answer: str) -> bool:
    expected = answer.rpartition("####")[2].strip()
    _, marked, given = text.rpartition("####")
    if not NUMBER.fullmatch(expected):
        return given.strip().rstrip(".").casefold() == expected.rstrip(".").casefold()
    numbers = NUMBER.findall(given.replace("$", ""))
    return bool(numbers) and Decimal(numbers[0 if marked else -1].replace(",", "")) == Decimal(
        expected.replace(",", "")
    )
