"""Held-out reward on the built-in RL tasks, over seeds.

python -m benchmarks.learning tools   # grpo_tools, then the trained model with its calculator taken away
python -m benchmarks.learning lag     # grpo_qwen at lags 0 and 1
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from lean_trainer import SingleDevice, load_model
from lean_trainer.builtin.calculator import calculator_tokenizer, right_answer, sum_task
from lean_trainer.rl import GRPOConfig, GRPOTrainer


def calculator(expression: str) -> str:
    """Stands in for the calculator, and works nothing out.

    Args:
        expression: Ignored.
    """
    return "0"


def curve(folder: Path, recipe: str, *flags: str) -> tuple[list[dict[str, float]], float]:
    """The run's evaluations, and the seconds that the whole command took."""
    started = time.monotonic()
    command = [sys.executable, "-m", "lean_trainer.cli", recipe, f"--output-dir={folder}", *flags]
    subprocess.run(command, check=True, capture_output=True)
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "eval_reward" in record], time.monotonic() - started


def right_without_the_tool(folder: Path) -> float:
    trainer = GRPOTrainer(
        load_model(folder / "final", strategy=SingleDevice()),
        GRPOConfig(max_turns=2, max_new_tokens=6),
        tokenizer=calculator_tokenizer(),
        rewards=right_answer,
        tools=[calculator],
    )
    return trainer.evaluate(sum_task()[1])["reward"]


def tools(scratch: Path, seeds: list[int]) -> None:
    print(
        "| Seed | Reward before | After | Right answers | With no working tool | Seconds |\n|--:|--:|--:|--:|--:|--:|"
    )
    for seed in seeds:
        (first, *_, last), seconds = curve(folder := scratch / str(seed), "grpo_tools", f"--seed={seed}")
        values = (
            first["eval_reward"],
            last["eval_reward"],
            last["eval_reward/right_answer"],
            right_without_the_tool(folder),
        )
        print(f"| {seed} | {' | '.join(f'{value:.2f}' for value in values)} | {seconds:.0f} |", flush=True)


def lag(scratch: Path, seeds: list[int]) -> None:
    print(f"| `max_lag` | {' | '.join(f'Seed {seed}' for seed in seeds)} | Mean |\n|--:|{'--:|' * (len(seeds) + 1)}")
    for value in (0, 1):
        runs = (
            curve(scratch / f"{value}-{seed}", "grpo_qwen", f"--seed={seed}", f"--max-lag={value}") for seed in seeds
        )
        rewards = [evaluations[-1]["eval_reward"] for evaluations, _ in runs]
        print(f"| {value} | {' | '.join(f'{reward:.2f}' for reward in (*rewards, fmean(rewards)))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("tools", "lag"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"tools": tools, "lag": lag}[args.what](Path(scratch), args.seeds)


if __name__ == "__main__":
    main()
