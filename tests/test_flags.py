"""--help, --config, and how words become a recipe's settings."""

import json
import re
import shutil
from pathlib import Path

import pytest
from command import run
from helpers import assert_close
from safetensors.torch import load_file

from lean_trainer import UsageError

RELEASED = Path(__file__).parent / "fixtures/released_runs"
MINE = """
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from lean_trainer.rl import GRPOConfig

@dataclass
class Judge:
    url: str = "here"
    strict: bool = True

@dataclass(kw_only=True)
class Config(GRPOConfig):
    lr: float = 0.25
    slope: float = 3.0
    '''How steep it is.'''
    note: str = ""
    judge: Judge = field(default_factory=lambda: Judge(url="there"))
    judge_api_key: str = "default-k3y-12345"
    folder_of_rows: Path | None = None

def main(config, strategy):
    Path("got.json").write_text(json.dumps(config.with_defaults(seed=7, group_size=3).settings(), default=str))
"""


@pytest.fixture(autouse=True)
def among_stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "here", ignore=shutil.ignore_patterns("checkpoints")))
    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a recipe adds is removed afterwards
    Path("mine.py").write_text(MINE)


def settings(words="", **files):
    for kind, text in files.items():
        Path(f"a.{kind}").write_text(text, encoding="utf-8")
    run(["mine.py", *(f"--config=a.{kind}" for kind in files), *words.split()])
    return json.loads(Path("got.json").read_text())


WITH_AN_ALGORITHM = """
from helpers import Regressor, regression_rows
from lean_trainer import Algorithm, TrainConfig as Config, Trainer

class Mine(Algorithm):
    def learn(self, batches):
        return self.run.learner.forward_backward(next(batches).rows)

    def learning_settings(self):
        return {"teacher": "a hash"}

def main(config, strategy):
    Trainer(Regressor(), config, algorithm=Mine(), train_data=regression_rows(4), strategy=strategy).fit()
"""


def help_of(recipe, flag, capsys):
    """Each flag's entry, in the order shown."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        run([recipe, flag])
    entries = re.findall(r"^  --([\w.-]+)(.*(?:\n {4,}.*)*)", capsys.readouterr().out, re.MULTILINE)
    return {name.replace("-", "_"): " ".join(text.split()) for name, text in entries}


def shown_defaults(entry):
    found = re.search(r"\((default: .*)\)$", entry)
    return dict(part.split(": ", 1) for part in found[1].split("; ")) if found else {}


def as_shown(value):
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return " ".join(map(str, value)) or "none"
    return "none" if value in (None, "") else f'"{value}"' if " " in str(value) else str(value)


class Started(Exception):
    pass


@pytest.mark.parametrize(
    ("recipe", "words", "conditions"),
    [
        ("sft", "--model model --data chats.jsonl", []),
        ("sft", "--model model --data chats.jsonl --lora-rank 2", ["with LoRA on a --model"]),
        ("sft", "--data chats.jsonl", ["without --model"]),
        ("dpo", "--model model --data pairs.jsonl", []),
        ("dpo", "--model model --data pairs.jsonl --lora-rank 2", ["with LoRA on a --model"]),
        ("dpo", "--data pairs.jsonl", ["without --model"]),
        ("seq2seq", "--data chats.jsonl --columns source=prompt target=completion", ["without --model"]),
        ("pretrain_gpt2", "--model model --data chats.jsonl --columns text=prompt", []),
        ("pretrain_gpt2", "--data chats.jsonl --columns text=prompt", ["without --model"]),
        ("grpo_qwen", "--model model --data questions.jsonl", []),
        ("grpo_qwen", "--model model --data questions.jsonl --lora-rank 2", ["with LoRA on a --model"]),
        ("grpo_qwen", "--model model --data questions.jsonl --reward reward.py:spread", ["with your own rewards"]),
        ("grpo_qwen", "", ["without --model"]),
        pytest.param("grpo_tools", "", ["without --model", "in the built-in episodes"], marks=pytest.mark.slow),
    ],
)
def test_help_shows_the_defaults_that_a_run_uses(recipe, words, conditions, capsys, monkeypatch):
    main_flags, entries = help_of(recipe, "--help", capsys), help_of(recipe, "--help-all", capsys)
    assert next(iter(main_flags)) == "model" and 15 <= len(main_flags) <= 26
    assert all(entries[name] == text for name, text in main_flags.items() if name != "help_all")

    def stop(trainer):
        raise Started(trainer.config.settings())

    monkeypatch.setattr("lean_trainer.Trainer.fit", stop)
    with pytest.raises(Started) as started:
        run([recipe, *words.split()])
    used = started.value.args[0]
    assert set(used) - set(entries) <= {"merge_lora", "allow_left_out"}
    for name in set(used) & set(entries) - {"output_dir", "precision"}:  # those two are worked out, as their texts say
        defaults = shown_defaults(entries[name])
        applying = [defaults[when] for when in ("default", *conditions) if when in defaults]
        if f"--{name.replace('_', '-')}" not in words.split():
            assert as_shown(used[name]) in (applying[-1:] or ["none", "off"]), name


def test_help_follows_an_edited_copy(capsys):
    run(["--copy", "sft"])
    source = Path("sft.py").read_text().replace("2e-5", "7e-5").replace("2e-4", "7e-4")
    Path("sft.py").write_text(source.replace("    FREE =", '    mood: str = "calm"\n    """Mine."""\n    FREE ='))
    entries = help_of("sft.py", "--help", capsys)
    assert shown_defaults(entries["lr"]) == {
        "default": "7e-05",
        "without --model": "0.003",
        "with LoRA on a --model": "0.0007",
    }
    assert "peak learning rate" in entries["lr"] and entries["mood"] == "STR Mine. (default: calm)"


def test_a_recipes_own_fields_are_flags_with_help(capsys):
    entries, used = help_of("mine.py", "-h", capsys), settings()
    assert entries["slope"] == "FLOAT How steep it is. (default: 3.0)"
    assert shown_defaults(entries["lr"])["default"] == str(used["lr"]) == "0.25"
    assert shown_defaults(entries["judge.url"])["default"] == used["judge"]["url"] == "there"
    assert shown_defaults(entries["judge_api_key"])["default"] == "***"
    used = settings("--judge.no-strict --folder-of-rows a/b --stop-strings --- -x")
    assert used["judge"] == {"url": "there", "strict": False}
    assert (used["folder_of_rows"], used["stop_strings"]) == ("a/b", ["---", "-x"])


def test_a_file_gives_each_value_its_flags_type():
    text = "lr: 1e-5\nmax-steps: 010\nnote: no\nshuffle: no\nsave_every: null\nbetas: [0.5, 0.75]\n"
    used = settings(yaml=text + "stop_strings: ['--x', 1.50]\njudge:\n  strict: false\nstrategy: single\n")
    expected = {"lr": 1e-5, "max_steps": 10, "note": "no", "shuffle": False, "save_every": None, "betas": [0.5, 0.75]}
    expected |= {"stop_strings": ["--x", "1.50"], "judge": {"url": "there", "strict": False}}
    assert {name: used[name] for name in expected} == expected
    assert settings(json="\ufeff" + json.dumps(expected, indent="\t")) == used


def test_typed_flags_win_over_the_file_and_the_file_over_a_preset(caplog):
    used = settings("--lr 2 --stop-strings b --shuffle", yaml="lr: 1\nstop_strings: [a]\nshuffle: false\nseed: 0")
    assert (used["lr"], used["stop_strings"], used["shuffle"]) == (2, ["b"], True)
    assert (used["seed"], used["group_size"], caplog.messages) == (0, 3, [])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"yaml": "max_step: 1"}, r"no setting max_step in a\.yaml\. Did you mean max_steps\?"),
        ({"yaml": "judge: {tone: 1}"}, r"no setting judge\.tone"),
        ({"yaml": "no_shuffle: true"}, "no setting no_shuffle"),
        ({"yaml": "lr: 1\nseed: 1\nlr: 2"}, "sets lr twice"),
        ({"yaml": "max_steps: 1\nmax-steps: 2"}, "sets max_steps twice"),
        ({"json": '{"lr": 1, "lr": 2}'}, "sets lr twice"),
        ({"yaml": "lr: fast"}, r"lr in a\.yaml takes FLOAT, and got 'fast'"),
        ({"yaml": "note: #### 5"}, "note in a.yaml takes STR, and got nothing"),
        ({"yaml": "note: {a: b}"}, "note in a.yaml takes STR"),
        ({"yaml": "stop_strings: {a: [1, true]}"}, "Write the value of a as JSON in quotes"),
        ({"json": '{"max_steps": 1.5}'}, "max_steps in a.json takes INT"),
        ({"yaml": "shuffle: maybe"}, "takes true or false"),
        ({"yaml": "nproc: 0"}, "--nproc must be at least 1"),
        ({"yaml": "judge_api_key: '***'"}, "Type --judge-api-key again"),
        ({"yaml": "lr: !!python/name:os.getcwd"}, "lr in a.yaml takes FLOAT"),
        ({"yaml": "lr: &a [*a]"}, "Can't read --config a.yaml"),
        ({"yaml": "lr: ["}, "Can't read --config a.yaml: .* line 1"),
        ({"yaml": ""}, "must hold flags' names"),
        ({"words": "--config missing.yaml"}, "Can't read --config missing.yaml"),
        ({"words": "--config"}, "--config needs"),
        ({"words": "--config model/config.json"}, "no setting architectures"),
        ({"words": "--max-step 1"}, r"no setting --max-step\. Did you mean --max-steps\?"),
        ({"yaml": "num_generations: 4"}, r"no setting num_generations in a.yaml\. Did you mean group_size\?"),
        ({"words": "--seed 1 2"}, "--seed takes INT, and got '1' '2'"),
        ({"words": "--schedule steep"}, r"--schedule takes \{constant,linear,cosine\}"),
        ({"words": "rows.jsonl"}, "follows no flag"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(given, message, capsys):
    with pytest.raises(UsageError, match=message):
        settings(**given)
    assert capsys.readouterr().err == ""


def test_a_broken_files_lines_are_not_quoted():
    with pytest.raises(UsageError, match="line 2") as refusal:
        settings(yaml='seed: 1\nnote: "http://me:' + "hunter2" * 9 + "@judge")
    assert "hunter2" not in str(refusal.value)


def test_a_masked_secret_must_be_typed_again():
    stored = json.dumps({"train_data": "ab", "trainable_tensors": 1, "judge": {"url": "http://me:***@judge"}})
    with pytest.raises(UsageError, match=r"Type --judge\.url again"):
        settings(json=stored)
    assert settings("--judge.url mine", json=stored)["judge"]["url"] == "mine"


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            "grpo_qwen --batch-size 2 --eval-rows 2 --loss cispo --advantages leave_one_out --lr 2e-6",
            marks=pytest.mark.slow,
        ),
        'dpo --model model --data pairs.jsonl --chat-template a.jinja --template-arguments mark="1" --optim sgd',
        "pretrain_gpt2 --data chats.jsonl --columns text=prompt --batch-size 32",
    ],
)
def test_a_runs_own_config_repeats_it(command):
    Path("a.jinja").write_text(
        "{% for turn in messages %}{{ mark + turn.content }}<eos>{% endfor %}{{ mark * add_generation_prompt }}"
    )
    recipe, *words = command.split()
    run([recipe, *words, "--max-steps=2", "--output-dir=one"])
    run([recipe, "--config=one/config.json", "--output-dir=two"])
    one, two = (json.loads(Path(folder, "config.json").read_text()) for folder in ("one", "two"))
    assert two == one | {"output_dir": "two"}
    assert_close(load_file("two/final/model.safetensors"), load_file("one/final/model.safetensors"), 0)


def test_what_an_algorithm_adds_to_a_runs_config_is_not_taken_for_a_flag():
    Path("mine.py").write_text(WITH_AN_ALGORITHM)
    run(["mine.py", "--lr=0.25", "--output-dir=one"])
    run(["mine.py", "--config=one/config.json", "--output-dir=two"])
    one, two = (json.loads(Path(folder, "config.json").read_text()) for folder in ("one", "two"))
    assert one["teacher"] == "a hash" and two == one | {"output_dir": "two"}


@pytest.mark.parametrize(
    ("recipe", "stored"),
    [("sft", "3f1de14/recipe-sft"), ("dpo", "66fc2a9/recipe-dpo"), ("grpo_qwen", "66fc2a9/recipe-grpo-lag")],
)
def test_the_config_of_an_earlier_release_repeats_its_run(recipe, stored):
    run([recipe, f"--config={stored}/config.json", "--output-dir=again"])
    assert_close(load_file("again/final/model.safetensors"), load_file(f"{stored}.safetensors"))
    with pytest.raises(UsageError, match=r"no setting \w+ in .*config\.json"):
        run(["seq2seq", f"--config={stored}/config.json"])
