"""Choosing the final answer out of a text. Every pattern here must take time in proportion to the text's length."""

import re
from typing import NamedTuple

MAX_REPLY = 50_000  # characters, after the reasoning
MAX_MARKS = 100
MAX_ANSWER = 300  # characters

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)")
# Three letters or more that are neither a LaTeX command nor a function.
WORD = re.compile(r"(?<![\w\\])(?<!\\begin\{)(?<!\\end\{)(?!(?:sqrt|sin|cos|tan|log|exp)\b)[^\W\d_]{3,}")
HASHES = re.compile(r"(?<!#)####(?!#)[\s*]*+(?:(?:the )?(?:final )?answer\b(?: is\b)?[\s*:]*+)?(.*)", re.I)
NO_ANSWER = re.compile(r"#|<[a-z ]*>['\"`]", re.I)  # after '####': more hashes, or the instruction being quoted
STATED = re.compile(r"\banswer(?: is\b|\**+:)[\s*:]*+(.+?)(?=[.!]\s|!?$)", re.I | re.M)
# Numbers that only label a part of the working: 'Step 2', or the '2.' of a list.
STEP = re.compile(
    r"\b(?:step|part|case|method|example|question|problem|day) \d+|^[#* ]*+\d+[.)](?=[ *]++\w)", re.I | re.M
)
LABEL = "\0"  # stands where such a label was

_DOUBT = r"or|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be"
_BOUND = r"not|isn't|either|between|than|at least|at most|wrong"
HEDGE = re.compile(rf"\b(?:{_DOUBT}|{_BOUND})\b", re.I)
HEDGE_BEFORE = re.compile(rf"(?:\b(?:{_DOUBT}|{_BOUND})|\d(?:,| and| to) |[<>≠≤≥](?<!answer>))[ ,*$\\(]*\Z", re.I)
HEDGE_AFTER = re.compile(
    rf"\W*(?:{_DOUBT})\b"  # 'or ...'
    rf"|.*?\b(?:{_DOUBT}|actually|wait)\W+(?:[a-z']+\W+){{0,2}}\d"  # 'Wait, it is 73'
    r"|[\s,]+[\d.]+(?:[,\n]|\Z)",  # a list of guesses
    re.I | re.S,
)

# Applied in order, these leave one spelling for each thing.
SPELLINGS = [
    (r"</?[a-z_ ]*(?:answer|number|result|value)[a-z_ ]*>|\[[a-z ]*answer[a-z ]*\]", " "),  # placeholders and tags
    (r"^\s*<([^<>]+)>\s*$", r"\1"),  # <72>
    (r"(?<=[\w)])\*\*(?=[\d(])", "^"),  # 2**3, which is no bold
    (r"\\(?:text\w*|mathrm|mbox)\s*\{([^{}]*)\}", r" \1"),
    (r"\\(?:mathbf|boxed)\s*\{([^{}]*)\}", r"\1"),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\*\*|`|\\?[$€£¥₹]|(?<!\\)\\[!()\[\]]|°|\^\{?\\circ\}?", ""),  # Markdown, money, math mode, degrees
    (r"[\u2212\u2013\u2014]", "-"),  # Unicode's minus and dashes
    (r"(?<=\d)(?:\{,\}| )(?=\d{3}(?!\d))", ","),  # 1 200
    (r"\s*(?:\\?%|\bper ?cent\b)", "%"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),  # 2 1/2
    (r"(?<=[\d})]),? and (?=[-\d\\(])", ", "),
    (r"(?<=\d) ?(?:thousand|k)\b", r"\\cdot 10^{3}"),
    (r"(?<=\d) million\b", r"\\cdot 10^{6}"),
    (r"(?<=\d) billion\b", r"\\cdot 10^{9}"),
    (r"√(\w+|\([^()]*\))", r"\\sqrt{\1}"),
    (r"π|(?<![a-z\\])pi\b", r"\\pi "),
    (r"\u00d7", r"\\times "),
    (r"\s+", " "),
    (r"^[ *_\"']+|[ *_\"'.,;]+$|(?<=[A-Za-z]{2})!$", ""),
]


class Mark(NamedTuple):
    """An answer, and where it stands in the reply."""

    start: int
    end: int
    answer: str


def reply_of(text: str) -> str:
    """What follows the reasoning. Empty if the reasoning never ends, or the rest is too long to read."""
    for tag in ("think", "thinking", "reasoning"):
        text = text.rpartition(f"</{tag}>")[2]
        if f"<{tag}>" in text:
            return ""
    if len(text) > MAX_REPLY or len(re.findall(r"####|\\boxed|\\fbox|(?i:answer is)", text)) > MAX_MARKS:
        return ""
    return text.strip()


def tidy(answer: str) -> str:
    """The answer without Markdown, currency signs and end punctuation. Empty if it is too long."""
    if len(answer) > MAX_ANSWER:
        return ""
    for pattern, replacement in SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    return answer


def hash_marks(reply: str, *, in_words: bool = False) -> list[Mark]:
    """The '####' lines that give an answer, as opposed to a Markdown heading or a placeholder."""
    last_digit = len(reply) - found.end() if (found := re.search(r"\d", reply[::-1])) else -1
    last_box = reply.rfind("\\boxed")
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
    if _is_hedged(reply, chosen[0].start, chosen[-1].end):
        return [""]
    return list(dict.fromkeys(mark.answer for mark in chosen))


def last_number(reply: str) -> str:
    """The last number, whole: the 4 of 3/4 or of 2^4 is no answer, and nor is the 2 of 'Step 2'."""
    reply = STEP.sub(LABEL, reply).replace("\u2212", "-").replace("-$", "-")
    numbers = list(NUMBER.finditer(reply))
    if not numbers:
        return ""
    start, end = numbers[-1].span()
    if _goes_on(reply[end:]):
        return ""
    attached = re.split(r"[\s=]", reply[max(start - MAX_ANSWER, 0) : start])[-1]
    if re.search(r"[/^{√]|\d:", attached):
        start -= len(attached)
    if _is_hedged(reply, start, end):
        return ""
    # Keep the next word, which may change the number, as in '72 million'.
    rest = re.match(r"[^\s,.!?;:)<]*(?:(?: a)? [a-z]{2,})?", reply[end : end + 40], re.I)
    return tidy(reply[start:end] + (rest[0] if rest else ""))


def _goes_on(rest: str) -> bool:
    """Whether the working went on after the number's sentence, as in a text that was cut off."""
    later = re.split(r"[.!?]\s|\n", rest, maxsplit=1)[1:]
    return bool(later) and (LABEL in later[0] or bool(re.search(r"[^\W\d_]{2}[ ,:]*+\Z", later[0][-20:])))


def _is_hedged(reply: str, start: int, end: int) -> bool:
    return bool(HEDGE_BEFORE.search(reply[max(start - 30, 0) : start]) or HEDGE_AFTER.match(reply[end : end + 80]))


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
