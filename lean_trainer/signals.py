"""Turns SIGTERM and Ctrl-C into a request to save and stop at the end of the step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
ECHO_SECONDS = 0.5


@dataclass
class StopRequest:
    since: float | None = None


@contextmanager
def catch_signals() -> Iterator[StopRequest]:
    request = StopRequest()

    def handle(number: int, frame: object) -> None:
        if request.since is None:
            request.since = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - request.since > ECHO_SECONDS:
            os._exit(128 + number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
