"""Rewards for questions with one checkable answer, such as GSM8K's."""

import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from lean_trainer.errors import UsageError
from lean_trainer.rl.answers.final_answer import (
    hash_marks,
    last_statement,
    marked_answers,
    reply_after_reasoning,
    reply_of,
)
from lean_trainer.rl.answers.math_worker import equivalent
from lean_trainer.rl.answers.values import WORD, Value, counted_nouns, read_formula, read_number, tidy

__all__ = ["answer_reward", "format_reward", "reply_after_reasoning"]

MAX_GOLD_WORDS = 15  # No reply would repeat a longer text word for word.
# Times, dates, scores and ranges. As formulas, 2:30 would equal 1:15, and 2-1 would equal 3-2.
NOT_ARITHMETIC = re.compile(r"\d:\d\d|^\d+(?: ?- ?\d+)+(?: [a-z ]+)?$|\d{4}-\d\d-\d\d|\d+/\d+/\d+")
# x = 5 is no plain 5, since y = 5 doesn't answer it, and the c of 3c is no unit.
ALGEBRA = re.compile(r"[A-Za-z].*=|\d(?!(?:[ck]m|[km]?g|ml|mph|[ap]m|st|nd|rd|th)$)[a-z]{1,3}$")
# A gold that is one of a few choices makes only those choices its kind.
CHOICES = ("yes|no", "true|false", r"[a-z]")


class Gold(NamedTuple):
    text: str
    value: Value | None  # None: it is compared as text


class Reply(NamedTuple):
    text: str  # after any reasoning
    cut_off: bool


def answer_reward(
    completions: list[Any], answer: list[Any], prompts: list[Any] | None = None, **_: Any
) -> list[float | None]:
    """1 if the final answer, after '####' or in a box, is right. With no mark, the reply's last number counts."""
    return _scores(_is_right, completions, answer, prompts)


def format_reward(
    completions: list[Any], answer: list[Any] | None = None, prompts: list[Any] | None = None, **_: Any
) -> list[float | None]:
    """Half for one '####' answer of the gold's kind, and half for ending on such a line."""
    if answer is None:
        return [_format_score(_reply(completion), None, "") for completion in completions]
    return _scores(_format_score, completions, answer, prompts)


def _scores(
    judge: Callable[[Reply, Gold, str], float], completions: list[Any], golds: list[Any], prompts: list[Any] | None
) -> list[float | None]:
    cases = zip(completions, golds, prompts or [""] * len(completions), strict=True)
    return [
        None if gold is None else float(judge(_reply(completion), _gold(gold), _question(prompt)))
        for completion, gold, prompt in cases
    ]


def _check(row: Mapping[str, Any]) -> None:
    if row.get("answer") is not None:
        _gold(row["answer"])


# GRPOTrainer calls these on the rows before the first step.
answer_reward.check_row = format_reward.check_row = _check  # type: ignore[attr-defined]


def _reply(completion: str | list[dict[str, Any]]) -> Reply:
    if isinstance(completion, str):
        return Reply(reply_of(completion), getattr(completion, "cut_off", False))
    replies = [message["content"] for message in completion if message.get("role", "assistant") == "assistant"]
    return _reply((replies[-1] or "") if replies else "")


def _question(prompt: str | list[dict[str, Any]] | None) -> str:
    """An agent's row needn't have a prompt."""
    return str(prompt[-1]["content"]) if prompt and not isinstance(prompt, str) else str(prompt or "")


def _gold(value: Any) -> Gold:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | dict):
        golds = {_gold(item) for item in (value.values() if isinstance(value, dict) else value) if item is not None}
        if len(golds) != 1:
            raise UsageError(
                f"The answer {value!r:.80} isn't one answer, and several could be alternatives or parts. Pick one, "
                "as with --columns answer=answer.0, or use a reward of your own."
            )
        return golds.pop()
    return _gold_of_text("" if isinstance(value, float) and math.isnan(value) else str(value))


@functools.lru_cache(maxsize=4096)  # A group shares its gold.
def _gold_of_text(source: str) -> Gold:
    reply = reply_of(source)
    # A list that was written out as text, as in a CSV file. [0, 1] is an interval.
    if re.fullmatch(r"""\[["'].*["']\]""", reply):
        return _gold([item.replace("\\\\", "\\") for _, item in re.findall(r"""(["'])(.*?)\1""", reply)])
    reply = re.sub(r"\A\[([^,\[\]]*)\]\Z", r"\1", reply)
    answers = marked_answers(reply, in_words=True) or ["" if "\n" in reply or "####" in reply else tidy(reply)]
    text = ", ".join(answers)
    value = None
    if re.search(r"[\d\\+=^/<>]", text) and not NOT_ARITHMETIC.search(text):
        nouns = counted_nouns(text)
        formula = read_formula(text, nouns=nouns, is_equation=True)
        value = formula if formula and ALGEBRA.search(text) else read_number(text, nouns=nouns) or formula
    if not all(answers) or (value is None and len(WORD.findall(text)) > MAX_GOLD_WORDS):
        raise UsageError(
            f"No final answer was found in {source!r:.80}. Give a number, a formula or a few words, alone or marked "
            "with '####' or \\boxed{}. Otherwise filter the row out, or use a reward of your own."
        )
    return Gold(text, value)


def _format_score(reply: Reply, gold: Gold | None, question: str) -> float:
    marks = [mark for mark in hash_marks(reply.text) if mark.answer]
    if gold is not None:
        marks = [mark for mark in marks if _is_same_kind(mark.answer, gold, counted_nouns(question))]
    ends_on_one = bool(marks) and not reply.cut_off and "\n" not in reply.text[marks[-1].start :]
    return ((len(marks) == 1) + ends_on_one) / 2


def _is_same_kind(answer: str, gold: Gold, nouns: Collection[str]) -> bool:
    if _plain(answer) == _plain(gold.text):
        return True
    if gold.value is not None:
        return _read(answer, gold.value, nouns) is not None
    for choices in CHOICES:
        if re.fullmatch(choices, _plain(gold.text)):
            return bool(re.fullmatch(choices, _plain(answer)))
    return bool(re.search(r"\d" if NOT_ARITHMETIC.search(gold.text) else r"[^\W\d_]", answer))


def _is_right(reply: Reply, gold: Gold, question: str) -> bool:
    answers = marked_answers(reply.text, in_words=gold.value is None)
    if _plain(", ".join(answers or [tidy(reply.text)])) == _plain(gold.text):
        return True
    if gold.value is None:
        return bool(answers) and all(_plain(answer) == _plain(gold.text) for answer in answers)
    nouns = counted_nouns(f"{question} {gold.text}")
    values = [_read(answer, gold.value, nouns) for answer in answers]
    if not answers:
        if reply.cut_off and reply.text[-1:].isdigit():  # it may be the start of a longer number
            return False
        values = [_read(last_statement(reply.text), gold.value, nouns, last=True)]
    return all(value is not None and _is_equal(value, gold.value, question) for value in values)


def _plain(text: str) -> str:
    return re.sub(r" ?- ?", "-", text[1:-1] if re.fullmatch(r"\([^(),]*\)", text) else text).casefold()


def _read(answer: str, gold: Value, nouns: Collection[str], *, last: bool = False) -> Value | None:
    """Only a number answers a number. `17 + 25` may equal it, but is the question over again."""
    if gold.number is not None:
        return read_number(answer, nouns=nouns, last=last)
    return read_formula(answer, nouns=nouns, is_equation=bool(re.search("[=,]", gold.text)))


def _is_equal(given: Value, gold: Value, question: str) -> bool:
    if (given.unit and gold.unit and given.unit != gold.unit) or _is_copied(given, gold, question):
        return False
    if given.number is None or gold.number is None:
        return equivalent(gold.text, given.text)
    numbers = [given.number]
    if given.text.endswith("%") != gold.text.endswith("%"):  # Data sets write 25% both as 25 and as 0.25.
        numbers.append(given.number / 100 if given.text.endswith("%") else given.number * 100)
    is_rounded = "/" in given.text + gold.text and re.search(r"\.\d{5}", given.text + gold.text)  # 0.333333 for 1/3
    return any(abs(number - gold.number) <= (abs(gold.number) / 100_000 if is_rounded else 0) for number in numbers)


def _is_copied(given: Value, gold: Value, question: str) -> bool:
    """Whether it is the question's own expression and not the gold's, as (x+1)^2 is when the task is to expand it."""
    if re.fullmatch(r"[-+\d,.]+", given.text) or (given.text.endswith("%") and given.number == gold.number):
        return False
    symbols = _symbols(given.text)
    is_in_question = re.search(rf"(?<!\d){re.escape(symbols)}(?!\d)", _symbols(question))
    return bool(is_in_question) and sorted(symbols) != sorted(_symbols(gold.text))


def _symbols(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{", r"\1/{", text).replace("√", "sqrt").replace("**", "^")
    return re.sub(r"\\(?:left|right|cdot|times)|[\s\\{}()$*\u00d7]", "", text)
