"""Finding the reply after the reasoning, and its final answer. No pattern here may take more than linear time."""

import re
from typing import NamedTuple

from lean_trainer.rl.answers.values import DISBELIEF, DOUBT, HEDGE, MAX_ANSWER, VERDICT, WORD, tidy

MAX_REPLY = 50_000  # characters, after the reasoning
MAX_MARKS = 100

# What opens the reasoning, and what the reply follows.
TAGS = {
    r"<(?:seed:)?(?:think|thinking|reasoning)>": r"</(?:seed:)?(?:think|thinking|reasoning)>",  # Qwen, DeepSeek, GLM
    r"\[THINK\]": r"\[/THINK\]",  # Mistral
    r"<\|channel>(?:thought)?": r"<channel\|>",  # Gemma 4
    r"<\|channel\|>": r"<\|channel\|>final[^\n]{0,30}?<\|message\|>",  # gpt-oss, whose other channels are no reply
    r"to=self<\|message\|>": r"to=user<\|message\|>",  # Muse
    r"<\|content_thinking\|>": r"<\|content_text\|>",  # Inkling
}
OPENING, CLOSING = re.compile("|".join(TAGS)), re.compile("|".join(TAGS.values()))
# A tag that ends the prompt, or that starts the model's turn. One inside a sentence is only an instruction.
OPENED_BY_PROMPT = re.compile(rf"(?:{OPENING.pattern})\s*\Z|(?<=[\n>])(?:{OPENING.pattern})[^<>]*\Z")

HASHES = re.compile(r"(?<!#)####(?!#)[\s*]*+(?:(?:the )?(?:final )?answer\b(?: is\b)?[\s*:]*+)?(.*)", re.I)
NO_ANSWER = re.compile(r"#|<[a-z ]*>['\"`]", re.I)  # after '####': more hashes, or the instruction being quoted
STATED = re.compile(r"\banswer(?: is\b|\**+:)[\s*:]*+(.+?)(?=[.!]\s|!?$)", re.I | re.M)
# Numbers that only label a part of the working: 'Step 2', or the '2.' of a list.
STEP = re.compile(
    r"\b(?:steps?|part|case|method|example|question|problem|day) \d+|^[#* ]*+\d+[.)](?=[ *]++\w)", re.I | re.M
)
LABEL = "\0"  # stands where such a label was
SENTENCE_END = re.compile(r"[.!](?:\s|\Z)|\n")

# The text around a marked answer may be anything, unless it takes the answer back.
HEDGE_BEFORE = re.compile(
    rf"(?:{HEDGE.pattern}|\b(?:than|twice|half of)|\d(?:,| and| to| [-+*/]) |[<>≠≤≥](?<!answer>))[ ,*$\\(]*\Z", re.I
)
HEDGE_AFTER = re.compile(
    rf"\W*(?:{DOUBT})\b"  # 'or ...'
    rf"|\W*(?:(?:this|that|which|it|is|was) ){{0,3}}(?:{VERDICT})\b(?! \w+s\b)"  # 'That is wrong'
    rf"|.*?\b(?:{DOUBT}|actually|wait)\W++(?:[a-z']++\W++){{0,2}}\d"  # 'Wait, it is 73'
    r"|[\s,]+[\d.]+(?:[,\n]|\Z)",  # a list of guesses
    re.I | re.S,
)


class Mark(NamedTuple):
    """An answer, and where it stands in the reply."""

    start: int
    end: int
    answer: str


def reply_after_reasoning(text: str) -> str:
    """What follows the reasoning. It is empty if the reasoning never closes.

    A sampled text has a `prefix`, the end of its prompt, which tells whether the chat template opened the reasoning.
    """
    opened = OPENED_BY_PROMPT.search(getattr(text, "prefix", ""))
    *reasoning, reply = CLOSING.split(opened[0] + text if opened else text)
    if OPENING.search(reply):
        return ""
    return reply.lstrip() if reasoning else reply


def reply_of(text: str) -> str:
    """What follows the reasoning, less control tokens such as <|END_RESPONSE|>. Empty if it is too long to read."""
    reply = reply_after_reasoning(text)
    if len(reply) > MAX_REPLY or len(re.findall(r"####|\\boxed|\\fbox|(?i:answer(?: is|\**+:))", reply)) > MAX_MARKS:
        return ""
    return re.sub(r"<\|\w+\|>", "", reply).strip()


def hash_marks(reply: str, *, in_words: bool = False) -> list[Mark]:
    """The '####' lines that give an answer, as opposed to a Markdown heading or a placeholder."""
    last_digit, last_box = _after_last_digit(reply) - 1, reply.rfind("\\boxed")
    marks = []
    for match in HASHES.finditer(reply):
        if NO_ANSWER.match(match[1]):
            continue
        answer = tidy(match[1])
        more_follows = (last_box if in_words else max(last_box, last_digit)) >= match.end()
        is_heading = answer.endswith(":") or STEP.match(answer) or (WORD.match(answer) and more_follows)
        # One that is too long stays, as an empty answer, so that no earlier number counts in its place.
        if len(match[1]) > MAX_ANSWER or (re.search(r"[^\W_]", answer) and not is_heading):
            marks.append(Mark(*match.span(), answer))
    return marks


def marked_answers(reply: str, *, in_words: bool = False) -> list[str]:
    """The last marked answer, with any that stand right before it. An empty one is hedged or can't be read."""
    lines = [mark for mark in hash_marks(reply, in_words=in_words) if "\\boxed" not in reply[mark.start : mark.end]]
    marks = sorted(lines + _boxes(reply))
    if not marks:
        stated = [Mark(*match.span(), tidy(match[1])) for match in STATED.finditer(reply)]
        marks = [mark for mark in stated if in_words or not WORD.match(mark.answer)]
    if not marks:
        return []
    chosen = [marks.pop()]
    while marks and len(WORD.findall(reply[marks[-1].end : chosen[0].start])) <= 1:
        chosen.insert(0, marks.pop())
    start, end = chosen[0].start, chosen[-1].end
    before, after = reply[max(start - 80, 0) : start], reply[end : end + 80]
    if HEDGE_BEFORE.search(before[-30:]) or DISBELIEF.search(before) or HEDGE_AFTER.match(after):
        return [""]
    return list(dict.fromkeys(mark.answer for mark in chosen))


def last_statement(reply: str) -> str:
    """The last sentence with a number in it, for a reply that marks no answer. The 2 of 'Step 2' is no such number."""
    reply = STEP.sub(LABEL, reply)
    position = _after_last_digit(reply)
    before, after = reply[max(position - MAX_ANSWER // 2, 0) : position], reply[position:]
    rest = re.split(rf"{SENTENCE_END.pattern}| \((?=[a-z])", after, maxsplit=1)[0]
    if _goes_on(after) or HEDGE_AFTER.match(after[len(rest) :][:80]):
        return ""
    return tidy(SENTENCE_END.split(before)[-1] + rest)


def _after_last_digit(reply: str) -> int:
    found = re.search(r"\d", reply[::-1])
    return len(reply) - found.start() if found else 0


def _goes_on(rest: str) -> bool:
    """Whether the working went on after the number's sentence, as in a text that was cut off."""
    later = SENTENCE_END.split(rest, maxsplit=1)[1:]
    return bool(later) and (LABEL in later[0] or bool(re.search(r"[^\W\d_]{2}[ ,:]*+\Z", later[0][-20:])))


def _boxes(reply: str) -> list[Mark]:
    marks = []
    opening, depth = None, 0
    for token in re.finditer(r"\\(?:boxed|fbox) *+\{|\\[{}]|[{}]", reply):
        if token[0] in ("\\{", "\\}"):
            continue
        if opening is None:
            if len(token[0]) > 1:
                opening, depth = token, 1
            continue
        depth += -1 if token[0] == "}" else 1
        if depth == 0:
            marks.append(Mark(opening.start(), token.end(), tidy(reply[opening.end() : token.start()])))
            opening = None
    if opening is not None:  # Cut off inside the box.
        marks.append(Mark(opening.start(), len(reply), ""))
    return marks
