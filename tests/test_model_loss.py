"""Encoders, encoder-decoders and plain modules: one plain process's loss, weights and unpadded predictions."""

import random

import pytest
import torch
import transformers
from helpers import (
    VOCABULARY,
    Regressor,
    assert_close,
    batches_of,
    plain_train,
    randomize,
    regression_rows,
    sgd,
    weights,
)
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer import ModelLoss, TrainConfig, Trainer, UsageError
from lean_trainer.runtime.seeding import seeded_torch

BERT = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
BERT |= {"num_attention_heads": 2, "max_position_embeddings": 32}
BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
KINDS = ("classifier", "tagger", "t5", "bert2bert", "plain")
pytestmark = pytest.mark.filterwarnings("ignore:Version v4.12.0")


def build(kind):
    with seeded_torch(0):
        if kind == "plain":
            return Regressor()
        if kind == "t5":
            shape = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
            config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **shape)
            return randomize(transformers.T5ForConditionalGeneration(config))
        if kind == "bert2bert":
            halves = transformers.BertConfig(**BERT), transformers.BertConfig(**BERT)
            config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
                *halves, pad_token_id=0, decoder_start_token_id=1
            )
            return randomize(transformers.EncoderDecoderModel(config))
        head = "BertForSequenceClassification" if kind == "classifier" else "BertForTokenClassification"
        return randomize(getattr(transformers, head)(transformers.BertConfig(num_labels=3, **BERT)))


def rows_for(kind, count):
    if kind == "plain":
        return regression_rows(count)
    draw = random.Random(0)

    def tokens():
        return [draw.randrange(2, VOCABULARY) for _ in range(draw.randint(3, 12))]

    def labels(ids):
        if kind == "tagger":
            return [1, *(draw.choice([-100, 0, 1, 2]) for _ in ids[1:])]
        return draw.randrange(3) if kind == "classifier" else tokens()

    return [{"input_ids": (ids := tokens()), "labels": labels(ids)} for _ in range(count)]


def alone(model, row):
    return model(**{key: torch.as_tensor(value)[None] for key, value in row.items()})


def true_mean(model, rows):
    counts = [int((torch.as_tensor(row.get("labels", 0)) != -100).sum()) for row in rows]
    return sum(alone(model, row)["loss"] * count for row, count in zip(rows, counts, strict=True)) / sum(counts)


def train_and_predict(layout):
    results = {}
    for kind in KINDS:
        rows = rows_for(kind, 7)  # the last batch has one row, so a rank or a replica gets none
        config = TrainConfig(batch_size=6, micro_batch_size=2, shuffle=False, max_grad_norm=0.5)
        trainer = Trainer(build(kind), config, train_data=rows, optimizer=sgd, strategy=LAYOUTS[layout][1]())
        trainer.fit()
        results[kind] = {
            "weights": {name: trainer.strategy.weight(name).clone() for name, _ in build(kind).named_parameters()},
            "loss": trainer.evaluate(rows)["loss"],
            "logits": trainer.predict(rows, output="logits"),
            "default": trainer.predict(rows),
        }
    return results


@pytest.fixture(scope="module")
def expected():
    results = {}
    for kind in KINDS:
        model, rows = build(kind), rows_for(kind, 7)
        plain_train(model, batches_of(rows, 6), sgd, 0.5, loss=true_mean)
        with torch.no_grad():
            logits = [alone(model, row)["logits"][0] for row in rows]
            default = [entry.argmax(-1) if entry.ndim == 2 else entry for entry in logits]
            loss = true_mean(model, rows).item()
        results[kind] = {"weights": weights(model), "loss": loss, "logits": logits, "default": default}
    return results


@pytest.mark.parametrize(
    "layout", ["single", "dp2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp2", "fsdp2"))]
)
def test_training_evaluation_and_predictions_are_those_of_one_plain_process(layout, expected):
    ranks = LAYOUTS[layout][0]
    for results in run_ranks(ranks, train_and_predict, layout) if ranks > 1 else [train_and_predict(layout)]:
        assert_close(results, expected)


def test_metrics_get_each_row_with_its_prediction(expected):
    def accuracy(predictions, rows):
        return {"accuracy": sum(p.argmax() == row["labels"] for p, row in zip(predictions, rows, strict=True)) / 7}

    model, rows = build("classifier"), rows_for("classifier", 7)
    right = sum(alone(model, row).logits.argmax().item() == row["labels"] for row in rows)
    result = Trainer(model, TrainConfig(batch_size=3), metrics=accuracy).evaluate(rows)
    assert result["accuracy"] == pytest.approx(right / 7)


def test_two_pairs_of_four_targets_weigh_eight():
    rows = [{"input_ids": [5] * length, "labels": [6, 7, 8, 1]} for length in (3, 9)]
    assert Trainer(build("t5"), TrainConfig()).learner.evaluate(rows)["weight"] == 8


class Tagger(torch.nn.Linear):
    def forward(self, x, labels):
        return torch.nn.functional.cross_entropy(super().forward(x).flatten(0, 1), labels.flatten())


def test_an_ambiguous_denominator_is_asked_for():
    rows = [{"x": torch.randn(2, 4), "labels": labels} for labels in ([0, 1], [2, -100], [1, 1])]
    model, config = Tagger(4, 3), TrainConfig(micro_batch_size=1)
    with pytest.raises(UsageError, match="weight=lambda batch"):
        Trainer(model, config).evaluate(rows)
    objective = ModelLoss(weight=lambda batch: (batch["labels"] != -100).sum())
    assert_close(Trainer(model, config, objective=objective).evaluate(rows)["loss"], true_loss(model, rows))


def true_loss(model, rows):
    return model(torch.stack([row["x"] for row in rows]), torch.tensor([row["labels"] for row in rows])).item()


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize(
    ("kind", "bad", "message"),
    [
        ("classifier", {"input_ids": [5, 500]}, "token id 500"),
        ("classifier", {"input_ids": [5] * 33}, "33 tokens .* 32 positions"),
        ("t5", {"labels": [5, -100, 500]}, "token id 500"),
        ("bert2bert", {"input_ids": [5, -3]}, "token id -3"),
        ("bert2bert", {"labels": [5] * 33}, "33 tokens .* 32 positions"),
    ],
)
def test_a_bad_row_is_named(kind, bad, message, container):
    rows = rows_for(kind, 5)
    rows[3] |= bad
    with pytest.raises(UsageError, match=f"Row 3 of train_data: .*{message}"):
        Trainer(build(kind), TrainConfig(batch_size=2), train_data=container(rows)).fit()
