"""Random numbers that depend on where in the run they are drawn, and never on what was drawn before."""

import hashlib
import os
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import numpy as np
import torch

__all__ = ["seeded_torch"]

# Python's and NumPy's generators belong to the process, so threads take turns at them.
_host_generators = threading.RLock()
if hasattr(os, "register_at_fork"):  # a forked worker must not inherit the lock from a thread that it lacks
    os.register_at_fork(after_in_child=lambda: globals().update(_host_generators=threading.RLock()))
_while_waiting: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar("waiting", default=nullcontext)


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


@contextmanager
def seeded_torch(seed: int, devices: Sequence[torch.device] = ()) -> Iterator[None]:
    """Seed torch's generators for the block, then put them back as they were."""
    gpus = [device.index for device in devices if device.type == "cuda"]
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


@contextmanager
def seeded_host(seed: int) -> Iterator[None]:
    """The same for every generator that a user's dataset or collator may draw from."""
    with seeded_python(seed), seeded_torch(seed):
        yield


@contextmanager
def seeded_python(seed: int) -> Iterator[None]:
    """The same for Python's and NumPy's generators only. Unlike torch's, they can be seeded beside a training pass."""
    lock = _host_generators
    if not lock.acquire(blocking=False):
        with _while_waiting.get()():
            lock.acquire()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        lock.release()


@contextmanager
def waiting_for_generators(interruptible: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """In the block, this thread waits for its turn inside `interruptible()`, since the other thread may hang."""
    token = _while_waiting.set(interruptible)
    try:
        yield
    finally:
        _while_waiting.reset(token)
