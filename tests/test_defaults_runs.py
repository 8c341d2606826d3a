"""A run changes only its own files, notices another job, shows no secret, and treats `exit()` as an error."""

import hashlib
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import Regressor, decoder, regression_rows, tokenizer
from layouts import LAYOUTS
from ranks import run_ranks
from resumable import checkpoints, contents, fit, named, regressor, without_curves

from lean_trainer import Algorithm, TrainConfig, Trainer, TrainingError, UsageError
from lean_trainer.cli import main

CHATS = "".join(json.dumps({"prompt": f"{number}?", "completion": str(number + 1)}) + "\n" for number in range(8))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with without_curves():
        yield


def save_model(seed=0):
    decoder(seed=seed).save_pretrained("model")
    tokenizer().save_pretrained("model")


@pytest.fixture
def sft():
    save_model()
    Path("chats.jsonl").write_text(CHATS)
    flags = "sft --model=model --output-dir=work --max-steps=2 --batch-size=4"
    return lambda *more, data="chats.jsonl": main([*flags.split(), f"--data={data}", *more])


def with_times(folder):
    return {path: (data, path.stat().st_mtime_ns) for path, data in contents(Path(folder)).items()}


def edit(path, text):
    path.write_text(text)
    os.utime(path, (path.stat().st_atime, path.stat().st_mtime + 1))  # a person takes longer than a clock's tick


# Files that aren't the run's


def test_data_in_the_output_folder_is_left_alone(sft):
    Path("work").mkdir()
    data = Path("chats.jsonl").rename("work/completions.jsonl")
    for steps in (2, 3):
        sft(f"--max-steps={steps}", data=data)
        assert data.read_text() == CHATS
    assert checkpoints(Path("work")) == named(2, 3)


class Logging(Algorithm):
    def learn(self, batches):
        self.run.log_completions([{"completion": "hello"}], step=self.run.step + 1)
        return self.run.learner.forward_backward(next(batches).rows)


@pytest.mark.parametrize("name", ["completions.jsonl", "curves.png", "best.json", "best/notes.txt", "metrics.jsonl"])
def test_a_file_that_the_run_would_replace_is_refused_before_any_update(name):
    (path := Path("work", name)).parent.mkdir(parents=True)
    path.write_text('{"step": 1, "mine": true}\n')
    config = TrainConfig(output_dir="work", keep_best="min:loss")
    with pytest.raises(UsageError, match=f"work holds {Path(name).parts[0]}"):
        Trainer(Regressor(), config, train_data=regression_rows(4), algorithm=Logging()).fit()
    assert path.read_text() == '{"step": 1, "mine": true}\n'
    assert not checkpoints(Path("work"))


def test_the_users_own_config_file_is_not_taken_for_a_runs(tmp_path):
    (path := tmp_path / "config.json").write_text('{"train_data": "rows.jsonl", "lr": 0.1}')
    with pytest.raises(UsageError, match=r"holds config\.json"):
        fit(regressor(tmp_path))
    assert path.read_text() == '{"train_data": "rows.jsonl", "lr": 0.1}'


def test_checkpoints_that_an_earlier_command_kept_stay(tmp_path):
    fit(regressor(tmp_path, save_every=1, keep_last=10))
    for steps in (6, 8):
        fit(regressor(tmp_path, save_every=1, max_steps=steps))
    assert checkpoints(tmp_path) == named(1, 2, 3, 4, 7, 8)
    fit(regressor(tmp_path, max_steps=9, keep_last=1))
    assert checkpoints(tmp_path) == named(9)


def scored(folder, scores, rows=2, **options):
    options = {"eval_every": 1, "max_steps": len(scores) - 1, "keep_best": "min:eval_score"} | options
    options["metrics"] = lambda *_: {"score": scores[trainer.progress.step]}
    trainer = regressor(folder, eval_data=regression_rows(rows), **options)
    fit(trainer)
    return json.loads((folder / "best.json").read_text())["step"]


def test_the_best_checkpoint_stays_when_a_later_command_lacks_keep_best(tmp_path):
    scored(tmp_path, [9, 1, 5, 5])
    scored(tmp_path, [9, 1, 5, 5, 5, 5], keep_best=None, save_every=1)
    assert checkpoints(tmp_path) == named(1, 4, 5)


def test_a_checkpoint_that_holds_the_users_notes_is_not_deleted(tmp_path):
    fit(regressor(tmp_path, max_steps=1))
    (notes := tmp_path / "checkpoints/step-000001/notes.txt").write_text("The good one")
    fit(regressor(tmp_path, save_every=1))
    assert notes.read_text() == "The good one"


def test_a_finished_run_writes_nothing(sft):
    sft()
    edit(Path("work/final/chat_template.jinja"), "Mine")
    before = with_times("work")
    sft()
    assert with_times("work") == before


def test_a_finished_run_exports_again_only_if_asked_or_if_the_export_is_gone(tmp_path):
    fit(regressor(tmp_path))
    whole = (model := tmp_path / "final/model.safetensors").read_bytes()
    fit(regressor(tmp_path, export_dtype="bf16"))
    assert b"BF16" in model.read_bytes()
    shutil.rmtree(tmp_path / "final")
    fit(regressor(tmp_path))
    assert model.read_bytes() == whole


@pytest.mark.parametrize("name", ["final/model.safetensors", "final/README.md", "best/README.md"])
def test_an_export_that_was_edited_is_kept_when_the_run_is_extended(tmp_path, name):
    scored(tmp_path, [9, 8])
    edit(tmp_path / name, "Mine")
    assert scored(tmp_path, [9, 8, 7]) == 2
    assert [path.name for path in tmp_path.glob("edited*")] == [f"edited-1-{Path(name).parent}"]
    assert (tmp_path / f"edited-1-{name}").read_text() == "Mine"


def test_the_best_is_chosen_on_one_set_of_held_out_rows(tmp_path):
    assert scored(tmp_path, [9, 1, 2]) == 1
    first = (tmp_path / "best/model.safetensors").read_bytes()
    assert scored(tmp_path, [9, 1, 2, 7, 6], rows=3) == 4
    assert scored(tmp_path, [9, 1, 2, 7, 6, 8], rows=3) == 4
    assert (tmp_path / "earlier-1-best/model.safetensors").read_bytes() == first


def test_a_finished_run_shows_its_results_on_other_held_out_rows(tmp_path):
    regressor(tmp_path, eval_data=regression_rows(2)).fit()
    before, trainer = with_times(tmp_path), regressor(tmp_path, eval_data=regression_rows(5))
    assert trainer.fit()["eval_loss"] == trainer.evaluate()["loss"]
    assert with_times(tmp_path) == before


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_checkpoints_have_the_umasks_mode(tmp_path, umask, mode):
    earlier = os.umask(umask)
    try:
        fit(regressor(tmp_path, save_every=3))
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in contents(tmp_path)} == {mode}


# The same command, and another job


def test_a_changed_model_is_refused_until_accepted(sft):
    sft()
    save_model(seed=1)
    with pytest.raises(SystemExit, match=r"starting_model differs in model\.safetensors.*--accept-changes"):
        sft()
    sft("--accept-changes", "--max-steps=3")
    sft("--max-steps=4")
    assert checkpoints(Path("work")) == named(3, 4)


@pytest.mark.slow
def test_a_changed_reward_file_is_refused_and_a_moved_one_is_not(monkeypatch, tmp_path):
    def grpo(file):
        flags = "--max-steps=1 --batch-size=2 --group-size=2 --eval-rows=0 --output-dir=work"
        main(["grpo_qwen", *flags.split(), f"--reward={file}:check_password"])

    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a reward adds is removed afterwards
    code = "def check_password(completions):\n    return list(range(len(completions)))\n"
    for name, text in (("first.py", code), ("moved.py", code), ("edited.py", code.replace("list", "sorted"))):
        Path(name).write_text(text)
    grpo("first.py")
    grpo("moved.py")
    with pytest.raises(SystemExit, match="user_code differs in reward check_password"):
        grpo("edited.py")


RECIPE = """
from lean_trainer import builtin
from lean_trainer.rl import GRPOConfig as Config, GRPOTrainer

def score(completions):
    return [len(text) for text in completions]

def main(config, strategy):
    tokenizer = builtin.character_tokenizer("=")
    model = builtin.small_qwen3(tokenizer, 0)
    GRPOTrainer(model, config, tokenizer=tokenizer, rewards=score, train_data=[{"prompt": "="}]).fit()
"""


def test_a_reward_that_is_edited_in_the_recipe_is_refused_and_other_edits_are_not(monkeypatch, tmp_path):
    def run(text):
        Path("mine.py").write_text(text)
        main(["mine.py", "--max-new-tokens=2", "--output-dir=work"])

    monkeypatch.syspath_prepend(tmp_path)
    run(RECIPE)
    run(f"# A note.{RECIPE}")
    with pytest.raises(SystemExit, match="script_code differs in reward score"):
        run(RECIPE.replace("len(text)", "-len(text)"))


def test_a_run_that_failed_before_its_first_step_can_be_mended(tmp_path):
    options = {"eval_data": regression_rows(2), "eval_every": 2}
    with pytest.raises(ZeroDivisionError):
        fit(regressor(tmp_path, callbacks=[lambda *_: 1 / 0], **options))
    fit(regressor(tmp_path, rows=regression_rows(11), **options))
    assert checkpoints(tmp_path) == named(4)


def test_moving_or_touching_the_inputs_is_no_change(sft):
    sft()
    save_model()
    Path("model").rename("moved")
    Path("chats.jsonl").rename("moved.jsonl")
    sft("--model=moved", "--max-steps=3", data="moved.jsonl")
    assert checkpoints(Path("work")) == named(2, 3)


# Secrets


@dataclass(kw_only=True)
class JudgeConfig(TrainConfig):
    judge_api_key: str = "first-key-4711"
    judge_url: str = "https://me:first-pass@judge.example/v1?key=first-query&model=large"
    answer_key: str = "gold"
    eos_token: str = "<|end|>"
    max_new_tokens: int = 5


def judged(callbacks=(), **options):
    config = JudgeConfig(**{"output_dir": "work", "max_steps": 1} | options)
    Trainer(Regressor(), config, train_data=regression_rows(4), callbacks=callbacks).fit()


def test_secrets_reach_no_file_and_may_change():
    judged(report_to=("tensorboard",))
    judged(max_steps=2, judge_api_key="other-key-4712", judge_url=JudgeConfig.judge_url.replace("first", "other"))
    assert checkpoints(Path("work")) == named(1, 2)
    for path, data in contents(Path("work")).items():
        assert not [secret for secret in (b"-key-471", b"first-pass", b"other-pass", b"-query") if secret in data], path
    stored = json.loads(Path("work/config.json").read_text())
    assert stored["judge_url"] == "https://me:***@judge.example/v1?key=***&model=large"


@pytest.mark.parametrize(
    "change",
    [{"answer_key": "label"}, {"eos_token": "<|stop|>"}, {"max_new_tokens": 6}, {"judge_url": "http://me:hush@other"}],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_are_still_compared_and_the_error_shows_no_secret(change):
    judged()
    with pytest.raises(UsageError, match=f"{next(iter(change))} was") as error:
        judged(**change)
    assert "first-" not in str(error.value) and "hush" not in str(error.value)


@pytest.mark.parametrize("name", ["Question", "gold-answer", "GoldAnswer", "réponse_2", "hf_qwen2_sft_lr1e5_seed0_v2"])
def test_an_ordinary_name_is_no_secret(name):
    field = "judge_url" if name.startswith("hf_") else "answer_key"
    judged(**{field: name})
    assert json.loads(Path("work/config.json").read_text())[field] == name
    assert str(UsageError(f"There is no {name}.")) == f"There is no {name}."


@pytest.mark.parametrize("key", ["k3y-7f9a02c1", "QwErTyUiOpAsDfGh", "hf_" + "aBcD" * 8])
def test_a_key_under_any_name_is_a_secret(key):
    judged(answer_key=key)
    assert json.loads(Path("work/config.json").read_text())["answer_key"] == "***"


def test_an_error_that_quotes_a_secret_setting_is_masked():
    def refuse(trainer, _):
        raise TrainingError(f"The judge doesn't know {trainer.config.judge_api_key}.")

    with pytest.raises(TrainingError, match=r"^The judge doesn't know \*\*\*\.$"):
        judged([refuse])


def test_the_command_masks_a_secret_flag_in_a_traceback(monkeypatch, tmp_path, capsys):
    Path("judged.py").write_text(
        "import dataclasses, lean_trainer\n"
        "@dataclasses.dataclass(kw_only=True)\n"
        "class Config(lean_trainer.TrainConfig):\n"
        "    judge_api_key: str = ''\n"
        "def main(config, strategy):\n"
        "    raise KeyError(config.judge_api_key)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lean-train", "judged.py", "--judge-api-key=opensesame"])
    monkeypatch.setenv("RANK", "0")  # under a launcher, the command leaves this process's signal handlers alone
    with pytest.raises(SystemExit):
        main()
    assert capsys.readouterr().err.endswith("KeyError: '***'\n")


def test_a_manifest_with_a_secret_in_the_clear_resumes():
    judged()
    path = Path("work/checkpoints/step-000001/manifest.json")
    manifest = json.loads(path.read_text())
    del manifest["checksum"]
    manifest["loop"]["settings"] |= {"judge_api_key": "an-old-key", "judge_url": JudgeConfig.judge_url}
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(manifest | {"checksum": checksum}))
    judged(max_steps=2)
    assert checkpoints(Path("work")) == named(1, 2)


# exit()


def exits_in(folder, place, layout="single"):
    """What `fit` raises if the last rank's `place` exits once step 2 is finished."""

    def give_up(here):
        is_last_rank = int(os.environ.get("RANK", 0)) == LAYOUTS[layout][0] - 1
        if here == place and trainer.progress.step == 2 and is_last_rank:
            sys.exit()

    class Rows(list):
        def __getitem__(self, index):
            give_up("dataset")
            return super().__getitem__(index)

    trainer = Trainer(
        Regressor(),
        TrainConfig(output_dir=str(folder), batch_size=4, max_steps=4, eval_every=2),
        train_data=Rows(regression_rows(16)),
        eval_data=regression_rows(2),
        strategy=LAYOUTS[layout][1](),
        collate=lambda rows: give_up("collator") or torch.utils.data.default_collate(rows),
        metrics=lambda *_: give_up("metric") or {},
        callbacks=[lambda *_: give_up("callback")],
    )
    with pytest.raises((TrainingError, SystemExit)) as error:
        trainer.fit()
    return str(error.value)


@pytest.mark.parametrize("place", ["dataset", "collator", "metric", "callback"])
def test_exit_in_the_users_code_is_an_error_after_a_save(tmp_path, place):
    assert f"give_up called exit(), at {__file__}" in exits_in(tmp_path, place)
    assert checkpoints(tmp_path) == named(2)


@pytest.mark.slow
def test_exit_on_one_rank_saves_on_all(tmp_path):
    assert all("give_up called exit()" in error for error in run_ranks(2, exits_in, tmp_path, "callback", "ddp2"))
    assert checkpoints(tmp_path) == named(2)
