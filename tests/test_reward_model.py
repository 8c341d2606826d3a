"""A classifier as a reward, against the same model called on one text at a time."""

import pytest
import torch
import transformers

from lean_trainer import SingleDevice, UsageError, builtin
from lean_trainer.rl import RewardModel

LABELS = {"id2label": dict(enumerate(["bad", "fair", "good"])), "vocab_size": 258, "initializer_range": 0.5}
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2} | LABELS
CONFIGS = {
    "encoder": lambda: transformers.BertConfig(**SHAPE),
    "independent labels": lambda: transformers.BertConfig(**SHAPE, problem_type="multi_label_classification"),
    "decoder": lambda: transformers.LlamaConfig(**SHAPE, pad_token_id=0),
    "no padding token": lambda: transformers.LlamaConfig(**SHAPE),
    "no attention mask": lambda: transformers.FNetConfig(**SHAPE),
}
REPLIES = [" was dull.", " was fine.", " was great!", " was a real joy.", " was dull.", " is so bad!!", ""]


def save_classifier(folder, kind):
    tokenizer = builtin.byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(CONFIGS[kind]())
    model.save_pretrained(folder)
    return model.eval(), tokenizer


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_labels_probability_is_the_same_in_a_batch_and_alone(kind, tmp_path):
    model, tokenizer = save_classifier(tmp_path, kind)
    logits = torch.cat([model(torch.tensor([tokenizer.encode("The film" + reply)])).logits for reply in REPLIES])
    expected = logits.sigmoid() if kind == "independent labels" else logits.softmax(-1)
    reward, passes = RewardModel(tmp_path, strategy=SingleDevice(), label="good"), []
    reward.model.register_forward_hook(lambda *_: passes.append(1))
    scores = reward(["The film"] * len(REPLIES), REPLIES)
    assert scores == pytest.approx(expected[:, 2].tolist(), abs=1e-5)
    assert scores[0] == scores[4]
    assert len(passes) == (5 if kind.startswith("no ") else 3)


@pytest.mark.parametrize("label", [None, "GOOD"])
def test_a_missing_or_unknown_label_is_refused_with_the_labels(label, tmp_path):
    save_classifier(tmp_path, "encoder")
    with pytest.raises(UsageError, match=r"--reward-label .*: bad, fair, good\."):
        RewardModel(tmp_path, strategy=SingleDevice(), label=label)


@pytest.mark.download
def test_the_usual_sentiment_model_agrees_with_its_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    scores = RewardModel(name, strategy=SingleDevice(), label="POSITIVE")(["The film"] * len(REPLIES), REPLIES)
    found = transformers.pipeline("text-classification", name, device="cpu")(["The film" + each for each in REPLIES])
    expected = [each["score"] if each["label"] == "POSITIVE" else 1 - each["score"] for each in found]
    assert scores == pytest.approx(expected, abs=1e-5)
    assert scores[0] < 0.01 and scores[2] > 0.99
