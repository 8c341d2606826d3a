"""Every recipe on a pretend GPU, where a missing `.to(device)` is an error. All run in one process of their own."""

import json
import logging
import os
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pretend_cuda
import pytest
import torch
import transformers
from command import run
from helpers import SHAPE, VOCABULARY, decoder, tokenizer
from ranks import run_ranks

from lean_trainer import recipes
from lean_trainer.kernels.attention import Segments
from lean_trainer.sampling.engine.runner import Runner

pytestmark = pytest.mark.slow
SMALL = "--batch-size 2 --eval-rows 2"
SHORT = f"{SMALL} --max-steps 2"
ROLLOUTS = "--group-size 2 --max-new-tokens 4"
OWN_TASK = f"{ROLLOUTS} --data prompts.jsonl --reward user.py:checksum"
TRUNCATED = "--eval-temperature 0.7 --eval-top-p 0.9 --eval-top-k 20"
JUDGE = "--reward-model judge --reward-label good"
LORA = f"grpo_qwen --model windowed {OWN_TASK} {SMALL} --lora-rank 2 --kl-coefficient 0.1 --stop-strings a"
JOBS = {
    "sft": f"sft {SHORT}",
    "sft in fp16": f"sft {SHORT} --precision fp16 --activation-checkpointing",
    "dpo": f"dpo {SHORT}",
    "pretrain_gpt2": f"pretrain_gpt2 {SHORT}",
    "seq2seq": f"seq2seq {SHORT}",
    "grpo_qwen": f"grpo_qwen {SHORT} {ROLLOUTS} --max-lag 1",
    "grpo_tools": f"grpo_tools {SHORT} --group-size 2",
    "a window and LoRA": f"{LORA} --schedule constant --output-dir lora --max-steps 1",
    "resuming": f"{LORA} --schedule constant --output-dir lora --max-steps 2",
    "a soft cap and a reward model": f"grpo_qwen --model capped {OWN_TASK} {SHORT} {JUDGE}",
    "evaluating a run": f"grpo_qwen --model lora/final {OWN_TASK} {SMALL} --eval-only {TRUNCATED}",
    "evaluating a loss": f"sft {SMALL} --eval-only",
    "the padded path": f"grpo_qwen --model hybrid {OWN_TASK} {SMALL} --max-steps 1",
}
# Each leaves out one move to the device.
FAULTS = {
    "in training": (JOBS["sft"], Segments, "to", lambda segments, *_, **__: segments),
    "in sampling": (JOBS["grpo_qwen"], Runner, "_send", lambda _, values: torch.as_tensor(values)),
}
USER_CODE = """
def checksum(completions, **_):
    return [sum(str(each).encode()) % 7 for each in completions]
"""


def write_inputs():
    judge = transformers.LlamaConfig(**SHAPE, vocab_size=VOCABULARY, pad_token_id=0, id2label={0: "bad", 1: "good"})
    models = {"windowed": decoder("mistral"), "capped": decoder("gemma2"), "hybrid": decoder("lfm2")}
    for name, model in (models | {"judge": transformers.LlamaForSequenceClassification(judge)}).items():
        model.save_pretrained(name)
        tokenizer().save_pretrained(name)
    Path("user.py").write_text(USER_CODE)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": "Say " + "x" * n}) + "\n" for n in range(30)))


def attempt(command, flash_calls):
    outcome = SimpleNamespace(error=None, warnings=[], replays=-pretend_cuda.state.replays)
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: outcome.warnings.append(record.getMessage())
    logging.getLogger("lean_trainer").addHandler(handler)
    flash_calls.clear()
    try:
        run(command.split())
    except BaseException:
        outcome.error = traceback.format_exc()
    logging.getLogger("lean_trainer").removeHandler(handler)
    metrics = Path(command.partition("--output-dir ")[2].split()[0], "metrics.jsonl")
    records = map(json.loads, metrics.read_text().splitlines()) if metrics.exists() else []
    outcome.gaps = [record["sampler_gap"] for record in records if "sampler_gap" in record]
    outcome.replays, outcome.flash_calls = outcome.replays + pretend_cuda.state.replays, len(flash_calls)
    return outcome


def attempt_all(folder):
    import bitsandbytes  # noqa: F401 - peft would import it later, and it looks for CUDA as it loads

    os.chdir(folder)
    write_inputs()
    found = {}
    with pretend_cuda.cuda_only_operators() as flash_calls:
        pretend_cuda.install()
        for name, command in JOBS.items():
            own_folder = "" if "--output-dir" in command else f" --output-dir run{len(found)}"
            found[name] = attempt(command + own_folder, flash_calls)
        for name, (command, *fault) in FAULTS.items():
            with mock.patch.object(*fault):
                found[name] = attempt(f"{command} --output-dir run{len(found)}", flash_calls)
    return found


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_ranks(1, attempt_all, tmp_path_factory.mktemp("jobs"), deadline=900)[0]


def test_no_recipe_is_left_out():
    files = Path(recipes.__file__).parent.glob("*.py")
    assert {file.stem for file in files if "\ndef main(" in file.read_text()} <= JOBS.keys()


@pytest.mark.parametrize("name", JOBS)
def test_the_job_runs_on_the_fast_paths(name, outcomes):
    outcome, is_padded = outcomes[name], name == "the padded path"
    assert outcome.error is None, outcome.error
    assert [text for text in outcome.warnings if not (is_padded and "padded path" in text)] == []
    samples = JOBS[name].startswith("grpo")
    assert (outcome.replays > 0) == (samples and not is_padded)
    if samples and "--eval-only" not in JOBS[name]:  # in bf16. Attending to a wrong token moves it by tenths.
        assert outcome.gaps[0] < 0.03
    assert outcome.flash_calls or is_padded or name == "seq2seq" or "capped" in JOBS[name]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, outcomes):
    assert "Expected all tensors to be on the same device" in outcomes[name].error
