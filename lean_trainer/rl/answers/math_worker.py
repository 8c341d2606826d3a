"""Comparing formulas with math-verify, in a process that can be killed.

The worker is this file run as a script, so the file must import nothing from lean_trainer, which would load torch.
"""

import atexit
import contextlib
import functools
import json
import logging
import os
import re
import selectors
import signal
import subprocess
import sys
import threading
from typing import Any

CPU_SECONDS = 2.0  # for one comparison; in CPU time, so that a busy machine gives the same rewards
WAIT_SECONDS = 120.0  # for a worker that is starting, or stuck without using the CPU
MEMORY_BYTES = 2**30


class MathWorker:
    """Starts the process on first use, and again after it dies. Threads take turns."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.process: Any = None

    def compare(self, gold: str, answer: str) -> bool:
        with self.lock:
            reply = None
            try:
                if self.process is None or self.process.poll() is not None:
                    self._start()
                self.process.stdin.write(json.dumps([gold, answer, CPU_SECONDS]).encode() + b"\n")
                reply = self._receive()
            finally:
                if reply is None:  # Also on Ctrl-C, or the next caller would get this one's reply.
                    self.stop()
            return reply is True

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with process:
                process.kill()

    def _start(self) -> None:
        self.stop()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # sympy's choices can follow the order of a set
            start_new_session=True,  # out of Ctrl-C's reach: a run finishes its step before it stops
        )
        if (reply := self._receive()) != "ready":
            raise RuntimeError(f"The process that runs math-verify did not start: {reply or 'it gave no reply'}")

    def _receive(self) -> Any:
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            line = self.process.stdout.readline() if selector.select(WAIT_SECONDS) else b""
        return json.loads(line) if line else None


WORKER = MathWorker()
atexit.register(WORKER.stop)
os.register_at_fork(after_in_child=WORKER.reset)  # A forked child must not share its parent's pipes.


@functools.lru_cache(maxsize=4096)
def equivalent(gold: str, answer: str) -> bool:
    """Whether a LaTeX formula is the gold, worked out. False if one can't be read, or the comparison takes too long."""
    return WORKER.compare(gold, answer)


def _serve() -> None:
    import resource  # which Windows lacks

    # By default these signals end the process, even in the middle of a huge product or after the parent has died.
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    with contextlib.suppress(ValueError):  # The limit may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()
    try:
        _remove_eval()
        _verify(r"\frac{x}{2} + 0.5", "(x + 1)/2")  # Loads what sympy imports late, before any clock runs.
    except Exception as error:
        print(json.dumps(repr(error)), flush=True)
        return
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            equal = _verify(gold, answer)
        except Exception:
            equal = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(equal), flush=True)


def _remove_eval() -> None:
    """sympy runs `eval` on any string that it is given, and latex2sympy gives it pieces of the text."""
    from sympy import Float, Integer, Symbol
    from sympy.parsing import sympy_parser

    def read_name_or_number(text: str, *_: Any, **__: Any) -> Any:
        if text.isidentifier():
            return Symbol(text)
        return Integer(int(text)) if text.lstrip("-").isdigit() else Float(text)

    sympy_parser.parse_expr = read_name_or_number
    del sympy_parser.eval_expr  # Whoever imported the real parse_expr earlier now fails.


def _verify(gold: str, answer: str) -> bool:
    from latex2sympy2_extended import NormalizationConfig, latex2sympy
    from math_verify import verify

    def read(text: str) -> Any:
        # Not math_verify.parse, which would search the text again and settle for a part of it.
        text = re.sub(r"(?<![_^]\d)(?<=[\d)])\((?=\d)", r"\\cdot(", text)  # latex2sympy takes 2(3) for 2 + 3
        formula = latex2sympy(text, normalization_config=NormalizationConfig(malformed_operators=True, nits=True))
        return formula.as_immutable() if formula.is_Matrix else formula

    expected, given = read(gold), read(answer)
    if not verify(expected, given, timeout_seconds=None):
        return False
    if _has_work_left(given) and (given.atoms() != expected.atoms() or _size(given) > _size(expected)):
        return False
    if expected != given and all(getattr(value, "is_number", False) for value in (expected, given)):
        # math-verify rounds to six decimals, which makes all tiny numbers equal.
        expected, given = expected.doit().evalf(), given.doit().evalf()
        return bool(abs(expected - given) <= 1e-5 * abs(expected) + 1e-100)
    return True


def _has_work_left(formula: Any) -> bool:
    """Whether some part gets shorter when it is worked out, as 2x + 3x and the 2 + 3 of sqrt(2 + 3) do."""
    return _size(formula) > _size(formula.doit()) or any(map(_has_work_left, formula.args))


def _size(formula: Any) -> int:
    """Counts numbers, names and functions, but not the 1 and -1 with which sympy writes signs and divisions."""
    if not formula.args:
        return 2 if formula.is_Rational and formula.q > 1 else 1
    parts = [part for part in formula.args if not (part in (1, -1) and (formula.is_Mul or formula.is_Pow))]
    return sum(map(_size, parts)) + bool(formula.is_Function)


if __name__ == "__main__":
    _serve()
