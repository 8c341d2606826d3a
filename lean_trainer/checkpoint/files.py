"""The atomic store: files and folders that appear all at once, and the manifest that vouches for a checkpoint."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from safetensors.torch import save_file
from torch import Tensor

from lean_trainer.errors import TrainingError, UsageError
from lean_trainer.strategies import Strategy

FORMAT = 1
MANIFEST = "manifest.json"
OWN_FILES = re.compile(r"manifest\.json|(state|frozen)-\d+\.safetensors")
FILE_BYTES = 256 * 2**20  # a larger tensor gets a file to itself
METADATA = {"format": "pt"}
Keep = Callable[[Tensor], Tensor | None]  # copies a tensor, or gives None if it has no room


class FileNumbers:
    """Assigns a stream of tensors to numbered files, by their sizes."""

    def __init__(self) -> None:
        self.number, self.size = 0, 0

    def add(self, size: int) -> int:
        if self.size and self.size + size > FILE_BYTES:
            self.number, self.size = self.number + 1, 0
        self.size += size
        return self.number


class Staging:
    """A hidden folder beside `target`, which is filled and then renamed into place.

    A failed write is only noted. `check` raises it on all ranks together, so that none is left waiting.
    The constructor, `check`, `on_main` and `write_tensors` are collective. The rest may run in a thread.
    """

    def __init__(self, target: Path, strategy: Strategy) -> None:
        self.target, self.ranks = target.resolve(), strategy.ranks
        self.path = self.target.with_name(f".{self.target.name}.partial")
        self.problem: str | None = None
        self.own_files: list[str] = []
        self._unwritten: dict[str, dict[str, Tensor]] = {}
        self.on_main(self._start)

    def _start(self) -> None:
        undo_half_replacement(self.target)
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir(parents=True)

    def attempt(self, write: Callable[[], object], what: str | None = None) -> None:
        """Call `write`, unless an earlier one has failed. `what` names the file for the error message."""
        if self.problem is not None:
            return
        try:
            write()
        except Exception as error:  # safetensors and tokenizers don't raise OSError for a full disk
            self.problem = f"{f'{what} in ' if what else ''}{self.target}: {error}"

    def check(self) -> None:
        """If a write has failed on any rank, remove the hidden folder and raise on all ranks."""
        problems = [problem for problem in self.ranks.collect(self.problem) if problem is not None]
        if not problems:
            return
        if self.ranks.is_main:
            shutil.rmtree(self.path, ignore_errors=True)
            with suppress(OSError):
                undo_half_replacement(self.target)
        self.ranks.agree()  # the first rank to raise ends the job, so let the main rank clean up first
        raise TrainingError(f"Can't write {problems[0]}. What was saved before is intact.")

    def on_main(self, write: Callable[[], object], what: str | None = None) -> None:
        if self.ranks.is_main:
            self.attempt(write, what)
        self.check()

    def write_text(self, name: str, text: str) -> None:
        self.attempt(lambda: (self.path / name).write_text(text, encoding="utf-8"), name)

    def write_tensors(
        self, tensors: Iterable[tuple[str, Tensor]], stem: str, *, one_file: bool = False, keep: Keep | None = None
    ) -> dict[str, str]:
        """Return each tensor's file. The ranks take turns at the files, and each holds one file's tensors at a time.

        With `keep`, the tensors are only copied by it, and a later `flush` writes them.
        """
        files: dict[str, str] = {}
        addresses: set[int] = set()
        numbers, flushed_round, ranks = FileNumbers(), 0, self.ranks.size
        for name, tensor in tensors:
            number = 0 if one_file else numbers.add(tensor.nbytes)
            files[name] = f"{stem}-{number:05d}.safetensors"
            # All ranks write at the same time: one that wrote alone would hold up the next gather.
            if number // ranks > flushed_round:
                flushed_round = number // ranks
                addresses.clear()
                if keep is None:
                    self.flush()
            if not self.ranks.takes_turn(number):
                continue
            kept = keep(tensor) if keep else None
            if kept is None:
                keep = None  # with no room for a copy, this rank writes its files now
                # safetensors refuses tensors that share memory: views, and a base that two learners use.
                is_shared = tensor.untyped_storage().nbytes() != tensor.nbytes or tensor.data_ptr() in addresses
                kept = tensor.detach().to("cpu", copy=is_shared).contiguous()
                addresses.add(kept.data_ptr())
            self._unwritten.setdefault(files[name], {})[name] = kept
        if keep is None:
            self.flush()
        return files

    def flush(self) -> None:
        for name, tensors in self._unwritten.items():
            self.attempt(partial(self._write_file, name, tensors), name)
            self.own_files.append(name)
        self._unwritten.clear()

    def _write_file(self, name: str, tensors: dict[str, Tensor]) -> None:
        save_file(tensors, self.path / name, metadata=METADATA)
        # safetensors makes its files private, whatever the umask. The new folder's mode shows what that allows.
        with suppress(PermissionError):  # some file systems have no modes
            (self.path / name).chmod(self.path.stat().st_mode & 0o666)
        sync(self.path / name)

    def publish(self) -> None:
        """Rename the folder into place. What was there before is deleted only after that."""
        for path in (*self.path.rglob("*"), self.path):
            sync(path)
        replaced = _replaced(self.target)
        if self.target.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self.target.rename(replaced)
        self.path.rename(self.target)
        sync(self.target.parent)
        shutil.rmtree(replaced, ignore_errors=True)


def last_whole(target: Path) -> Path:
    """`target`, or what it held if a kill fell between the two renames that replace it."""
    replaced = _replaced(target.resolve())
    return replaced if replaced.exists() and not target.exists() else target


def undo_half_replacement(target: Path) -> None:
    if (whole := last_whole(target)) != target:
        whole.rename(target.resolve())


def _replaced(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(what: str | Path) -> Iterator[None]:
    """Turn an `OSError` into a one-line error that names `what`."""
    try:
        yield
    except OSError as error:
        raise TrainingError(f"Can't write {what}: {error}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write, which then replaces `path`. A failed write leaves the old file as it was."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield temporary
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


# The manifest


class DamagedCheckpoint(UsageError):
    """A file is missing, cut short or altered."""


class Saved(Protocol):
    """What a checkpoint needs of a `Learner`."""

    strategy: Strategy
    steps: int
    weights_version: int


def holds_other_files(path: Path) -> bool:
    return path.is_file() or not all(OWN_FILES.fullmatch(file.name) for file in path.glob("*"))


def manifest_text(description: dict[str, Any], checksums: Mapping[str, str]) -> str:
    contents = description | {"files": checksums}
    return json.dumps(contents | {"checksum": _checksum_of(contents)}, indent=1)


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


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_of(contents: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


# A diverged model must not replace a good one on disk


def require_finite(strategy: Strategy, path: Path, *, optimizer: bool) -> None:
    """Raise on all ranks if any finds NaN or infinity in its own shards. Nothing is gathered."""
    if names := [name for name in strategy.ranks.collect(next(_not_finite(strategy, optimizer), None)) if name]:
        raise TrainingError(
            f"{path} was not written, because {names[0]} is not finite. What was saved before is intact. "
            "Look at the learning rate, eps, the precision and the last rows."
        )


def _not_finite(strategy: Strategy, optimizer: bool) -> Iterator[str]:
    parameters = dict(strategy.model.named_parameters())
    for name in strategy.weight_specs:
        # Training changes these. Other buffers and frozen weights may be masks, which hold infinities by design.
        if name in strategy.trained or name.endswith(("running_mean", "running_var")):
            if not _is_finite(strategy.local_weight(name)):
                yield name
        elif name in parameters and not _is_finite(frozen := strategy.local_weight(name)) and frozen.isnan().any():
            yield name
    if optimizer and strategy.optimizer is not None:
        for name, parameter in strategy.trained.items():
            for key, value in strategy.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and not _is_finite(value):
                    yield f"the optimizer's {key} of {name}"


def _is_finite(tensor: Tensor) -> bool:
    """A sum is quick and needs no memory, but it may overflow, so a second test confirms a bad result."""
    return not tensor.is_floating_point() or bool(tensor.sum().isfinite() or tensor.isfinite().all())
