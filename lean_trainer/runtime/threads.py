"""Background work. The threads are daemons, so that a call that hangs can't keep the process from exiting."""

import asyncio
import math
import signal
import sys
import sysconfig
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from pathlib import Path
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


def finishes(future: Future[Any], seconds: float = math.inf) -> bool:
    """Wait for it a second at a time, since Python misses a signal that comes just as a wait begins."""
    deadline = time.monotonic() + seconds
    while not future.done() and (left := deadline - time.monotonic()) > 0:
        wait([future], min(left, 1.0))
    return future.done()


class TimedOut(BaseException):
    """Not an `Exception`, so that the code that it interrupts doesn't swallow it."""


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Raise `TimedOut` if the call takes longer. On the main thread it stays there, since it may use signals itself."""
    if threading.current_thread() is not threading.main_thread():
        future = Worker().submit(function)
        if not wait([future], seconds).done:
            raise TimedOut
        return future.result()

    def interrupt(*_: object) -> None:
        raise TimedOut

    # Not SIGALRM, which math-verify and other graders use for timeouts of their own.
    previous = signal.signal(signal.SIGURG, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGURG])
    timer.daemon = True
    timer.start()
    try:
        return function()
    finally:
        timer.cancel()
        signal.signal(signal.SIGURG, previous)


class EventLoop:
    """One loop for a whole run, since clients bind to it. It has its own thread, in case the caller runs a loop too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def submit(self, awaitable: Awaitable[T]) -> Future[T]:
        async def result() -> T:
            return await awaitable

        with self._lock:
            return asyncio.run_coroutine_threadsafe(result(), self._loop)

    def run(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        """Its result. It is cancelled if the wait times out or is interrupted."""
        future = self.submit(awaitable)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    def call_soon(self, function: Callable[[], object]) -> None:
        with self._lock:
            self._loop.call_soon_threadsafe(function)

    def blocked_at(self, patience: float) -> str | None:
        """None if the loop answers within `patience` seconds. Otherwise the line that holds it up."""
        if wait([self.submit(asyncio.sleep(0))], patience).done:
            return None
        stack = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
        return place_in(stack)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_run_loop, args=(loop,), daemon=True)
        self._thread.start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        return loop


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio lets these two end the loop. The task that raised one has it as its exception, and the others go on.
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


def place_in(stack: traceback.StackSummary) -> str:
    """The innermost line, and before it the user's own line that led there."""
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]))
    own = [frame for frame in stack if not frame.filename.startswith(libraries)]
    return ", in ".join(dict.fromkeys(f"{frame.filename}:{frame.lineno}" for frame in (*own[-1:], stack[-1])))
