"""The examples run, stay short, and use public names only."""

import ast
import importlib
import json
import runpy
from pathlib import Path
from statistics import fmean

import pytest
from command import run
from episodes import ROWS, spread, trainer_for
from helpers import assert_close, weights
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer import SingleDevice, builtin
from lean_trainer.rl import Episode, GRPOConfig, GRPOTrainer

EXAMPLES = Path(__file__).parents[1] / "examples"
MOST_LINES = {"cispo_with_entropy": 19, "pass_at_k": 19, "curriculum": 19}


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_and_imports_public_names_only(path):
    assert len(path.read_text().splitlines()) <= MOST_LINES.get(path.stem, 69)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lean_trainer"):
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


def test_the_loss_and_the_advantages_run_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a user's file adds is removed afterwards
    parts = [f"--loss={EXAMPLES}/cispo_with_entropy.py:loss", f"--advantages={EXAMPLES}/pass_at_k.py:advantages"]
    run(["grpo_qwen", *parts, "--max-steps=1", "--batch-size=2", "--eval-rows=0", f"--output-dir={tmp_path}"])
    record = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert record["policy_entropy"] == pytest.approx(2.55, abs=0.05) and "clipped_share" not in record
    lines = [json.loads(line) for line in (tmp_path / "completions.jsonl").open()][:8]
    expected = example("pass_at_k")["advantages"]([Episode(reward=line["reward"]) for line in lines])
    assert [line["advantage"] for line in lines] == expected and any(expected)


def test_pass_at_k_advantages_have_their_closed_form():
    advantages = example("pass_at_k")["advantages"]([Episode(reward=float(n < 2)) for n in range(8)])
    passes = 1 - 15 / 70  # of the 70 sets of four, 15 hold neither right try. Of the 35 with a given wrong one, 10 do.
    assert advantages == pytest.approx([1 - passes] * 2 + [1 - 10 / 35 - passes] * 6)


def test_the_curriculum_leaves_the_rows_that_teach_nothing():
    seen = []

    def reward(completion_ids, secret):
        seen.extend(secret)
        return [value * (number < 2) for value, number in zip(spread(completion_ids), secret, strict=True)]

    trainer_for(rewards=reward, curriculum=example("curriculum")["Frontier"](len(ROWS)), max_steps=12).fit()
    assert fmean(number < 2 for number in seen[-60:]) > 0.7


def by_hand(layout, folder):
    train = example("loop_by_hand")["train"]
    train(LAYOUTS[layout][1](), folder / "checkpoint", 2)
    return dict(train(LAYOUTS[layout][1](), folder / "checkpoint", 3).named_weights())


@pytest.mark.parametrize("layout", ["single", *(pytest.param(n, marks=pytest.mark.slow) for n in ("dp2-cp2", "zero3"))])
def test_the_loop_by_hand_resumes_and_equals_the_trainer(layout, tmp_path):
    tokenizer = builtin.character_tokenizer("0123456789=")
    model, data = builtin.small_qwen3(tokenizer, seed=0), builtin.reversal_task()[0][:48]
    config = GRPOConfig(batch_size=16, max_new_tokens=4, shuffle=False, loss="cispo", advantages="leave_one_out")
    parts = {"rewards": builtin.digits_right, "optimizer": example("loop_by_hand")["optimizer"]}
    GRPOTrainer(model, config, tokenizer=tokenizer, train_data=data, **parts).fit()
    ranks = LAYOUTS[layout][0]
    actual = by_hand(layout, tmp_path) if ranks == 1 else run_ranks(ranks, by_hand, layout, tmp_path)[-1]
    assert_close(actual, weights(model))


def test_distillation_brings_the_student_to_the_teacher():
    history = example("distillation")["train"](SingleDevice(), steps=20)
    assert fmean(history[-3:]) < 0.7 * history[0]


@pytest.mark.slow
def test_ppo_raises_the_reward():
    rewards, _ = zip(*example("ppo")["train"](SingleDevice(), steps=40), strict=True)
    assert fmean(rewards[:3]) < 0.2 and fmean(rewards[-3:]) > 0.7
