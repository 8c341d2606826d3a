"""Finding, listing, copying and loading recipes."""

import ast
from dataclasses import is_dataclass
from pathlib import Path
from types import ModuleType

from lean_trainer.errors import UsageError
from lean_trainer.runtime.user_code import import_file

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("[a-z]*.py"))}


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
