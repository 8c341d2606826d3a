"""Loads a recipe, parses its flags, and runs it here or on new ranks."""

import ast
import io
import logging
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import tyro
from transformers.utils.logging import disable_progress_bar

from lean_trainer.cli import failures
from lean_trainer.cli.launch import ADDRESS, SECONDS_AFTER_FAILURE, launch, run_as_rank
from lean_trainer.cli.layout import Layout, with_accelerate_config
from lean_trainer.cli.plan import dry_run
from lean_trainer.cli.show import show
from lean_trainer.errors import TrainingError, UsageError, masked, masked_settings, printable
from lean_trainer.recipes.flags import GRPOFlags, RecipeFlags
from lean_trainer.runtime.ranks import exit_failed_rank, require_supported_system
from lean_trainer.runtime.signals import exit_on_signals
from lean_trainer.runtime.user_code import import_file
from lean_trainer.trainer import TrainConfig

logger = logging.getLogger("lean_trainer")
USAGE = """\
usage: lean-train RECIPE [flags]      run a recipe: a file, or one of the names below
       lean-train RECIPE --help       show its flags
       lean-train --list              name the recipes
       lean-train --copy NAME         write a recipe to the current folder, to edit
       lean-train --show RUN [STEP]   print a GRPO step's best and worst episodes (default: the last step's)
"""
NAMES = ("dpo", "grpo_qwen", "grpo_tools", "pretrain_gpt2", "seq2seq", "sft")
SHIPPED = {name: Path(__file__).parents[1] / "recipes" / f"{name}.py" for name in NAMES}

# --compile and --no-compile are switches, and _defaults is no flag. Done here, so that the library needs no tyro.
TrainConfig.__annotations__["compile"] = tyro.conf.DisallowNone[bool | None]  # type: ignore[misc]
TrainConfig.__annotations__["_defaults"] = tyro.conf.Suppress[dict[str, Any] | None]  # type: ignore[misc]


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # a model may write any character
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words and words[0].startswith(("--local_rank=", "--local-rank=")):
        del words[0]  # the deepspeed launcher adds this flag, and sets LOCAL_RANK too
    if address := os.environ.pop(ADDRESS, None):
        return run_as_rank(address, lambda: run(words))
    # Other launchers end a failed job with SIGTERM. A Python handler wouldn't run while the rank is in a collective.
    if arguments is None and "RANK" not in os.environ:
        exit_on_signals()
    try:
        run(words)
    except Exception as error:
        if arguments is not None:  # called from Python, so the caller gets the message or the exception itself
            if isinstance(error, UsageError | TrainingError):
                sys.exit(failures.describe(error))
            raise
        print(failures.describe(error), file=sys.stderr)
        if failures.is_follow_on(error):  # a launcher ends all ranks once one exits, so let the failed one print first
            time.sleep(SECONDS_AFTER_FAILURE)
        exit_failed_rank()
        sys.exit(1)


def run(arguments: list[str]) -> None:
    require_supported_system()
    match arguments:
        case ["--list"]:
            print(_listing())
        case ["--copy", name]:
            _copy(name)
        case ["--show", folder, *step] if len(step) < 2:
            print(show(folder, *step))
        case [name, *words] if not name.startswith("-"):
            run_recipe(name, words)
        case _:
            print(f"{USAGE}\n{_listing()}")
            sys.exit(0 if arguments in (["--help"], ["-h"]) else 2)


def run_recipe(name: str, words: list[str]) -> None:
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")  # read when datasets is imported
    recipe = load_recipe(name)
    config, layout, warnings = parse_flags(recipe, name, words)
    masked_settings(vars(config))  # from here on, errors and warnings hide a flag such as --judge-api-key
    config, layout = with_accelerate_config(config, layout)
    layout.check()
    if layout.starts_ranks(config):
        sys.exit(launch([name, *words], layout.ranks, layout.max_restarts, failures.memory_advice(config, layout)))
    if os.environ.get("RANK", "0") == "0":
        for warning in warnings:
            logger.warning("%s", printable(masked(warning)))
    if isinstance(config, RecipeFlags) and not config.output_dir:
        config = replace(config, output_dir=_run_folder(config, name))
    disable_progress_bar()
    if getattr(config, "dry_run", False):
        dry_run(recipe, config, layout)
    else:
        _train(recipe, config, layout)


def _run_folder(config: RecipeFlags, recipe: str) -> str:
    """Without --output-dir, a run goes to runs/RECIPE/, under a name made of its model and its data."""
    name = Path(config.model or "built-in").name
    if isinstance(config, GRPOFlags):
        name += "" if config.model else f"-seed-{config.seed}"
    elif config.data:
        first, *others = [config.data] if isinstance(config.data, str) else config.data
        name += "-" + re.sub(r"[*?]+", "all", Path(first).stem) + (f"-and-{len(others)}-more" if others else "")
    return f"runs/{Path(recipe).stem}/{name}"


def _train(recipe: Any, config: Any, layout: Layout) -> None:
    try:
        recipe.main(config, layout.build())
    except Exception as error:
        if (cause := failures.out_of_memory_cause(error)) is None:
            raise
        detail = str(cause).partition("\n")[0] or type(cause).__name__
        lines = [f"Out of memory: {detail}", *getattr(error, "__notes__", []), failures.memory_advice(config, layout)]
        raise TrainingError("\n".join(lines)) from cause


def _listing() -> str:
    summaries = {name: ast.get_docstring(ast.parse(path.read_bytes())) or "" for name, path in SHIPPED.items()}
    return "\n".join(f"{name:<15}{summary.splitlines()[0]}" for name, summary in summaries.items())


def _copy(name: str) -> None:
    source = _shipped(name)
    target = Path(source.name)
    try:
        with target.open("xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        raise UsageError(f"Can't write {target}: {error.strerror}.") from None
    print(f"Wrote {target}. Run it with: lean-train {target}")


def load_recipe(name: str) -> ModuleType:
    """A file's path, or a shipped recipe's name."""
    path = Path(name) if Path(name).is_file() else _shipped(name)
    module = import_file(path, "lean_train_recipe")
    if not is_dataclass(getattr(module, "Config", None)) or not callable(getattr(module, "main", None)):
        raise UsageError(f"{name} is not a recipe: it needs a `Config` dataclass and `main(config, strategy)`.")
    return module


def _shipped(name: str) -> Path:
    if name not in SHIPPED:
        raise UsageError(f"'{name}' is neither a file nor one of the recipes: {', '.join(SHIPPED)}.")
    return SHIPPED[name]


def parse_flags(recipe: Any, name: str, words: list[str]) -> tuple[Any, Layout, list[str]]:
    """The recipe's config, the layout, and a warning for each flag that a later one overrides."""
    words, warnings = _merge_repeats(words, get_type_hints(recipe.Config))
    both = tuple[Annotated[recipe.Config, tyro.conf.arg(name="")], Annotated[Layout, tyro.conf.arg(name="")]]
    config, layout = tyro.cli(both, args=words, prog=f"lean-train {name}", description=recipe.__doc__)
    if isinstance(config, TrainConfig):  # tyro passes every field, so tell the config which ones weren't typed
        typed = {_field(word) for word in words if word.startswith("--")}
        untyped = [each for each in fields(config) if each.name not in typed and each.default is not MISSING]
        config._defaults = {each.name: each.default for each in untyped}
    return config, layout, warnings


def _field(flag: str) -> str:
    return flag.partition("=")[0].replace("-", "_").removeprefix("__").removeprefix("no_")


def _merge_repeats(words: list[str], types: dict[str, Any]) -> tuple[list[str], list[str]]:
    """A repeated flag that takes a list gets all its values. For any other, the last one wins, as in most tools."""
    groups: list[list[str]] = []  # each a flag and its values
    for word in words:
        if word.startswith("--") or not groups:
            groups.append([word])
        else:
            groups[-1].append(word)

    merged, warnings = [], []
    earlier: dict[str, list[str]] = {}  # by field
    for group in groups:
        flag, equals, value = group[0].partition("=")
        flag, values = flag.replace("_", "-"), [value, *group[1:]] if equals else group[1:]
        field = _field(flag)
        if field in earlier and _takes_list(types.get(field)):
            values = earlier[field][1:] + values
            group = [flag, *values]  # tyro keeps the last, which now has them all
        elif field in earlier and earlier[field] != [flag, *values]:
            warnings.append(f"{' '.join([flag, *values])} overrides the earlier {' '.join(earlier[field])}.")
        earlier[field] = [flag, *values]
        merged += group
    return merged, warnings


def _takes_list(annotation: Any) -> bool:
    """Whether the type, or a member of the union, is a list or a tuple of any length."""
    return any(get_origin(each) is list or ... in get_args(each) for each in (annotation, *get_args(annotation)))
