"""Stopping: SIGTERM and Ctrl-C become a request to save at the end of the step, and `exit()` becomes an error."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from lean_trainer.errors import Interrupted, TrainingError

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
ECHO_SECONDS = 0.5
# Short enough to leave time for the save: torchrun and Slurm kill a job 30 s after they signal it.
GRACE_SECONDS = 5.0


@dataclass
class StopRequest:
    since: float | None = None
    may_interrupt: bool = False

    def __bool__(self) -> bool:
        return self.since is not None

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For code that may hang. If it is still running `GRACE_SECONDS` after a signal, it raises `Interrupted`."""
        self.may_interrupt = True
        try:
            yield
        finally:
            self.may_interrupt = False


@contextmanager
def catch_signals(*, announce: bool, abort: Callable[[int], object] = os._exit) -> Iterator[StopRequest]:
    """Note the first signal. A Ctrl-C after it calls `abort` with the exit status."""
    request, done = StopRequest(), threading.Event()

    def handle(number: int, frame: object) -> None:
        if request.since is None:
            request.since = time.monotonic()
            if announce and number == signal.SIGINT:
                with suppress(OSError):  # the same Ctrl-C may have ended the reader of a pipe
                    os.write(2, b"\nStopping at the end of this step. Ctrl-C again exits at once, without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - request.since > ECHO_SECONDS:
            abort(128 + number)
        elif request.may_interrupt and time.monotonic() - request.since > GRACE_SECONDS:
            request.may_interrupt = False
            raise Interrupted

    def repeat_signal() -> None:
        # Only a signal handler can raise in the main thread while it sleeps or waits on a socket.
        while not done.wait(1.0):
            if request and request.may_interrupt:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    repeater = threading.Thread(target=repeat_signal, daemon=True)
    repeater.start()
    try:
        yield request
    finally:
        done.set()
        repeater.join()
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def exit_on_signals() -> None:
    """Outside `fit` there is nothing to save, so a signal ends the process at once, with the same status."""

    def handle(number: int, frame: object) -> NoReturn:
        raise Interrupted

    for number in SIGNALS:
        signal.signal(number, handle)


@contextmanager
def exit_as_error() -> Iterator[None]:
    """An `exit()` in the user's code would lose the finished steps, and could pass for success."""
    try:
        yield
    except Interrupted:
        raise
    except SystemExit as error:
        frames = traceback.extract_tb(error.__traceback__)
        caller = [frame for frame in frames if "_sitebuiltins" not in frame.filename][-1]  # where `exit` is defined
        raise TrainingError(
            f"{caller.name} called exit({'' if error.code is None else repr(error.code)}), at {caller.filename}:"
            f"{caller.lineno}. To finish a run early, call trainer.stop() in a callback."
        ) from error
