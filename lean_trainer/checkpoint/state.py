"""Saving and loading the state of learners. `learners` maps a prefix for tensor names to each, "" to the main one."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lean_trainer.checkpoint.files import DamagedCheckpoint, Saved, file_checksum, last_whole, read_manifest
from lean_trainer.checkpoint.frozen import repair
from lean_trainer.checkpoint.older import absent_encoders, current_names
from lean_trainer.checkpoint.saving import Writer
from lean_trainer.errors import UsageError
from lean_trainer.runtime.ranks import Ranks
from lean_trainer.strategies import Strategy
from lean_trainer.strategies.optimizers import LossScale, optimizer_name

USER_STATE = "user_state"  # the key of a loop by hand's state, within the manifest's "loop"


def save(path: Path, learners: Mapping[str, Saved], state: Any = None) -> None:
    """Write a checkpoint, and return when it is in place. `state` goes in its manifest, and so appears with it."""
    ranks = learners[""].strategy.ranks
    with ranks.failing_together():
        text = json_text(state, "`state`")
    if len(set(ranks.collect(text))) > 1:
        raise UsageError("`state` differs between the ranks, and a checkpoint holds one. Join it with strategy.gather.")
    with closing(Writer(ranks)) as writer:
        writer.save(path, learners, None if state is None else {USER_STATE: state}, background=False)


def json_text(value: Any, what: str) -> str:
    """Refuse what would not come back from a checkpoint as it went in, tuples aside."""

    def require_string_keys(part: Any) -> None:
        if isinstance(part, dict):
            if others := [key for key in part if not isinstance(key, str)]:
                raise TypeError(f"the key {others[0]!r} would come back as a string")
            part = list(part.values())
        for inner in part if isinstance(part, list | tuple) else ():
            require_string_keys(inner)

    try:
        require_string_keys(value)
        return json.dumps(value, sort_keys=True)
    except (TypeError, RecursionError) as error:
        raise UsageError(f"{what} must hold only JSON values, with strings for keys: {error}.") from None


def load(path: Path, learners: Mapping[str, Saved]) -> dict[str, Any]:
    """Check every file, and only then change the learners. Returns the manifest."""
    path = last_whole(path)
    strategy, manifest = learners[""].strategy, read_manifest(path)
    for name, checksum in _checksums(path, list(manifest["files"]), strategy.ranks).items():
        if checksum != manifest["files"][name] and not repair(path / name, manifest, learners):
            raise DamagedCheckpoint(f"{path / name} is {'cut short or altered' if checksum else 'missing'}")
    readers = {prefix: _Tensors(path, manifest["tensors"], prefix, each.strategy) for prefix, each in learners.items()}
    # A learner that the saved run didn't have, such as a reference policy, keeps its initial weights.
    learners = {prefix: learner for prefix, learner in learners.items() if readers[prefix] or not prefix}
    for prefix, learner in learners.items():
        _require_same_model(readers[prefix], learner.strategy)
    if strategy.optimizer and manifest["optimizer"] not in (None, kind := optimizer_name(strategy.optimizer)):
        raise UsageError(f"{path} holds the state of {manifest['optimizer']}, which {kind} can't go on from.")
    for prefix, learner in learners.items():
        learner.strategy.load(readers[prefix])
    learners[""].steps = manifest["steps"]
    learners[""].weights_version += 1
    if strategy.loss_scale and manifest["loss_scale"]:
        strategy.loss_scale = LossScale(**manifest["loss_scale"])
    strategy.ranks.agree()  # no rank may replace or delete the files while another still reads them
    return manifest


class _Tensors(Mapping[str, Tensor]):
    """One learner's tensors. Each is memory-mapped when asked for, so a rank reads only the slices that it copies."""

    def __init__(self, path: Path, files: Mapping[str, str], prefix: str, strategy: Strategy) -> None:
        self.path, self.files, self.prefix, self.strategy = path, files, prefix, strategy
        kinds = tuple(f"{prefix}{kind}/" for kind in ("model", "optimizer", "number"))
        renamed = current_names((name.removeprefix(prefix) for name in files if name.startswith(kinds)), strategy.model)
        self.stored_as = {new: prefix + old for old, new in renamed.items()}
        self.absent = absent_encoders(self.stored_as, strategy.model)

    def __getitem__(self, name: str) -> Tensor:
        if name in self.absent:
            return self.strategy.weight(name.removeprefix("model/")).clone()
        with safe_open(self.path / self.files[self.stored_as[name]], "pt") as file:
            return file.get_tensor(self.stored_as[name])

    def __contains__(self, name: object) -> bool:
        return name in self.stored_as

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored_as)

    def __len__(self) -> int:
        return len(self.stored_as)


def _require_same_model(tensors: _Tensors, strategy: Strategy) -> None:
    saved = {name: tuple(tensors[name].shape) for name in tensors if name.startswith("model/")}
    specs = {f"model/{name}": spec for name, spec in strategy.weight_specs.items()}
    wanted = {name: tuple(spec.shape) for name, spec in specs.items() if name not in tensors.absent}
    for name in saved | wanted:
        if saved.get(name) != wanted.get(name):
            raise UsageError(
                f"{tensors.path} is of another model: {tensors.prefix}{name} is {saved.get(name, 'absent')} there, "
                f"and {wanted.get(name, 'absent')} here."
            )
        if (held := specs[name].dtype) in (torch.bfloat16, torch.float16) and _is_rounded(tensors[name], held):
            raise UsageError(
                f"{tensors.path} is of another model: {tensors.prefix}{name} has values that this model's frozen "
                f"{held} weight can't hold. Load the model in fp32."
            )


def _is_rounded(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype != dtype and not torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def _checksums(path: Path, names: list[str], ranks: Ranks) -> dict[str, str | None]:
    """Each file's SHA-256, or None if it can't be read. The ranks share the reading."""

    def checksum(name: str) -> str | None:
        try:
            return file_checksum(path / name)
        except OSError:
            return None

    shares = ranks.collect({name: checksum(name) for turn, name in enumerate(names) if ranks.takes_turn(turn)})
    return dict(sorted(item for share in shares for item in share.items()))
