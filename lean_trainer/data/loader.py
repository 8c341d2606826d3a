"""Global batches of rows, in an order that depends on the seed and the epoch alone."""

import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lean_trainer.data.dataset import hash_arrow, hash_rows, is_arrow, numbered, reading, row_at, row_cleaner, rows_at
from lean_trainer.errors import OtherRankFailed, TrainingError, UsageError
from lean_trainer.runtime.seeding import derive_seed, seeded_host

T = TypeVar("T")
Collect = Callable[[Any], list[Any]]  # `Ranks.collect`
FINGERPRINT_SAMPLE = 32


@dataclass(frozen=True)
class Cursor:
    """A position in the data. It doesn't depend on the batch size, or on the number of ranks and workers."""

    epoch: int = 0
    row: int = 0  # rows of this epoch already served
    stream_state: Any = None  # lets a stream that has `rows_from` resume without making the earlier rows again


@dataclass
class Batch:
    rows: list[Any]  # the rows of the global batch that `select` kept
    numbers: list[int]  # each row's index in the data, for error messages
    cursor: Cursor  # the position after this global batch; an epoch's last batch points at the next epoch
    digest: str | None = None  # a hash of a stream's global batch, for comparing between ranks


class ReadFailedElsewhere(OtherRankFailed):
    """Unlike with other failures, the ranks are still in step, so they can finish the work that they have."""


def read_batch(data: Any, numbers: Sequence[int], *, seed: int, epoch: int = 0) -> list[Any]:
    """These rows of indexed data, as a Loader with this seed serves them in this epoch."""
    if isinstance(data, list | tuple) or (is_arrow(data) and data.format["type"] != "custom"):
        return rows_at(data, numbers)  # with no transform, nothing draws random numbers
    rows = []
    for number in numbers:
        with seeded_host(derive_seed(seed, "row", epoch, number)), reading(number, "the data"):
            rows.append(row_at(data, number))
    return rows


class Loader:
    """Reads a list, a map-style dataset or a stream. `select` picks this rank's items of each global batch.

    Pass `strategy.ranks.collect` as `collect` to refuse data that differs between ranks. All ranks must then make the
    loader together, and take each batch of a stream together.
    """

    def __init__(
        self,
        data: Any,
        *,
        batch_size: int,
        seed: int,
        shuffle: bool,
        workers: int = 0,
        select: Callable[[list[int]], list[int]] | None = None,
        collect: Collect | None = None,
    ) -> None:
        indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset)
        if isinstance(data, str | Mapping) or not (indexed or isinstance(data, Iterable)):
            raise UsageError(
                f"The data is a {type(data).__name__}. Pass rows: a list, a torch dataset, one split of a "
                "`datasets` dataset, or `read_rows(path)`."
            )
        if batch_size < 1 or workers < 0:
            raise UsageError(f"batch_size must be 1 or more and workers 0 or more, not {batch_size} and {workers}.")
        self.length: int | None = len(data) if indexed else None
        self._data, self._batch_size, self._seed, self._shuffle = data, batch_size, seed, shuffle
        self._select = select or list
        self._one_shot = not indexed and isinstance(data, Iterator)
        self._spent = False
        # A worker would read a forked copy of an iterator, and this one would look unread.
        self._workers = 0 if self._one_shot else workers
        self._arrow, self._clean = is_arrow(data), row_cleaner(data)
        self._fingerprint: str | None = None
        self._collect = collect if collect and len(collect(None)) > 1 else None
        if self._collect:
            _same_on_all_ranks(self._collect, self._identity, key=str, where="")
        if self.length == 0:
            raise UsageError("The data has no rows.")

    def batches(self, start: Cursor, epochs: int | None) -> Generator[Batch]:
        """From `start` until the cursor's epoch reaches `epochs`, or forever if that is None."""
        if self._one_shot and epochs is not None and epochs - start.epoch > 1:
            raise _read_once()
        if self.length is None:
            # One reader only: sharing a stream out among workers would change its order.
            readers = [partial(self._stream_batches, start, epochs)]
        else:
            count = max(self._workers, 1)
            readers = [partial(self._indexed_batches, self.length, start, epochs, n, count) for n in range(count)]
        batches = read_ahead(readers) if self._workers else readers[0]()
        return _compared(batches, self._collect) if self._collect and self.length is None else batches

    def fingerprint(self) -> str:
        """A hash of the rows, by which a resumed run notices that its data changed."""
        self._fingerprint = self._fingerprint or self._hash_data()
        return self._fingerprint

    def corpus_fingerprint(self) -> str | None:
        """A hash of what a stream is read from, if that is known. Its `fingerprint` covers only its first rows."""
        if self.length is not None:
            return None
        source = self._data
        if hasattr(source, "rows_from"):  # `text_blocks`, whose texts are its source
            source = getattr(source, "source", None)
        if is_arrow(source):
            return hash_arrow(source)
        if isinstance(source, list | tuple):
            return hash_rows(source)
        files = getattr(source, "download_checksums", None)  # `read_rows` fills it in, and `map` keeps it
        return hash_rows(files.values()) if files else None

    def _identity(self) -> str:
        """What must be equal on all ranks."""
        if self.length == 0:
            return "empty"
        is_stored = isinstance(self._data, list | tuple) or self._arrow
        if self.length and not is_stored and self.fingerprint() != self._hash_data():
            return f"{self.length} rows"  # it augments rows at random, so only its length can be compared
        return self.fingerprint()

    def _hash_data(self) -> str:
        if self._arrow:
            return hash_arrow(self._data)
        if isinstance(self._data, list | tuple):
            return hash_rows(self._data)
        if self.length is not None:
            sample = np.unique(np.linspace(0, self.length - 1, FINGERPRINT_SAMPLE, dtype=int)).tolist()
            return hash_rows([self.length, *(self._sample_row(number) for number in sample)])
        first = self._hash_head()
        if not self._one_shot and self._hash_head() != first:
            raise UsageError(
                "The stream gave other rows when it was started again, so ranks and resumed runs would disagree. "
                "Make its __iter__ start afresh, with a fixed seed; or pass iter(stream), to read it once."
            )
        return first

    def _sample_row(self, number: int) -> Any:
        with seeded_host(number), reading(number, "the data"):
            return self._data[number]

    def _hash_head(self) -> str:
        self._set_epoch(0)
        with seeded_host(0):
            head = [row for _, row in itertools.islice(numbered(self._data, "the stream"), FINGERPRINT_SAMPLE)]
        if self._one_shot:
            self._data = itertools.chain(head, self._data)
        return hash_rows(head)

    def _indexed_batches(self, length: int, start: Cursor, epochs: int | None, share: int, of: int) -> Generator[Batch]:
        turns = itertools.cycle(range(of))
        for served in _epoch_starts(start, epochs):
            epoch, order = served.epoch, np.arange(length)
            if self._shuffle:  # RandomState, because its numbers are frozen across NumPy's versions
                np.random.RandomState(derive_seed(self._seed, "order", epoch) % 2**32).shuffle(order)
            for first in range(served.row, length, self._batch_size):
                if next(turns) == share:
                    end = first + self._batch_size
                    numbers = self._select(order[first:end].tolist())
                    cursor = Cursor(epoch, end) if end < length else Cursor(epoch + 1)
                    yield Batch(read_batch(self._data, numbers, seed=self._seed, epoch=epoch), numbers, cursor)

    def _stream_batches(self, start: Cursor, epochs: int | None) -> Generator[Batch]:
        for served in _epoch_starts(start, epochs):
            stream, epoch, first = self._stream_rows(served), served.epoch, served.row
            # One row of look-ahead tells whether a batch is its epoch's last.
            pending = list(itertools.islice(stream, self._batch_size + 1))
            if not pending:
                where = f" after row {first} of epoch {epoch + 1}" if epoch or first else ""
                raise UsageError(f"The stream has no rows{where}.")
            while pending:
                taken, pending = pending[: self._batch_size], pending[self._batch_size :]
                end = first + len(taken)
                numbers = self._select(list(range(first, end)))
                cursor = Cursor(epoch, end, taken[-1][1]) if pending else Cursor(epoch + 1)
                digest = hash_rows([cursor.epoch, *(row for row, _ in taken)]) if self._collect else None
                yield Batch([taken[number - first][0] for number in numbers], numbers, cursor, digest)
                pending += itertools.islice(stream, self._batch_size)
                first = end

    def _stream_rows(self, start: Cursor) -> Iterator[tuple[Any, Any]]:
        """The rest of an epoch's rows, each with the stream's state after it."""
        if self._spent:
            raise _read_once()
        self._spent = self._one_shot
        self._set_epoch(start.epoch)
        if hasattr(self._data, "rows_from"):
            stream, first = self._data.rows_from(start.stream_state), start.row if start.stream_state else 0
        else:
            stream, first = _stateless(self._data), 0
        for number in itertools.count(first):
            with seeded_host(derive_seed(self._seed, "row", start.epoch, number)), reading(number, "the stream"):
                item = next(stream, None)
            if item is None:
                return
            if number >= start.row:
                yield self._clean(item[0]), item[1]

    def _set_epoch(self, epoch: int) -> None:
        if self._shuffle and hasattr(self._data, "set_epoch"):
            self._data.set_epoch(epoch)


def _compared(batches: Generator[Batch], collect: Collect) -> Generator[Batch]:
    """A stream can't be hashed ahead, so the ranks compare each batch."""
    take = partial(next, batches, None)
    with closing(batches):
        for number in itertools.count(1):
            batch = _same_on_all_ranks(collect, take, key=lambda own: own and own.digest, where=f" in batch {number}")
            if batch is None:
                return
            yield batch


def _same_on_all_ranks(collect: Collect, read: Callable[[], T], *, key: Callable[[T], Any], where: str) -> T:
    """What `read` returns, if its `key` is equal on all ranks. Otherwise every rank raises, so none is left waiting."""
    try:
        value = read()
    except Exception as error:
        collect((None, f"{type(error).__name__}: {error}"))
        raise
    reports = collect((key(value), None))
    for rank, (_, failure) in enumerate(reports):
        if failure:
            raise ReadFailedElsewhere(f"Reading the data failed on rank {rank}. {failure}")
    for rank, report in enumerate(reports):
        if report != reports[0]:
            raise UsageError(
                f"The data on rank {rank} differs from rank 0's{where}. Give every rank the same, whole data, since "
                "the trainer shares out each batch itself: don't split it by node or rank, and shuffle with one seed."
            )
    return value


def _stateless(stream: Iterable[Any]) -> Iterator[tuple[Any, None]]:
    for row in stream:  # not a generator expression, which would call __iter__ outside the seeded block
        yield row, None


def _epoch_starts(start: Cursor, epochs: int | None) -> Iterator[Cursor]:
    while epochs is None or start.epoch < epochs:
        yield start
        start = Cursor(start.epoch + 1)


def _read_once() -> UsageError:
    return UsageError(
        "The data is an iterator, which can be read only once. For another pass, give a list or an IterableDataset."
    )


def read_ahead(readers: Sequence[Callable[[], Iterator[Any]]]) -> Generator[Any]:
    """An item from each reader in turn, until one of them ends. Each runs in a process of its own.

    torch's DataLoader isn't used, for two reasons. Inside its workers a stream shards and reseeds itself, which changes
    the rows. And a signal to the process group kills its workers before the trainer can finish its step and save.
    """
    context = multiprocessing.get_context("fork")
    with ExitStack() as cleanup:
        pipes = []
        for reader in readers:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(reader, sender, os.getpid()), daemon=True)
            process.start()
            sender.close()
            pipes.append(cleanup.enter_context(receiver))
            cleanup.callback(process.join)
            # At exit multiprocessing sends SIGTERM, which workers ignore, and waits. Finalize kills them before that.
            cleanup.callback(Finalize(process, process.kill, exitpriority=0))
        for pipe in itertools.cycle(pipes):
            try:
                item = pickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):
                raise TrainingError("A data worker died, perhaps for lack of memory. Try fewer workers.") from None
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item


def _serve(reader: Callable[[], Iterator[Any]], pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)  # OpenMP's pool doesn't survive a fork
    last: Exception | None = None
    try:
        for item in reader():
            # `send` would share tensors through this process's memory, and it may exit before they are read.
            pipe.send_bytes(pickle.dumps(item))
    except UsageError as error:
        last = error
    except Exception:
        last = TrainingError(f"Reading the data failed in a worker:\n{traceback.format_exc()}")
    pipe.send_bytes(pickle.dumps(last))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
