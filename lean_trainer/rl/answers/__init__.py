"""Rewards for questions with one checkable answer, such as GSM8K's."""

import functools
import logging
import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from lean_trainer.rl.answers.final_answer import (
    HEDGE,
    NUMBER,
    WORD,
    hash_marks,
    last_number,
    marked_answers,
    reply_of,
    tidy,
)
from lean_trainer.rl.answers.math_worker import equivalent

__all__ = ["INSTRUCTION", "answer_reward", "format_reward", "with_instruction"]

logger = logging.getLogger(__name__)

INSTRUCTION = "Reason step by step, then end with a line of the form '#### <answer>'."

PLAIN = re.compile(rf"\+?((?:{NUMBER.pattern})(?:[eE][-+]?\d{{1,3}})?)(%?)")
# Where the words after a value start: '72 clips', '5 m' and '5km', but not '4 squared' or '3 x'.
_NO_UNIT = r"sqrt|sin|cos|tan|log|ln|exp|squared|cubed|factorial|(?:dozen|hundred|\w+illion|third|(?:four|fif|ten)th)s?"
UNIT = re.compile(
    rf"(?<=[\d}})%]),? \(?(?!(?:{_NO_UNIT})\b)(?=[^\W\d_]{{2}}|a [a-z]{{3}}|[mgshLCF]\b(?! ?[-+]))"
    r"|(?<=\d)(?=(?:[ck]m|[km]?g|ml|mph|[ap]m|st|nd|rd|th)\b|/[a-z]{2})"
)
# Numbers in those words that are no second answer, as in '72 clips in 2 months' and '9 cm^2'.
ASIDE = re.compile(r"\b(?:in|for|per|after|over|on|at|with|every|each)(?: the| all)? [\d,.]+ (?=[a-z])|\^\{?\d")


def text_of(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def with_instruction(row: dict[str, Any]) -> dict[str, Any]:
    *earlier, last = row["prompt"]
    return {"prompt": [*earlier, last | {"content": f"{last['content']}\n{INSTRUCTION}"}]}


def answer_reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 if the final answer, after '####' or in a box, is right. With no mark, the text's last number counts."""
    golds = [None if value is None else _read_gold(str(value), _is_one_answer(value)) for value in answer]
    return [
        None if gold is None else float(_is_right(reply_of(text_of(completion)), gold))
        for completion, gold in zip(completions, golds, strict=True)
    ]


def format_reward(completions: list[Any], **_: Any) -> list[float]:
    """Half for one '####' answer, and half for ending on such a line. A weak model earns the halves first."""
    rewards = []
    for completion in completions:
        reply = reply_of(text_of(completion))
        marks = [mark for mark in hash_marks(reply) if mark.answer]
        ends_on_one = bool(marks) and "\n" not in reply[marks[-1].start :]
        rewards.append(((len(marks) == 1) + ends_on_one) / 2)
    return rewards


def _is_one_answer(value: Any) -> bool:
    """A list could be alternatives or parts, and NaN is a missing value."""
    return not isinstance(value, list | tuple | dict) and not (isinstance(value, float) and math.isnan(value))


@functools.lru_cache(maxsize=4096)  # A group shares its gold, and one warning is enough.
def _read_gold(value: str, is_one_answer: bool) -> str | None:
    text = reply_of(value) if is_one_answer else ""
    answers = marked_answers(text, in_words=True) or ["" if "\n" in text or "####" in text else tidy(text)]
    if not all(answers):
        logger.warning("No final answer was found in %.80r, so answer_reward skips its row.", value)
        return None
    gold = ", ".join(answers)
    formula = _split_unit(gold)[0]
    if _is_words(gold):
        is_readable = not NUMBER.search(gold) or len(WORD.findall(gold)) < 3  # else a sentence around a number
    else:
        is_readable = bool(PLAIN.fullmatch(formula)) or equivalent(formula, formula)
    if not is_readable:
        logger.warning("The answer %.80r is no number or formula, so only that very text is right.", gold)
    return gold


def _is_words(gold: str) -> bool:
    """Whether to compare as text. As formulas, 'on' would equal 'no', and the time 2:30 would equal 1:15."""
    value = _split_unit(gold)[0]
    return bool(
        WORD.search(value) or re.search(r"\d:\d\d|\d{4}-\d\d-\d\d", value) or not re.search(r"[\d\\+=^/<>]", value)
    )


def _is_right(reply: str, gold: str) -> bool:
    in_words = _is_words(gold)
    answers = marked_answers(reply, in_words=in_words)
    if not answers:
        is_prose = "\n" in reply or WORD.search(reply) or re.search(r"\b(?:is|so)\b", reply, re.I)
        answers = [last_number(reply) if is_prose and not in_words else tidy(reply)]
    if ", ".join(answers).casefold() == gold.casefold():
        return True
    if in_words:
        return all(answer.strip("()").casefold() == gold.strip("()").casefold() for answer in answers)
    return all(_same_value(gold, answer) for answer in answers)


def _same_value(gold: str, answer: str) -> bool:
    expected, expected_unit = _split_unit(gold)
    if PLAIN.fullmatch(expected):
        if HEDGE.search(answer):
            return False
        answer = _result_of(answer)
    given, unit = _split_unit(answer)
    if unit and expected_unit and unit.casefold().rstrip("s") != expected_unit.casefold().rstrip("s"):
        return False
    if HEDGE.search(unit) or re.search(r"\d", ASIDE.sub("", unit)):
        return False
    if (first := PLAIN.fullmatch(expected)) and (second := PLAIN.fullmatch(given)):
        return _same_number(first, second)
    # Prose is no formula, and latex2sympy would add up numbers that stand side by side.
    if not re.search(r"[^\W_]", given) or WORD.search(given) or re.search(r"\d \(?\d", given):
        return False
    return equivalent(expected, given)


def _result_of(answer: str) -> str:
    """The 72 of '48 + 24 = 72' and of 'She sold 72', but not of 'x = 71, x = 72'."""
    *steps, result = re.split(r"(?<![<>!])=|\\approx|≈", answer)
    if any(re.search(r", |;|\band\b", step) for step in steps[1:]):
        return ""
    result = re.sub(r"\b(?:negative|minus) ", "-", result.strip(), flags=re.I)
    return re.sub(r"^(?=[^\W\d_]{2})(?:[^\W\d_]|[ ,.':])*[ :](?=[-\d(\\.])", "", result)


def _split_unit(answer: str) -> tuple[str, str]:
    """Split '72 clips' into the value and the words after it. '2 and 3' is all value."""
    match = UNIT.search(answer)
    if match is None or re.match(r"(?:and|or)\b", answer[match.end() :]):
        return answer, ""
    return answer[: match.start()], answer[match.end() :]


def _same_number(first: re.Match[str], second: re.Match[str]) -> bool:
    a, b = (Fraction(Decimal(match[1].replace(",", ""))) for match in (first, second))
    if first[2] == second[2]:
        return a == b
    # Data sets write 25% both as 25 and as 0.25.
    return a == b or (a == 100 * b if first[2] else b == 100 * a)
