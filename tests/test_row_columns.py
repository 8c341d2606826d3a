"""A column of a tokenised row that changes the loss is honoured or refused."""

import math

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    Regressor,
    assert_close,
    decoder,
    plain_logits,
    plain_logprobs,
    plain_loss,
    plain_train,
    regression_rows,
    sgd,
    token_rows,
    tokenizer,
    weights,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from lean_trainer import CausalLM, Learner, ModelLoss, TrainConfig, Trainer, UsageError
from lean_trainer.objectives.causal_lm.packing import plan_packs
from lean_trainer.rl import DPOConfig, GRPOConfig

DOCUMENTS = [{"input_ids": row["input_ids"]} for row in token_rows(3)]
JOINED = [token for row in DOCUMENTS for token in row["input_ids"]]
LENGTHS = [len(row["input_ids"]) for row in DOCUMENTS]
MARKS = {
    "position_ids": [position for length in LENGTHS for position in range(length)],
    "seq_lengths": LENGTHS,
    "attention_mask": [number + 1 for number, length in enumerate(LENGTHS) for _ in range(length)],
}


def trained(rows, kind="qwen3", loss=None, **options):
    together = options.pop("together", None)
    learner = Learner(decoder(kind), optimizer=sgd, **options)
    learner.forward_backward(rows, loss, together=together)
    learner.step()
    return weights(learner.model)


def plainly_trained(rows, kind="qwen3", loss=plain_loss):
    model = decoder(kind)
    plain_train(model, [rows], sgd, loss=loss)
    return weights(model)


@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])
@pytest.mark.parametrize("column", MARKS)
def test_the_documents_of_a_row_are_kept_apart(column, kind):
    rows, model = [{"input_ids": JOINED, column: MARKS[column]}, DOCUMENTS[1]], decoder(kind)
    assert_close(trained(rows, kind, micro_batch_tokens=8), plainly_trained([*DOCUMENTS, DOCUMENTS[1]], kind))
    learner = Learner(decoder(kind))
    assert_close(learner.logprobs(rows)[0], torch.cat([plain_logprobs(model, row) for row in DOCUMENTS]))
    assert_close(learner.predict(rows, output="logits")[0], torch.cat([plain_logits(model, row) for row in DOCUMENTS]))


COLLATORS = {
    "none": lambda: None,
    "padding": lambda: transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
    "flattening": transformers.DataCollatorWithFlattening,
}


@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_takes_targets_away(column, collator):
    rows = token_rows(4)
    masked = [{"input_ids": row["input_ids"], column: [int(x != -100) for x in row["labels"]]} for row in rows]
    assert_close(trained(masked, objective=CausalLM(COLLATORS[collator]())), plainly_trained(rows))


def test_a_loss_function_may_have_a_mask_of_its_own():
    rows = [{"input_ids": [2, 3, 4, 5], "loss_mask": [0.5, 0.5, 0.5]}]
    halved = plainly_trained(rows, loss=lambda model, rows: plain_loss(model, rows) / 2)
    assert_close(trained(rows, loss=lambda logprobs, tokens: -logprobs * tokens["loss_mask"]), halved)


@pytest.mark.parametrize(
    ("objective", "columns"),
    [
        (CausalLM, {"pixel_values": torch.zeros(3, 2, 2)}),
        (CausalLM, {"images": ["cat.png"]}),
        (CausalLM, {"shift_labels": [3, 4, -100]}),
        (CausalLM, {"sample_weight": 0.5}),
        (CausalLM, {"loss_mask": [0, 0.5, 1]}),
        (CausalLM, {"completion_mask": [1]}),
        (CausalLM, {"position_ids": [5, 6, 7]}),
        (CausalLM, {"seq_lengths": [1, 1]}),
        (CausalLM, {"attention_mask": [1, 1]}),
        (ModelLoss, {"completion_mask": [0, 1, 1]}),
        (ModelLoss, {"position_ids": [0, 1, 0]}),
    ],
)
def test_what_cant_be_honoured_is_refused(objective, columns):
    rows = [{"input_ids": [2, 3, 4], "labels": [2, 3, 4]} | extra for extra in ({}, columns)]
    with pytest.raises(UsageError, match=f"Row 1 of train_data: .*{next(iter(columns))}"):
        Trainer(decoder(), TrainConfig(), train_data=rows, objective=objective()).fit()


def test_rope_scaling_extends_the_positions():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
    options, row = {"max_position_embeddings": 16, "rope_parameters": rope}, {"input_ids": list(range(2, 42))}
    learner = Learner(decoder(**options))
    assert_close(learner.logprobs([row])[0], plain_logprobs(decoder(**options), row))
    with pytest.raises(UsageError, match="65 tokens are more than the model's 64 positions"):
        learner.logprobs([{"input_ids": list(range(65))}])


def test_raw_rows_are_bounded_and_counted():
    texts, sizes, model = [{"text": "x" * length} for length in range(8, 16)], [], decoder()

    def collate(rows):
        batch = tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask} | {
            "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        }

    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    learner = Learner(model, optimizer=sgd, objective=ModelLoss(collate), micro_batch_tokens=32)
    assert learner.forward_backward(texts)["tokens"] == sum(range(8, 16))
    learner.step()
    assert len(sizes) > 1 and max(sizes) <= 32
    assert_close(weights(model), plainly_trained([dict(tokenizer()(row["text"])) for row in texts]))


@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])
@pytest.mark.parametrize("key", [int, str, torch.tensor])
def test_rows_that_a_loss_couples_stay_together(kind, key):
    rows = [row | {"team": key(index % 2), "side": index % 2} for index, row in enumerate(token_rows(5))]

    def loss(logprobs, tokens):  # each target's distance from its team's mean
        sums = logprobs.new_zeros(2).index_add(0, tokens["side"], logprobs)
        return (logprobs - (sums / tokens["side"].bincount(minlength=2).clamp(min=1))[tokens["side"]]).square()

    def plain(model, rows):
        teams = [torch.cat([plain_logprobs(model, row) for row in rows[side::2]]) for side in (0, 1)]
        return torch.cat([team - team.mean() for team in teams]).square().mean()

    assert_close(trained(rows, kind, loss, together="team", micro_batch_size=1), plainly_trained(rows, kind, plain))


def test_together_needs_its_column():
    with pytest.raises(UsageError, match=r"Row 0 .* together='pair' needs"):
        trained(token_rows(2), together="pair")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=3), max_size=8),
    st.integers(1, 30),
    st.none() | st.integers(1, 4),
    st.booleans(),
)
def test_packs_hold_whole_groups_within_the_limits(nested, max_tokens, max_rows, share):
    rows, numbers = [np.array(row) for group in nested for row in group], iter(range(99))
    groups = [[next(numbers) for _ in group] for group in nested]
    packs = plan_packs(rows, share=share, max_tokens=max_tokens, max_rows=max_rows, groups=groups)
    assert sorted(index for pack in packs for index in pack) == list(range(len(rows)))
    for pack in packs:
        inside = [group for group in groups if group[0] in pack]
        assert all(pack[pack.index(group[0]) :][: len(group)] == group for group in inside)
        if len(inside) > 1:
            assert len(pack) <= (max_rows or len(rows))
            assert share or sum(len(rows[index]) for index in pack) <= max_tokens


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        (TrainConfig, "betas", (1, 1)),
        (TrainConfig, "keep_best", "min:"),
        (TrainConfig, "batch_size", 2.5),
        (TrainConfig, "lr", math.nan),
        (GRPOConfig, "importance_cap", -1),
        (GRPOConfig, "temperature", math.inf),
        (GRPOConfig, "reward_weights", (math.nan,)),
        (GRPOConfig, "reward_weights", (0, 0)),
        (GRPOConfig, "reward_timeout", 0),
        (GRPOConfig, "max_new_tokens", 0),
        (DPOConfig, "beta", 0),
    ],
)
def test_a_setting_that_cant_work_is_named(config, name, value):
    with pytest.raises(UsageError, match=name):
        config(**{name: value})


def test_a_learners_value_that_cant_work_is_named():
    for name, value in {"micro_batch_size": 0, "micro_batch_tokens": -1, "max_grad_norm": math.nan}.items():
        with pytest.raises(UsageError, match=name):
            Learner(Regressor(), **{name: value})
    with pytest.raises(UsageError, match="lr must be"):
        Learner(Regressor(), optimizer=sgd).step(lr=math.nan)
    with pytest.raises(UsageError, match="Adafactor has lr=None"):
        optimizer = transformers.optimization.Adafactor
        Trainer(Regressor(), TrainConfig(), train_data=regression_rows(2), optimizer=optimizer)
