"""Writing a stream of whole tensors to a folder that appears all at once, with the ranks sharing the work."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lean_trainer.errors import TrainingError
from lean_trainer.strategies import Strategy

FILE_BYTES = 256 * 2**20  # a larger tensor gets a file to itself


class Staging:
    """A hidden folder being filled. A failed write is held back until the ranks next meet, so that none hangs."""

    def __init__(self, target: Path, strategy: Strategy) -> None:
        self.target, self.strategy = target, strategy
        self.path = target.with_name(f".{target.name}.partial")
        self.problem: str | None = None

    def attempt(self, write: Callable[[], object]) -> None:
        try:
            if self.problem is None:
                write()
        except (OSError, SafetensorError) as error:
            self.problem = str(error)

    def on_main(self, write: Callable[[], object]) -> None:
        """Write on the main rank, then meet the others, and raise on all if any has failed."""
        if self.strategy.is_main:
            self.attempt(write)
        if problems := [problem for problem in self.strategy.collect(self.problem) if problem is not None]:
            if self.strategy.is_main:
                shutil.rmtree(self.path, ignore_errors=True)
            self.strategy.agree()  # the first rank to raise ends the job
            raise TrainingError(f"Can't write {self.target}: {problems[0]}. What was saved before is intact.")

    def write_tensors(
        self, tensors: Iterable[tuple[str, Tensor]], stem: str, *, one_file: bool = False
    ) -> dict[str, str]:
        """Return each tensor's file. A rank keeps only the tensors of the file that it is to write next."""
        files: dict[str, str] = {}
        held: dict[str, Tensor] = {}
        number, size, ranks = 0, 0, len(self.strategy.collect(None))

        def flush() -> None:
            if held:
                path = self.path / files[next(iter(held))]
                self.attempt(lambda: save_file(held, path, metadata={"format": "pt"}))
                self.attempt(lambda: sync(path))
            held.clear()

        for name, tensor in tensors:
            if size and size + tensor.nbytes > FILE_BYTES and not one_file:
                number, size = number + 1, 0
                if number % ranks == 0:  # all write at once: one that wrote alone would hold up the next gather
                    flush()
            size += tensor.nbytes
            files[name] = f"{stem}-{number:05d}.safetensors"
            if self.strategy.takes_turn(number):
                # A view is copied, since safetensors refuses tensors that share memory.
                is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
                held[name] = tensor.detach().to("cpu", copy=is_view).contiguous()
        flush()
        self.on_main(lambda: None)
        return files


@contextmanager
def staged(target: Path, strategy: Strategy) -> Iterator[Staging]:
    """Fill a folder beside `target`, then rename it into place. What was there goes only after that."""
    target = target.resolve()
    staging = Staging(target, strategy)
    replaced = _replaced(target)

    def start() -> None:
        shutil.rmtree(staging.path, ignore_errors=True)
        staging.path.mkdir(parents=True)

    def publish() -> None:
        for path in (*staging.path.rglob("*"), staging.path):
            sync(path)
        if target.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            target.rename(replaced)
        staging.path.rename(target)
        sync(target.parent)
        shutil.rmtree(replaced, ignore_errors=True)

    staging.on_main(start)
    yield staging
    staging.on_main(publish)


def last_whole(target: Path) -> Path:
    """`target`, or what it held if a kill fell between the two renames that replace it."""
    replaced = _replaced(target.resolve())
    return replaced if replaced.exists() and not target.exists() else target


def _replaced(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
