"""The errors that `lean-train` reports as one short message, and what makes text safe to show."""

import math
import os
import re
from functools import lru_cache
from typing import Any

__all__ = ["Interrupted", "OtherRankFailed", "TrainingError", "UsageError"]

# Control characters other than tab and line feed, text-direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

MASK = "***"
_SECRET_NAME = (
    r"(?:(?:api|access|secret|private|auth|subscription)[_-]?keys?|(?:api|access|auth|bearer|refresh|hf|hub)[_-]?token"
    r"|password|passwd|passphrase|secret|credentials?|authorization)"
)
# Each matches a secret, after a group with the text that gives it away.
_SECRETS_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://[^\s/:@]{0,200}:)(?!\d+/)[^\s\"]{1,500}(?=@)",  # a URL's password
        r"(https?://)[^\s/:@?]{1,500}(?=@)",  # a token in place of the user's name
        r"([?&](?:[\w.-]{0,40}(?:key|token|secret|password|signature|credential)|sig|auth|pwd|appid)=)[^\s&#'\"]+",
        r"(authorization['\"]?[:=] ?b?['\"]?(?:bearer|basic|token) |\bbearer (?=[a-z.]*[\d_-]|\w{16}))[\w.~+/=-]+",
        rf"({_SECRET_NAME}['\"]? ?[:=] ?b?['\"])(?!bearer |basic |token )[^'\"\n]+",
        rf"({_SECRET_NAME}=|api[_-]?key: |--[\w-]{{0,40}}{_SECRET_NAME} (?=[a-z]*[\d_-]))[^\s&,)'\"]+",
        # A well-known prefix, then 16 characters that are no word. A folder may be named hf_qwen2_sft_seed0_final.
        r"(\b)(?:sk-|hf_|gh[pousr]_|github_pat_|xox[abp]-|AIza)[\w-]{0,99}?(?-i:(?![a-z]{16}))[a-z\d]{16}[\w-]*",
    )
]
_WORD = re.compile(r"([a-z]{0,20}([A-Z][a-z]{2,20})*|[A-Z]{1,20})\d{0,2}")  # answer, GoldAnswer, ANSWER, v2
_SHORTEST_SECRET = 8  # a shorter one, such as vLLM's "EMPTY", could be ordinary text
_known_secrets: set[str] = set()


def printable(text: str) -> str:
    """Text that is safe to print: characters that a terminal would act on are shown as escapes, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def masked(text: str) -> str:
    """The text with `***` for passwords, keys and tokens: what looks like one, and what this process was given."""
    known = _known_secrets | _secrets_among(tuple(os.environ.items()))
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


@lru_cache(maxsize=1)  # every string of every setting is masked, and the environment seldom changes
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    return frozenset(value for name, value in variables if is_secret(name, value))


def is_secret(name: str, value: object) -> bool:
    """Whether a setting holds a credential. `judge_key="k3y-..."` does, and `answer_key="gold"` names a column."""
    name = name.lower().rstrip("_0123456789")
    if not isinstance(value, str) or not value:
        return False
    if re.search(f"{_SECRET_NAME}$", name):
        return True
    if not re.search(r"(^|[_-])(key|token)$", name) or len(value) < _SHORTEST_SECRET:
        return False
    is_text = re.search(r"[^!-~]|[<\[]", value)  # spaces, other alphabets, or a tokenizer's token, as "<|end|>"
    return not is_text and not all(_WORD.fullmatch(part) for part in re.split(r"[_./-]", value))


def masked_settings(value: Any, name: str = "") -> Any:
    """JSON values with their secrets masked. From now on `masked` knows those secrets, wherever a text quotes them."""
    if isinstance(value, dict):
        return {key: masked_settings(each, str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [masked_settings(each, name) for each in value]
    if is_secret(name, value):
        _known_secrets.add(value)
        return MASK
    return masked(value) if isinstance(value, str) else value


class _MaskedError(Exception):
    def __init__(self, *parts: object) -> None:
        super().__init__(*(masked(part) if isinstance(part, str) else part for part in parts))


class UsageError(_MaskedError, ValueError):
    """Input or a setting that can't be used. The message names the cause and the way out."""


def require_in_range(name: str, value: float | None, *, at_least: float = -math.inf, above: float = -math.inf) -> None:
    """Refuse a number that is too small, infinite or NaN. None means unset, and passes."""
    if value is not None and not (at_least <= value < math.inf and value > above):
        bound = f"above {above}" if above > at_least else f"at least {at_least}"
        raise UsageError(f"{name} must be {'finite' if above == at_least else bound}, not {value}.")


class TrainingError(_MaskedError, RuntimeError):
    """A run that started and can't go on."""


class OtherRankFailed(TrainingError):
    """Raised on the ranks that were waiting for one that failed. That rank raises the cause."""


class Interrupted(SystemExit):
    """A signal stopped the run, and its state is saved. Left uncaught, it ends the process with status 75."""

    STATUS = 75  # EX_TEMPFAIL: schedulers read it as "try again"

    def __init__(self) -> None:
        super().__init__(self.STATUS)
