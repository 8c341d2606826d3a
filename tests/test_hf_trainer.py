"""From the same weights and rows, this Trainer and transformers' give the same losses and weights."""

import pytest
import torch
import transformers
from helpers import SHAPE, VOCABULARY, Regressor, assert_close, decoder, regression_rows, token_rows, tokenizer, weights
from test_model_loss import build, rows_for

from lean_trainer import TrainConfig, Trainer
from lean_trainer.runtime.seeding import seeded_torch


def job(kind):
    if kind == "decoder":
        rows = [{"input_ids": row["input_ids"]} for row in token_rows(22)]
        return decoder("qwen2"), rows, transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    model, rows = build(kind), rows_for(kind, 22)
    if kind == "t5":
        return model, rows, transformers.DataCollatorForSeq2Seq(tokenizer(), model=model)
    rows = [{"input_ids": row["input_ids"], "label": row["labels"], "text": "not for the model"} for row in rows]
    return model, rows, transformers.DataCollatorWithPadding(tokenizer())


@pytest.mark.parametrize(("kind", "schedule"), [("decoder", "cosine"), ("t5", "linear"), ("classifier", "linear")])
def test_losses_and_weights_equal_hf_trainers(kind, schedule, tmp_path):
    # With Adam's usual eps, a gradient that is only rounding, such as that of BERT's key bias, moves its weight.
    theirs, rows, collate = job(kind)
    start = weights(theirs)
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=8,
        num_train_epochs=2,
        learning_rate=1e-2,
        lr_scheduler_type=schedule,
        warmup_steps=2,
        weight_decay=0.1,
        adam_epsilon=1e-4,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    reference = transformers.Trainer(theirs, arguments, train_dataset=rows, data_collator=collate)
    reference.train()

    ours, rows, collate = job(kind)
    options = {"lr": 1e-2, "schedule": schedule, "warmup": 2, "weight_decay": 0.1, "eps": 1e-4}
    config, records = TrainConfig(batch_size=8, micro_batch_size=3, epochs=2, shuffle=False, **options), []
    Trainer(ours, config, train_data=rows, collate=collate, callbacks=[lambda _, line: records.append(line)]).fit()

    logged = [[line["loss"], line["grad_norm"], line["learning_rate"]] for line in reference.state.log_history[:-1]]
    assert len(logged) == 6
    assert_close([[line["loss"], line["grad_norm"], line["lr"]] for line in records], logged)
    assert_close(weights(ours), weights(theirs))
    assert max((weights(ours)[name] - start[name]).abs().max() for name in start) > 0.01


def rates(config, **options):
    seen = []

    def note(trainer, record):
        seen.append([group["lr"] for group in trainer.learner.optimizer.param_groups])

    Trainer(Regressor(), config, train_data=regression_rows(4), callbacks=[note], **options).fit()
    return seen


@pytest.mark.parametrize(("warmup", "warmup_steps"), [(0, 0), (3, 3), (0.25, 3)])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_equal_transformers(schedule, warmup, warmup_steps):
    optimizer = torch.optim.SGD(Regressor().parameters(), lr=0.1)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    (factor,) = transformers.get_scheduler(name, optimizer, warmup_steps, 10).lr_lambdas
    actual = rates(TrainConfig(lr=0.1, schedule=schedule, warmup=warmup, max_steps=10))
    assert [rate for (rate,) in actual] == pytest.approx([0.1 * factor(step) for step in range(10)], abs=1e-12)


def test_your_own_optimizer_is_used_and_its_groups_keep_their_ratio():
    built = []

    def optimizer(parameters):
        groups = [{"params": parameters[:2], "lr": 0.2}, {"params": parameters[2:]}]
        built.append(torch.optim.RMSprop(groups, lr=0.02))
        return built[0]

    actual = rates(TrainConfig(schedule="linear", max_steps=2), optimizer=optimizer)
    assert_close(actual, [[0.2, 0.02], [0.1, 0.01]], 1e-12)
    assert [state["step"] for state in built[0].state.values()] == [2] * 4


@pytest.mark.parametrize("kind", ["qwen2", "cohere"])
def test_norms_and_biases_get_no_weight_decay(kind):
    def after(weight_decay):
        config = transformers.CohereConfig(vocab_size=VOCABULARY, use_qk_norm=True, eos_token_id=1, **SHAPE)
        with seeded_torch(0):  # Cohere's query and key norms have two dimensions
            model = decoder(kind) if kind == "qwen2" else transformers.CohereForCausalLM(config)
        Trainer(model, TrainConfig(lr=0.1, weight_decay=weight_decay), train_data=token_rows(4)).fit()
        return weights(model)

    plain, decayed = after(0), after(0.5)
    untouched = {name for name in plain if torch.equal(plain[name], decayed[name])}
    assert untouched == {name for name in plain if "norm" in name or "bias" in name}
