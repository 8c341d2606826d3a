"""Frozen weights, which a run writes once. Its later checkpoints hold hard links to those files."""

import hashlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from lean_trainer.checkpoint.files import METADATA, Saved, sync

logger = logging.getLogger("lean_trainer")
STEM = "frozen"


class FrozenFiles:
    """Those of a checkpoint that is in place. `fingerprint` is this rank's, from when it wrote or read them."""

    def __init__(self, folder: Path, tensors: dict[str, str], checksums: dict[str, str], fingerprint: dict[str, int]):
        self.folder, self.fingerprint = folder, fingerprint
        self.tensors = {name: file for name, file in tensors.items() if file.startswith(STEM)}
        self.checksums = {file: checksums[file] for file in self.tensors.values()}

    def holds(self, fingerprint: dict[str, int]) -> bool:
        return self.fingerprint == fingerprint and self.tensors.keys() == fingerprint.keys()

    def link_into(self, folder: Path) -> bool:
        """False if the files are gone, or the file system has no hard links."""
        try:
            for name in self.checksums:
                os.link(self.folder / name, folder / name)
        except OSError:
            for name in self.checksums:  # writing through a link would change the older checkpoints
                (folder / name).unlink(missing_ok=True)
            return False
        return True


def frozen_names(learners: Mapping[str, Saved]) -> dict[str, tuple[Saved, str]]:
    """The learner and the weight behind each checkpoint name of a parameter that no optimizer changes."""
    return {
        f"{prefix}model/{name}": (learner, name)
        for prefix, learner in learners.items()
        for name, parameter in learner.strategy.model.named_parameters()
        if name in learner.strategy.weight_specs and name not in learner.strategy.trained
    }


def fingerprint(learners: Mapping[str, Saved]) -> dict[str, int]:
    """A sum over the bits of this rank's shards. It notices a callback that changes a frozen weight, as EMA does."""

    def bits(tensor: Tensor) -> int:
        words = tensor.contiguous().view(-1).view(torch.int16 if tensor.element_size() > 1 else torch.int8)
        return sum(int(part.sum()) for part in words.split(2**22))  # each part is widened to 64 bits

    return {key: bits(learner.strategy.local_weight(name)) for key, (learner, name) in frozen_names(learners).items()}


def repair(path: Path, manifest: Mapping[str, Any], learners: Mapping[str, Saved]) -> bool:
    """Write a damaged frozen file again from the model that was passed in, if that gives the file's checksum.

    It is written in place, which also repairs every checkpoint that links to it. Collective.
    """
    names, own = [name for name, file in manifest["tensors"].items() if file == path.name], frozen_names(learners)
    if not path.name.startswith(STEM) or not own.keys() >= set(names):
        return False
    strategy, tensors = learners[""].strategy, {}
    for key in names:
        learner, name = own[key]
        tensor = learner.strategy.weight(name)
        if strategy.is_main:
            tensors[key] = tensor.to("cpu", copy=True).contiguous()

    def write_again() -> bool:
        contents = save(tensors, metadata=METADATA)
        if hashlib.sha256(contents).hexdigest() != manifest["files"][path.name]:
            return False
        try:
            path.write_bytes(contents)
            sync(path)
        except OSError as error:
            logger.warning("%s is damaged, and can't be written again: %s", path, error)
            return False
        logger.warning("%s was damaged, and has been written again from the model's own weights.", path)
        return True

    return strategy.ranks.on_main(write_again)
