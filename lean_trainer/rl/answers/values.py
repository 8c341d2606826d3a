"""Reading the value out of an answer. The forms that state a value are listed here, and anything else states none."""

import re
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

MAX_ANSWER = 300  # characters

# Three letters or more that are neither a LaTeX command nor a function.
WORD = re.compile(r"(?<![\w\\])(?<!\\begin\{)(?<!\\end\{)(?!(?:sqrt|sin|cos|tan|log|exp)\b)[^\W\d_]{3,}")
DOUBT = r"or|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be"
VERDICT = r"wrong|incorrect|false|not (?:right|correct|it|the answer)"
HEDGE = re.compile(rf"\b(?:{DOUBT}|{VERDICT}|not|\w+n't|never|either|at least|at most|up to)\b", re.I)
# A clause that is only reported, in order to doubt it: 'I doubt it is', 'I don't think that the answer is'.
DISBELIEF = re.compile(
    r"(?:\b(?<!no )(?<!without )(?<!without a )(?:doubt(?:s|ed|ful)?|den(?:y|ies)|unlikely|unsure|no way)"
    r"|(?:not|n['\u2019]t|never) (?:\w+ )?(?:think|believe|say|claim|mean|sure|certain|true|the case)"
    rf"|\b(?:{VERDICT}|impossible|a mistake) (?:that|to (?:think|say|claim)))"
    r"\b(?:(?!\b(?:but|so)\b)[^.!?,;:\n])*+\Z",
    re.I,
)

# Applied in order, these leave one spelling for each thing.
SPELLINGS = [
    (r"</?[a-z_ ]*(?:answer|number|result|value)[a-z_ ]*>|\[[a-z ]*answer[a-z ]*\]", " "),  # placeholders and tags
    (r"^\s*<([^<>]+)>\s*$", r"\1"),  # <72>
    (r"(?<=[\w)])\*\*(?=[\d(])", "^"),  # 2**3, which is no bold
    (r"\\(?:text\w*|mathrm|mbox)\s*\{([^{}]*)\}", r" \1"),
    (r"\\(?:mathbf|boxed)\s*\{([^{}]*)\}", r"\1"),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\*\*|[`✅✓]|(?<!\\)\\[!()\[\]]|°|\^\{?\\circ\}?", ""),  # Markdown, math mode, degrees
    (r"\\?[$€£¥₹]|\b(?:USD?|EUR|GBP|Rs)\b\.?", ""),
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

# A number as it is written in a result: 1,200.5, 3/4, 2 1/2, 1e-7, 1.2 \times 10^{6} or 25%. No other arithmetic.
NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<sign>[-+]))?"
    r"(?:(?:(?P<whole>\d+) )?(?P<numerator>\d+) ?/ ?(?P<denominator>[1-9]\d*)"
    r"|(?P<decimal>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.\d+|\d+)"
    r"(?:(?:e| ?(?:\\cdot|\\times|[x*]) ?10\^\{?)(?P<exponent>[-+]?\d{1,3})\}?)?)"
    r"(?P<percent>%?)",
    re.I,
)
NUMBER_SPELLINGS = [
    (r"^[(\[{]([^()\[\]{}]*)[)\]}]$", r"\1"),
    (r"(?<=\w) \([\d. ]+(?:[-+*/][\d. ]+)+\)$", ""),  # the working, as in '72 (48 + 24)'
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    (r"^10\^(?=\{?-)", "1*10^"),
    (r"(?i)(?<!\d )\b(?:negative|minus) (?=[\d.])", "-"),
    (r"(?:(?<=[a-z]{2})|(?<=[ \d]m)) ?(?:\^\{?[23]\}?|[²³])", ""),  # the power of a unit
    (r"\\approx|≈", "="),
]

# Nouns and verbs are too many to list, so they are known by their endings or their place. These never pass for one.
_CHANGES = (
    r"(?:or|but|except|than|unlike|besides?|over|under|above|below|beyond|near|nearly|almost|close|plus|minus|less"
    r"|twice|thrice|hal[fv]|doubl|tripl|quadrupl|squar(?!es)|cubed|divid|multipli|exceed|negat|revers|factorial|sqrt"
    r"|dozen|hundred|thousand|[a-z]+illion|third|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th|power|backward"
    r"|one|two|three|four|five|six|seven|eight|nine|ten)(?:e?[ds]?|ing)\b"
)
_WORD = rf"(?!{_CHANGES})[a-z][a-z'\u2019-]+\b"
_BE = r"(?:is|are|was|were|be|been|equals?|(?:it|that)['\u2019]s)\b"
_VERB = (
    rf"(?!times)(?:(?-i:{_WORD}(?:(?<=[a-rtv-z]s)|(?<=ed)|(?<=ing)|(?<=ew)|(?<=ught)))|(?:had|have|ate|broke|came"
    r"|cost|cut|did|drank|drove|earn|found|gave|given|get|got|kept|left|lost|made|make|need|paid|pay|put|ran|read|rode"
    r"|saw|sent|set|slept|sold|spend|spent|take|taken|took|went|won|wrote)\b)"
)
_AUXILIARY = r"(?:s?he|they|we|will|would|can|could|must|should|to|ha[sd]|have)(?: still| only| also| then| each)?"
_OBJECT = (
    r"(?:him|her|them|it|us|you|out|down|up|off|on|back|away|home|(?-i:[A-Z][a-z]+)"
    rf"|(?:the|an?|his|her|its|their|each)(?: (?!of\b|{_BE}){_WORD}){{1,2}})"
)
_AMOUNT = (
    r"(?:total|sum|profit|loss|cost|price|salary|average|speed|rate|time|distance|length|height|area|weight|value)"
)

# What may stand before a value. Each form may be followed by such words as 'about' or 'a total of'.
_LEAD_INS = [
    r"^(?:in|at|after|for|by)?|[a-z][,;]|:",  # 'in', 'Total:'
    rf"\b(?:{_BE}|so|thus|hence|therefore|answer|result|total|altogether)",  # 'the cost is'
    rf"(?:[\w,] {_VERB}|\b{_AUXILIARY} {_WORD})(?: {_OBJECT})?",  # 'it takes him', 'she can pay the owner'
    rf"\b{_WORD} (?:in|for|at|to|with|by|after)",  # 'it comes to'
]
_FILLER = (
    rf"(?:for )?(?:an?|the) (?:(?:\w+ )?{_AMOUNT}|(?:total|combined) \w+) of|exactly|about|approximately|around|each"
    r"|only|just|still|now|then|also|therefore|equal to|worth|another|an additional|an extra"
)
LEAD_IN = re.compile(rf"(?:{'|'.join(_LEAD_INS)})(?> ?\b(?:{_FILLER}))* ?\Z", re.I)

# What may stand right after it: a unit, which is a plural or is listed, or a phrase such as 'in all' or 'are left'.
SHORT_UNITS = {
    **{"mm": "millimeter", "cm": "centimeter", "m": "meter", "km": "kilometer", "ml": "milliliter", "l": "liter"},
    **{"mg": "milligram", "g": "gram", "kg": "kilogram", "lb": "pound", "oz": "ounce", "ft": "foot", "feet": "foot"},
    **{"s": "second", "sec": "second", "min": "minute", "h": "hour", "hr": "hour"},
}
# Verbs that look like plurals, as in '72 fails'. One is a unit only if the question counts it.
_NO_PLURAL = (
    r"(?:is|as|was|has|this|does|seems|looks|appears|sounds|fails|misses|errs|loses|lies|differs|disagrees|contradicts"
    r"|violates|misleads|sucks|stinks|(?:over|under|mis)(?:shoots|counts|states|estimates))$"
)
UNIT = re.compile(
    rf"(?!{_NO_PLURAL}){_WORD}(?<=[^su]s)|{'|'.join([*SHORT_UNITS, *SHORT_UNITS.values()])}"
    r"|[a-z]*(?:men|people|children|fish)|teeth|sheep|deer|geese|mice|fruit|dice|year|mile|inch|pair"
    r"|[ap]\.?m|[cf]|bc|ad|[b-df-hj-np-tv-xz]{2,3}"  # mph, kWh, the end of 72nd
)
PHRASE = re.compile(
    r"$|(?:in|for|per|an?|each|every|of|on|at|to|from|with|after|before|during|by|out of|this|that|last|next|now|today"
    r"|more|fewer|extra|left|leftover|total|altogether|together|combined|overall|remain|remains|remaining|apiece|worth"
    rf"|change|profit|back|[a-z]+(?:day|ily|hly|kly|rly|lly)|[a-z]+er than|(?:{_BE}|will be) (?:{_VERB}|still|in"
    r"|correct|right|(?:the|my|our)(?: final| correct| right)? (?:answer|result|total|number|amount)))\b"
)
# The rest of the sentence may be anything that does no more arithmetic, such as 'plus one' or 'and a half'.
MORE_ARITHMETIC = re.compile(rf"(?:^(?!than|over|under|less)|\b(?:by|over|and|and a|of a|to the) ){_CHANGES}|in half")
FORMULA_END = re.compile(r"(?<=[\d})%]),? (?=[a-z]{2}|[mgshl]$)(?!sqrt|sin|cos|tan|log|ln|exp)")
# Numbers there that are no second answer, as in '72 clips in 2 months'.
ASIDE = re.compile(r"\b(?:(?:in|for|per|after|over|on|at|with|every|each)(?: the)?|all) [\d,.]+[ -](?=[a-z])")


class Value(NamedTuple):
    text: str  # the number or formula alone
    unit: str = ""
    number: Fraction | None = None  # None for a formula


def tidy(answer: str) -> str:
    """The answer without Markdown, currency signs and end punctuation. Empty if it is too long."""
    if len(answer) > MAX_ANSWER:
        return ""
    for pattern, replacement in SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    return answer


def read_number(answer: str, *, nouns: Collection[str] = (), last: bool = False) -> Value | None:
    """The number that a tidied answer states: the first one after any working, or with `last` the last one.

    `nouns` are taken for units, though they are no plurals.
    """
    for pattern, replacement in NUMBER_SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    result = _result_of(answer)
    matches = list(NUMBER.finditer(result))
    if not matches:
        return None
    match = matches[-1 if last else 0]
    number = _number_of(match)
    if number is None or not _leads_in(result[: match.start()]):
        return None
    unit = _unit_of(result[match.end() :], nouns, is_singular=abs(number) <= 1)
    return None if unit is None else Value(match[0], unit, number)


def read_formula(answer: str, *, nouns: Collection[str] = (), is_equation: bool = False) -> Value | None:
    """The formula that a tidied answer states. Unless `is_equation`, what stands before an equals sign is working."""
    result = answer if is_equation else _result_of(answer)
    statement = re.sub(r"^.*\b(?:is|are|so|gives|get|equals):? |^[a-z ]+: ", "", result, flags=re.I)
    formula, *words = FORMULA_END.split(statement, maxsplit=1)
    unit = _unit_of("".join(words), nouns)
    # Prose is no formula, and latex2sympy would add up numbers that stand side by side.
    is_formula = re.search(r"[^\W_]", formula) and not WORD.search(formula) and not re.search(r"\d \(?\d", formula)
    is_stated = unit is not None and _leads_in(result.removesuffix(statement))
    return Value(formula, unit or "") if is_formula and is_stated else None


def counted_nouns(text: str) -> set[str]:
    """The words that a question counts, such as the 'dozen' of 'How many dozen' and the 'candy' of '3 candy'."""
    pattern = rf"(?:\bhow (?:many|much) (?:more |fewer |less )?|\d (?!and |not |the |{_BE})(?={_WORD}))([a-z]{{3,}})"
    return {noun.removesuffix("s") for noun in re.findall(pattern, text.lower())}


def _result_of(answer: str) -> str:
    """The 72 of '48 + 24 = 72' and of '72 = 48 + 24', but not of 'x = 71, x = 72'."""
    *steps, result = (side.strip() for side in re.split(r"(?<![<>!])=", answer))
    if len(steps) > 1 and re.search(r"\d(?:, |;| and\b| or\b)", steps[-1]):
        return ""
    if steps and NUMBER.fullmatch(steps[0]) and re.fullmatch(r"[\d. ()]+(?:[-+*][\d. ()]+)+", result):
        return steps[0]
    return result


def _number_of(match: re.Match[str]) -> Fraction | None:
    if match["decimal"]:
        number = Fraction(Decimal(f"{match['decimal'].replace(',', '')}e{match['exponent'] or 0}"))
    else:
        number = Fraction(int(match["numerator"]), int(match["denominator"]))
        if number.denominator != int(match["denominator"]) or number.denominator == 1:
            return None  # 144/2 is a division that is still to be done
        number += int(match["whole"] or 0)
    return -number if match["sign"] == "-" else number


def _leads_in(words: str) -> bool:
    nearest = re.sub(r"not \w+ is$", "", " ".join(words.split()[-3:]))  # 'the number not sold is' denies no number
    return bool(LEAD_IN.search(words)) and not HEDGE.search(nearest) and not DISBELIEF.search(words)


def _unit_of(words: str, nouns: Collection[str], *, is_singular: bool = False) -> str | None:
    """The unit in the words after a value, or '' if they have none. None if they are in no accepted form."""
    words = re.sub(r"/(?=[a-z]{2}|[hs]\b)", " per ", ASIDE.sub("in ", words)).lower()
    if re.search(rf"[\d\\^*+<>=?]|\b(?:{DOUBT}|{VERDICT}|at least|at most)\b|\bnot\W*$", words):
        return None
    clause = re.split(r"[.!] |,? (?:which|who|because|since|as|so|when|if)\b", words)[0]
    parts = re.findall(r"[^ ,()]+", re.sub(r"(?<=[a-z]{2})-|-(?=[a-z]{2})", " ", clause))
    for place, word in enumerate(parts[:4]):  # Up to three words may come first, as in '72 more red clips'.
        is_word = len(word) > 2 and re.fullmatch(rf"(?!and$|not$|{_BE}|{_NO_PLURAL}){_WORD}", word)
        if word.removesuffix("s") in nouns or UNIT.fullmatch(word) or (is_word and is_singular):
            rest = " ".join(parts[place + 1 :])
            if MORE_ARITHMETIC.search(rest) or (rest.startswith("is ") and not PHRASE.match(rest)):
                return None
            word = word.removesuffix("s") or word
            return SHORT_UNITS.get(word, word)
        if not (is_word or word in ("t", "square")):
            break
    rest = " ".join(parts)
    return "" if PHRASE.match(rest) and not MORE_ARITHMETIC.search(rest) else None
