"""Checkpoints on their way to the disk: gathered on the main thread, then finished by a thread on each rank."""

import logging
import math
import mmap
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from lean_trainer.checkpoint.files import (
    FORMAT,
    MANIFEST,
    FileNumbers,
    Saved,
    Staging,
    file_checksum,
    holds_other_files,
    manifest_text,
    require_finite,
)
from lean_trainer.checkpoint.frozen import STEM, FrozenFiles, fingerprint, frozen_names
from lean_trainer.errors import UsageError
from lean_trainer.runtime.ranks import Ranks
from lean_trainer.strategies.optimizers import optimizer_name

logger = logging.getLogger("lean_trainer")
POLL_SECONDS = 0.02
SECONDS_FOR_OTHER_RANKS = 5.0  # after an error, when they may be dead
CHECKSUM_LENGTH = 64
ALIGNMENT = 64
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, which cgroup v2 leaves empty: the limit's file, the usage's file, and the page cache's counters.
CGROUP_NAMES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


class Writer:
    """Saves one checkpoint after another, in the background where memory allows. Only `close` isn't collective.

    The threads use no collective. Each leaves a `.sha256` file beside every file that it has synced, and the main
    rank's thread waits for those, so the checkpoint appears however long the next step takes.
    """

    def __init__(self, ranks: Ranks, buffer_gib: float | None = None) -> None:
        self.ranks, self.buffer_gib = ranks, buffer_gib
        self.frozen: FrozenFiles | None = None  # those of the newest checkpoint, which the next one links to
        self.last_save_failed = False
        self._thread: threading.Thread | None = None  # of the last save, until all ranks have waited for it
        self._buffer: Buffer | None = None
        self._reserved = False

    def reserve(self, learners: Mapping[str, Saved]) -> None:
        """Start getting the snapshot's memory ready, so that the first save is as quick as later ones.

        Call it after a step, when the optimizer has its state. Only the first call does anything.
        """
        if not self._reserved:
            self._fit_buffer(learners)

    def _fit_buffer(self, learners: Mapping[str, Saved]) -> "Buffer | None":
        """Give all ranks a buffer that holds their part of a snapshot, or give none of them one."""
        self._reserved, size = True, snapshot_bytes(learners)
        if self.ranks.agree(self._buffer is None or self._buffer.size < size):
            self._buffer = None  # so that its memory counts as free
            if fits_everywhere(size, self.buffer_gib, self.ranks):
                self._buffer = Buffer(size)
        return self._buffer

    def save(
        self,
        path: Path,
        learners: Mapping[str, Saved],
        loop: Mapping[str, Any] | None,
        *,
        background: bool,
        afterwards: Callable[[], object] | None = None,
    ) -> None:
        """Take a snapshot, and write it in the background. Without the memory for one, write before returning.

        `afterwards` runs in the main rank's thread, when the checkpoint is in place.
        """
        self.wait()
        strategy = learners[""].strategy
        if self.ranks.on_main(partial(holds_other_files, path)):
            raise UsageError(f"{path} holds other files than a checkpoint. Save to a new folder.")
        require_finite(strategy, path, optimizer=True)
        if buffer := self._fit_buffer(learners) if background else None:
            buffer.clear()
        self._folder, self._fingerprint = Staging(path, strategy), fingerprint(learners)
        self._checksums: dict[str, str] = {}
        files = self._write_or_link_frozen(learners)
        tensors = ((prefix + name, t) for prefix, learner in learners.items() for name, t in learner.strategy.save())
        changing = ((name, tensor) for name, tensor in tensors if name not in self._fingerprint)
        files |= self._folder.write_tensors(changing, "state", keep=buffer.copy if buffer else None)
        self._manifest: dict[str, Any] = {
            "format": FORMAT,
            "steps": learners[""].steps,
            "loss_scale": strategy.loss_scale and asdict(strategy.loss_scale),
            "optimizer": strategy.optimizer and optimizer_name(strategy.optimizer),
            "loop": loop,
            "tensors": files,
        }
        self._deadline = math.inf  # when the main rank's thread stops waiting for the other ranks' files
        self._written = threading.Event()
        self._thread = threading.Thread(target=self._finish, args=(afterwards,), name="lean_trainer-save", daemon=True)
        self._thread.start()
        if buffer is None:
            self.wait()

    def _write_or_link_frozen(self, learners: Mapping[str, Saved]) -> dict[str, str]:
        if not self._fingerprint:
            return {}
        earlier = self.frozen
        is_unchanged = earlier is not None and not self.ranks.agree(not earlier.holds(self._fingerprint))
        if earlier and is_unchanged and self.ranks.on_main(partial(earlier.link_into, self._folder.path)):
            self._checksums |= earlier.checksums
            return dict(earlier.tensors)
        weights = ((key, learner.strategy.weight(name)) for key, (learner, name) in frozen_names(learners).items())
        return self._folder.write_tensors(weights, STEM)

    def poll(self) -> None:
        """Raise on all ranks if the background save has failed. It doesn't wait for one that is going well."""
        if self._thread is None:
            return
        running, problems = zip(*self.ranks.collect((self._thread.is_alive(), self._folder.problem)), strict=True)
        if any(problems) or not any(running):
            self.wait()

    def wait(self) -> None:
        """Return when the last checkpoint is in place and the old ones are gone, or raise on all ranks."""
        if self._thread is None:
            return
        self._written.wait()
        # NFS can take many seconds to show another node's files, so the checksums are sent here too.
        # This raises if another rank has failed before it got here, and then all will wait again.
        for problem, checksums in self.ranks.collect((self._folder.problem, self._checksums.copy())):
            self._checksums.update(checksums)
            if problem:
                self._deadline = 0
        self._thread.join()
        self._thread, self.last_save_failed = None, True
        self._folder.check()
        self.last_save_failed = False
        self.frozen = FrozenFiles(self._folder.target, self._manifest["tensors"], self._checksums, self._fingerprint)

    def close(self) -> None:
        """Free the buffer, and let this rank's thread end. The checkpoint still appears if all ranks wrote theirs."""
        thread, self._thread = self._thread, None
        self._buffer, self._reserved = None, False
        if thread is not None:
            self._written.wait()
            self._deadline = min(self._deadline, time.monotonic() + SECONDS_FOR_OTHER_RANKS)
            thread.join()
            if self._folder.problem:
                logger.warning("Can't write %s.", self._folder.problem)

    # In the thread

    def _finish(self, afterwards: Callable[[], object] | None) -> None:
        try:
            self._folder.flush()
            for name in self._folder.own_files:
                self._folder.attempt(partial(self._record_checksum, name), name)
        finally:
            self._written.set()
        if self.ranks.is_main:
            self._folder.attempt(partial(self._publish, afterwards))

    def _record_checksum(self, name: str) -> None:
        self._checksums[name] = file_checksum(self._folder.path / name)
        if not self.ranks.is_main:
            self._folder.write_text(f"{name}.sha256", self._checksums[name])

    def _publish(self, afterwards: Callable[[], object] | None) -> None:
        folder, names = self._folder, sorted(set(self._manifest["tensors"].values()))
        while self._count_checksums() < len(names):
            if time.monotonic() > self._deadline:
                return
            time.sleep(POLL_SECONDS)
        for name in names:
            if name not in folder.own_files:
                (folder.path / f"{name}.sha256").unlink(missing_ok=True)
        folder.write_text(MANIFEST, manifest_text(self._manifest, {name: self._checksums[name] for name in names}))
        folder.attempt(folder.publish)
        if afterwards:
            folder.attempt(afterwards)

    def _count_checksums(self) -> int:
        for path in self._folder.path.glob("*.sha256"):
            if path.stem not in self._checksums and len(text := path.read_text()) == CHECKSUM_LENGTH:
                self._checksums[path.stem] = text
        return len(self._checksums)


# Memory for a snapshot


class Buffer:
    """One block that every snapshot reuses, because first touching memory can cost 20 times as much as the copy."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        # A shared mapping, so that forking a data worker doesn't turn the next snapshot into a second copy.
        self._bytes = np.frombuffer(mmap.mmap(-1, size or 1), dtype=np.uint8)
        self._touching = threading.Thread(target=self._bytes[:: mmap.PAGESIZE].fill, args=(0,), daemon=True)
        self._touching.start()

    def clear(self) -> None:
        """Get ready for a new snapshot, which overwrites the last one."""
        self._touching.join()
        self.used = 0

    def copy(self, tensor: Tensor) -> Tensor | None:
        """A copy of the tensor in the buffer, or None if there is no room for it."""
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        if self.used + aligned(tensor.nbytes) > self.size:
            return None
        place = torch.from_numpy(self._bytes[self.used : self.used + tensor.nbytes])
        self.used += aligned(tensor.nbytes)
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def fits_everywhere(size: int, limit_gib: float | None, ranks: Ranks) -> bool:
    """Whether every rank may take its `size` bytes. With no limit, a host's ranks share half of its free memory."""
    if limit_gib is not None:
        return not ranks.agree(size > limit_gib * 2**30)
    host = socket.gethostname()
    neighbours = [size for name, size in ranks.collect((host, size)) if name == host]
    return not ranks.agree(sum(neighbours) > free_memory() / 2)


def free_memory() -> int:
    """Bytes that this process can still take. A container or a Slurm job may have far fewer than its host."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller not in CGROUP_NAMES:
            continue
        limit, usage, cache = CGROUP_NAMES[controller]
        own = Path(group.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # the group isn't visible from here, or its limit is "max"
                counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                reclaimable = sum(int(counters.get(name, 0)) for name in cache)
                yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + reclaimable


def snapshot_bytes(learners: Mapping[str, Saved]) -> int:
    """The size of the files that this rank will write in the background, worked out from shapes alone."""
    numbers, strategy = FileNumbers(), learners[""].strategy
    sizes = (size for learner in learners.values() for size in _tensor_sizes(learner))
    return sum(aligned(size) for size in sizes if strategy.ranks.takes_turn(numbers.add(size)))


def _tensor_sizes(learner: Saved) -> Iterator[int]:
    """The size of each tensor that `Strategy.save` gives, in its order, frozen weights aside."""
    strategy = learner.strategy
    left_out = {name for _, name in frozen_names({"": learner}).values()}
    yield from (spec.nbytes for name, spec in strategy.weight_specs.items() if name not in left_out)
    if strategy.optimizer is None:
        return
    for name, parameter in strategy.trained.items():
        for _, value in sorted(strategy.optimizer.state.get(parameter, {}).items()):
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:  # perhaps only a shard
                yield strategy.weight_specs[name].numel() * value.element_size()
            elif value is not None:
                yield value.nbytes if isinstance(value, Tensor) else 8
