"""Small runs that earlier releases wrote. Some are in fixtures/released_runs. This file also runs on those releases.

To write a release's runs: `PYTHONPATH=<its checkout> python tests/released_runs.py <folder> <its commit>`.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

from helpers import decoder, preference_rows, token_rows, tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import lean_trainer
from lean_trainer import rl
from lean_trainer.cli.command import run
from lean_trainer.errors import Interrupted

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
DATA = {
    "chats": [{"prompt": word, "completion": word[::-1]} for word in WORDS],
    "pairs": [{"prompt": word, "chosen": word[::-1], "rejected": word.upper()} for word in WORDS],
    "questions": [{"question": f"{word}?", "answer": number} for number, word in enumerate(WORDS)],
}
REWARD = "def spread(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
SHAPE = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
STEPS, STOPPED_AT = 5, 2

GRPO = "grpo_qwen --data=questions.jsonl --group-size=3 --max-new-tokens=3"
RECIPES = {
    "sft": "sft --data=chats.jsonl --schedule=cosine --warmup=2",
    "lora": "sft --data=chats.jsonl --lora-rank=2",
    "dpo": "dpo --data=pairs.jsonl",
    "grpo": f"{GRPO} --weight-decay=0.1",
    "grpo-lag": f"{GRPO} --reward=reward.py:spread --max-lag=1",
}


def spread(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def write_inputs():
    decoder("qwen2", **SHAPE).save_pretrained("model")
    tokenizer().save_pretrained("model")
    Path("reward.py").write_text(REWARD)
    for name, rows in DATA.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def by_recipe(job, folder, *more):
    flags = ["--model=model", "--eval-rows=0", "--batch-size=4", "--lr=0.01", f"--max-steps={STEPS}"]
    run([*RECIPES[job].split(), *flags, f"--output-dir={folder}", *more])


def by_api(job, folder):
    options = {"output_dir": str(folder), "batch_size": 4, "lr": 0.01, "max_steps": STEPS}
    model = AutoModelForCausalLM.from_pretrained("model")
    if job == "lora":
        import peft
        import torch

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    if job in ("sft", "lora"):
        lean_trainer.Trainer(model, lean_trainer.TrainConfig(**options), train_data=token_rows(10)).fit()
    elif job == "dpo":
        rl.DPOTrainer(model, rl.DPOConfig(**options), train_data=preference_rows(10)).fit()
    else:
        options |= {"max_lag": 1} if job == "grpo-lag" else {"kl_coefficient": 0.1}
        config = rl.GRPOConfig(group_size=3, max_new_tokens=3, updates_per_rollout=3, **options)
        rows = [{"prompt": [{"role": "user", "content": word}]} for word in WORDS]
        parts = {"tokenizer": AutoTokenizer.from_pretrained("model"), "rewards": spread, "train_data": rows}
        rl.GRPOTrainer(model, config, **parts).fit()


def start(name, folder):
    """Run `name`, such as "recipe-sft" or "api-dpo", in a current folder that holds the inputs."""
    way, _, job = name.partition("-")
    {"recipe": by_recipe, "api": by_api}[way](job, folder)


def write_release(release):
    """Each run as a signal left it, and beside it the weights that the unbroken run ended with."""
    step = lean_trainer.Learner.step

    def step_then_signal(learner, **options):
        if learner.steps + 1 == STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)
        return step(learner, **options)

    jobs = list(RECIPES) if hasattr(rl, "DPOTrainer") else ["sft", "lora", "grpo"]
    for name in (f"{way}-{job}" for way in ("recipe", "api") for job in jobs):
        folder = Path(release, name)
        start(name, f"{folder}-finished")
        with mock.patch.object(lean_trainer.Learner, "step", step_then_signal), suppress(Interrupted):
            start(name, folder)
        shutil.copyfile(next(Path(f"{folder}-finished/final").glob("*.safetensors")), f"{folder}.safetensors")


if __name__ == "__main__":
    os.makedirs(sys.argv[1], exist_ok=True)
    with chdir(sys.argv[1]):
        if not Path("model").exists():
            write_inputs()
        write_release(sys.argv[2])
