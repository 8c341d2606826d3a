"""The parts of GRPO that a user can replace, and their state in a checkpoint."""

import hashlib
import inspect
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from lean_trainer.checkpoint.state import json_text
from lean_trainer.errors import UsageError
from lean_trainer.rl.config import GRPOConfig
from lean_trainer.rl.episode import Advantages, Group, as_json, group_relative, has_advantage, leave_one_out
from lean_trainer.rl.losses import Loss, built_in_loss
from lean_trainer.rl.rewards import name_of
from lean_trainer.runtime.user_code import find_in_file


class Curriculum(Protocol):
    """It runs on every rank, with the same input."""

    def next_rows(self, count: int, generator: random.Random) -> Sequence[int]:
        """The numbers in `train_data` of the next `count` rows. `generator` is seeded from the run and the step."""

    def observe(self, groups: list[Group]) -> None:
        """See a rollout's groups, with their rewards and advantages, before they are learned from."""


class Parts:
    """`others` are the agent, the environment, the tools and the rewards, by names such as "reward score"."""

    def __init__(
        self,
        config: GRPOConfig,
        others: Mapping[str, Any],
        *,
        advantages: Advantages | None,
        loss: Loss | None,
        keep: Callable[[Group], bool] | None,
        curriculum: Curriculum | None,
    ) -> None:
        advantages, loss = _own("advantages", advantages, config.advantages), _own("loss", loss, config.loss)
        _refuse_unused_settings(config, advantages=advantages, loss=loss, keep=keep)
        if curriculum is not None and not all(hasattr(curriculum, name) for name in ("next_rows", "observe")):
            raise UsageError("`curriculum` must have the methods next_rows(count, generator) and observe(groups).")
        by_name = {"group": partial(group_relative, scale=config.scale_advantages), "leave_one_out": leave_one_out}
        self.advantages: Advantages = by_name[config.advantages] if advantages is None else advantages  # type: ignore[assignment]
        self.loss, self.has_own_loss = built_in_loss(config) if loss is None else loss, loss is not None
        self.keep, self.curriculum = has_advantage if keep is None else keep, curriculum
        own = {"advantages": advantages, "loss": loss, "keep": keep, "curriculum": curriculum}
        self._own = {name: part for name, part in own.items() if part is not None}
        self._all = self._own | {name: part for name, part in others.items() if part is not None}
        # A class has no state of its own, and a reward that is a model is taken to be frozen.
        self._stateful = {
            name: part
            for name, part in self._all.items()
            if hasattr(part, "state_dict") and (name in own or not isinstance(part, type | nn.Module))
        }
        for name, part in self._stateful.items():
            if not hasattr(part, "load_state_dict"):
                raise UsageError(f"The {name} has a state_dict, and no load_state_dict to resume with.")
        self.state_dict()  # refuses what can't be saved, before any training

    def settings(self) -> dict[str, Any]:
        """What a resumed run must have in common with the saved one: the parts' names, and hashes of their code."""
        names = {kind: name_of(part) for kind, part in self._all.items() if kind in self._own or kind == "agent"}
        modules = {kind: getattr(part, "__module__", None) or "" for kind, part in self._all.items()}
        code = {
            f"{kind} {names[kind]}" if kind in names else kind: _file_hash(module)
            for kind, module in modules.items()
            if module.startswith("lean_train_user_")
        }
        # A script also holds settings that may change, such as max_steps, so only the part's own lines count.
        in_script = [kind for kind, module in modules.items() if module in ("__main__", "lean_train_recipe")]
        sources = {kind: _source_hash(self._all[kind]) for kind in in_script}
        return {"parts": names, "user_code": code, "script_code": sources}

    def state_dict(self, *, own_only: bool = False) -> dict[str, Any]:
        """A copy. `own_only` leaves out the agent and the rewards, which may be at work on another thread."""
        states = {name: part.state_dict() for name, part in self._stateful.items() if name in self._own or not own_only}
        for name, state in states.items():
            json_text(state, f"The {name}'s state_dict")  # refuses what JSON would change
        return as_json(states)

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name in self._stateful.keys() & states.keys():
            self._stateful[name].load_state_dict(states[name])


def _own(kind: str, function: Any, setting: str) -> Any:
    """The user's function, passed in or named in the config. None if there is none."""
    if function is not None and not callable(function):
        raise UsageError(f"`{kind}` must be a function, not {function!r:.100}. A name goes in the config's `{kind}`.")
    if function is not None and (":" in setting or setting in ("leave_one_out", "gspo", "cispo")):
        raise UsageError(f"`{kind}` was passed, so the config's {kind}={setting!r} would be ignored. Remove one.")
    return find_in_file(f"--{kind}", setting) if ":" in setting else function


def _refuse_unused_settings(config: GRPOConfig, *, advantages: Any, loss: Any, keep: Any) -> None:
    unused = ["clip_low", "clip_high"] if loss is not None else ["clip_low"] if config.loss == "cispo" else []
    for name in unused:
        if config.is_set(name):
            raise UsageError(f"{name} is for the built-in clipped loss, and this run has another. Unset it.")
    is_scaled = advantages is None and config.advantages == "group"
    if config.scale_advantages and config.is_set("scale_advantages") and not is_scaled:
        raise UsageError("scale_advantages is for the `group` advantages, and this run has others. Unset it.")
    if keep is not None and not (callable(keep) and config.max_refills):
        raise UsageError("`keep` must be a function of a group, and needs max_refills above 0 to replace the others.")


def _source_hash(part: Any) -> str | None:
    """None for a lambda, which has no lines of its own, and for code that was typed at a prompt."""
    try:
        source = inspect.getsource(part if inspect.isroutine(part) or inspect.isclass(part) else type(part))
    except (OSError, TypeError):
        return None
    return None if name_of(part) == "<lambda>" else hashlib.sha256(source.encode()).hexdigest()[:16]


def _file_hash(module: str) -> str:
    return hashlib.sha256(Path(sys.modules[module].__file__ or "").read_bytes()).hexdigest()[:16]
