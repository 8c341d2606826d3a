"""With default settings, a recipe uses what it was given, whole and as typed, and reports true figures."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import Regressor, decoder, regression_rows, tokenizer

from lean_trainer import TrainConfig, Trainer, UsageError, builtin
from lean_trainer.cli import main


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a user's file adds is removed afterwards


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def lean_train(command):
    main(command.split())


def records():
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def save(model, text):
    model.save_pretrained("model")
    text.save_pretrained("model")


def test_a_typed_flag_that_equals_the_default_overrides_the_built_in_task():
    lean_train(
        "grpo_qwen --max-new-tokens 256 --batch-size 1 --group-size 2 --max-steps 1 --eval-rows 0 --output-dir run"
    )
    assert json.loads(Path("run/config.json").read_text())["max_new_tokens"] == 256


@pytest.mark.parametrize(("flag", "count"), [("--eval-rows 64", 64), pytest.param("", 256, marks=pytest.mark.slow)])
def test_the_built_in_task_evaluates_as_many_rows_as_were_typed(flag, count):
    Path("mine.py").write_text(
        "def noted(prompts):\n"
        "    with open('prompts.txt', 'a') as file:\n"
        "        print(*prompts, file=file)\n"
        "    return [0.0] * len(prompts)\n"
    )
    lean_train(f"grpo_qwen {flag} --reward mine.py:noted --max-new-tokens 1 --max-steps 1 --output-dir run")
    held_out = {row["prompt"] for row in builtin.reversal_task()[1]}
    assert len(held_out & set(Path("prompts.txt").read_text().split())) == count


@pytest.mark.parametrize(
    "setting", [{"weight_decay": 0.1}, {"weight_decay": 0.0}, {"eps": 1e-5}, {"betas": (0.5, 0.6)}], ids=str
)
def test_a_setting_that_your_own_optimizer_would_ignore_is_refused(setting):
    def train(**options):
        def optimizer(parameters):
            return torch.optim.AdamW(parameters, **options)

        return Trainer(Regressor(), TrainConfig(**setting), train_data=regression_rows(4), optimizer=optimizer).fit()

    with pytest.raises(UsageError, match=next(iter(setting))):
        train()
    assert train(**setting)["step"] == 1


@pytest.mark.parametrize("setting", [{"eps": 1e-5, "optim": "sgd"}, {"final_lr": 1e-6}], ids=str)
def test_a_setting_that_the_optimizer_or_the_schedule_would_ignore_is_refused(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        Trainer(Regressor(), TrainConfig(**setting), train_data=regression_rows(4))


LONG = "abcdefgh" * 150


@pytest.mark.parametrize(
    ("recipe", "row", "tokens"),
    [
        ("sft", {"prompt": LONG, "completion": "The end."}, "⟦The end.<eos>⟧"),
        ("dpo", {"prompt": LONG, "chosen": "The end.", "rejected": "No."}, "⟦The end.<eos>⟧"),
        ("seq2seq", {"source": f"{LONG}?", "target": f"{LONG}!"}, f"{LONG}?\n⟦{LONG}!<eos>⟧"),
    ],
    ids=["sft", "dpo", "seq2seq"],
)
def test_a_long_row_that_fits_the_model_is_whole_and_a_longer_one_is_left_out(recipe, row, tokens, capsys):
    save(builtin.small_bert_to_bert(tokenizer(), 0) if recipe == "seq2seq" else decoder(), tokenizer())
    too_long = {name: text.replace(LONG, LONG * 4) for name, text in row.items()}
    write("rows.jsonl", [too_long, *[row] * 20])
    lean_train(f"{recipe} --model model --data rows.jsonl --eval-rows 0 --dry-run")
    shown = capsys.readouterr().out
    assert "Data: 20 rows" in shown and "1 left out" in shown
    assert tokens in shown


def test_pretraining_trains_on_all_of_a_text():
    save(decoder(), tokenizer())
    write("rows.jsonl", [{"text": "abcdefghij" * 150}])
    lean_train("pretrain_gpt2 --model model --data rows.jsonl --output-dir run")
    assert sum(record.get("tokens", 0) for record in records()) >= 1500


def test_pretraining_refuses_a_folder_with_no_tokenizer():
    decoder("gpt2").config.save_pretrained("model")
    write("rows.jsonl", [{"text": f"Text {n}."} for n in range(9)])
    with pytest.raises(SystemExit, match="tokenizer"):
        lean_train("pretrain_gpt2 --model model --data rows.jsonl --output-dir run")
    assert not Path("run").exists()


def test_a_run_that_would_leave_out_many_rows_needs_a_flag():
    def chat(asks, answers):
        return {"messages": [{"role": asks, "content": "Hi"}, {"role": answers, "content": "Hello"}]}

    write("rows.jsonl", [chat("caller", "operator")] * 8 + [chat("user", "assistant")] * 2)
    with pytest.raises(SystemExit, match="--allow-left-out"):
        lean_train("sft --data rows.jsonl --output-dir run")
    lean_train("sft --data rows.jsonl --output-dir run --allow-left-out")
    assert records()[-1]["step"] == 1


@pytest.mark.parametrize(("flag", "count"), [("", 100), pytest.param("--eval-rows 64", 64, marks=pytest.mark.slow)])
def test_all_of_the_evaluation_file_is_used_unless_a_number_is_typed(flag, count):
    save(decoder(), tokenizer())
    Path("mine.py").write_text(
        "def noted(number):\n"
        "    with open('numbers.txt', 'a') as file:\n"
        "        print(*number, file=file)\n"
        "    return [0.0] * len(number)\n"
    )
    write("train.jsonl", [{"prompt": "Train", "number": -1}])
    write("test.jsonl", [{"prompt": f"Q{n}", "number": n} for n in range(100)])
    job = "grpo_qwen --model model --data train.jsonl --eval-data test.jsonl --reward mine.py:noted --max-new-tokens 1"
    lean_train(f"{job} {flag}")
    assert len(set(Path("numbers.txt").read_text().split()) - {"-1"}) == count


@pytest.mark.parametrize(("columns", "cause"), [({}, "requires 'answer'"), ({"answer": [1, 2]}, "Row 0 of rows")])
def test_a_dry_run_fails_where_the_run_would(columns, cause):
    save(decoder(), tokenizer())
    write("rows.jsonl", [{"prompt": "Why?", **columns}])
    with pytest.raises(SystemExit, match=cause):
        lean_train("grpo_qwen --model model --data rows.jsonl --dry-run")


USER_CODE = {
    "--reward": "def mine(completions):\n    return [len(text) * SCALE for text in completions]\n",
    "--tool": 'def mine(x: int):\n    """Scales.\n\n    Args:\n        x: A number.\n    """\n    return x * SCALE\n',
    "--environment": "from lean_trainer.rl import Turn\nclass mine:\n    def __init__(self, row): pass\n"
    "    def step(self, reply): return Turn([], reward=SCALE, done=True)\n",
    "--agent": "async def mine(policy, row):\n    await policy.generate([2, 3])\n    return SCALE\n",
    "--loss": "def mine(logprobs, tokens):\n    return -logprobs * tokens['advantage'] * SCALE\n",
    "--advantages": "def mine(group):\n    return [episode.reward * SCALE for episode in group]\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("flag", USER_CODE)
def test_a_rerun_with_an_edited_file_is_refused(flag):
    recipe = "grpo_tools" if flag == "--tool" else "grpo_qwen"
    job = f"{recipe} {flag} mine.py:mine --batch-size 1 --group-size 2 --max-steps 1 --eval-rows 0 --output-dir run"
    Path("mine.py").write_text(USER_CODE[flag] + "SCALE = 1\n")
    lean_train(job)
    Path("mine.py").write_text(USER_CODE[flag] + "SCALE = -1\n")
    with pytest.raises(SystemExit, match="--accept-changes"):
        lean_train(job)


def exact_match(pairs, text, **generation):
    """After training a small model until it knows the pairs by heart."""
    model = builtin.small_bert_to_bert(text, 0)
    model.generation_config.update(**generation)
    save(model, text)
    write("pairs.jsonl", [{"source": source, "target": target} for source, target in pairs])
    flags = "--lr 3e-3 --max-steps 40 --save-every None --output-dir run"
    lean_train(f"seq2seq --model model --data pairs.jsonl --eval-data pairs.jsonl {flags}")
    assert records()[-1]["eval_loss"] < 0.5
    return records()[-1]["eval_exact_match"]


def test_exact_match_compares_with_the_text_and_not_with_unknown_tokens():
    text = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer().backend_tokenizer, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )
    assert exact_match([("a", "日本"), ("b", "中国"), ("c", "xé"), ("d", "yz")], text) == 0.25


@pytest.mark.slow
def test_exact_match_decodes_greedily_whatever_the_generation_config_says():
    assert exact_match([("a", "xx"), ("b", "y")], tokenizer(), min_length=9, no_repeat_ngram_size=1) == 1
