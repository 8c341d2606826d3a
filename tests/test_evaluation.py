"""Evaluation by itself, and evaluation's own sampling, against plain PyTorch and transformers."""

import json
import math
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from command import run
from families import tiny
from helpers import (
    Regressor,
    decoder,
    plain_dpo,
    plain_logits,
    plain_logprobs,
    preference_rows,
    regression_loss,
    regression_rows,
    token_rows,
    tokenizer,
)
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer import TrainConfig, Trainer, TrainingError, UsageError
from lean_trainer.models import add_lora
from lean_trainer.rl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, LocalSampler, SamplingSettings

PROMPTS = [{"prompt": "Row " + "x" * number, "level": number} for number in range(7)]


def mean_and_error(values):
    return statistics.fmean(values), statistics.stdev(values) / math.sqrt(len(values))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def by_level(level, completion_ids):
    """It differs far more between rows than within one."""
    return [each + sum(ids) % 3 / 10 for each, ids in zip(level, completion_ids, strict=True)]


def grpo(rewards=by_level, *, model=None, strategy=None, sampler=None, **options):
    config = GRPOConfig(**{"batch_size": 3, "group_size": 4, "max_new_tokens": 3} | options)
    parts = {"train_data": PROMPTS, "eval_data": PROMPTS, "strategy": strategy, "sampler": sampler}
    return GRPOTrainer(model or decoder(), config, tokenizer=tokenizer(), rewards=rewards, **parts)


def supervised(model, rows, strategy=None, **options):
    config = TrainConfig(batch_size=3, **options)
    return Trainer(model, config, train_data=rows, eval_data=rows, strategy=strategy)


def dpo(model, reference=None, strategy=None):
    config = DPOConfig(batch_size=3, eval_only=True)
    return DPOTrainer(model, config, eval_data=preference_rows(7), reference=reference, strategy=strategy)


def test_a_losss_standard_error_is_that_of_a_ratio_over_rows():
    model, rows = decoder(), token_rows(7)
    logprobs = [plain_logprobs(model, row).detach() for row in rows]
    sums, counts = np.array([[-each.sum().item(), len(each)] for each in logprobs]).T
    mean = sums.sum() / counts.sum()
    error = np.std(sums - mean * counts, ddof=1) / math.sqrt(len(rows)) / counts.mean()
    trainer = supervised(model, rows, eval_only=True)
    assert trainer.fit() == pytest.approx({"eval_loss": mean, "eval_loss_stderr": error}, rel=1e-5)
    assert trainer.strategy.optimizer is None


def test_a_models_own_loss_has_a_standard_error_too():
    model, rows = Regressor(), regression_rows(7)
    expected = mean_and_error([regression_loss(model, [row]).item() for row in rows])
    assert tuple(supervised(model, rows, eval_only=True).fit().values()) == pytest.approx(expected, rel=1e-5)


def test_rows_with_images_are_scored_by_the_models_own_loss():
    model = tiny("LlavaForConditionalGeneration")
    vision = model.config.vision_config
    image = [model.config.image_token_id] * (vision.image_size // vision.patch_size) ** 2
    pixels = {"pixel_values": torch.ones(3, vision.image_size, vision.image_size)}
    rows = [{"input_ids": [*image, 5, last], "labels": [-100] * (len(image) + 1) + [last]} | pixels for last in (6, 7)]
    losses = [model(**{key: torch.as_tensor(value)[None] for key, value in row.items()}).loss.item() for row in rows]
    results = supervised(model, rows, eval_only=True).fit()
    assert tuple(results.values()) == pytest.approx(mean_and_error(losses), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "unused"),
    [({}, "group_size, temperature."), ({"eval_samples": 2}, "group_size."), ({"eval_temperature": 1}, "temperature.")],
)
def test_trainings_sampling_settings_are_named_if_they_go_unused(options, unused, capsys):
    grpo(eval_only=True, temperature=0.7, **options).fit()
    assert f" {unused}\n" in capsys.readouterr().err


def test_grpo_keeps_every_completion_and_takes_the_error_over_rows(tmp_path, capsys):
    trainer = grpo(eval_only=True, eval_samples=5, kl_coefficient=0.1, output_dir=str(tmp_path))
    results, lines = trainer.fit(), lines_of(tmp_path / "evaluations/1/completions.jsonl")
    assert [(line["row"], line["sample"]) for line in lines] == [(row, n) for row in range(7) for n in range(5)]
    mean, error = mean_and_error(np.reshape([line["reward"] for line in lines], (7, 5)).mean(1))
    assert (results["eval_reward"], results["eval_reward_stderr"]) == pytest.approx((mean, error))
    assert (results["eval_pass_at_5"], results["eval_pass_at_5_stderr"]) == pytest.approx((6 / 7, 1 / 7))
    assert mean == pytest.approx(grpo(eval_samples=5).evaluate()["reward"])
    assert json.loads((tmp_path / "evaluations/1/results.json").read_text())["results"] == results
    assert trainer.reference is None and trainer.strategy.optimizer is None
    printed = capsys.readouterr()
    assert f"{mean:.4g} ± {error:.2g}" in printed.out and "go unused: kl_coefficient, group_size." in printed.err


def test_dpo_is_scored_against_the_reference_that_it_is_given():
    trained, start = decoder(seed=1), decoder()
    adapted = add_lora(decoder(), 2)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter)
    for model, reference in ((trained, decoder()), (adapted, None)):
        expected = mean_and_error(plain_dpo(model, start, preference_rows(7), 0.1).tolist())
        results = dpo(model, reference).fit()
        assert (results["eval_margin"], results["eval_margin_stderr"]) == pytest.approx(expected, abs=1e-5)

    def likelihood(pair, side):
        return plain_logprobs(start, {name: pair[f"{side}_{name}"] for name in ("input_ids", "labels")}).sum()

    wins = [bool(likelihood(pair, "chosen") > likelihood(pair, "rejected")) for pair in preference_rows(7)]
    assert tuple(dpo(start).fit().values()) == pytest.approx(mean_and_error(wins))
    with pytest.raises(UsageError, match="is for --eval-only"):
        DPOTrainer(trained, DPOConfig(), reference=start)


def test_a_run_in_the_folder_is_neither_touched_nor_scored(tmp_path, capsys):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def job(**options):
        return supervised(Regressor(), regression_rows(7), output_dir=str(tmp_path), lr=0.1, eval_every=1, **options)

    trainer = job(max_steps=2)
    trainer.callbacks.append(lambda _, record: record["step"] == 1 and job(eval_only=True).fit())  # while it is locked
    trainer.fit()
    before = files()
    assert job(eval_only=True).fit()["eval_loss"] == lines_of(tmp_path / "metrics.jsonl")[0]["eval_loss"]
    assert f"pass --model {tmp_path / 'final'}" in capsys.readouterr().err
    assert files().items() - before.items() == {(new := tmp_path / "evaluations/2/results.json", new.read_bytes())}
    assert before.keys() < files().keys()
    assert job(max_steps=3).fit()["step"] == 3


def test_nothing_to_score_is_an_error():
    with pytest.raises(UsageError, match="needs held-out rows"):
        Trainer(Regressor(), TrainConfig(eval_only=True), train_data=regression_rows(4)).fit()
    with pytest.raises(TrainingError, match="No episode was scored"):
        grpo(lambda level: [None] * len(level), eval_only=True).fit()


def all_kinds(layout, folder):
    strategy = LAYOUTS[layout][1]
    results = [
        grpo(strategy=strategy(), eval_only=True, eval_samples=3, eval_top_p=0.8, output_dir=str(folder)).fit(),
        supervised(decoder(), token_rows(7), strategy(), eval_only=True).fit(),
        dpo(decoder(seed=1), decoder(), strategy()).fit(),
    ]
    if layout in ("single", "ddp3"):
        results.append(supervised(Regressor(), regression_rows(7), strategy(), eval_only=True).fit())
    return results


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp3", "cp2", "zero3"])
def test_the_result_is_the_same_on_any_layout(layout, tmp_path):
    expected = all_kinds("single", tmp_path)
    for results in run_ranks(LAYOUTS[layout][0], all_kinds, layout, tmp_path):
        assert results == [pytest.approx(each, abs=1e-5) for each in expected[: len(results)]]
    one, several = (lines_of(tmp_path / f"evaluations/{number}/completions.jsonl") for number in (1, 2))
    assert one == several


def save_model(folder):
    decoder().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def evaluation_in(folder):
    newest = max(Path(folder, "evaluations").iterdir())
    return json.loads((newest / "results.json").read_text())["results"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", ["sft --lora-rank=2", "dpo --lora-rank=2", "seq2seq", "pretrain_gpt2", "grpo_qwen", "grpo_tools"]
)
def test_a_recipe_gives_a_runs_final_model_the_runs_last_result(job, tmp_path):
    job = [*job.split(), "--batch-size=4", "--eval-rows=6", f"--output-dir={tmp_path}"]
    base = [f"--model={save_model(tmp_path / 'base')}"] if "--lora-rank=2" in job else []
    run([*job, *base, "--max-steps=1", "--lr=0.01"])
    run([*job, "--eval-only", f"--model={tmp_path}/final"])
    last = {name: value for name, value in lines_of(tmp_path / "metrics.jsonl")[-1].items() if name.startswith("eval_")}
    results = evaluation_in(tmp_path)
    assert last and {name: results[name] for name in last} == pytest.approx(last, rel=1e-5, abs=1e-5)
    assert results["eval_reward_stderr" if "grpo" in job[0] else "eval_loss_stderr"] >= 0
    if job[0].startswith(("grpo", "seq2seq")):
        assert len(lines_of(tmp_path / "evaluations/1/completions.jsonl")) == 6


@pytest.mark.parametrize(
    ("job", "row"),
    [
        ("sft", {"prompt": "N?", "completion": "N"}),
        ("dpo --reference-model=model", {"prompt": "N?", "chosen": "N", "rejected": "no"}),
        ("pretrain_gpt2 --max-length=8", {"text": "Number N."}),
        ("grpo_qwen --max-new-tokens=2 --instruction=", {"question": "N?", "answer": "N"}),
    ],
)
def test_held_out_rows_alone_are_enough(job, row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("model")
    for name, numbers in (("test", range(5)), ("train", range(5, 9))):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row).replace("N", str(n)) + "\n" for n in numbers))
    job = [*job.split(), "--eval-only", "--model=model", "--eval-data=test.jsonl"]
    run([*job, "--output-dir=alone"])
    run([*job, "--output-dir=both", "--data=train.jsonl"])
    assert evaluation_in("alone") == evaluation_in("both")
    assert [path.name for path in Path("alone").iterdir()] == ["evaluations"]


# Evaluation's own sampling


@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])  # the engine, and the padded sampler
def test_top_k_and_top_p_give_the_distribution_of_transformers_warpers(kind):
    model, prompt = decoder(kind), [5, 6, 7]
    sampler = LocalSampler(model, device=torch.device("cpu"), dtype=torch.float32)
    sampler.load_weights(model.named_parameters())
    for temperature, top_k, top_p in ((0.6, 5, 1.0), (0.5, 0, 0.3), (1.5, 8, 0.6), (1.0, 10**6, 1e-9)):
        warp = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(temperature)])
        warp += [transformers.TopKLogitsWarper(top_k or 10**6), transformers.TopPLogitsWarper(top_p)]
        settings = SamplingSettings(group_size=200, max_new_tokens=2, temperature=temperature, top_k=top_k, top_p=top_p)
        (group,) = sampler.sample([prompt], settings, [0])
        for completion in group[:10]:
            logits = plain_logits(model, {"input_ids": prompt + completion.token_ids})[2:4].detach()
            logprobs = warp(None, logits).log_softmax(-1)
            assert completion.logprobs == pytest.approx(logprobs[[0, 1], completion.token_ids].tolist(), abs=1e-4)
        shares = torch.tensor([each.token_ids[0] for each in group]).bincount(minlength=logprobs.shape[1]) / len(group)
        assert not shares[logprobs[0].isinf()].any() and (shares - logprobs[0].exp()).abs().max() < 0.12


class Recording(LocalSampler):
    def sample(self, prompts, settings, seeds):
        self.last = (settings.temperature, settings.top_p, settings.top_k)
        return super().sample(prompts, settings, seeds)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0, 1, 0)),
        ({"eval_samples": 2}, (0.9, 1, 0)),
        ({"eval_top_k": 20}, (0.9, 1, 20)),
        ({"eval_temperature": 0.6, "eval_top_p": 0.95}, (0.6, 0.95, 0)),
    ],
)
def test_only_evaluation_samples_with_its_own_settings(options, expected):
    sampler = Recording(model := decoder(), device=torch.device("cpu"), dtype=torch.float32)
    trainer, seen = grpo(model=model, sampler=sampler, temperature=0.9, max_steps=2, **options), []
    trainer.callbacks.append(lambda *_: seen.append(sampler.last))
    trainer.fit()
    assert seen == [(0.9, 1, 0), expected]


def test_settings_that_would_be_ignored_are_refused():
    sampler = LocalSampler(decoder(), device=torch.device("cpu"), dtype=torch.float32)
    sampler.extra_settings = ()
    with pytest.raises(UsageError, match="might ignore eval_top_p"):
        grpo(sampler=sampler, eval_top_p=0.9)
    for options in ({"eval_temperature": 0, "eval_top_k": 5}, {"eval_top_p": 0}, {"eval_top_k": -1}):
        with pytest.raises(UsageError, match=next(iter(options))):
            GRPOConfig(**options)


@pytest.mark.parametrize(
    ("score", "options", "expected"),
    [(0.99, {}, None), (0.0, {}, 0), (1.5, {}, 1), (0.99, {"pass_reward": 1.0}, 0), (0.99, {"pass_reward": 0.9}, 1)],
)
def test_pass_at_k_is_only_for_a_reward_that_can_be_passed(score, options, expected):
    assert grpo(lambda level: [score] * len(level), eval_samples=2, **options).evaluate().get("pass_at_2") == expected


@pytest.mark.parametrize(
    ("scores", "weights", "expected"),
    [((1, -0.01), (), None), ((1, 1), (0.7, 0.2), None), ((0, 0.5), (1, 0.2), 0)],
)
def test_pass_at_k_looks_at_all_the_rewards_and_their_weights(scores, weights, expected):
    rewards = [lambda level, score=score: [score] * len(level) for score in scores]
    assert grpo(rewards, eval_samples=2, reward_weights=weights).evaluate().get("pass_at_2") == expected


def test_every_evaluation_of_a_run_logs_the_same_samples(tmp_path):
    grpo(eval_samples=4, eval_every=1, max_steps=1, lr=0.1, output_dir=str(tmp_path)).fit()
    lines = [line for line in lines_of(tmp_path / "completions.jsonl") if line["split"] == "eval"]
    before, after = ([(line["row"], line["sample"]) for line in lines if line["step"] == step] for step in (0, 1))
    assert before == after and len(before) == 16
    assert [line["reward"] for line in lines[:16]] != [line["reward"] for line in lines[16:]]
