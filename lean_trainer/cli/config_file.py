"""`--config FILE`: flags from a YAML or JSON file, which may be a run's own config.json."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from lean_trainer.checkpoint.settings import BY_CONTENT, RENAMED
from lean_trainer.cli.flags import Given
from lean_trainer.errors import UsageError

# What a run adds to its config.json to recognise itself by. A permission to change a run isn't part of it either.
NOT_SETTINGS = {*BY_CONTENT, "trainable_tensors", "folder", "optimizer", "accept_changes"}
NOT_SETTINGS |= {"parts", "rewards", "reward_labels", "chat_template_hash", "environment_name", "tool_schemas"}
# A config.json has every field. Typing one of these is refused or changes the run, even at this default.
UNSET = {"clip_low": "0.2", "clip_high": "0.2", "scale_advantages": "true", "pass_reward": "1.0"}
# Some recipes have these fields, or once had them, and no flag for them.
UNSET |= {"lora_dropout": "0.0", "merge_lora": "false", "allow_left_out": "false"}
ADAM = ("optim", "betas", "eps", "weight_decay")


class _TextLoader(yaml.BaseLoader):
    """Every value but null is text, for its flag to convert. YAML itself takes 1e-5 for text, and `no` for false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return _without_repeats(self.construct_pairs(node, deep))


_TextLoader.add_implicit_resolver("null", re.compile("(null|Null|NULL|~|)$"), None)
_TextLoader.add_constructor("null", lambda loader, node: None)


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if str(key) in mapping:
            raise ValueError(f"it sets {key} twice")
        mapping[str(key)] = value
    return mapping


def with_config_files(typed: list[Given]) -> list[Given]:
    """The typed flags, after the keys of any --config file, which they override."""
    files = [each.value for each in typed if each.name == "config"]
    if not all(paths and all(paths) for paths in files):
        raise UsageError("--config needs a YAML or JSON file.")
    from_files = [each for paths in files for path in paths for each in _read(path)]
    return from_files + [each for each in typed if each.name != "config"]


def _read(path: str) -> list[Given]:
    try:
        with Path(path).expanduser().open("rb") as file:  # given text, YAML's errors quote it, secrets included
            is_json = path.lower().endswith(".json")
            settings = json.load(file, object_pairs_hook=_without_repeats) if is_json else yaml.load(file, _TextLoader)
        if not settings or not isinstance(settings, dict):
            raise ValueError("it must hold flags' names with their values, as in `max_steps: 100`")
        settings = _without_repeats((key.replace("-", "_"), value) for key, value in settings.items())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"Can't read --config {path}: {' '.join(str(error).split())}.") from None
    is_a_run = {"train_data", "trainable_tensors"} <= settings.keys()
    settings = _settings_of_run(settings) if is_a_run else _as_text(settings)
    return [Given(name, value, path, is_a_run) for name, value in settings.items()]


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_text(each) for each in value]
    return value if isinstance(value, str | None) else json.dumps(value)


def _settings_of_run(stored: dict[str, Any]) -> dict[str, Any]:
    if isinstance(arguments := stored.pop("template_arguments", None), dict):  # stored as the template got them
        arguments = [f"{name}={json.dumps(value)}" for name, value in arguments.items()]
    stored |= {"template_arguments": arguments} if arguments else {}
    if stored.get("instruction", "") is None:  # an earlier release's way to ask for the recipe's own
        del stored["instruction"]
    left_out = NOT_SETTINGS | set(ADAM if "optimizer" in stored else ())  # the recipe passed its own optimizer
    match stored:
        case {"folder": {"derived": [*names]}}:  # such as the `learning_settings` of a user's algorithm
            left_out |= set(map(str, names))
    settings = {RENAMED.get(name, name): value for name, value in _as_text(stored).items()}
    return {
        name: value
        for name, value in settings.items()
        if name not in left_out and (name, value) not in [*UNSET.items()]
    }
