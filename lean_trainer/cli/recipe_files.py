"""Finding, listing, copying and loading a recipe's file, and parsing its flags."""

import ast
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import tyro

from lean_trainer.cli.layout import Layout
from lean_trainer.errors import UsageError
from lean_trainer.runtime.user_code import import_file
from lean_trainer.trainer.config import TrainConfig

NAMES = ("dpo", "grpo_qwen", "grpo_tools", "pretrain_gpt2", "seq2seq", "sft")
SHIPPED = {name: Path(__file__).parents[1] / "recipes" / f"{name}.py" for name in NAMES}

# --compile and --no-compile are switches, and _defaults is no flag. Done here, so that the library needs no tyro.
TrainConfig.__annotations__["compile"] = tyro.conf.DisallowNone[bool | None]  # type: ignore[misc]
TrainConfig.__annotations__["_defaults"] = tyro.conf.Suppress[dict[str, Any] | None]  # type: ignore[misc]


def listing() -> str:
    summaries = {name: ast.get_docstring(ast.parse(path.read_bytes())) or "" for name, path in SHIPPED.items()}
    return "\n".join(f"{name:<15}{summary.splitlines()[0]}" for name, summary in summaries.items())


def copy_out(name: str) -> Path:
    source = _shipped(name)
    target = Path(source.name)
    try:
        with target.open("xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        raise UsageError(f"Can't write {target}: {error.strerror}.") from None
    return target


def load(name: str) -> ModuleType:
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
