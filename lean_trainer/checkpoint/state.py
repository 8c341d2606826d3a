"""The checkpoint format: safetensors files of whole tensors, and a manifest with their checksums."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from safetensors import safe_open
from torch import Tensor

from lean_trainer.checkpoint.files import last_whole, staged
from lean_trainer.errors import UsageError
from lean_trainer.strategies import Strategy
from lean_trainer.strategies.loss_scale import LossScale

FORMAT = 1
MANIFEST = "manifest.json"
OWN_FILES = re.compile(r"manifest\.json|state-\d+\.safetensors")


class DamagedCheckpoint(UsageError):
    """A file is missing, cut short or altered."""


class Saved(Protocol):
    strategy: Strategy
    steps: int


def save(path: Path, learners: Mapping[str, Saved], loop: Mapping[str, Any] | None = None) -> None:
    """`learners` maps a prefix for tensor names to a learner: "" is the one being trained."""
    strategy, optimizer = learners[""].strategy, learners[""].strategy.optimizer
    if strategy.agree(path.is_file() or not all(OWN_FILES.fullmatch(file.name) for file in path.glob("*"))):
        raise UsageError(f"{path} holds other files than a checkpoint. Save to a new folder.")
    tensors = ((prefix + name, t) for prefix, learner in learners.items() for name, t in learner.strategy.save())
    with staged(path, strategy) as folder:
        files = folder.write_tensors(tensors, "state")
        contents = {
            "format": FORMAT,
            "steps": learners[""].steps,
            "loss_scale": strategy.loss_scale and asdict(strategy.loss_scale),
            "optimizer": optimizer and type(optimizer).__name__,
            "loop": loop,
            "files": _checksums(folder.path, sorted(set(files.values())), strategy),
            "tensors": files,
        }
        text = json.dumps(contents | {"checksum": _checksum_of(contents)}, indent=1)
        folder.on_main(lambda: (folder.path / MANIFEST).write_text(text, encoding="utf-8"))


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, checksum = int(manifest["format"]), manifest.pop("checksum", None)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{path / MANIFEST} is missing or unreadable ({error})") from None
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade lean_trainer.")
    if checksum != _checksum_of(manifest):
        raise DamagedCheckpoint(f"{path / MANIFEST} was altered")
    return manifest


def load(path: Path, learners: Mapping[str, Saved]) -> dict[str, Any]:
    """Check every file, and only then change the learners. Returns the manifest."""
    path = last_whole(path)
    strategy, manifest = learners[""].strategy, read_manifest(path)
    for name, checksum in _checksums(path, list(manifest["files"]), strategy).items():
        if checksum != manifest["files"][name]:
            raise DamagedCheckpoint(f"{path / name} is {'cut short or altered' if checksum else 'missing'}")
    readers = {prefix: _Tensors(path, manifest["tensors"], prefix) for prefix in learners}
    # A companion that the saved run didn't have, such as a reference policy, stays as it was built.
    learners = {prefix: learner for prefix, learner in learners.items() if readers[prefix] or not prefix}
    for prefix, learner in learners.items():
        _require_same_model(readers[prefix], learner.strategy)
    if strategy.optimizer and manifest["optimizer"] not in (None, kind := type(strategy.optimizer).__name__):
        raise UsageError(f"{path} holds the state of {manifest['optimizer']}, which {kind} can't go on from.")
    for prefix, learner in learners.items():
        learner.strategy.load(readers[prefix])
    learners[""].steps = manifest["steps"]
    if strategy.loss_scale and manifest["loss_scale"]:
        strategy.loss_scale = LossScale(**manifest["loss_scale"])
    strategy.agree()  # no rank may replace or delete the files while another still reads them
    return manifest


class _Tensors(Mapping[str, Tensor]):
    """One learner's tensors. Each is memory-mapped when asked for, so a rank reads only the slices that it copies."""

    def __init__(self, path: Path, files: Mapping[str, str], prefix: str) -> None:
        self.path, self.prefix = path, prefix
        kinds = tuple(f"{prefix}{kind}/" for kind in ("model", "optimizer", "number"))
        self.files = {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(kinds)}

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self.path / self.files[name], "pt") as file:
            return file.get_tensor(self.prefix + name)

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def _require_same_model(tensors: _Tensors, strategy: Strategy) -> None:
    saved = {name: tuple(tensors[name].shape) for name in tensors if name.startswith("model/")}
    wanted = {f"model/{name}": tuple(spec.shape) for name, spec in strategy.weight_specs.items()}
    for name in saved | wanted:
        if saved.get(name) != wanted.get(name):
            raise UsageError(
                f"{tensors.path} is of another model: {tensors.prefix}{name} is {saved.get(name, 'absent')} there, "
                f"and {wanted.get(name, 'absent')} here."
            )


def _checksums(path: Path, names: list[str], strategy: Strategy) -> dict[str, str | None]:
    """Each file's SHA-256, or None if it can't be read. The ranks share the reading."""

    def checksum(name: str) -> str | None:
        try:
            with (path / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return None

    shares = strategy.collect({name: checksum(name) for job, name in enumerate(names) if strategy.takes_turn(job)})
    return dict(sorted(item for share in shares for item in share.items()))


def _checksum_of(contents: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
