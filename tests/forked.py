"""Runs `python ARGUMENTS` in a real process that comes from the fork server, and so spends no time on imports.

If it is a launcher, ours or torchrun, its ranks are forked from it in turn. A test of what
is imported, or of what happens while Python starts or shuts down, needs `subprocess` instead.
"""

import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from ranks import CONTEXT

EXECUTE = subprocess.Popen._execute_child


def start_python(arguments, *, stdout, stderr, env=None):
    """A `multiprocessing.Process` in a session of its own. Its output is appended to the files at the two paths."""
    arguments, environment = [str(word) for word in arguments], dict(os.environ if env is None else env)
    process = CONTEXT.Process(target=_main, args=(arguments, environment, stdout, stderr))
    process.start()
    return process


def run_python(arguments, *, env=None, timeout=300):
    """Like `subprocess.run([sys.executable, *arguments], capture_output=True, text=True)`."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        process = start_python(arguments, stdout=stdout, stderr=stderr, env=env)
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"it didn't end within {timeout} s:\n{stderr.read_text()}"
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout.read_text(), stderr.read_text())


def _main(arguments, environment, stdout, stderr):
    os.setsid()
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    subprocess.Popen._execute_child = _fork_or_execute
    _interpret(arguments, environment)


def _interpret(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = arguments[1:] if arguments[0] == "-m" else arguments
    if arguments[0] == "-m":
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")


def _fork_or_execute(self, command, executable, preexec_fn, close_fds, pass_fds, cwd, env, *more):
    """Forks, where `Popen` would start `python -u ...` as a launcher does. Any other command is started as usual."""
    if list(command[:2]) != [sys.executable, "-u"]:
        return EXECUTE(self, command, executable, preexec_fn, close_fds, pass_fds, cwd, env, *more)
    self.pid, self._child_created = os.fork(), True
    if self.pid == 0:
        status = 1
        try:
            status = _as_new_process(list(command[2:]), env, pass_fds)
        finally:
            os._exit(status)


def _as_new_process(arguments, environment, kept_files):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The launcher's sockets must close when it dies. Their numbers stay taken, since its objects still hold them.
    nothing = os.open(os.devnull, os.O_RDONLY)
    for number in {int(name) for name in os.listdir("/dev/fd")} - set(kept_files):
        if Path(f"/dev/fd/{number}").is_socket():
            os.dup2(nothing, number)
    try:
        _interpret(arguments, environment)
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0
