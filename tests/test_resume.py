"""A run that is stopped and started again, under any strategy, is the unbroken run."""

import json
import os
from dataclasses import asdict

import peft
import pytest
import torch
from helpers import (
    Regressor,
    assert_close,
    decoder,
    plain_logits,
    plain_train,
    regression_loss,
    regression_rows,
    sgd,
    tokenizer,
    weights,
)
from layouts import LAYOUTS
from ranks import run_ranks
from resumable import ROWS, checkpoints, contents, fit, language_model, metrics, named, regressor
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from lean_trainer import Learner, UsageError
from lean_trainer.checkpoint import files
from lean_trainer.models import add_lora
from lean_trainer.rl import GRPOConfig, GRPOTrainer

slow = pytest.mark.slow


def on(layout, function, *arguments):
    """The main rank's result. DeepSpeed changes its process, and so always gets new ones."""
    ranks = LAYOUTS[layout][0]
    return run_ranks(ranks, function, layout, *arguments)[0] if ranks > 1 else function(layout, *arguments)


def saved_state(folder):
    last = folder / "checkpoints" / checkpoints(folder)[-1]
    return {name: tensor for path in last.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_run(folder, unbroken, tolerance):
    assert_close(metrics(folder), metrics(unbroken), tolerance)
    assert_close(saved_state(folder), saved_state(unbroken), tolerance)
    assert_close(*(load_file(each / "final/model.safetensors") for each in (folder, unbroken)), tolerance)


def leg(folder, signal_at, strategy):
    files.FILE_BYTES = 20_000  # so that every rank writes
    return fit(language_model(folder, strategy), signal_at, rank=int(os.environ["WORLD_SIZE"]) - 1)


@pytest.mark.parametrize(
    "legs",
    [
        pytest.param([("fsdp2", 3), ("cp2", 2), ("tp2", 2)], id="from-fsdp2"),
        pytest.param([("zero3", 3), ("cp2", 2), ("tp2", 2)], id="from-zero3", marks=slow),
        pytest.param([("dp2-tp2", 4), ("zero2-tp2", 2), ("zero3", 3)], id="into-deepspeed", marks=slow),
        pytest.param([("ddp2", 2), ("hsdp2x2", 4), ("zero1", 2)], id="from-ddp", marks=slow),
    ],
)
def test_any_strategy_to_any_other(tmp_path, legs):
    fit(language_model(tmp_path / "unbroken"))
    for step, (layout, ranks) in zip((2, 3, 5), legs, strict=True):
        assert run_ranks(ranks, leg, tmp_path / "run", step, layout) == [None] * ranks
    assert checkpoints(tmp_path / "run") == named(3, 5)
    fit(language_model(tmp_path / "run"))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 1e-5)
    state = saved_state(tmp_path / "run")
    assert state["optimizer/model.norm.weight/step"] == 8
    assert "model/lm_head.weight" not in state  # tied, and so saved once
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert_close(weights(exported), {name: state[f"model/{name}"] for name in weights(exported)}, 0)


def with_dropout(layout, folder):
    def run(name, signal_at=None):
        model = decoder("gpt2", resid_pdrop=0.2, embd_pdrop=0.2)
        return fit(language_model(folder / name, layout, model=model, eval_every=5), signal_at)

    run("unbroken")
    # Inside warm-up, on an epoch's edge, in the second epoch, at an evaluation, and at the very end.
    assert [run("run", step) for step in (1, 3, 4, 5, 8)] == [None] * 5
    run("run")


@pytest.mark.parametrize(
    "layout", ["single", *(pytest.param(name, marks=slow) for name in ("dp2", "ddp2", "fsdp2", "cp2", "zero3"))]
)
def test_the_same_layout_is_bit_exact(tmp_path, layout):
    on(layout, with_dropout, tmp_path)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 0)
    assert [line["step"] for line in metrics(tmp_path / "run") if "eval_loss" in line] == [0, 5, 8]


def test_resuming_equals_plain_pytorch(tmp_path):
    options = {"shuffle": False, "max_steps": 5, "weight_decay": 0.0}
    fit(regressor(tmp_path, **options), signal_at=4)
    rows, model = regression_rows(10), Regressor()
    batches = [rows[:4], rows[4:8], rows[8:], rows[:4], rows[4:8]]
    losses, _ = plain_train(model, batches, lambda p: torch.optim.Adam(p, lr=0.01), 1.0, regression_loss)
    assert_close(fit(regressor(tmp_path, **options)), weights(model))
    assert_close([line["loss"] for line in metrics(tmp_path)], losses)


def spread(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def grpo(layout, folder, updates):
    def run(name, signal_at=None, model=None):
        options = {"batch_size": 2, "group_size": 4, "max_new_tokens": 5, "kl_coefficient": 0.1, "lr": 1e-2}
        config = GRPOConfig(output_dir=str(folder / name), max_steps=4, updates_per_rollout=updates, **options)
        prompts = [{"prompt": f"Question {'x' * number}?"} for number in range(5)]
        data = {"tokenizer": tokenizer(), "rewards": spread, "train_data": prompts, "eval_data": prompts[:2]}
        return fit(GRPOTrainer(model or decoder("qwen2"), config, strategy=LAYOUTS[layout][1](), **data), signal_at)

    run("unbroken")
    assert run("run", 2) is None
    run("run", model=decoder("qwen2", seed=1))  # the reference too has to come from the checkpoint


@pytest.mark.parametrize(
    ("layout", "updates"), [("single", 1), ("single", 3), *(pytest.param(n, 3, marks=slow) for n in ("cp2", "zero3"))]
)
def test_grpo_with_kl_and_between_updates_on_one_rollout(tmp_path, layout, updates):
    on(layout, grpo, tmp_path, updates)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 0)
    assert len({(tmp_path / name / "completions.jsonl").read_text() for name in ("run", "unbroken")}) == 1
    assert metrics(tmp_path / "run")[2]["kl"] > 1e-4
    state, start = saved_state(tmp_path / "run"), weights(decoder("qwen2"))
    assert_close({name: state[f"reference/model/{name}"] for name in start}, start, 0)


def lora(layout, folder, signal_at=None):
    trainer = language_model(folder, layout, model=add_lora(decoder("qwen2"), 3), max_steps=4, warmup=0)
    fit(trainer, signal_at)
    return trainer


def stopped_lora(layout, folder):
    lora(layout, folder, 2)
    lora(layout, folder)


@pytest.mark.parametrize("layout", ["fsdp2", pytest.param("zero3", marks=slow)])
def test_lora_resumes_and_gives_a_whole_adapter(tmp_path, layout):
    on(layout, stopped_lora, tmp_path / "run")
    expected = plain_logits(lora("single", tmp_path / "unbroken").model, ROWS[0])
    assert (expected - plain_logits(decoder("qwen2"), ROWS[0])).abs().max() > 1e-2
    assert_close(
        plain_logits(peft.PeftModel.from_pretrained(decoder("qwen2"), tmp_path / "run/final"), ROWS[0]), expected
    )


class LateBranch(Regressor):
    def __init__(self):
        super().__init__()
        self.late = nn.Parameter(torch.ones(5))

    def forward(self, x, y):
        return super().forward(x * self.late if (y > 50).any() else x, y)


def late_branch(layout, folder):
    rows = regression_rows(16)
    rows[8:] = [row | {"y": row["y"] + 100} for row in rows[8:]]
    options = {"rows": rows, "shuffle": False}
    fit(regressor(folder / "run", layout, model=LateBranch(), **options), signal_at=2)
    return [fit(regressor(folder / name, layout, model=LateBranch(), **options)) for name in ("run", "unbroken")]


@pytest.mark.parametrize("layout", ["single", "fsdp2", pytest.param("zero2", marks=slow)])
def test_a_parameter_that_has_had_no_gradient_yet(tmp_path, layout):
    resumed, unbroken = on(layout, late_branch, tmp_path)
    assert (unbroken["late"] - 1).abs().min() > 1e-3
    assert_close(resumed, unbroken, 0)


def half_precision(layout, folder, signal_at=None):
    rows = [row | {"y": row["y"] + 30} for row in regression_rows(10)]
    trainer = regressor(folder, layout, rows=rows, precision="fp16", max_steps=10, warmup=4)
    fit(trainer, signal_at)
    return asdict(trainer.strategy.loss_scale)


def test_the_loss_scale_carries_over(tmp_path):
    expected = half_precision("single", tmp_path / "unbroken")
    assert expected["value"] < 2**12 and expected["good_steps"] > 1
    for step in (3, 9, None):
        scale = half_precision("single", tmp_path / "run", step)
    assert scale == expected
    assert json.dumps(metrics(tmp_path / "run")) == json.dumps(metrics(tmp_path / "unbroken"))  # NaN equals NaN here
    assert_close(saved_state(tmp_path / "run"), saved_state(tmp_path / "unbroken"), 0)
    assert on("fsdp2", half_precision, tmp_path / "run") == expected


class Killed(BaseException):
    """Like a kill, it saves nothing."""


def test_steps_after_the_checkpoint_are_taken_again_and_logged_once(tmp_path, capsys):
    def crash(_, record):
        if record["step"] == 3:
            raise Killed

    with pytest.raises(Killed):
        fit(regressor(tmp_path / "run", save_every=2, save_buffer_gib=0, callbacks=[crash]))
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    steps = []
    fit(regressor(tmp_path / "run", callbacks=[lambda _, record: steps.append(record["step"])]))
    assert steps == [3, 4]
    assert "Resuming from step 2" in capsys.readouterr().err
    fit(regressor(tmp_path / "unbroken"))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 0)


@pytest.mark.parametrize("save_every", [500, None])
def test_a_finished_run_takes_no_step_again(tmp_path, save_every):
    fit(regressor(tmp_path, save_every=save_every), signal_at=2)
    expected, records = fit(regressor(tmp_path, save_every=save_every)), []
    assert_close(fit(regressor(tmp_path, callbacks=[lambda _, record: records.append(record)])), expected, 0)
    assert not records


@pytest.mark.parametrize("schedule", ["constant", "linear"])
def test_raising_max_steps_extends_a_run(tmp_path, capsys, schedule):
    fit(regressor(tmp_path / "run", schedule=schedule))
    fit(regressor(tmp_path / "run", schedule=schedule, max_steps=7, keep_last=1))
    assert ("7 steps, not 4, which changes its schedule" in capsys.readouterr().err) == (schedule == "linear")
    fit(regressor(tmp_path / "unbroken", schedule=schedule, max_steps=7))
    assert [line["lr"] for line in metrics(tmp_path / "run")[4:]] == [
        r["lr"] for r in metrics(tmp_path / "unbroken")[4:]
    ]
    if schedule == "constant":
        assert_same_run(tmp_path / "run", tmp_path / "unbroken", 0)


@pytest.mark.parametrize("end", [{"max_steps": 3}, {"epochs": 1}])
def test_an_end_before_the_checkpoint_is_refused(tmp_path, end):
    fit(regressor(tmp_path))
    with pytest.raises(UsageError, match="is at step 4, past this run's end"):
        fit(regressor(tmp_path, **end))


def frozen_bias():
    model = Regressor()
    model.layers[0].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.02}, r"lr was 0\.01, now 0\.02"),
        ({"batch_size": 2}, "batch_size was 4, now 2"),
        ({"seed": 1}, "seed was 0, now 1"),
        ({"rows": regression_rows(11)}, "train_data was.*files are the same.*tokenizer or chat template.*version"),
        ({"model": frozen_bias()}, "trainable_tensors was 4, now 3"),
    ],
    ids=["lr", "batch_size", "seed", "data", "frozen"],
)
def test_a_changed_setting_is_named_and_can_be_accepted(tmp_path, caplog, change, message):
    fit(regressor(tmp_path), signal_at=2)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"{message}.*--accept-changes"):
        fit(regressor(tmp_path, **change))
    assert contents(tmp_path) == before
    fit(regressor(tmp_path, accept_changes=True, **change))
    assert "Going on with changed settings" in caplog.text
    assert [line["lr"] for line in metrics(tmp_path)] == [0.01] * 2 + [change.get("lr", 0.01)] * 2


def test_another_model_or_optimizer_is_refused(tmp_path):
    fit(regressor(tmp_path), signal_at=2)
    with pytest.raises(UsageError, match=r"another model: model/late is absent there, and \(5,\) here"):
        fit(regressor(tmp_path, model=LateBranch(), accept_changes=True))
    with pytest.raises(UsageError, match="the state of AdamW, which SGD can't go on from"):
        Learner(Regressor(), optimizer=sgd).load(tmp_path / "checkpoints/step-000002")


def second_run(folder):
    with pytest.raises(UsageError, match="Another run is using"):
        fit(regressor(folder, "ddp2"))
    return "refused"


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    results = []
    fit(regressor(tmp_path, max_steps=1, callbacks=[lambda *_: results.extend(run_ranks(2, second_run, tmp_path))]))
    assert results == ["refused"] * 2
    assert [line["step"] for line in metrics(tmp_path)] == [1]


def on_separate_disks(folder):
    (own := folder / os.environ["RANK"]).mkdir()
    with pytest.raises(UsageError, match="shared file system"):
        fit(regressor(own / "run", "ddp2"))
    return "refused"


def test_ranks_that_see_different_folders_are_refused(tmp_path):
    assert run_ranks(2, on_separate_disks, tmp_path) == ["refused"] * 2


def test_nothing_is_overwritten_unasked(tmp_path):
    fit(regressor(tmp_path / "finished", save_every=None))
    decoder().save_pretrained(tmp_path / "model")
    (tmp_path / "notes").mkdir()
    for name in ("manifest.json", "notes.txt"):
        (tmp_path / "notes" / name).write_text("{}")
    before = contents(tmp_path)
    for name in ("finished", "model"):
        with pytest.raises(UsageError, match="no checkpoint to resume"):
            fit(regressor(tmp_path / name))
    for name in ("notes", "notes/notes.txt"):
        with pytest.raises(UsageError, match="other files than a checkpoint"):
            Learner(Regressor()).save(tmp_path / name)
    assert contents(tmp_path) == before
