"""Writes docs/reference.md from the docstrings of the public names: python tests/reference.py"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
SHOWN_IN_RECIPES = ("lean_trainer.builtin", "lean_trainer.recipes.helpers")  # so their names are only listed
HEAD = """\
# Reference

These are all the public names, by import path. The page is made from the docstrings, which `help(name)` shows in full.
A config's fields are described by `lean-train RECIPE --help-all`.
"""


def public_names():
    """{module: {name: object}}. A name that several modules export is listed under the one that users import."""
    files = [path for path in (ROOT / "lean_trainer").rglob("*.py") if re.search("^__all__", path.read_text(), re.M)]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in files]
    found, seen = {}, []
    for name in sorted(modules, key=lambda name: (name != "lean_trainer", ".rl" not in name, name)):
        module = importlib.import_module(name)
        members = {each: getattr(module, each) for each in sorted(module.__all__, key=str.lower)}
        if new := {each: value for each, value in members.items() if value not in seen}:
            found[name] = new
        seen += members.values()
    return found


def definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def parameters(function):
    """As they are written, without the annotations."""
    arguments = definition(function).args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return re.sub("^self(, )?", "", ast.unparse(arguments))


def signature(value):
    if not inspect.isclass(value):
        return f"({parameters(value)})"
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return "(**fields)" if fields[0].kw_only else f"({', '.join(field.name for field in fields)})"
    if hasattr(value, "_fields"):
        return f"({', '.join(value._fields)})"
    is_ours = getattr(value.__init__, "__module__", "").startswith("lean_trainer")
    return f"({parameters(value.__init__)})" if is_ours else ""


def summary(value):
    """The first paragraph of its own docstring, which isn't one that it inherits or that `dataclass` writes."""
    return " ".join((ast.get_docstring(definition(value)) or "").split("\n\n")[0].split())


def page():
    parts = [HEAD]
    for module, members in public_names().items():
        parts.append(f"## {module}\n")
        if module.startswith(SHOWN_IN_RECIPES):
            names = ", ".join(f"`{name}`" for name in members)
            parts.append(f"{importlib.import_module(module).__doc__}\\\n{names}\n")
        else:
            parts += [f"`{name}{signature(value)}`\\\n{summary(value)}\n" for name, value in members.items()]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
