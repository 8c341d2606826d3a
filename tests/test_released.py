"""Runs that earlier releases wrote go on. Never edit these fixtures: they stand for what users have."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import assert_close, decoder, tokenizer
from released_runs import STOPPED_AT, by_recipe, start
from resumable import contents, fit, without_curves
from safetensors.torch import load_file

from lean_trainer import UsageError
from lean_trainer.rl import Completion, GRPOConfig, GRPOTrainer

FIXTURES = Path(__file__).parent / "fixtures"
RUNS = Path(os.environ.get("RELEASED_RUNS", FIXTURES / "released_runs"))  # or a fuller set, from released_runs.py


@pytest.fixture
def among_the_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RUNS, tmp_path / "runs"))
    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a reward adds is removed afterwards
    with without_curves():
        yield


def final_weights(folder):
    return load_file(next(Path(folder, "final").glob("*.safetensors")))


@pytest.mark.parametrize("run", sorted(f"{path.parent.name}/{path.stem}" for path in RUNS.glob("[0-9]*/*.safetensors")))
def test_a_stopped_run_goes_on_to_the_weights_that_its_release_reached(among_the_runs, capsys, run):
    """3f1de14's sampler drew other random numbers, so its GRPO run has the weights that 66fc2a9 took it on to."""
    start(Path(run).name, run)
    assert f"Resuming from step {STOPPED_AT}" in capsys.readouterr().err
    assert_close(final_weights(run), load_file(f"{run}.safetensors"))


def test_a_finished_run_is_left_as_it_is_and_can_be_extended(among_the_runs):
    folder = Path("66fc2a9/recipe-lora-finished")
    (folder / "final/.lean_trainer_export").touch()  # it was written last, and git keeps no times
    before = contents(folder)
    by_recipe("lora", folder)
    assert contents(folder) == before
    by_recipe("lora", folder, "--max-steps=6")
    by_recipe("lora", "unbroken", "--max-steps=6")
    assert_close(final_weights(folder), final_weights("unbroken"))
    assert not list(folder.glob("edited*"))


def test_a_renamed_setting_is_still_compared(among_the_runs):
    with pytest.raises(UsageError, match="optim was 'adamw', now 'adam'"):
        by_recipe("sft", "66fc2a9/recipe-sft", "--optim=adam")


class Counting:
    def load_weights(self, named_tensors):
        pass

    def sample(self, prompts, settings, seeds):
        return [
            [Completion([ids[0], n + 2, 1], [-5.0] * 3, True) for n in range(settings.group_size)] for ids in prompts
        ]


def small_grpo(folder, eval_data=None, **more):
    def spread(completion_ids):
        return [sum(ids) % 7 for ids in completion_ids]

    shape = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = {"batch_size": 2, "group_size": 3, "updates_per_rollout": 2, "kl_coefficient": 0.1, "max_new_tokens": 3}
    config = GRPOConfig(output_dir=str(folder), optim="sgd", lr=0.5, shuffle=False, **options, **more)
    model = decoder("qwen2", **shape)
    rows = [{"prompt": text} for text in ("One?", "Two?", "Six?", "A?")]
    data = {"train_data": rows, "eval_data": eval_data}
    return GRPOTrainer(model, config, tokenizer=tokenizer(), rewards=spread, sampler=Counting(), **data)


def test_a_grpo_checkpoint_in_the_middle_of_a_rollout_goes_on(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "format-1-grpo", tmp_path / "run")
    resumed = fit(small_grpo(folder))
    screen = capsys.readouterr().err
    assert "Resuming from step 1" in screen and "no correction for the sampler's mismatch, and goes on so" in screen
    assert_close(resumed, fit(small_grpo(tmp_path / "unbroken", importance_cap=0)))


def test_a_best_model_from_before_evaluation_had_a_temperature_is_not_compared_with_sampled_results(tmp_path):
    options = {"eval_data": [{"prompt": "Ten?"}], "keep_best": "max:eval_reward"}
    fit(small_grpo(tmp_path, max_steps=1, **options))
    stored = json.loads((tmp_path / "config.json").read_text())
    older = {name: value for name, value in stored.items() if not name.startswith(("eval_temperature", "eval_top"))}
    (tmp_path / "config.json").write_text(json.dumps(older))
    fit(small_grpo(tmp_path, max_steps=2, eval_temperature=0.6, **options))
    assert (tmp_path / "earlier-1-best").is_dir()
