"""A dataclass's fields as flags, and the values that the command line and --config give them."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass, make_dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import tyro

from lean_trainer.errors import MASK, UsageError, is_secret, masked_settings

TRUTH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
# Our names for settings of TRL's that mean the same. They are only suggested.
IN_TRL = {"learning_rate": "lr", "lr_scheduler_type": "schedule", "num_train_epochs": "epochs", "lora_r": "lora_rank"}
IN_TRL |= {"num_generations": "group_size", "max_completion_length": "max_new_tokens", "beta": "kl_coefficient"}
IN_TRL |= {"model_name_or_path": "model", "dataset_name": "data"}
IN_TRL |= {"eval_steps": "eval_every", "save_steps": "save_every"}


class Given(NamedTuple):
    """A typed flag with its words, or a key of `file` with its text, list of texts, mapping or None."""

    name: str
    value: Any
    file: str | None = None
    is_stored: bool = False  # by a run, which masked its secrets

    def __str__(self) -> str:
        return f"{self.name} in {self.file}" if self.file else spelled(self.name)


@dataclass
class Flag:
    name: str  # as in "max_steps", or "judge.url" for a field of a field
    type: Any
    default: Any
    owner: type

    @property
    def kinds(self) -> tuple[Any, ...]:
        """The members of its union, or else its one type."""
        plain = get_args(self.type)[0] if get_origin(self.type) is Annotated else self.type
        return get_args(plain) if get_origin(plain) in (Union, UnionType) else (plain,)

    @property
    def is_switch(self) -> bool:
        return all(kind in (bool, NoneType) for kind in self.kinds)

    @property
    def takes_list(self) -> bool:
        return any(get_origin(kind) is list or ... in get_args(kind) for kind in self.kinds)

    @property
    def placeholder(self) -> str:
        return _placeholder([kind for kind in self.kinds if kind is not NoneType][-1])


def _placeholder(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    if parts := get_args(kind):
        return " ".join(map(_placeholder, (*parts, ...) if get_origin(kind) is list else parts))
    return "..." if kind is ... else getattr(kind, "__name__", "value").upper()


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(owner: Any, prefix: str = "", defaults: Any = None) -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    types = get_type_hints(owner, include_extras=True)
    for field in fields(owner):
        name, kind = prefix + field.name, types[field.name]
        if not field.init or field.name.startswith("_") or tyro.conf.Suppress in get_args(kind):
            continue
        default = field.default if field.default_factory is MISSING else field.default_factory()
        default = getattr(defaults, field.name, default)
        flags |= flags_of(kind, f"{name}.", default) if is_dataclass(kind) else {name: Flag(name, kind, default, owner)}
    return flags


def typed_flags(words: Sequence[str]) -> list[Given]:
    given: list[Given] = []
    for word in words:
        if re.match(r"--[^\W\d]", word):
            name, equals, value = word[2:].partition("=")
            given.append(Given(name.replace("-", "_"), [value] if equals else []))
        elif given:
            given[-1].value.append(word)
        else:
            raise UsageError(f"{word!r} follows no flag. Flags have two dashes, as in: --data {word}")
    return given


def refuse_unknown(given: Iterable[Given], flags: Mapping[str, Flag]) -> None:
    if unknown := [each for each in _flattened(given, flags) if _flag_of(each, flags) is None]:
        close = get_close_matches(IN_TRL.get(unknown[0].name, unknown[0].name), flags, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0] if unknown[0].file else spelled(close[0])}?" if close else "See --help-all."
        first, *others = unknown
        more = f" Nor has it {', '.join(each.name for each in others):.300}." if others else ""
        raise UsageError(f"This recipe has no setting {first}. {hint}{more}")


def values_of(given: Iterable[Given], flags: Mapping[str, Flag]) -> tuple[dict[str, Any], list[str]]:
    """The values for these flags, and a warning for each typed flag that a later one overrides.

    A repeated flag that takes a list gets all its values. For any other, the last one wins, as in most tools.
    """
    last: dict[str, Given] = {}
    warnings = []
    for each in _flattened(given, flags):
        if (flag := _flag_of(each, flags)) is None:
            continue
        masked_settings(each.value, flag.name)  # from here on, errors and warnings hide a flag such as --judge-api-key
        if (earlier := last.get(flag.name)) and not earlier.file:
            if flag.takes_list:
                each = each._replace(value=earlier.value + each.value)
            elif each != earlier:
                new, old = (" ".join([str(typed), *typed.value]) for typed in (each, earlier))
                warnings.append(f"{new} overrides the earlier {old}.")
        last[flag.name] = each
    return {name: _converted(each, flags[name]) for name, each in last.items()}, warnings


def build(owner: Any, values: Mapping[str, Any], flags: Mapping[str, Flag], prefix: str = "") -> Any:
    """An instance that is passed only the given fields, so that a `TrainConfig` knows which ones those are."""
    keywords = {}
    for field in fields(owner):
        name = prefix + field.name
        if any(each.startswith(f"{name}.") for each in flags):
            keywords[field.name] = build(get_type_hints(owner)[field.name], values, flags, f"{name}.")
        elif name in flags and values.get(name, flags[name].default) is MISSING:
            raise UsageError(f"{spelled(name)} is required.")
        elif name in values or (prefix and name in flags):  # an inner field's default is that of the outer field
            keywords[field.name] = values.get(name, flags[name].default)
    return owner(**keywords)


def _flattened(given: Iterable[Given], flags: Mapping[str, Flag]) -> Iterator[Given]:
    """A file gives a field's own fields as a mapping."""
    for each in given:
        if isinstance(each.value, dict) and any(name.startswith(f"{each.name}.") for name in flags):
            yield from _flattened(
                [each._replace(name=f"{each.name}.{k}", value=v) for k, v in each.value.items()], flags
            )
        else:
            yield each


def _flag_of(given: Given, flags: Mapping[str, Flag]) -> Flag | None:
    negated = flags.get(re.sub(r"(^|\.)no_", r"\1", given.name))
    return flags.get(given.name) or (negated if negated and negated.is_switch and not given.file else None)


def _converted(given: Given, flag: Flag) -> Any:
    if given.file and MASK in str(given.value) and (given.is_stored or is_secret(given.name, given.value)):
        raise UsageError(f"{given} has {MASK} in place of a secret. Type {spelled(given.name)} again.")
    if given.value is None and NoneType in flag.kinds:
        return None
    words = _words(given, flag)
    if flag.is_switch:
        if not words and not given.file:
            return given.name == flag.name
        if len(words) == 1 and given.name == flag.name and str(words[0]).lower() in TRUTH:
            return TRUTH[str(words[0]).lower()]
    elif given.value is not None and all(isinstance(word, str) for word in words):
        if flag.type == tuple[str, ...]:  # tyro would take a word such as "--" or "-a" for a flag
            return tuple(words)
        holder = make_dataclass("Holder", [("value", flag.type)])
        arguments = [f"--value={words[0]}", *words[1:]] if words else ["--value"]
        with suppress(SystemExit), redirect_stderr(io.StringIO()):  # console_outputs=False misses a bad value's error
            return tyro.cli(holder, args=arguments, add_help=False).value
    expected = flag.placeholder if not flag.is_switch else "true or false" if given.file else "no value"
    raise UsageError(f"{given} takes {expected}, and got {' '.join(map(repr, words)) or 'nothing':.200}.")


def _words(given: Given, flag: Flag) -> list[Any]:
    """A file's value as it would be typed. What has no such form is left as it is, and is refused."""
    if isinstance(value := given.value, dict) and flag.takes_list:
        if nested := [key for key, each in value.items() if isinstance(each, dict | list)]:  # its numbers are text now
            raise UsageError(f"{given} is nested too deeply. Write the value of {nested[0]} as JSON in quotes.")
        return [f"{key}={'null' if each is None else each}" for key, each in value.items()]
    if isinstance(value, dict) and any(get_origin(kind) is dict for kind in flag.kinds):
        return [word for pair in value.items() for word in pair]
    return value if isinstance(value, list) else [] if value is None else [value]
