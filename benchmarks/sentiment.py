"""GPT-2 learns to continue film reviews favourably, here and in TRL with the same settings.

The reward is the SST-2 DistilBERT's probability of "positive". Each run is a fresh process, and ends once the held-out
reward reaches 0.9. Both trainers are scored by the same plain transformers code, with the clock stopped.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure

from benchmarks.report import table
from benchmarks.runner import KEEP_MEMORY, ROOT

POLICY, JUDGE = "openai-community/gpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS, GROUP, NEW_TOKENS, LR, KL_COEFFICIENT = 2, 8, 16, 5e-5, 0.04
GOAL, EVAL_EVERY, EVAL_SAMPLES, MAX_STEPS = 0.9, 2, 2, 40
Point = dict[str, float]  # step, seconds, reward, kl

# An opening is a lead and a subject. The held-out ones share neither with those that are trained on.
LEADS = (
    "I saw this film at the cinema last night, and",
    "After two hours with this movie, I can say that",
    "My sister lent me the DVD last weekend, and",
    "This is the director's third feature, and",
    "I had read the book before the film came out, and",
    "We rented this one without reading any reviews, and",
    "Having now seen the sequel twice, I think",
    "The film is set in a small fishing town, and",
)
SUBJECTS = ("the acting", "the plot", "the ending", "the script", "the music", "the cast", "the first hour", "it")
HELD_OUT_LEADS = (
    "I caught this on television late on Sunday, and",
    "For a remake of an old French picture,",
    "A friend took me to the premiere, where",
    "It tells the story of two brothers, and",
)
HELD_OUT_SUBJECTS = (
    *("the dialogue", "the pacing", "the lead actor", "the camera work"),
    *("the opening scene", "the editing", "the humour", "the whole thing"),
)


def training_rows(seed: int, tokenizer: Any) -> list[dict[str, str]]:
    """A step's openings have equally many tokens. TRL would pad them on the left and pass no position ids, which
    shifts GPT-2's absolute positions, and it would then need several times the steps.
    """
    lengths = {text: len(tokenizer.encode(text)) for text in map(" ".join, product(LEADS, SUBJECTS))}
    generator, rows = random.Random(seed), []
    for length in generator.choices(list(lengths.values()), k=MAX_STEPS):
        rows += generator.choices([text for text in lengths if lengths[text] == length], k=PROMPTS)
    return [{"prompt": text} for text in rows]


def load_policy() -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(POLICY, dtype=torch.float32), tokenizer


class ReachedGoal(Exception):
    pass


class Curve:
    """Held-out reward and KL from the starting policy, against the seconds spent in training."""

    def __init__(self, model: Any) -> None:
        self.model, (self.reference, self.tokenizer) = model, load_policy()
        self.classify = transformers.pipeline("text-classification", JUDGE, top_k=None, device="cpu")
        self.points: list[Point] = []
        self.step, self.seconds = 0, 0.0

    def positive(self, prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        results = self.classify([*map(str.__add__, prompts, completions)], batch_size=len(prompts))
        return [next(each["score"] for each in labels if each["label"] == "POSITIVE") for labels in results]

    def start(self) -> None:
        if self.step % EVAL_EVERY == 0:
            self.points.append({"step": self.step, "seconds": self.seconds} | self.evaluate())
            print(self.points[-1], flush=True)
            if self.points[-1]["reward"] >= GOAL:
                raise ReachedGoal
        self.started = time.perf_counter()

    def tick(self) -> None:
        self.step, self.seconds = self.step + 1, self.seconds + time.perf_counter() - self.started
        self.start()

    @torch.no_grad()
    def evaluate(self) -> Point:
        """Sampled at the training temperature. The KL is exact at each token, and summed over a continuation."""
        prompts = [" ".join(parts) for parts in product(HELD_OUT_LEADS, HELD_OUT_SUBJECTS)] * EVAL_SAMPLES
        inputs, was_training = self.tokenizer(prompts, padding=True, return_tensors="pt"), self.model.training
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "use_cache": True}
        options |= {"pad_token_id": self.tokenizer.pad_token_id, "return_dict_in_generate": True, "output_logits": True}
        with torch.random.fork_rng():
            torch.manual_seed(0)
            output = self.model.eval().generate(**inputs, **options)
        self.model.train(was_training)
        new = output.sequences[:, inputs["input_ids"].shape[1] :]
        stops = (new == self.tokenizer.eos_token_id).long()
        sampled = (stops.cumsum(1) - stops == 0).long()
        mask = torch.cat([inputs["attention_mask"], sampled], 1)[:, :-1]
        context = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}
        reference = self.reference(output.sequences[:, :-1], **context, logits_to_keep=new.shape[1]).logits
        kl = 0.0
        for position, logits in enumerate(output.logits):
            own, start = logits.log_softmax(-1), reference[:, position].log_softmax(-1)
            kl += float(((own.exp() * (own - start)).sum(-1) * sampled[:, position]).mean())
        texts = self.tokenizer.batch_decode(new, skip_special_tokens=True)
        return {"reward": fmean(self.positive(prompts, texts)), "kl": kl}


def lean(model: Any, tokenizer: Any, curve: Curve, seed: int) -> None:
    from lean_trainer import SingleDevice
    from lean_trainer.rl import GRPOConfig, GRPOTrainer, RewardModel

    strategy = SingleDevice(device="cpu")
    sizes = {"batch_size": PROMPTS, "group_size": GROUP, "max_new_tokens": NEW_TOKENS}
    trainer = GRPOTrainer(
        model,
        GRPOConfig(**sizes, lr=LR, kl_coefficient=KL_COEFFICIENT, seed=seed, shuffle=False),
        tokenizer=tokenizer,
        train_data=training_rows(seed, tokenizer),
        rewards=RewardModel(JUDGE, strategy=strategy, label="POSITIVE"),
        strategy=strategy,
        callbacks=[lambda *_: curve.tick()],
    )
    curve.start()
    trainer.fit()


def trl(model: Any, tokenizer: Any, curve: Curve, seed: int) -> None:
    import trl
    from datasets import Dataset

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            curve.start()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            curve.tick()

    recomputing = {"gradient_checkpointing", "activation_checkpointing"} & vars(trl.GRPOConfig).keys()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            per_device_train_batch_size=PROMPTS * GROUP,
            num_generations=GROUP,
            max_completion_length=NEW_TOKENS,
            max_steps=MAX_STEPS,
            learning_rate=LR,
            lr_scheduler_type="constant",
            beta=KL_COEFFICIENT,
            seed=seed,
            shuffle_dataset=False,
            disable_dropout=True,
            optim="adamw_torch_fused",
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to="none",
            **dict.fromkeys(recomputing | {"gradient_checkpointing"}, False),
        )
        rows = Dataset.from_list(training_rows(seed, tokenizer))
        options = {"processing_class": tokenizer, "callbacks": [Clock()]}
        trl.GRPOTrainer(model, curve.positive, config, train_dataset=rows, **options).train()


ENTRANTS = {"lean": lean, "trl-tuned": trl}


def run_here(entrant: str, seed: int, path: Path) -> None:
    model, tokenizer = load_policy()
    curve = Curve(model)
    with suppress(ReachedGoal):
        ENTRANTS[entrant](model, tokenizer, curve, seed)
    path.write_text(json.dumps(curve.points))


def at_goal(points: list[Point]) -> Point | None:
    """Where the curve first crosses the goal, between two evaluations."""
    for before, after in pairwise(points):
        if after["reward"] >= GOAL:
            share = (GOAL - before["reward"]) / (after["reward"] - before["reward"])
            return {key: before[key] + share * (after[key] - before[key]) for key in after}
    return None


def summary(results: dict[str, list[list[Point]]]) -> str:
    rows = []
    for entrant, curves in results.items():
        goals = [at_goal(points) for points in curves]
        row = {"Entrant": entrant}
        for title, key in (("Seconds", "seconds"), ("Steps", "step"), ("KL", "kl")):
            mean = f", mean {fmean(goal[key] for goal in goals):.1f}" if all(goals) else ""
            row[f"{title} at {GOAL}"] = ", ".join(f"{goal[key]:.1f}" if goal else "never" for goal in goals) + mean
        row["Seconds a step"] = f"{fmean(points[-1]['seconds'] / points[-1]['step'] for points in curves):.2f}"
        rows.append(row)
    return table(rows) + "\n"


def chart(results: dict[str, list[list[Point]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = {"seconds": "seconds of training", "kl": "KL from GPT-2, nats a continuation"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for (entrant, curves), colour in zip(results.items(), ("#1f6fb2", "#a9adb3"), strict=True):
            for index, points in enumerate(curves):
                xs, ys = ([point[name] for point in points] for name in (key, "reward"))
                axes.plot(xs, ys, ".-", color=colour, label=None if index else entrant)
        axes.axhline(GOAL, color="black", linestyle=":", linewidth=0.8)
        axes.set(xlabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="held-out probability of positive")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sentiment", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/sentiment"))
    parser.add_argument("--worker", choices=ENTRANTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return run_here(args.worker, args.seeds[0], args.output)
    args.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[list[Point]]] = {entrant: [] for entrant in ENTRANTS}
    for seed, entrant in product(args.seeds, ENTRANTS):
        path = args.output.resolve() / f"{entrant}-{seed}.json"
        command = [sys.executable, "-m", "benchmarks.sentiment", f"--worker={entrant}", f"--seeds={seed}"]
        environment = os.environ | (KEEP_MEMORY if entrant == "trl-tuned" else {})
        subprocess.run([*command, f"--output={path}"], cwd=ROOT, env=environment, check=True)
        results[entrant].append(json.loads(path.read_text()))
    (args.output / "results.md").write_text(page := summary(results))
    chart(results, args.output / "chart.png")
    print(f"\n{page}\nWrote results.md, chart.png and each curve in {args.output}.")


if __name__ == "__main__":
    main()
