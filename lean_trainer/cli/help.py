"""`--help` and `--help-all`. The texts are the fields' docstrings, and the defaults are read from the recipe."""

import ast
import inspect
import shutil
import textwrap
from collections.abc import Mapping
from dataclasses import MISSING, is_dataclass
from enum import Enum
from fnmatch import fnmatchcase
from functools import cache
from itertools import pairwise
from typing import Any

from lean_trainer.cli.flags import Flag, spelled
from lean_trainer.cli.layout import Layout
from lean_trainer.errors import masked_settings

# What --help shows, of the flags that the recipe has, before the recipe's own.
MAIN = (
    *("model", "data", "eval_data", "columns", "output_dir", "reward", "environment", "agent", "tool"),
    *("lr", "batch_size", "epochs", "max_steps", "group_size", "max_new_tokens", "kl_coefficient", "beta"),
    *("max_length", "lora_rank", "micro_batch_tokens", "eval_only", "dry_run", "nproc", "strategy"),
)
# The groups of --help-all. The package's other flags are those of an algorithm's loss.
GROUPS = {
    "Model": "model revision trust_remote_code chat_template template_arguments lora_* quantize",
    "Data": "data data_weights columns max_length max_prompt_tokens instruction allow_left_out shuffle workers dry_run",
    "Rewards": "reward reward_*",
    "Episodes": "environment agent tool response_template max_turns max_episode_tokens step_timeout",
    "Sampling": "group_size max_new_tokens temperature stop_strings max_lag sampler_*",
    "Training": "batch_size epochs max_steps seed",
    "Optimizer": "lr schedule warmup* final_lr optim betas eps weight_decay max_grad_norm",
    "Evaluation": "eval_* pass_reward reference_model",
    "Outputs": "output_dir save_* keep_last keep_best merge_lora export_dtype accept_changes report_to",
    "Memory and speed": "precision micro_batch_* activation_checkpointing compile",
}
LOSS, LAYOUT, OWN = "Loss", "Where it runs", "This recipe's own"
CONFIG = "Flags from a YAML or JSON file, such as a run's config.json. Typed flags win."
TEXT_COLUMN = 28


def help_text(name: str, recipe: Any, flags: Mapping[str, Flag], *, everything: bool) -> str:
    if everything:
        groups: dict[str, list[Flag]] = {title: [] for title in (OWN, *GROUPS, LOSS, LAYOUT)}
        for flag in sorted(flags.values(), key=lambda flag: flag.name not in MAIN):
            groups[_group(flag)].append(flag)
    else:
        own = [flag for flag in flags.values() if _group(flag) == OWN]
        groups = {"Main flags": [flags[each] for each in MAIN if each in flags], OWN: own}
    presets = getattr(recipe, "PRESETS", {})
    parts = [f"usage: lean-train {name} [flags]", textwrap.fill(inspect.getdoc(recipe) or "", _width())]
    for title, members in groups.items():
        if members:
            parts.append("\n".join([f"{title}:", *(_entry(_usage(f), _description(f, presets)) for f in members)]))
    others = [] if everything else [_entry("--help-all", f"Show all {len(flags)} flags, by group.")]
    return "\n\n".join(filter(None, [*parts, "\n".join([_entry("--config FILE", CONFIG), *others])]))


def _group(flag: Flag) -> str:
    if flag.owner is Layout:
        return LAYOUT
    first = [each for each in flag.owner.__mro__ if flag.name.rpartition(".")[2] in inspect.get_annotations(each)][-1]
    matches = (title for title, names in GROUPS.items() if any(fnmatchcase(flag.name, n) for n in names.split()))
    is_shipped = first.__module__.startswith("lean_trainer.") or flag.name in (*MAIN, "lora_dropout", "reference_model")
    return next(matches, LOSS) if is_shipped else OWN


def _usage(flag: Flag) -> str:
    if not flag.is_switch:
        return f"{spelled(flag.name)} {flag.placeholder}"
    outer, dot, field = flag.name.rpartition(".")
    return spelled(flag.name) + ("" if flag.default is False else f", {spelled(f'{outer}{dot}no_{field}')}")


def _description(flag: Flag, presets: Mapping[str, Mapping[str, Any]]) -> str:
    """A field that is declared again keeps its text. A default that means "unset" is described by that text."""
    field = flag.name.rpartition(".")[2]
    text = next(filter(None, (_docstrings(each).get(field) for each in flag.owner.__mro__)), "")
    others = [f"{when}: {_shown(each[flag.name], field)}" for when, each in presets.items() if flag.name in each]
    if flag.default is MISSING:
        return f"{text} (required)"
    if others or not (flag.default is None or flag.default is False or flag.default in ((), "")):
        return f"{text} ({'; '.join([f'default: {_shown(flag.default, field)}', *others])})"
    return text


def _shown(value: Any, name: str) -> str:
    """As it would be typed."""
    if isinstance(value, tuple | list):
        return " ".join(_shown(each, name) for each in value) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    text = value.name if isinstance(value, Enum) else "" if value is None else str(masked_settings(value, name))
    return f'"{text}"' if " " in text else text or "none"


@cache
def _docstrings(owner: type) -> dict[str, str]:
    try:
        body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body if is_dataclass(owner) else []  # type: ignore[attr-defined]
    except (OSError, IndentationError):  # a class that was made by a function
        return {}
    found = {}
    for statements in pairwise(body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def _entry(usage: str, text: str) -> str:
    lines = textwrap.wrap(text.strip(), _width() - TEXT_COLUMN, break_on_hyphens=False, break_long_words=False)
    fits = lines and len(usage) < TEXT_COLUMN - 3
    first = f"  {usage:<{TEXT_COLUMN - 2}}{lines.pop(0)}" if fits else f"  {usage}"
    return "\n".join([first, *(" " * TEXT_COLUMN + line for line in lines)])


def _width() -> int:
    return max(60, min(shutil.get_terminal_size((120, 24)).columns, 120))
