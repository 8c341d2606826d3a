"""Non-finite steps, signals, kills and errors, on real ranks and through the real command."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from forked import start_python
from helpers import Regressor, assert_close, plain_train, regression_loss, regression_rows, weights
from layouts import LAYOUTS
from ranks import run_ranks
from resumable import checkpoints, fit, metrics, named, regressor
from safetensors.torch import load_file

from lean_trainer import TrainingError
from lean_trainer.cli import main
from lean_trainer.cli.command import load_recipe
from lean_trainer.runtime.signals import ECHO_SECONDS

slow = pytest.mark.slow
RECIPE = str(Path(__file__).parent / "fixtures/faulty_recipe.py")
DEADLINE = 240


def spoiled(count, bad_steps, value=math.nan):
    """Rows for steps of 4. In a bad step only the last row is bad, which only the last rank gets."""
    rows = regression_rows(4 * count)
    for step in bad_steps:
        rows[4 * step - 1]["y"] = torch.tensor(value)
    return rows


def plain_weights(steps, rows):
    model, batches = Regressor(), [rows[4 * step - 4 : 4 * step] for step in steps]
    plain_train(model, batches, lambda parameters: torch.optim.Adam(parameters, lr=0.01), 1.0, regression_loss)
    return weights(model)


def with_bad_steps(folder, layout, count, bad_steps, signal_at=None):
    options = {"rows": spoiled(count, bad_steps), "max_steps": count, "shuffle": False, "save_every": 1, "keep_last": 1}
    trainer = regressor(folder, layout, **options)
    try:
        return None, fit(trainer, signal_at)
    except TrainingError as error:
        return str(error), dict(trainer.learner.named_weights())


@pytest.mark.parametrize(
    "layout", ["single", "ddp2", "fsdp2", *(pytest.param(name, marks=slow) for name in ("dp2", "zero0", "zero3"))]
)
def test_nan_steps_are_skipped_logged_and_counted(tmp_path, layout):
    bad = [2, 3, 4, 5, 7]  # five, but not in a row
    for error, result in run_ranks(LAYOUTS[layout][0], with_bad_steps, tmp_path, layout, 8, bad):
        assert error is None
        assert_close(result, plain_weights([1, 6, 8], spoiled(8, bad)))
    assert [line["step"] for line in metrics(tmp_path) if math.isnan(line["loss"])] == bad
    assert [line["skipped_steps"] for line in metrics(tmp_path)] == [0, 1, 2, 3, 4, 4, 5, 5]


def test_several_in_a_row_stop_the_run_with_the_weights_still_good(tmp_path):
    bad = range(3, 8)
    with_bad_steps(tmp_path, "single", 9, bad, signal_at=4)  # the count carries over
    good = plain_weights([1, 2], spoiled(9, bad))
    for error, result in run_ranks(2, with_bad_steps, tmp_path, "fsdp2", 9, bad):
        assert "not finite in 5 steps in a row, up to step 7" in error
        assert_close(result, good)
    assert metrics(tmp_path)[-1]["step"] == 7
    assert checkpoints(tmp_path)[0] == "step-000002"  # the last one from before the trouble
    assert not (tmp_path / "final").exists()
    assert_close(with_bad_steps(tmp_path, "single", 9, bad)[1], plain_weights([1, 2, 8, 9], spoiled(9, bad)))


def test_a_short_run_with_no_finite_step_fails(tmp_path):
    assert "not finite in 2 steps" in with_bad_steps(tmp_path, "single", 2, [1, 2])[0]


def overflowing(folder, layout):
    rows = spoiled(12, range(1, 13), value=300.0)
    history, options = [], {"precision": "fp16", "shuffle": False, "max_steps": 12, "warmup": 4, "warmup_lr": 0.002}
    note = [lambda trainer, _: history.append(dict(trainer.learner.named_weights()))]
    fit(regressor(folder, layout, rows=rows, callbacks=note, **options))
    return history


@pytest.mark.parametrize("layout", ["ddp2", "fsdp2"])
def test_fp16_overflow_on_one_rank(tmp_path, layout):
    first, second = run_ranks(2, overflowing, tmp_path, layout)
    assert_close(first, second, 0)
    lines = metrics(tmp_path)
    skipped = next(index for index, line in enumerate(lines) if math.isfinite(line["grad_norm"]))
    assert skipped > 5  # more than would stop a run
    assert [line["loss_scale"] for line in lines[:skipped]] == [2.0 ** (15 - index) for index in range(skipped)]
    assert {line["lr"] for line in lines[: skipped + 1]} == {0.002} and lines[skipped + 1]["lr"] == 0.004
    assert_close(first[skipped - 1], weights(Regressor()), 0)
    assert not torch.equal(first[skipped]["layers.2.bias"], first[0]["layers.2.bias"])


def test_overflow_that_no_scale_cures_stops_the_run():
    model = Regressor()
    model.layers[0].bias.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(TrainingError, match="5 steps in a row, up to step 21"):  # 16 halvings come first
        fit(regressor(None, model=model, precision="fp16", max_steps=30))


def test_fit_gives_the_signal_handlers_back(tmp_path):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert fit(regressor(tmp_path), signal_at=1) is None
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


def press_twice(folder, pause):
    def press(*_):
        signal.raise_signal(signal.SIGINT)
        time.sleep(pause)
        signal.raise_signal(signal.SIGINT)

    return fit(regressor(folder, callbacks=[press]), signal_at=1)


def test_a_second_ctrl_c_exits_at_once_and_an_echo_does_not(tmp_path):
    assert run_ranks(1, press_twice, tmp_path / "echo", 0) == [None]
    assert checkpoints(tmp_path / "echo") == named(1)
    with pytest.raises(AssertionError, match="died with status 130"):
        run_ranks(1, press_twice, tmp_path / "twice", ECHO_SECONDS + 0.1)
    assert not checkpoints(tmp_path / "twice")


# The command


def flags(folder, fault="none"):
    return [RECIPE, f"--output-dir={folder}", f"--fault={fault}", "--batch-size=4", "--max-steps=6", "--lr=0.1"]


def command_here(arguments):
    try:
        main(arguments)
    except SystemExit as stop:
        return stop.code
    return 0


def test_the_deepspeed_launchers_argument_is_ignored(tmp_path):
    arguments = ["--local_rank=0", *flags(tmp_path, "SIGINT"), "--strategy=ddp", "--device=cpu"]
    assert run_ranks(2, command_here, arguments) == [75, 75]
    assert checkpoints(tmp_path) == named(3)


def wait_until(condition):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end, "it hangs"
        time.sleep(0.1)


class Job:
    """`lean-train` on two ranks, each with a data worker."""

    def __init__(self, folder, fault, *more, launcher=("-m",), forked=True):
        self.folder, self.log = folder / "run", folder / "screen"
        arguments = [*flags(self.folder, fault), "--strategy=fsdp2", "--device=cpu", "--workers=1", *more]
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        command = [*launcher, "lean_trainer.cli", *arguments, "--nproc=2"]
        if forked:
            self.process = start_python(command, stdout=self.log, stderr=self.log, env=environment)
            self.status = lambda: self.process.exitcode
        else:
            with self.log.open("w") as log:
                options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
                self.process = subprocess.Popen([sys.executable, *command], **options)
            self.status = self.process.poll
        self.launcher = psutil.Process(self.process.pid)
        self.family = {self.launcher}

    def until(self, condition):
        def note_family_and_check():
            with suppress(psutil.NoSuchProcess):
                self.family.update(self.launcher.children(recursive=True))
            return condition()

        wait_until(note_family_and_check)

    def reach_the_fault(self):
        self.until(lambda: (self.folder / "struck").exists() or self.status() is not None)
        assert self.status() is None, self.log.read_text()

    def alive(self):
        found = []
        for member in self.family:
            with suppress(psutil.NoSuchProcess):
                found += [member] if member.is_running() and member.status() != psutil.STATUS_ZOMBIE else []
        return found

    def end(self, status):
        """What is on the screen, once the job has ended with this status and left no process."""
        self.until(lambda: self.status() is not None)
        assert self.status() == status, self.log.read_text()
        wait_until(lambda: not self.alive())
        return self.log.read_text()


@pytest.fixture
def start(tmp_path):
    jobs = []
    yield lambda *arguments, **options: (jobs.append(Job(tmp_path, *arguments, **options)), jobs[-1])[1]
    for member in (member for job in jobs for member in job.alive()):
        member.kill()


def assert_finished_as_if_unbroken(folder):
    recipe = load_recipe(RECIPE)
    unbroken = folder.with_name("unbroken")
    recipe.main(recipe.Config(output_dir=str(unbroken), batch_size=4, max_steps=6, lr=0.1), LAYOUTS["single"][1]())
    assert_close(metrics(folder), metrics(unbroken))
    assert_close(*(load_file(each / "final/model.safetensors") for each in (folder, unbroken)))


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), pytest.param(os.kill, signal.SIGTERM, marks=slow)]
)
def test_a_signal_to_the_launcher_saves_and_exits_with_75(start, send, number):
    job = start("wait", "--max-restarts=1")
    job.reach_the_fault()
    send(job.process.pid, number)
    job.until((job.folder / "heard").exists)
    (job.folder / "go").touch()
    screen = job.end(75)
    assert checkpoints(job.folder) == named(3)
    assert screen.count("Ctrl-C again exits at once") == (number == signal.SIGINT)
    assert screen.splitlines()[-1] == "Stopped by a signal after step 3. Run again to go on."
    assert "OMP_NUM_THREADS" not in screen and "Traceback" not in screen
    threads = max(1, (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()) // 2)
    assert (job.folder / "struck").read_text() == str(threads)
    assert run_ranks(1, command_here, flags(job.folder)) == [0]
    assert_finished_as_if_unbroken(job.folder)


@slow
def test_sigterm_to_one_rank_saves_and_is_not_restarted(start):
    job = start("SIGTERM", "--max-restarts=1")
    assert job.end(75).splitlines()[-1] == "Stopped by a signal after step 3. Run again to go on."
    assert checkpoints(job.folder) == named(3)


@slow
def test_a_signal_before_the_ranks_have_met(start):
    job = start("none", "--max-restarts=1", forked=False)
    job.until(lambda: len(job.alive()) >= 3)  # the launcher and two ranks, which are still importing
    job.process.terminate()
    assert job.end(75) == ""


@slow
def test_a_second_ctrl_c_ends_the_job_in_mid_step(start):
    job = start("wait")
    job.reach_the_fault()
    os.killpg(job.process.pid, signal.SIGINT)
    job.until((job.folder / "heard").exists)
    time.sleep(ECHO_SECONDS + 0.1)
    os.killpg(job.process.pid, signal.SIGINT)
    assert "Traceback" not in job.end(130)
    assert not checkpoints(job.folder)


@slow
def test_killing_the_launcher_leaves_no_process(start):
    job = start("wait")
    job.reach_the_fault()
    assert len(job.alive()) == 5
    job.process.kill()
    job.end(-signal.SIGKILL)


@slow
def test_a_killed_rank_means_a_resumed_run(start):
    job = start("SIGKILL", "--max-restarts=1", "--save-every=2")
    screen = job.end(0)
    assert "Rank 1 (process" in screen and "Restart 1 of 1" in screen and "Resuming from step 2" in screen
    assert "Traceback" not in screen
    assert_finished_as_if_unbroken(job.folder)


@slow
def test_a_killed_rank_under_the_users_own_torchrun(start):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    job = start(
        "SIGKILL",
        "--save-every=2",
        launcher=[*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "--"],
    )
    assert "Resuming from step 2" in job.end(0)
    assert_finished_as_if_unbroken(job.folder)


@slow
def test_a_failed_ranks_traceback_is_last_while_the_other_rank_hangs(start):
    screen = start("raise").end(1)
    assert screen.count("Traceback") == 1 and "Rank 1 failed:\nTraceback" in screen and "in go_wrong" in screen
    note = "The other ranks can't be reached, so step 3 can't be saved now."
    assert screen.splitlines()[-2:] == ["ZeroDivisionError: a bug on one rank", note]


@slow
def test_one_ranks_usage_error_is_one_line_and_is_not_restarted(start):
    screen = start("refuse", "--max-restarts=1").end(1)
    lines = [line for line in screen.splitlines() if not line.startswith("step ")]
    assert lines == ["Saved step 3, the last one before the error.", "error: Bad input on one rank."]
