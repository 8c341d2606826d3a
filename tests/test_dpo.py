"""DPO against TRL's DPOTrainer and plain PyTorch. test_contract.py runs it under every strategy."""

import math
import re

import pytest
import torch
from helpers import assert_close, decoder, plain_dpo, plain_dpo_train, preference_rows, sgd, tokenizer, weights
from resumable import fit, metrics

from lean_trainer import UsageError
from lean_trainer.cli import main
from lean_trainer.models import add_lora
from lean_trainer.rl import DPOConfig, DPOTrainer

PAIRS = preference_rows(6)
TEXTS = [
    {"prompt": "Two and two?", "chosen": "Four.", "rejected": "Twenty-two."},
    {"prompt": "The sky?", "chosen": "It is blue, mostly.", "rejected": "It is green."},
    {"prompt": "A bird?", "chosen": "Wren", "rejected": "Cow"},
]
CHATS = [
    {key: [{"role": "user" if key == "prompt" else "assistant", "content": text}] for key, text in row.items()}
    for row in TEXTS
]


def trainer_for(data=PAIRS, model=None, callbacks=(), eval_data=None, **options):
    config = DPOConfig(**{"batch_size": 3, "shuffle": False, "max_grad_norm": 0, "beta": 0.3} | options)
    data = {"train_data": data, "eval_data": eval_data}
    return DPOTrainer(model or decoder(), config, tokenizer=tokenizer(), optimizer=sgd, callbacks=callbacks, **data)


@pytest.mark.filterwarnings("ignore")
def test_the_loss_and_the_updates_are_trls(tmp_path):
    import datasets
    import trl

    model = decoder()
    options = {"use_cpu": True, "bf16": False, "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1}
    options |= {"per_device_train_batch_size": 3, "max_steps": 3, "report_to": "none", "save_strategy": "no"}
    theirs = trl.DPOTrainer(
        model,
        ref_model=decoder(),
        args=trl.DPOConfig(output_dir=str(tmp_path), beta=0.02, **options),
        train_dataset=datasets.Dataset.from_list(CHATS),
        processing_class=tokenizer(),
        optimizers=(sgd(model.parameters()), None),
    )
    theirs.train()
    records = []
    ours = trainer_for(CHATS, beta=0.02, epochs=3, micro_batch_size=1, callbacks=[lambda _, r: records.append(r)])
    ours.fit()
    assert records[-1]["margin"] > 0.1
    names = {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins", "chosen_reward": "rewards/chosen"}
    for record, logged in zip(records, theirs.state.log_history[:3], strict=True):
        assert_close([record[name] for name in names], [float(logged[name]) for name in names.values()])
    assert_close(records[-1]["accuracy"], theirs.state.log_history[2]["rewards/accuracies"])
    assert_close(weights(ours.model), weights(model))


@pytest.mark.parametrize("kind", ["qwen2", "lfm2"])  # the packed path, and the padded one
def test_training_and_evaluation_equal_plain_pytorch(kind):
    model, held_out = decoder(kind), preference_rows(4, seed=1)
    trainer = trainer_for(model=decoder(kind), eval_data=held_out, micro_batch_tokens=8)
    record = trainer.fit()
    losses = plain_dpo_train(model, [PAIRS[:3], PAIRS[3:]], beta=0.3)
    margins = plain_dpo(model, decoder(kind), held_out, beta=0.3)
    assert_close(weights(trainer.model), weights(model))
    assert_close([losses[0], record["loss"]], [math.log(2), losses[1]])
    assert_close(record["eval_margin"], margins.mean().item(), 1e-4)
    assert_close(record["eval_loss"], -torch.nn.functional.logsigmoid(margins).mean().item(), 1e-4)
    assert record["eval_accuracy"] == (margins > 0).double().mean().item()


def test_a_prompt_is_computed_once():
    trainer, lengths = trainer_for(PAIRS[:1], micro_batch_size=1), []
    for model in (trainer.model, trainer.reference.model):
        model.model.norm.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    trainer.fit()
    chosen, rejected = PAIRS[0]["chosen_labels"], PAIRS[0]["rejected_labels"]
    assert lengths == [len(chosen) + len(rejected) - chosen.count(-100) - 2] * 2  # a last token predicts nothing


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_is_the_starting_policy_after_a_resume(tmp_path, rank):
    def train(name, signal_at=None, seed=0):
        model = add_lora(decoder(seed=seed), rank, seed=0)
        trainer = trainer_for(model=model, output_dir=str(tmp_path / name), epochs=2)
        assert (trainer.reference is None) == bool(rank)
        return fit(trainer, signal_at)

    train("broken", signal_at=1)
    assert_close(train("broken", seed=1), train("unbroken"), 0)  # nothing is left of the model that was passed in
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "unbroken")
    assert metrics(tmp_path / "broken")[-1]["margin"] > 0.1


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "A?", "chosen": "B"}, {}, "the rejected side is missing"),
        ({"prompt": "A?", "chosen": None, "rejected": "C"}, {}, "the chosen side is missing"),
        (PAIRS[0] | {"margin": 0.5}, {}, "has a `margin`"),
        (PAIRS[0] | {"rejected_labels": None}, {}, "has no `rejected_labels`"),
        (PAIRS[0] | {"chosen_labels": [-100] * len(PAIRS[0]["chosen_labels"])}, {}, "its chosen side has no target"),
        (
            PAIRS[0] | dict.fromkeys(("chosen_input_ids", "chosen_labels"), [5] * 41),
            {"max_length": 40},
            "max_length=40",
        ),
    ],
)
def test_a_bad_row_is_named_before_the_first_step(row, options, message):
    trainer = trainer_for([*TEXTS, row], **options)
    with pytest.raises(UsageError, match=f"Row 3 of train_data: .*{re.escape(message)}"):
        trainer.fit()
    assert trainer.progress.step == 0


@pytest.mark.slow
def test_the_recipe_learns_its_built_in_task(tmp_path):
    main(["dpo", f"--output-dir={tmp_path}"])
    before, first, *_, last = metrics(tmp_path)
    assert_close([before["eval_loss"], first["loss"]], [math.log(2)] * 2)
    assert last["loss"] < 0.4 and last["eval_loss"] < 0.4 and last["eval_accuracy"] > 0.9


def test_a_stream_gives_the_result_of_a_list():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(TEXTS)

    trainers = [trainer_for(data, batch_size=2) for data in (TEXTS, Stream())]
    assert [trainer.fit()["step"] for trainer in trainers] == [2, 2]
    assert_close(*(weights(trainer.model) for trainer in trainers), 0)
