"""Loads a recipe, parses its flags, and runs it here or on new ranks.

Whatever needs torch is imported where it is used, so that the launcher, --list, --show and --copy start at once.
"""

import ast
import io
import logging
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from lean_trainer.cli import failures
from lean_trainer.cli.config_file import with_config_files
from lean_trainer.cli.flags import Flag, Given, build, flags_of, refuse_unknown, typed_flags, values_of
from lean_trainer.cli.help import help_text
from lean_trainer.cli.launch import ADDRESS, SECONDS_AFTER_FAILURE, launch, run_as_rank
from lean_trainer.cli.layout import Layout, with_accelerate_config
from lean_trainer.cli.show import show
from lean_trainer.errors import TrainingError, UsageError, masked, masked_settings, printable
from lean_trainer.runtime.process import require_supported_system
from lean_trainer.runtime.signals import exit_on_signals

logger = logging.getLogger("lean_trainer")
USAGE = """\
usage: lean-train RECIPE [flags]      run a recipe: a file, or one of the names below
       lean-train RECIPE --help       show its main flags. --help-all shows every one
       lean-train --list              name the recipes
       lean-train --copy NAME         write a recipe to the current folder, to edit
       lean-train --show RUN [STEP]   print a GRPO step's best and worst episodes (default: the last step's)
"""
NAMES = ("dpo", "grpo_qwen", "grpo_tools", "pretrain_gpt2", "seq2seq", "sft")
SHIPPED = {name: Path(__file__).parents[1] / "recipes" / f"{name}.py" for name in NAMES}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `lean-train` with these arguments, by default the command line's."""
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
        if isinstance(error, BrokenPipeError) and failures.reader_has_left():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again as it exits
        else:
            print(failures.describe(error), file=sys.stderr)
        if failures.is_follow_on(error):  # a launcher ends all ranks once one exits, so let the failed one print first
            time.sleep(SECONDS_AFTER_FAILURE)
        if "RANK" in os.environ:
            from lean_trainer.runtime.ranks import exit_failed_rank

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
    if {"-h", "--help", "--help-all"} & set(words):
        recipe = load_recipe(name)
        print(printable(help_text(name, recipe, _flags(recipe), everything="--help-all" in words)))
        sys.exit(0)
    given = with_config_files(typed_flags(words))
    if (layout := _layout_to_launch(given)) is None:
        return _run_here(name, given)

    def memory_advice() -> str:
        return failures.memory_advice(*with_accelerate_config(*parse_flags(load_recipe(name), given)[:2]))

    sys.exit(launch([name, *words], layout.ranks, layout.max_restarts, memory_advice))


def _layout_to_launch(given: list[Given]) -> Layout | None:
    """The layout, if this process only starts the ranks. They load the recipe, and check its flags."""
    values = values_of(given, flags_of(Layout) | {"dry_run": Flag("dry_run", bool, False, Layout)})[0]
    if values.pop("dry_run", False) or "RANK" in os.environ:
        return None
    layout = with_accelerate_config(None, Layout(**values))[1]
    layout.check()
    return layout if layout.nproc else None


def _run_here(name: str, given: list[Given]) -> None:
    from transformers.utils.logging import disable_progress_bar

    recipe = load_recipe(name)
    config, layout, warnings = parse_flags(recipe, given)
    masked_settings(vars(config))  # a secret may also be a field's default
    config, layout = with_accelerate_config(config, layout)
    layout.check()
    if os.environ.get("RANK", "0") == "0":
        for warning in warnings:
            logger.warning("%s", printable(masked(warning)))
    if hasattr(config, "default_output_dir") and not config.output_dir:
        config = replace(config, output_dir=config.default_output_dir(Path(name).stem))
    disable_progress_bar()
    if getattr(config, "dry_run", False):
        from lean_trainer.cli.plan import dry_run

        dry_run(recipe, config, layout)
    else:
        _train(recipe, config, layout)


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
    from lean_trainer.runtime.user_code import import_file

    path = Path(name) if Path(name).is_file() else _shipped(name)
    module = import_file(path, "lean_train_recipe")
    if not is_dataclass(getattr(module, "Config", None)) or not callable(getattr(module, "main", None)):
        raise UsageError(f"{name} is not a recipe: it needs a `Config` dataclass and `main(config, strategy)`.")
    return module


def _shipped(name: str) -> Path:
    if name not in SHIPPED:
        raise UsageError(f"'{name}' is neither a file nor one of the recipes: {', '.join(SHIPPED)}.")
    return SHIPPED[name]


def _flags(recipe: Any) -> dict[str, Flag]:
    own, layout = flags_of(recipe.Config), flags_of(Layout)
    if taken := own.keys() & {*layout, "config", "help", "help_all"}:
        raise UsageError(f"The recipe's field {min(taken)} has the name of one of the command's own flags. Rename it.")
    return own | layout


def parse_flags(recipe: Any, given: list[Given]) -> tuple[Any, Layout, list[str]]:
    """The recipe's config, the layout, and a warning for each flag that a later one overrides."""
    flags = _flags(recipe)
    refuse_unknown(given, flags)
    values, warnings = values_of(given, flags)
    return build(recipe.Config, values, flags), build(Layout, values, flags), warnings
