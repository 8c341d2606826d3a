"""Stop strings, refills, evaluation with several samples, and what a run shows of its policy."""

import itertools
import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from command import run
from episodes import ROWS, Guess, Seeded, records_of, spread, trained_rows, trainer_for
from helpers import SHAPE, assert_close, decoder, tokenizer
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer import SingleDevice, UsageError, builtin
from lean_trainer.rl import LocalSampler, RewardModel, SamplingSettings


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a user's file adds is removed afterwards


def lean_train(command):
    run(shlex.split(command))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])
def test_a_stop_string_ends_a_completion_at_the_token_that_completes_it(kind):
    model, own = decoder(kind), tokenizer()
    sampler = LocalSampler(model, tokenizer=own, max_rows=3)
    sampler.load_weights(model.named_parameters())

    def sample(*strings):
        return sampler.sample(
            [[5, 6, 7]], SamplingSettings(group_size=5, max_new_tokens=30, stop_strings=strings), [1]
        )[0]

    whole = sample()
    strings = [own.decode(whole[n].token_ids[start:end]) for n, start, end in ((0, 3, 11), (2, 0, 2), (3, 27, 30))]
    cut = sample(*strings)
    assert [(len(each.token_ids), each.finished) for each in cut] == [(11, 1), (30, 0), (2, 1), (30, 1), (30, 0)]
    assert all(a.token_ids == b.token_ids[: len(a.logprobs)] for a, b in zip(cut, whole, strict=True))


def odd_rows_only(completion_ids, secret):
    return [value * (number % 2) for value, number in zip(spread(completion_ids), secret, strict=True)]


def refilled(layout, folder, steps, lag=0):
    options = {"max_refills": 2, "max_steps": steps, "max_lag": lag, "output_dir": folder and str(folder)}
    trainer = trainer_for(rewards=odd_rows_only, sampler=Seeded(), strategy=LAYOUTS[layout][1](), **options)
    return [record["refills"] for record in records_of(trainer)], dict(trainer.learner.named_weights())


def test_refills_replace_the_groups_with_no_signal():
    rows = trained_rows(trainer_for(rewards=odd_rows_only, sampler=Seeded(), max_refills=5, max_steps=1))
    assert sorted({row["input_ids"].index(1) - 3 for row in rows}) == [1, 3, 5]
    record = trainer_for(rewards=lambda secret: secret, sampler=Seeded(), max_refills=2, max_steps=1).fit()
    assert (record["refills"], record["no_signal_share"], record["grad_norm"]) == (2, 1, 0)
    assert len(records_of(trainer_for(rewards=odd_rows_only, sampler=Seeded(), max_refills=9))) == 1  # the data ends


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_refills_are_the_same_under_another_layout_and_after_a_resume(lag, tmp_path):
    refills, expected = refilled("single", None, 4, lag)
    assert all(refills)
    first, _ = refilled("single", tmp_path / "run", 2, lag)
    rest, actual = run_ranks(2, refilled, "fsdp2", tmp_path / "run", 4, lag)[-1]
    assert first + rest == refills
    assert_close(actual, expected)


def test_evaluation_with_k_samples_gives_the_mean_and_pass_at_k():
    def reward(secret):
        return [float(number < 2 and index % 5 == 0) + 0.2 for index, number in enumerate(secret)]

    trainer = trainer_for(rewards=reward, eval_samples=5)
    result = trainer.evaluate(ROWS)
    assert (result["reward"], result["pass_at_5"]) == pytest.approx((0.2 + 2 / 30, 2 / 6))
    trainer = trainer_for(rewards=lambda completions: [len(set(map(str, completions)))] * 5, eval_samples=5)
    assert trainer.evaluate(ROWS[:1]) == trainer.evaluate(ROWS[:1]) and trainer.evaluate(ROWS[:1])["reward"] == 5


@pytest.mark.parametrize("updates", [1, 2])
def test_a_broken_weight_sync_gets_a_warning(updates, capsys):
    class Stale(LocalSampler):
        def load_weights(self, named_tensors):
            if not self._decoder:
                super().load_weights(named_tensors)

    def gaps(cls):
        options = {"max_steps": 6, "updates_per_rollout": updates, "optimizer": None, "lr": 1e-4}
        trainer = trainer_for(model := decoder(), rewards=spread, sampler=cls(model), **options)
        return [record["sampler_gap"] for record in records_of(trainer)], "stale weights" in capsys.readouterr().err

    sound, stale = gaps(LocalSampler), gaps(Stale)
    assert max(sound[0]) < 1e-5 and not sound[1]
    assert stale[0][0] < 1e-5 < stale[0][-1] and stale[1]


def test_the_gap_is_logged_with_no_signal_and_a_sampler_may_give_no_logprobs():
    assert trainer_for(rewards=lambda secret: secret).fit()["sampler_gap"] < 1e-5

    class Silent(Seeded):
        def sample(self, *arguments):
            groups = super().sample(*arguments)
            for completion in itertools.chain(*groups):
                completion.logprobs = []
            return groups

    assert "sampler_gap" not in trainer_for(rewards=spread, sampler=Silent()).fit()


def test_the_log_spreads_over_prompts_and_show_prints_the_best_and_the_worst(capsys):
    totals = []

    def escaping(completion_ids):
        totals.extend(sum(ids) / 7 for ids in completion_ids)
        return totals[-len(completion_ids) :]

    rows = [row | {"note": "\x1b[2J", "thing": {(1, 2): object()}} for row in ROWS]
    options = {"batch_size": 6, "group_size": 8, "output_dir": "run", "train_data": rows, "max_turns": 2}
    trainer_for(environment=lambda row: Guess(row), rewards=escaping, sampler=Seeded(), **options).fit()
    lines = lines_of("run/completions.jsonl")
    assert len(lines) == 16 and {line["row"] for line in lines} == set(range(6))
    assert all(line["columns"]["secret"] == line["row"] and line["cut_off"] is False for line in lines)
    assert all(line["reward"] == pytest.approx(sum(line["rewards"].values())) for line in lines)
    assert {len(line["turns"]) for line in lines} == {1, 3}
    best, worst = (pick(lines, key=lambda line: line["reward"]) for pick in (max, min))
    assert best["advantage"] > 0 > worst["advantage"] and best["reward"] >= max(totals)

    capsys.readouterr()
    lean_train("--show run")
    first, second = capsys.readouterr().out.split("\n\n")
    assert first.startswith(f"Step 1, train, best: reward {best['reward']:.4g}") and best["completion"] in first
    assert second.startswith(f"Step 1, train, worst: reward {worst['reward']:.4g}") and r"[note] \x1b[2J" in second
    for command, message in (("nowhere", "There is no"), ("run 7", "from 1 to 1"), ("run last", "a number")):
        with pytest.raises(UsageError, match=message):
            lean_train(f"--show {command}")


MINE = """
from lean_trainer.rl import Turn

def sevens(completions, **_):
    return [str(completion).count("7") for completion in completions]

async def brief(completion_ids):
    return [-len(ids) for ids in completion_ids]

class Twice:
    def __init__(self, row):
        pass

    def step(self, reply):
        return Turn([{"role": "user", "content": "="}], reward=len(reply))
"""


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--reward mine.py:sevens --reward mine.py:brief --reward-weights 1 2", ["sevens", "brief"]),
        ("--environment mine.py:Twice --max-turns 2", ["environment"]),
    ],
)
def test_rewards_from_the_command_line_replace_the_built_in_ones(flags, names):
    Path("mine.py").write_text(MINE)
    lean_train(f"grpo_qwen {flags} --max-steps 1 --batch-size 2 --eval-rows 4 --output-dir run")
    assert [key for key in lines_of("run/metrics.jsonl")[-1] if key.startswith("reward/")] == [
        f"reward/{n}" for n in names
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward mine.py", "a file and a name"),
        ("--reward absent.py:f", "no file absent.py"),
        ("--reward mine.py:eights", "It has: sevens, brief, Twice"),
        ("--environment mine.py:sevens --tool mine.py:sevens", "not both"),
        ("--instruction Hurry", "needs --model and --data"),
        ("--dry-run --loss absent.py:f", "no file absent.py"),
        ("--dry-run --reward-weights 1 2", "2 values for 1"),
        ("--sampler-dir weights", "--sampler-url"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    Path("mine.py").write_text(MINE)
    with pytest.raises(UsageError, match=message):
        lean_train(f"grpo_qwen {flags} --max-steps 1")


def small_job(template=True):
    own = builtin.byte_tokenizer()
    own.chat_template = own.chat_template if template else None
    own.save_pretrained("model")
    decoder(vocab_size=len(own), max_position_embeddings=200).save_pretrained("model")
    rows = [{"question": "Why" * (100 if n == 3 else 1 + n % 2) + "?", "answer": 1} for n in range(20)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "--model model --data rows.jsonl --max-new-tokens 3 --group-size 2 --max-steps 1 --output-dir run"


@pytest.mark.parametrize("template", [True, False])
def test_the_instruction_is_shown_and_overlong_prompts_are_counted(template, capsys):
    job = f"grpo_qwen {small_job(template)}"
    for _ in ("made", "cached"):
        lean_train(f"{job} --instruction 'Be brief.' --dry-run")
        shown = capsys.readouterr().out
        assert ("user: Why?\nBe brief.<eos>assistant: " if template else "\nWhy?\nBe brief.\n") in shown
        assert "19 rows" in shown and "1 (first: row 3): the prompt leaves no room" in shown
    lean_train(f"{job} --instruction '' --max-prompt-tokens {22 if template else 5} --dry-run")
    assert "9 (first: row 1): the prompt is longer" in capsys.readouterr().out
    lean_train(job)
    assert "#### <answer>" in str(lines_of("run/completions.jsonl")[0]["prompt"])


@pytest.mark.parametrize("template", [True, False])
def test_a_sequence_classifier_is_a_reward(template):
    own = builtin.byte_tokenizer()
    own.chat_template = own.chat_template if template else None
    own.save_pretrained("judge")
    config = transformers.LlamaConfig(
        **SHAPE | {"max_position_embeddings": 150}, vocab_size=258, num_labels=1, pad_token_id=0
    )
    (model := transformers.LlamaForSequenceClassification(config)).save_pretrained("judge")
    reward, chat = RewardModel("judge", strategy=SingleDevice()), [{"role": "assistant", "content": "Yes"}]
    ids = own.encode("user: Q<eos>assistant: Yes<eos>" if template else "QYes")
    scores = reward([ROWS[0]["prompt"], "Q", "Q"], [chat, "Yes", "Yes" * 50])
    assert scores == [pytest.approx(model(torch.tensor([ids])).logits.item())] * 2 + [None]
    lean_train(f"grpo_qwen {small_job()} --reward-model judge")
    assert list(lines_of("run/completions.jsonl")[-1]["rewards"]) == ["reward_model"]
    with pytest.raises(UsageError, match="sequence classifier"):
        RewardModel("model", strategy=SingleDevice())


def test_grpo_tools_takes_a_model_and_data(capsys):
    from test_data_templates import PUBLISHED

    job = f"grpo_tools {small_job()} --chat-template {PUBLISHED['qwen2_5']}"
    decoder(vocab_size=258).save_pretrained("model")
    lean_train(f"{job} --dry-run")
    assert '"name": "calculator"' in capsys.readouterr().out
    lean_train(job)
    assert lines_of("run/metrics.jsonl")[-1]["turns"] == 1
