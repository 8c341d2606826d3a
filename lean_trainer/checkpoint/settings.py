"""What has changed since a run was stored. All that is known of earlier releases' settings is here."""

import json
from collections.abc import Mapping
from typing import Any

from lean_trainer.errors import MASK, masked_settings

Settings = dict[str, Any]

RENAMED = {"algorithm": "optim"}
# Settings that name files, by the setting that holds a hash of what is in them. Moving a file changes nothing.
BY_CONTENT = {
    "starting_model": ("model", "revision"),
    "train_data": ("data", "chat_template"),
    "train_corpus": ("data",),
    "eval_data_hash": ("eval_data", "eval_rows"),
    "user_code": ("reward", "environment", "tool", "agent"),
    "script_code": (),
    "reward_model_files": ("reward_model",),
    "response_template_hash": ("response_template",),
}
# After a change in one of these, evaluation results can't be compared with earlier ones.
SCORING = {"eval_data_hash", "eval_data", "eval_rows", "eval_samples", "pass_reward", "beta", "max_new_tokens"}
SCORING |= {"rewards", "reward_weights", "reward_model", "reward_model_files", "user_code", "script_code"}
SCORING |= {"reward_labels", "eval_temperature", "eval_top_p", "eval_top_k"}
EXPLANATIONS = {
    "train_data": "train_data is compared as tokens, so it can differ though the files are the same: with another "
    "tokenizer or chat template, or a version of lean_trainer that prepares these rows differently.",
    "train_corpus": "The files that train_data is streamed from have changed.",
    "starting_model": "The files that the model is loaded from have changed. Going on uses the checkpoint's weights.",
}


def as_stored(settings: Mapping[str, Any]) -> Settings:
    """The settings as JSON values, under today's names and with secrets masked."""
    plain = json.loads(json.dumps(settings, default=str))
    plain = {RENAMED.get(name, name): value for name, value in plain.items()}
    if plain.get("tool_schemas") and plain.get("environment_name") == "<lambda>":  # tools were once an environment
        plain["environment_name"] = None
    if {"beta", "lora_rank"} <= plain.keys() and not plain.get("template_arguments"):
        plain.pop("template_arguments", None)  # the dpo recipe once stored none. Its rows are compared as tokens.
    if "eval_samples" in plain:  # GRPO's evaluation once had no sampling settings of its own
        plain = {"eval_temperature": None, "eval_top_p": 1.0, "eval_top_k": 0} | plain
    # A hash is no secret, even that of a reward named `check_password`.
    return masked_settings(plain) | {name: plain[name] for name in BY_CONTENT if name in plain}


def changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each setting that differs. One that only one side has, as after an upgrade, is no change."""
    before, now = as_stored(stored), as_stored(current)
    names = [name for name in now if name in before and MASK not in (before[name], now[name])]
    same = {name for name in names if before[name] == now[name]}
    hashes = {name for name in same & BY_CONTENT.keys() if now[name]}
    if "train_corpus" in now:  # a stream, of which train_data covers only the first rows
        hashes.discard("train_data")
    same |= {path for name in hashes for path in BY_CONTENT[name]}
    return {name: _phrase(name, before[name], now[name]) for name in names if name not in same}


def _phrase(name: str, before: Any, now: Any) -> str:
    if name in BY_CONTENT and isinstance(before, dict) and isinstance(now, dict):  # hashes, by file or function
        return f"{name} differs in {', '.join(key for key in before | now if before.get(key) != now.get(key))}"
    return f"{name} was {before!r}, now {now!r}"
