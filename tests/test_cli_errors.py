"""What `lean-train` does with flags that can't work, and what it prints when a run fails."""

import errno
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from forked import run_python
from ranks import run_ranks

from lean_trainer import SingleDevice, TrainingError, UsageError
from lean_trainer.cli import failures, main
from lean_trainer.cli.command import load_recipe, parse_flags
from lean_trainer.cli.flags import typed_flags

RECIPE = str(Path(__file__).parent / "fixtures/raising_recipe.py")
SHORT = ["--device=cpu", "--batch-size=2", "--group-size=2", "--max-new-tokens=2"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("idle.py").write_text("from lean_trainer import TrainConfig as Config\ndef main(*_): print('ran')\n")


def message_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def parsed(command):
    name, *words = command.split()
    return parse_flags(load_recipe(name), typed_flags(words))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--nproc 2 --strategy ddp --max-restarts -1", "--max-restarts must be at least 0, not -1"),
        ("--max-restarts 1", "--max-restarts goes with --nproc"),
        ("--nproc 0", "--nproc must be at least 1"),
        *((f"--strategy ddp --timeout {value}", "--timeout must be from 1") for value in ("0", "nan", "inf", "1e30")),
        *((f"{strategy} --timeout 60", "--timeout goes with --strategy ddp") for strategy in ("", "--strategy dp")),
        ("--nproc 4 --strategy fsdp2 --cp 3", "--cp 3 doesn't divide the 4 rank"),
        ("--nproc 4 --strategy fsdp2 --replicas 8", "--replicas 8 doesn't divide the 4 rank"),
        ("--strategy tp --tp 2", "--tp 2 doesn't divide the 1 rank"),
        ("--strategy deepspeed --offload-param", "--offload-param needs --zero-stage 3"),
        ("--strategy deepspeed --zero-stage 0 --offload-optimizer", "--offload-optimizer needs"),
        ("--nproc 2 --strategy deepspeed --zero-stage 3 --tp 2", "--tp goes with --zero-stage"),
        ("--device mps", "cpu or cuda, not 'mps'. Apple's MPS"),
        ("--device cuda:1", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_layout_that_cannot_work_gets_one_line(words, expected):
    message = message_of("idle.py", *words.split())
    assert message.startswith("error: ") and expected in message and "\n" not in message


def timeouts():
    names = ("ddp", "fsdp2", "tp", "deepspeed")
    return [parsed(f"sft --device cpu --strategy {name} --timeout 77")[1].build().timeout for name in names]


@pytest.mark.slow
def test_the_timeout_reaches_every_strategy():
    assert run_ranks(1, timeouts) == [[timedelta(seconds=77)] * 4]


def test_windows_gets_one_line(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        message = message_of("idle.py", "--nproc=2", "--strategy=ddp")
        with pytest.raises(UsageError, match="WSL"):
            SingleDevice()
    assert "Linux" in message and "WSL" in message


def test_a_repeated_list_flag_keeps_every_value():
    config, _, warnings = parsed("sft --columns a=b c=d --lr 1 --columns=e=f --report-to x --report_to y")
    assert (config.columns, config.report_to, warnings) == (("a=b", "c=d", "e=f"), ("x", "y"), [])


def test_of_other_repeated_flags_the_last_wins_with_a_warning(caplog):
    words = "--max-steps 1 --max_steps=2 --seed 3 --seed=3 --compile --no-compile --betas 0.1 0.2 --betas 0.3 0.4"
    config = parsed(f"idle.py {words}")[0]
    assert (config.max_steps, config.compile, config.betas) == (2, False, (0.3, 0.4))
    main(["idle.py", *words.split()])
    assert caplog.messages == [
        "--max-steps 2 overrides the earlier --max-steps 1.",
        "--no-compile overrides the earlier --compile.",
        "--betas 0.3 0.4 overrides the earlier --betas 0.1 0.2.",
    ]


@pytest.mark.parametrize(
    ("variables", "words", "refusal"),
    [
        ("SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0", "", "SLURM_STEP_NUM_TASKS=8"),
        ("SLURM_NTASKS=8 SLURM_PROCID=3", "--strategy ddp", "SLURM_PROCID=3"),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", "--strategy ddp --nproc 8", "torchrun on several"),
        ("OMPI_COMM_WORLD_SIZE=4", "", "OMPI_COMM_WORLD_SIZE=4"),
        ("PMI_SIZE=4", "", "PMI_SIZE=4"),
        ("RANK=0 WORLD_SIZE=2", "--strategy ddp --nproc 8", "--nproc 8 can't start ranks"),
        ("SLURM_NTASKS=8 SLURM_PROCID=0", "", None),  # the batch script itself
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", "", None),
        ("SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=3 WORLD_SIZE=1", "", None),  # a sweep
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 RANK=0", "", None),  # torchrun under srun
    ],
)
def test_copies_started_by_srun_or_mpirun_do_not_train_alone(variables, words, refusal, monkeypatch, capsys):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    if refusal:
        assert refusal in message_of("idle.py", *words.split())
    else:
        main(["idle.py"])
    assert capsys.readouterr().out == ("" if refusal else "ran\n")


def test_a_rewards_traceback_comes_before_the_librarys_message():
    message = message_of(RECIPE, *SHORT, "--fault=reward")
    assert message.count("Traceback") == 1 and "in my_reward\n    open(" in message
    assert message.splitlines()[-1].startswith("error: The reward my_reward raised FileNotFoundError")


def raised(error, cause):
    try:
        raise error from cause
    except Exception as caught:
        return caught


def test_a_full_disk_is_one_line_with_its_notes():
    error = raised(TrainingError("Can't write a."), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    assert failures.describe(error) == "error: Can't write a."
    error.add_note("Saving failed too.")
    assert failures.describe(error) == "error: Can't write a.\nSaving failed too."


def test_terminal_escapes_are_shown_escaped():
    assert "'\\x1b[2J'" in message_of("\x1b[2J")
    for error in (ValueError("\x1b[2J"), raised(UsageError("Bad row."), ValueError("\x1b[2J"))):
        assert "ValueError: \\x1b[2J" in failures.describe(error)


def test_the_cpu_allocators_error_gets_advice():
    message = message_of(RECIPE, *SHORT, "--fault=memory", "--activation-checkpointing", "--micro-batch-tokens=64")
    assert "error: Out of memory: " in message and "--micro-batch-tokens below 64" in message
    assert "--activation-checkpointing" not in message


def test_only_a_lack_of_memory_counts_as_one():
    cuda = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert failures.out_of_memory_cause(raised(TrainingError("The reward failed."), cuda)) is cuda
    assert failures.out_of_memory_cause(MemoryError())
    assert not failures.out_of_memory_cause(RuntimeError("The shapes differ."))
    assert not failures.out_of_memory_cause(TrainingError("Rank 1 failed: out of memory"))


@pytest.mark.parametrize(
    ("command", "offered", "left_out"),
    [
        ("sft", "--activation-checkpointing,--strategy fsdp2,--lora-rank,--max-length", "--cp,--sampler,--precision"),
        ("sft --lora-rank 4 --precision fp32", "--precision bf16", "--lora-rank"),
        ("sft --strategy fsdp2 --cp 2 --replicas 2", "--cp 4,fewer --replicas", "--strategy fsdp2"),
        ("sft --strategy ddp", "--strategy fsdp2", "--nproc,--cp"),
        ("sft --strategy tp", "larger --tp", "--lora-rank"),
        ("sft --strategy deepspeed", "--zero-stage 3,--offload-optimizer", "--offload-param"),
        ("sft --strategy deepspeed --zero-stage 3 --offload-optimizer", "--offload-param", "--zero,--offload-opt"),
        ("sft --strategy deepspeed --deepspeed-config a.json", "in a.json", "--offload"),
        ("grpo_qwen --sampler-cache-gib 2", "--sampler-cache-gib below 2,--max-new-tokens", "--max-length"),
    ],
)
def test_the_advice_follows_the_flags(command, offered, left_out):
    advice = failures.memory_advice(*parsed(command)[:2])
    assert [flag for flag in f"{offered},{left_out}".split(",") if flag in advice] == offered.split(",")


def test_a_datasets_traceback_is_shown(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lean-train", RECIPE, *SHORT, "--fault=data"])
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command's handlers must not outlast the test
    with pytest.raises(SystemExit, match="1"):
        main()
    message = capsys.readouterr().err
    assert message.count("Traceback") == 1 and "in __getitem__" in message


def screen_of_two_ranks(*arguments):
    result = run_python(["-m", "lean_trainer.cli", *arguments, "--nproc=2", "--strategy=ddp"])
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.mark.slow
def test_under_nproc_a_wrong_flag_is_one_line():
    Path("ranks.yaml").write_text("nproc: 2\nstrategy: ddp\nmax_step: 1\n")
    result = run_python(["-m", "lean_trainer.cli", "idle.py", "--config=ranks.yaml"])
    message = "error: This recipe has no setting max_step in ranks.yaml. Did you mean max_steps?\n"
    assert (result.returncode, result.stderr) == (1, message)


@pytest.mark.slow
def test_under_nproc_the_real_cause_is_shown_once():
    screen = screen_of_two_ranks(RECIPE, *SHORT, "--fault=reward")
    assert screen.count("Traceback") == screen.count("in my_reward") == screen.count("Rank 1 failed") == 1, screen


@pytest.mark.slow
def test_under_nproc_a_cause_that_is_reported_late_is_still_the_one_shown():
    Path("late.py").write_text(
        "import dataclasses, time\n"
        "from lean_trainer.errors import OtherRankFailed\n"
        "Config = dataclasses.make_dataclass('Config', [])\n"
        "def main(config, strategy):\n"
        "    strategy.ranks.agree()\n"
        "    if strategy.is_main: raise OtherRankFailed('Rank 1 failed.')\n"
        "    time.sleep(4)  # more than the launcher's usual patience\n"
        "    1 / 0\n"
    )
    screen = screen_of_two_ranks("late.py", "--device=cpu")
    assert screen.count("Traceback") == screen.count("ZeroDivisionError") == screen.count("Rank 1 failed") == 1, screen


def one_rank(*lines):
    """The arguments that run these lines as a recipe's `main`, with a restart allowed."""
    head = "import os, signal, threading, time, torch\nfrom lean_trainer import Trainer, TrainConfig as Config\n"
    Path("mine.py").write_text(head + "\n    ".join(["def main(config, strategy):", *lines]))
    return ["mine.py", "--device=cpu", "--nproc=1", "--max-restarts=1"]


@pytest.mark.slow
def test_a_second_ctrl_c_to_a_rank_is_no_crash():
    arguments = one_rank(
        "class Line(torch.nn.Linear):",
        "    def forward(self, x): return super().forward(x).mean()",
        "def press(*_): signal.raise_signal(signal.SIGINT); time.sleep(1)",
        "Trainer(Line(1, 1), config, train_data=[{'x': torch.ones(1)}], callbacks=[press, press]).fit()",
    )
    result = run_python(["-m", "lean_trainer.cli", *arguments])
    assert result.returncode == 130 and "Restart" not in result.stderr


@pytest.mark.slow
def test_the_launcher_needs_no_torch_and_a_signal_ends_a_finished_rank_that_hangs_as_it_exits():
    arguments = one_rank(
        "def hang(): threading.main_thread().join(); os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)",
        "threading.Thread(target=hang).start()",
    )
    launcher = "import sys\nfrom lean_trainer.cli import main\ntry: main()\nfinally: print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", launcher, *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "Restart" not in result.stderr
    assert result.stdout == "False\n", "the launcher imported torch"


@pytest.mark.slow
def test_under_another_launcher_a_failed_rank_prints_its_error_and_skips_the_clean_up():
    """The other rank never returns, and clean-up would hang, as NCCL's does while a rank is in a collective."""
    Path("stuck.py").write_text(
        "import time, torch\n"
        "from lean_trainer import TrainConfig as Config\n"
        "def main(config, strategy):\n"
        "    torch.distributed.destroy_process_group = lambda: time.sleep(600)\n"
        "    strategy.ranks.agree()\n"
        "    time.sleep(600) if strategy.is_main else {}['my key']\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "--", "lean_trainer.cli", "stuck.py", "--strategy=ddp", "--device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            screen = job.communicate(timeout=300)[1]
        finally:
            job.terminate()
    assert job.returncode == 1 and 'stuck.py", line 6' in screen and "KeyError: 'my key'" in screen, screen
