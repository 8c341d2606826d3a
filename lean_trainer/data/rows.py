"""What each key of a row, a turn or a content part means, and the limits on a row's size.

A key that nothing reads is named in the summary.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from lean_trainer.errors import UsageError
from lean_trainer.objectives.rows import MASKS, OTHER_INPUTS

# Keys that are used. In each tuple, the first that is present is the one read.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "problem", "input")
REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer")
SYSTEM_COLUMNS = ("system", "system_prompt")
TOOL_COLUMNS = ("tools", "functions")
ANSWER_COLUMNS = ("answer", "ground_truth", "solution")
SIDES = {"chosen": ("chosen", "preferred_output"), "rejected": ("rejected", "non_preferred_output")}
PASSAGE_COLUMNS = ("context", "contexts", "passage", "paragraph", "article")  # all of these join the prompt
SHAPE_COLUMNS = {*CHAT_COLUMNS, *PROMPT_COLUMNS, *REPLY_COLUMNS, *SIDES, "text", "source", "target"}
TEMPLATE_COLUMNS = frozenset({"chat_template_kwargs"}).union(
    CHAT_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS, TOOL_COLUMNS, *SIDES.values()
)
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value")
CALL_KEYS = ("tool_calls", "function_call")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PART_KEYS = ("text", "value", "content", *REASONING_KEYS)

# Keys that switch the loss on or off, each with the value that means on. They are honoured on rows and turns.
SWITCHES = {
    **dict.fromkeys(("weight", "loss_weight", "sample_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("loss", "train", "training", "trainable", "learn"), True),
    "masked": False,
}
SWITCH_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}

# Keys that would change the loss in a way that can't be honoured, each with the reason.
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios", *OTHER_INPUTS)
OTHER_MASKS = ("mask", "loss_weights", "train_detail", "training_detail", "roles_to_train", "train_on_inputs")
REFUSED = {
    **dict.fromkeys(MEDIA, "holds images, audio or video, and only text is trained on"),
    **dict.fromkeys(OTHER_MASKS, 'picks targets in a way that is not supported (mark a turn with "weight": 0 instead)'),
    **dict.fromkeys(MASKS, "has a value for each token, and so needs `input_ids` beside it"),
    "shift_labels": "holds shifted targets, and only `labels` that line up with `input_ids` are read",
}
# Columns that are false where the row is an example of what not to say, as in KTO's data.
APPROVALS = ("label", "kto_tag")
LOSS_KEYS = frozenset({*SWITCHES, *REFUSED})

MAX_ROW_CHARACTERS = 10_000_000  # about two million tokens. A tokenizer needs up to 200 bytes for each character
MAX_TURNS = 10_000
MAX_DEPTH = 100
MAX_DIGITS = 1000

_SURROGATE = re.compile("[\ud800-\udfff]")
_SIZED = (str, list, tuple, dict)
_HUGE = 10**MAX_DIGITS


class BadRow(UsageError):
    """One row can't be used. The message is the reason, worded alike for all such rows so that they can be counted."""


class UnwantedRow(BadRow):
    """The user asked to leave this row out: by a limit that they set, or by a column that switches it off."""


class RowReader:
    """A row's columns, with a record of which were read and of what the summary should say about it."""

    def __init__(self, values: Any) -> None:
        self.values, self.columns = values, columns_of(values)
        if isinstance(request := self.columns.get("input"), dict) and "messages" in request:  # as in OpenAI's pairs
            self.values = {name: value for name, value in values.items() if value is not request} | request
            self.columns = columns_of(self.values)
        self.notes: set[str] = set()
        self.unused_inside: set[str] = set()  # keys of turns, tool calls and content parts
        self._size = 0
        self._used: set[str] = set()

    def find(self, *names: str) -> str | None:
        """The first of these columns that has a value."""
        for name in names:
            if self.columns.get(name) is not None:
                return name
        return None

    def take(self, *names: str) -> Any:
        """The value of the first of these columns that has one."""
        if (name := self.find(*names)) is None:
            return None
        value = self.columns[name]
        if name not in self._used:
            if isinstance(value, list):
                check_turns(len(value))
            self._size = check_size(value, self._size)
            self._used.add(name)
        return value

    def pop(self, name: str) -> Any:
        """Take out a column of tokens, which the caller checks and applies by itself."""
        value, self.columns[name] = self.columns[name], None
        self.values = {key: item for key, item in self.values.items() if fold(key) != name}
        return value

    def require_switched_on(self) -> None:
        if LOSS_KEYS.isdisjoint(self.columns):
            return
        self._used.update(self.columns.keys() & SWITCHES.keys())
        if is_switched_on(self.columns, "column") is False:
            raise UnwantedRow("a column switches the row's loss off")

    def require_approval(self) -> None:
        for name in APPROVALS:
            if (value := self.columns.get(name)) is None:
                continue
            # Beside a bare text, a number is the text's class.
            negatives = ("false", "0", "0.0", "-1", "-1.0") if self.find(*CHAT_COLUMNS, *REPLY_COLUMNS) else ("false",)
            if isinstance(value, str | int | float) and fold(value) in negatives:
                raise UsageError(
                    f"Its `{name}` is {fold(value)}, which marks a bad reply, and it would be learned as a good one. "
                    f"Filter such rows out, or pair them with good ones for the dpo recipe. {way_to_ignore(name)}"
                )

    def names(self) -> str:
        return f"{', '.join(map(repr, self.values)):.300}"

    def unused(self) -> list[str]:
        unused = sorted(self.unused_inside)
        for name, value in self.values.items():
            was_read = (folded := fold(name)) in self._used and self.columns[folded] is value
            if not was_read and not is_blank(value):
                unused.append(str(name))
        return unused


def is_switched_on(fields: Mapping[str, Any], kind: str) -> bool | None:
    """Whether a row, turn or content part asks to be learned; None if it doesn't say. Refuses other loss keys."""
    answers = []
    for name in sorted(fields.keys() & LOSS_KEYS):
        if is_blank(value := fields[name]):
            continue
        way_out = way_to_ignore(name) if kind == "column" else "To train without it, remove it."
        if name not in SWITCHES:
            raise UsageError(f"The {kind} `{name}` {REFUSED[name]}. {way_out}")
        check_size(value)
        if (setting := SWITCH_VALUES.get(str(value).strip().lower())) is None:
            raise UsageError(f"The {kind} `{name}` is {value!r:.40}, and a loss weight must be 0 or 1. {way_out}")
        answers.append(setting == SWITCHES[name])
    return all(answers) if answers else None


def way_to_ignore(column: str) -> str:
    return f"To train without the column, remove it, or rename it with --columns unused={column}."


def columns_of(row: Any) -> dict[str, Any]:
    """The row under names that ignore case."""
    if not isinstance(row, (dict, Mapping)):  # the test for a dict is much faster
        raise UsageError(f"A row must be a dict of columns, not a {type(row).__name__}.")
    columns: dict[str, Any] = {}
    for name, value in row.items():
        if columns.get(folded := fold(name)) is None:
            columns[folded] = value
    return columns


@functools.lru_cache(maxsize=1024, typed=True)  # it is called for each key of each row
def fold(name: Any) -> str:
    return str(name).strip().lower()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def check_size(value: Any, size: int = 0, depth: int = 0) -> int:
    """`size` plus the characters and items in `value`. Refuses a value that is past a limit, or isn't Unicode."""
    if isinstance(value, _SIZED):
        size += len(value)
    if size > MAX_ROW_CHARACTERS:
        raise UsageError(f"It has more than {MAX_ROW_CHARACTERS:,} characters. Split or remove it.")
    if isinstance(value, str):
        if not value.isascii() and (near := broken_unicode(value)):
            raise UsageError(f"It holds half of a Unicode character, at the end of {near}. Fix or remove it.")
    elif isinstance(value, _SIZED):
        if depth >= MAX_DEPTH:
            raise too_deep()
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            size = check_size(item, size, depth + 1)
    elif isinstance(value, int) and abs(value) >= _HUGE:
        raise UsageError(f"It holds a number of more than {MAX_DIGITS:,} digits. Write it as a string.")
    return size


def broken_unicode(text: str) -> str | None:
    """The quoted text up to its first lone surrogate, if it has one."""
    found = _SURROGATE.search(text)
    return ascii(text[max(found.start() - 30, 0) : found.end()]) if found else None


def check_turns(count: int) -> None:
    if count > MAX_TURNS:
        raise UsageError(f"It has {count:,} turns, and the limit is {MAX_TURNS:,}. Split or remove it.")


def too_deep() -> UsageError:
    return UsageError(f"Its lists and objects are nested more than {MAX_DEPTH} deep. Flatten or remove it.")
