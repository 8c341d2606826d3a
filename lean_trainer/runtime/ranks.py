"""The processes of a job: finding this one's device, meeting the others, exchanging values, and failing together."""

import atexit
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lean_trainer.errors import OtherRankFailed, UsageError
from lean_trainer.runtime.process import ON_LOOPBACK, require_no_copies, require_supported_system

T = TypeVar("T")


class Ranks:
    """All ranks of the job, as `strategy.ranks`. Until `join` is called there is only this one.

    The ranks form model-parallel groups: the tensor- or context-parallel neighbours that work on the same rows.
    Each group is one data-parallel rank. Every method but `takes_turn` is collective.

    Every exchange starts with `agree`, on a gloo group apart from the engine's. A rank that has failed calls
    `announce_failure` instead, which pairs up with the others' next `agree`, wherever in the program that is.
    """

    def __init__(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.rank, self.size = 0, 1
        self.model_parallel_size = 1
        self.data_parallel_group: dist.ProcessGroup | None = None
        self.model_parallel_group: dist.ProcessGroup | None = None  # None while it would hold this rank alone
        self._control_group: Any = None
        self._failure_is_known = False  # to all ranks, since they last agreed

    def join(self, device: torch.device, model_parallel_size: int, option: str) -> None:
        """Adopt the process group that exists, or make one. `option` is the user's name for `model_parallel_size`."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            _start_process_group(device, self.timeout)
        self.rank, self.size, self.model_parallel_size = dist.get_rank(), dist.get_world_size(), model_parallel_size
        if model_parallel_size < 1 or self.size % model_parallel_size:
            raise UsageError(
                f"{option}={model_parallel_size} doesn't divide the {self.size} rank(s). "
                f"Start a multiple of {option} ranks."
            )
        self.data_parallel_group = dist.group.WORLD
        if model_parallel_size > 1:
            self.data_parallel_group, self.model_parallel_group = self.grid_groups(model_parallel_size)
        if self.size > 1 and dist.get_backend() != "fake":  # a fake group has no other ranks to meet
            self._control_group = dist.new_group(backend="gloo", timeout=self.timeout)

    def grid_groups(self, width: int) -> list[dist.ProcessGroup]:
        """With the ranks laid out in rows of `width`: new groups for this rank's column, and for its row."""
        grid = torch.arange(self.size).view(-1, width)
        return [dist.new_subgroups_by_enumeration(lines.tolist(), self.timeout)[0] for lines in (grid.T, grid)]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_group_leader(self) -> bool:
        """Whether this is the first rank of its model-parallel group."""
        return self.rank % self.model_parallel_size == 0

    def takes_turn(self, number: int) -> bool:
        """Whether piece `number` of some shared work falls to this rank. Piece 0 is the main rank's."""
        return number % self.size == self.rank

    # Exchanging values

    def agree(self, flag: bool = False) -> bool:
        """Whether any rank raised the flag. It is also the barrier, and raises if another rank has failed."""
        if self._control_group is None:
            return flag
        try:
            flag = self._exchange(bool(flag), failed=False, timeout=self.timeout)
        except RuntimeError as error:
            raise OtherRankFailed(
                f"Another rank has ended, or kept rank {self.rank} waiting for over "
                f"{self.timeout.total_seconds():g} s. If it is only slow, raise --timeout (the strategy's `timeout`)."
            ) from error
        if self._failure_is_known:
            raise OtherRankFailed(self._first_cause(None))
        return flag

    def collect(self, value: T) -> list[T]:
        """One value from every rank, the main rank's first."""
        self.agree()
        return all_gather(value, None) if self.size > 1 else [value]

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function`, which must hold no collective, on the main rank. Every rank gets its result or its error."""
        if self._control_group is None:
            return function()
        result: Any = None
        error = None
        with self.failing_together():  # for a signal, or an exit
            try:
                result = function() if self.is_main else None
            except Exception as raised:
                error = raised
        shared_result, shared_error = self.collect((result, None if error is None else _sendable(error)))[0]
        if error is not None:
            raise error
        if shared_error is not None:
            copy, main_traceback = shared_error
            raise copy from OtherRankFailed(f"On rank 0:\n{main_traceback}")
        return result if self.is_main else shared_result

    # Failing together

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For work that holds no collective: if it raises on one rank, the others raise `OtherRankFailed`."""
        try:
            yield
        except BaseException as error:
            self.announce_failure(error, self.timeout)
            raise
        self.agree()

    def announce_failure(self, error: BaseException, patience: timedelta) -> bool:
        """Tell the other ranks, at their next exchange. Return whether all have heard, and so can save together.

        They can't hear if one is stuck in the engine's collectives.
        """
        if self._control_group is None:
            return True
        if not self._failure_is_known:
            try:
                self._exchange(False, failed=True, timeout=min(patience, self.timeout))
                self._first_cause(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
            except RuntimeError:  # gloo closes the group on a timeout, so a rank that comes later fails at once
                self._failure_is_known = False
        return self._failure_is_known

    def _exchange(self, flag: bool, *, failed: bool, timeout: timedelta) -> bool:
        self._failure_is_known = False
        counts, options = torch.tensor([flag, failed], dtype=torch.int32, device="cpu"), dist.AllreduceOptions()
        options.timeout = timeout
        self._control_group.allreduce([counts], options).wait()
        flag, self._failure_is_known = counts.bool().tolist()
        return flag

    def _first_cause(self, own: str | None) -> str:
        return next(filter(None, all_gather(own, self._control_group)))


def all_gather(value: T, group: dist.ProcessGroup | None) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def _sendable(error: Exception) -> tuple[Exception, str]:
    """A copy of the error for the other ranks, and its traceback."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:  # it holds a socket, say, or its constructor takes other arguments than it stores
        copy = OtherRankFailed(f"Rank 0 failed with {type(error).__name__}: {error}")
    return copy, "".join(traceback.format_exception(error))


# This process


def launched_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def require_one_rank(strategy: str) -> None:
    if (ranks := launched_ranks()) > 1:
        raise UsageError(
            f"{strategy} runs in one process, and this is one of {ranks} ranks. "
            "Name a strategy for several ranks: ddp, deepspeed, fsdp2 or tp (DDP, DeepSpeedZeRO, FSDP2CP, TP)."
        )


def pick_device(device: str | torch.device | None) -> torch.device:
    """The named device, or else this rank's GPU, or else the CPU."""
    require_supported_system()
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type == "mps":
        raise UsageError("lean_trainer runs on CUDA GPUs and on CPUs, not on Apple's MPS. Use device 'cpu'.")
    if chosen.type != "cuda":
        return chosen
    index = chosen.index
    if index is None:
        current = torch.cuda.current_device() if torch.cuda.is_available() else 0
        index = int(os.environ.get("LOCAL_RANK", current))
    if index >= (count := torch.cuda.device_count()):
        raise UsageError(f"This process needs GPU {index} and sees {count}. Start fewer ranks, or use device 'cpu'.")
    return torch.device("cuda", index)


def host_rendezvous(listener: int) -> None:
    """Serve the store at which the ranks meet, on the launcher's socket, until this process exits."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    os.set_inheritable(listener, False)
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    atexit.register(lambda: store)  # the other ranks may need it after this one has finished


def _start_process_group(device: torch.device, timeout: timedelta) -> None:
    require_no_copies()
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://"))
        # torchrun keeps its store across restarts, with the dead ranks' addresses still in it.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    else:
        store, rank, size = dist.HashStore(), 0, 1
    if size == int(os.environ.get("LOCAL_WORLD_SIZE", "1")):  # all ranks are on this machine
        for name, interface in ON_LOOPBACK.items():
            os.environ.setdefault(name, interface)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave)


def _leave() -> None:
    if hasattr(sys, "last_value"):  # Python has printed an uncaught exception
        exit_failed_rank()
    if dist.is_initialized():
        dist.destroy_process_group()


def exit_failed_rank() -> None:
    """If this is one of several ranks, exit at once: NCCL's clean-up hangs while the others are in a collective."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
