"""Loads a recipe, parses its flags, and runs it here or on new ranks."""

import io
import logging
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from transformers.utils.logging import disable_progress_bar

from lean_trainer.cli import failures, recipe_files
from lean_trainer.cli.accelerate_config import with_accelerate_config
from lean_trainer.cli.launch import ADDRESS, SECONDS_AFTER_FAILURE, launch, run_as_rank
from lean_trainer.cli.layout import Layout
from lean_trainer.cli.plan import dry_run
from lean_trainer.cli.show import show
from lean_trainer.errors import TrainingError, UsageError, masked, masked_settings, printable
from lean_trainer.runtime.ranks import exit_failed_rank, require_supported_system
from lean_trainer.trainer.signals import exit_on_signals

logger = logging.getLogger("lean_trainer")
USAGE = """\
usage: lean-train RECIPE [flags]      run a recipe: a file, or one of the names below
       lean-train RECIPE --help       show its flags
       lean-train --list              name the recipes
       lean-train --copy NAME         write a recipe to the current folder, to edit
       lean-train --show RUN [STEP]   print a GRPO step's best and worst episodes (default: the last step's)
"""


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
        if arguments is None:
            _exit_after(error)
        if isinstance(error, UsageError | TrainingError):
            sys.exit(failures.describe(error))
        raise  # called from Python, so the caller gets the exception itself


def _exit_after(error: Exception) -> NoReturn:
    print(failures.describe(error), file=sys.stderr)
    if failures.is_follow_on(error):  # a launcher ends all ranks once one exits, so let the failed one print first
        time.sleep(SECONDS_AFTER_FAILURE)
    exit_failed_rank()
    sys.exit(1)


def run(arguments: list[str]) -> None:
    require_supported_system()
    match arguments:
        case ["--list"]:
            print(recipe_files.listing())
        case ["--copy", name]:
            path = recipe_files.copy_out(name)
            print(f"Wrote {path}. Run it with: lean-train {path}")
        case ["--show", folder, *step] if len(step) < 2:
            print(show(folder, *step))
        case [name, *words] if not name.startswith("-"):
            run_recipe(name, words)
        case _:
            print(f"{USAGE}\n{recipe_files.listing()}")
            sys.exit(0 if arguments in (["--help"], ["-h"]) else 2)


def run_recipe(name: str, words: list[str]) -> None:
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")  # read when datasets is imported
    recipe = recipe_files.load(name)
    config, layout, warnings = recipe_files.parse_flags(recipe, name, words)
    masked_settings(vars(config))  # from here on, errors and warnings hide a flag such as --judge-api-key
    config, layout = with_accelerate_config(config, layout)
    layout.check()
    if layout.starts_ranks(config):
        sys.exit(launch([name, *words], layout.ranks, layout.max_restarts, failures.memory_advice(config, layout)))
    if os.environ.get("RANK", "0") == "0":
        for warning in warnings:
            logger.warning("%s", printable(masked(warning)))
    disable_progress_bar()
    if getattr(config, "dry_run", False):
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
