"""Background work. The threads are daemons, so that a call that hangs can't keep the process from exiting."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cached_property
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Runs functions one after another, on one thread, which ends when the worker is dropped."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, function))
        return future


def _work(jobs: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # it may refer to the worker, which would then never be dropped


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class EventLoop:
    """One loop for a whole run, since clients bind to it. It has its own thread, in case the caller runs a loop too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def submit(self, awaitable: Awaitable[T]) -> Future[T]:
        async def wait() -> T:
            return await awaitable

        with self._lock:
            return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    def run(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        """Its result. It is cancelled if the wait times out or is interrupted."""
        future = self.submit(awaitable)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        return loop
