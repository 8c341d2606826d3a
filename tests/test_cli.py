"""`lean-train`, and the main recipe."""

import ast
import importlib
import json
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import chdir, redirect_stderr
from pathlib import Path

import pytest
from helpers import (
    assert_close,
    decoder,
    tokenizer,
)
from ranks import run_ranks
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lean_trainer.builtin import reversal_task
from lean_trainer.cli import main

RECIPE = str(Path(__file__).parents[1] / "recipes/grpo_qwen.py")


def records(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def real_job(tmp_path):
    def make(kind="qwen2"):
        decoder(kind).save_pretrained("model")
        tokenizer().save_pretrained("model")
        rows = [{"question": f"{n} and 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(20)]
        Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return [RECIPE, "--model=model", "--data=sums.jsonl", "--max-steps=2", "--max-new-tokens=4", "--output-dir=out"]

    return make


def test_recipes_are_listed_and_copied(capsys):
    main(["--list"])
    assert "grpo_qwen" in capsys.readouterr().out
    main(["--copy", "grpo_qwen"])
    assert Path("grpo_qwen.py").read_bytes() == Path(RECIPE).read_bytes()
    with pytest.raises(SystemExit, match="exists"):
        main(["--copy", "grpo_qwen"])
    with pytest.raises(SystemExit, match="0"):
        main(["grpo_qwen.py", "--help"])
    assert "--group-size" in capsys.readouterr().out


def test_listing_copying_and_showing_import_no_torch():
    Path("completions.jsonl").write_text('{"step": 1, "split": "train", "reward": 1, "completion": "Hello."}\n')
    script = (
        "import sys\nfrom lean_trainer.cli import main\n"
        "main(['--list']); main(['--copy', 'sft']); main(['--show', '.'])\n"
        "print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "grpo_qwen" in shown and "Hello." in shown and Path("sft.py").exists()
    assert shown.endswith("set()\n")


def test_a_real_model_is_not_called_a_toy_and_a_built_in_task_is(real_job, capsys):
    main([*real_job(), "--dry-run"])
    assert "toy" not in capsys.readouterr().err
    main(["pretrain_gpt2", "--model=model", "--max-length=8", "--dry-run"])
    assert "No --data: this run uses a built-in toy task." in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sft", "dpo", "seq2seq", "pretrain_gpt2", "grpo_qwen", "grpo_tools"])
def test_a_copied_recipe_runs_and_imports_only_public_names(name, capsys, monkeypatch):
    monkeypatch.syspath_prepend(".")  # so that the folder which loading a recipe adds is removed afterwards
    main(["--copy", name])
    main([f"{name}.py", "--dry-run"])
    shown = capsys.readouterr()
    assert "Data: " in shown.out and "built-in toy model" in shown.err
    source = Path(f"{name}.py").read_text()
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    used = {(node.module, each.name) for node in imports if "lean_trainer" in node.module for each in node.names}
    for parent, module in (("lean_trainer", "builtin"), ("lean_trainer.recipes", "helpers")):
        used.discard((parent, module))
        used |= {(f"{parent}.{module}", each) for each in re.findall(rf"(?<![.\w]){module}\.(\w+)", source)}
    assert len(used) > 10
    assert [each for module, each in used if each not in importlib.import_module(module).__all__] == []


def test_compile_is_a_pair_of_switches(capsys):
    Path("show.py").write_text(
        "from lean_trainer import TrainConfig as Config\ndef main(config, strategy): print(config.compile)\n"
    )
    for flags in ([], ["--compile"], ["--no-compile", "--save-every", "None"]):
        main(["show.py", *flags])
    assert capsys.readouterr().out.split() == ["None", "True", "False"]


def test_the_built_in_task_holds_its_evaluation_prompts_out():
    train, held_out = ({row["prompt"] for row in rows} for rows in reversal_task())
    assert len(held_out) == 256
    assert not train & held_out


def test_the_built_in_task_says_what_it_is_and_fills_its_folder(capsys):
    main([RECIPE, "--max-steps=2", "--batch-size=4", "--eval-rows=8", "--output-dir=out"])
    shown = capsys.readouterr()
    assert all(text in shown.out for text in ("before", "after", "--model Qwen/Qwen2.5-0.5B-Instruct"))
    assert "built-in toy model" in shown.err
    assert "step 2/2" in shown.err
    assert "\r" not in shown.err
    assert {"config.json", "curves.png", "completions.jsonl", "final", "checkpoints"} <= set(os.listdir("out"))
    assert [record["step"] for record in records("out")] == [0, 1, 2]
    assert {"loss", "grad_norm", "lr", "tokens_per_second", "reward", "eval_reward"} <= set(records("out")[-1])


@pytest.mark.slow
def test_the_built_in_task_is_learned():
    main([RECIPE, "--max-steps=100", "--output-dir=out"])
    assert records("out")[-1]["eval_reward"] >= records("out")[0]["eval_reward"] + 0.3


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_the_real_job_trains_and_exports(kind, real_job):
    main(real_job(kind))
    assert {"reward/answer_reward", "reward/format_reward", "eval_reward"} <= set(records("out")[-1])
    prompts = {
        split: {str(s["prompt"]) for s in records("out", "completions.jsonl") if s["split"] == split}
        for split in ("train", "eval")
    }
    assert len(prompts["eval"]) == 2
    assert not prompts["train"] & prompts["eval"]
    assert AutoModelForCausalLM.from_pretrained("out/final").config.model_type == kind
    assert AutoTokenizer.from_pretrained("out/final").chat_template == tokenizer().chat_template


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=no/such/folder"], "Can't load the tokenizer of 'no/such/folder'"),
        (["--data=missing.jsonl"], "missing.jsonl"),
        (["--data=empty.jsonl"], "empty.jsonl"),
        (["--data=other.jsonl"], "colour"),
        (["--data=unanswered.jsonl"], "requires 'answer'"),
        (["--nproc=2"], "ddp, deepspeed, fsdp2 or tp"),
        (["--cp=2"], "--cp goes with --strategy fsdp2"),
        (["--group-size=1"], "group_size must be at least 2"),
    ],
)
def test_bad_input_ends_with_a_short_message(flags, message, real_job):
    Path("empty.jsonl").touch()
    Path("other.jsonl").write_text('{"colour": "red"}\n')
    Path("unanswered.jsonl").write_text('{"prompt": "Why?"}\n')
    replaced = flags[0].partition("=")[0]  # a second --data would add a source
    with pytest.raises(SystemExit, match=f"error: .*{message}") as stop:
        main([*(word for word in real_job() if not word.startswith(replaced)), *flags])
    assert len(stop.value.code) < 500


def main_in(folder, arguments):
    with chdir(folder):
        main(arguments)


@pytest.mark.slow
def test_two_ranks_draw_the_same_completions_and_end_at_the_same_weights():
    flags = ["--max-steps=2", "--eps=1e-5", "--device=cpu", "--batch-size=8", "--eval-rows=16"]
    main([RECIPE, *flags, "--output-dir=one"])
    run_ranks(2, main_in, Path.cwd(), [RECIPE, *flags, "--output-dir=two", "--strategy=ddp"])
    assert records("one", "completions.jsonl") == records("two", "completions.jsonl")
    assert_close(load_file("one/final/model.safetensors"), load_file("two/final/model.safetensors"))


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 140))
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w", encoding="utf-8") as writer:
        with redirect_stderr(writer):
            main([RECIPE, "--max-steps=2", "--batch-size=2", "--eval-rows=0"])
        print("The end.", file=writer, flush=True)
        shown = b""
        while b"The end." not in shown:
            shown += reader.read(2**16)
    shown = shown.decode()
    assert all(text in shown for text in ("100%|", "loss=", "reward=", "tokens/s=", "<00:00"))


@pytest.mark.download
def test_the_real_job_with_a_pretrained_model(real_job):
    main([*real_job(), "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--batch-size=2", "--save-every=None"])
    assert records("out")[-1]["step"] == 2
    assert AutoModelForCausalLM.from_pretrained("out/final").config.hidden_size == 576


def test_the_scores_of_a_runs_export_go_into_that_runs_folder(real_job, capsys):
    job = real_job()
    main([*job, "--lora-rank=2", "--keep-best=max:eval_reward"])
    assert "The adapter is in out/final" in capsys.readouterr().out
    scoring = [RECIPE, "--data=sums.jsonl", "--max-new-tokens=4", "--eval-only"]
    for number, export in enumerate(("final", "best"), 1):
        main([*scoring, f"--model=out/{export}"])
        assert json.loads(Path(f"out/evaluations/{number}/results.json").read_text())["model"].endswith(export)
    assert "is not what the run" not in capsys.readouterr().err and not Path("runs").exists()
    main([*scoring, "--model=model"])
    assert Path("runs/grpo_qwen/model/evaluations/1").is_dir()
    with pytest.raises(SystemExit, match=r"a run's folder\. The trained model is out/final"):
        main([*scoring, "--model=out"])


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_left_gets_no_traceback(unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        job = subprocess.run([sys.executable, "-m", "lean_trainer.cli", "--list"], stdout=pipe, stderr=subprocess.PIPE)
    assert (job.returncode, job.stderr) == (1, b"")
