"""Importing a user's Python file, for a recipe or for a flag such as `--reward file.py:function`."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from lean_trainer.errors import UsageError
from lean_trainer.runtime.seeding import derive_seed


def import_file(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file.")
    if not path.resolve().is_relative_to(Path(__file__).resolve().parents[1]):
        sys.path.insert(0, str(path.resolve().parent))  # as for a script, the files beside it can be imported
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_in_file(flag: str, reference: str) -> Any:
    """The function or class that `file.py:name` names. A file is run once, so its functions share its state."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(f"{flag} takes a file and a name in it, such as mine.py:score, not {reference!r}.")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise UsageError(f"{flag} {reference}: there is no file {file}.")
    module_name = f"lean_train_user_{derive_seed(str(path))}"
    module = sys.modules.get(module_name) or import_file(path, module_name)
    if not callable(found := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module_name]
        raise UsageError(f"{flag}: {file} has no function or class {name}. It has: {', '.join(own) or 'none'}.")
    return found
