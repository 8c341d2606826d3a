"""Starts ranks on this machine, and ends the job with one status and one message.

torchrun would listen on every interface, turn every exit status into 1, and restart a run that was asked to stop.
Here each rank reports its outcome over a socket pair. One that closes with no report means that the rank was killed.
The launcher doesn't import torch: it opens the socket at which the ranks meet, and rank 0 serves it.
"""

import faulthandler
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from lean_trainer.cli import failures
from lean_trainer.errors import Interrupted, printable
from lean_trainer.runtime.process import ON_LOOPBACK
from lean_trainer.runtime.signals import SIGNALS, StopRequest, catch_signals, exit_on_signals

ADDRESS = "LEAN_TRAIN_LAUNCHER"  # the variable that gives a rank the numbers of its sockets
# Once a rank has ended, how long the others get to close their progress bars and trackers, and to report.
SECONDS_AFTER_FAILURE, SECONDS_AFTER_STOP = 3.0, 30.0
# How a process can end with no report though nothing went wrong: a signal came while it was importing or reporting,
# or it got a second Ctrl-C. Each with the job's exit status.
STOPPED = dict.fromkeys((-signal.SIGTERM, -signal.SIGINT, Interrupted.STATUS), Interrupted.STATUS) | {130: 130}


class Outcome(NamedTuple):
    time: float
    status: int
    message: str = ""
    follow_on: bool = False  # the rank stopped only because another one failed
    reported: bool = True

    @property
    def killed(self) -> bool:
        return not self.reported and self.status == 1

    @property
    def deadline(self) -> float:
        """When the ranks that are still running are killed."""
        orderly = self.follow_on or (self.reported and self.status == Interrupted.STATUS)
        return self.time + (SECONDS_AFTER_STOP if orderly else SECONDS_AFTER_FAILURE)


def launch(arguments: list[str], ranks: int, max_restarts: int, memory_advice: Callable[[], str]) -> int:
    """Returns the job's exit status."""
    with catch_signals(announce=True, abort=sys.exit) as stop:
        outcome = _attempt(arguments, ranks, stop)
        for restart in range(1, max_restarts + 1):
            if stop or not outcome.killed:
                break
            print(f"{outcome.message} Restart {restart} of {max_restarts}.", file=sys.stderr)
            outcome = _attempt(arguments, ranks, stop)
    if outcome.killed:
        print(printable(f"error: {outcome.message}\n{memory_advice()}"), file=sys.stderr)
    elif outcome.message:
        print(printable(outcome.message), file=sys.stderr)
    return outcome.status


def _attempt(arguments: list[str], ranks: int, stop: StopRequest) -> Outcome:
    with ExitStack() as cleanup:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        defaults = ON_LOOPBACK | {"OMP_NUM_THREADS": str(max(1, cores // ranks))}
        # Given only an address, torch's store would listen on every interface.
        with socket.create_server(("127.0.0.1", 0), backlog=max(128, ranks)) as listener:
            host, port = listener.getsockname()
            environment = defaults | dict(os.environ) | {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
            environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # or torch would open a store of its own
            started = [cleanup.enter_context(_Rank(n, arguments, environment, listener)) for n in range(ranks)]
        running, outcomes, stop_sent = list(started), list[Outcome](), False
        while running or any(rank.process.poll() is None for rank in started):
            for rank in select.select(running, [], [], 0.05)[0]:
                running.remove(rank)
                outcomes.append(rank.outcome())
            if stop and not stop_sent:
                stop_sent = True
                for rank in running:
                    rank.process.terminate()
            cause = _root_cause(outcomes)
            if cause is None and stop and not running:  # all have finished, but one hangs as it exits
                cause = outcomes[-1]
            if cause and time.monotonic() > cause.deadline:
                return cause
        return _root_cause(outcomes) or outcomes[0]


def _root_cause(outcomes: list[Outcome]) -> Outcome | None:
    """The earliest failure. A follow-on error counts only while no other has been reported."""
    failed = [outcome for outcome in outcomes if outcome.status]
    return min(failed, key=lambda outcome: (outcome.follow_on, outcome.time), default=None)


class _Rank:
    """A rank's process, as the launcher sees it. Leaving the block kills it, and its child processes."""

    def __init__(self, number: int, arguments: list[str], environment: dict[str, str], listener: socket.socket) -> None:
        self.number = number
        self.connection, theirs = socket.socketpair()
        sockets = [theirs.fileno(), listener.fileno()] if number == 0 else [theirs.fileno()]
        own = {"RANK": str(number), "LOCAL_RANK": str(number), ADDRESS: json.dumps(sockets)}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "lean_trainer.cli", *arguments],
                env=environment | own,
                pass_fds=sockets,
                start_new_session=True,  # a Ctrl-C goes to the launcher alone
            )

    def __enter__(self) -> "_Rank":
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()

    def fileno(self) -> int:
        """Readable once the rank has reported, or died."""
        return self.connection.fileno()

    def outcome(self) -> Outcome:
        with suppress(OSError, ValueError), self.connection.makefile("rb") as lines:
            return Outcome(*json.loads(lines.readline()))
        now = time.monotonic()
        if status := STOPPED.get(self.process.wait()):
            return Outcome(now, status, reported=False)
        message = (
            f"Rank {self.number} (process {self.process.pid}) was killed, perhaps for lack of memory, or it crashed."
        )
        return Outcome(now, 1, message, reported=False)


def run_as_rank(address: str, work: Callable[[], None]) -> None:
    """Run `work`, and report to the launcher, which prints the message and exits with the status."""
    rank = int(os.environ["RANK"])
    to_launcher, *listener = json.loads(address)
    connection = socket.socket(fileno=to_launcher)
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=connection.close)  # a data worker's copy would hide this rank's death
    status, message, follow_on = 0, "", False
    try:
        faulthandler.enable()
        threading.Thread(target=_die_with_launcher, args=(connection,), daemon=True).start()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # an exception in mid-import would be reported as a failure
        from lean_trainer.runtime.ranks import host_rendezvous

        if listener:
            host_rendezvous(*listener)
        exit_on_signals()
        work()
    except SystemExit as error:
        status, message = (error.code or 0, "") if isinstance(error.code, int | None) else (1, str(error.code))
    except BaseException as error:
        status, follow_on = 1, failures.is_follow_on(error)
        message = failures.describe(error, heading=f"Rank {rank} failed:\n")
    finally:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    if message:
        time.sleep(0.2)  # if another rank was killed and that caused this error, let the launcher see the kill first
    connection.sendall(json.dumps([time.monotonic(), status, message, follow_on]).encode() + b"\n")


def _die_with_launcher(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.recv(1)
    os.killpg(os.getpid(), signal.SIGKILL)
