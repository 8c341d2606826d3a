import re

import datasets
import pytest
from helpers import decoder
from test_data_tokens import PLAIN, TOOLS, assistant, make_tokenizer, user

from lean_trainer import UsageError
from lean_trainer.data import show_row, tokenize_preferences

SYSTEM = {"role": "system", "content": "S"}
CONTEXT = [SYSTEM, user("a"), assistant("b"), user("Q")]


def sides(row, tokenizer):
    """Each side as text, with its targets marked."""
    [columns] = tokenize_preferences([row], tokenizer).rows
    return re.fullmatch("Chosen:\n(.*)\nRejected:\n(.*)", show_row(columns, tokenizer), re.DOTALL).groups()


def sharegpt(speaker, text):
    return {"from": speaker, "value": text}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CONTEXT, "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"prompt": CONTEXT, "chosen": "yes", "rejected": "no"},
        {"chosen": [*CONTEXT, assistant("yes")], "rejected": [*CONTEXT, assistant("no")]},
        {"prompt": CONTEXT, "chosen": [*CONTEXT, assistant("yes")], "rejected": [*CONTEXT, assistant("no")]},
        {"prompt": "Q", "chosen": [*CONTEXT, assistant("yes")], "rejected": [*CONTEXT, assistant("no")]}
        | {"messages": [*CONTEXT, assistant("yes")]},
        {"system": "S", "history": [["a", "b"]], "instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"},
        {"system": "S", "conversations": [sharegpt("human", "a"), sharegpt("gpt", "b"), sharegpt("human", "Q")]}
        | {"chosen": sharegpt("gpt", "yes"), "rejected": sharegpt("gpt", "no")},
    ],
)
def test_every_shape_gives_the_same_pair(row):
    tokenizer = make_tokenizer()
    prompt = tokenizer.apply_chat_template(CONTEXT, add_generation_prompt=True, tokenize=False)
    assert sides(row, tokenizer) == (f"{prompt}⟦yes<end>⟧\n", f"{prompt}⟦no<end>⟧\n")


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("\n\nHuman: a\n\nAssistant: b\n\nHuman: Q\n\nAssistant:", " It is so", " It is not"),
        ("The sky is", " blue", " black"),
        ("天空是", "蓝", "绿"),
    ],
)
def test_transcripts_are_split_after_their_common_prompt(prompt, chosen, rejected):
    row = {"chosen": prompt + chosen, "rejected": prompt + rejected}
    expected = (f"{prompt}⟦{chosen}</s>⟧", f"{prompt}⟦{rejected}</s>⟧")
    assert sides(row, make_tokenizer()) == sides(row | {"prompt": prompt}, make_tokenizer()) == expected


def test_a_side_may_call_a_tool():
    call = assistant("", tool_calls=[{"function": {"name": "add", "arguments": {"x": 1}}}])
    turns = [call, {"role": "tool", "content": "result"}, assistant("2")]
    row = {"prompt": "Q", "chosen": turns, "rejected": "3", "tools": [{"name": "add"}]}
    chosen, rejected = sides(row, make_tokenizer(TOOLS))
    assert re.findall("⟦(.*?)⟧", chosen) == ['{"name": "add", "arguments": {"x": 1}}<end>', "2<end>"]
    assert chosen.partition("⟦")[0] == rejected.partition("⟦")[0]
    assert '"name": "add"' in rejected


def test_rows_that_cannot_be_used_are_named():
    rows = [
        {"prompt": "Q", "chosen": "a", "rejected": "b" * 20},
        {"prompt": "Q", "chosen": "a"},
        {"prompt": "Q", "chosen": None, "rejected": "b"},
        {"prompt": "Q", "chosen": "a", "rejected": "a"},
        {"prompt": "Q", "chosen": "a" * 20 + "b", "rejected": "a" * 20 + "c"},
        {"chosen": [user("Q"), assistant("a")], "rejected": [user("R"), assistant("b")]},
    ]
    result = tokenize_preferences(rows, make_tokenizer(None), max_length=10)
    assert str(result.summary).splitlines() == [
        "1 rows, 14 tokens, 10 targets; 1 rows cut, 5 left out",
        "  1 (first: row 1): the rejected side is missing",
        "  1 (first: row 2): the chosen side is missing",
        "  1 (first: row 3): the chosen and rejected sides are the same",
        "  1 (first: row 4): the two sides are the same within the first 10 tokens (--max-length)",
        "  1 (first: row 5): the two sides differ before the assistant's reply, so they answer different prompts",
    ]
    assert result.summary.unusable == 4
    with pytest.raises(UsageError, match="chosen=THEIRS"):
        tokenize_preferences([{"good": "a", "bad": "b"}], make_tokenizer(), max_length=10)


@pytest.mark.parametrize(
    ("template", "row"),
    [
        (PLAIN, {"prompt": CONTEXT, "chosen": [assistant("yes")], "rejected": [assistant("no")]}),
        (PLAIN, {"chosen": [*CONTEXT, assistant("yes")], "rejected": [*CONTEXT, assistant("no")]}),
        (None, {"prompt": "The sky is", "chosen": " blue", "rejected": " green"}),
        (None, {"chosen": "The sky is blue", "rejected": "The sky is green"}),
    ],
)
def test_ids_equal_trls(template, row, tmp_path):
    trl = pytest.importorskip("trl")
    tokenizer, rows = make_tokenizer(template), datasets.Dataset.from_list([row])
    config = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[])
    model, reference = decoder(vocab_size=260), decoder(vocab_size=260)
    [theirs] = trl.DPOTrainer(model, reference, config, train_dataset=rows, processing_class=tokenizer).train_dataset
    [ours] = tokenize_preferences(rows, tokenizer, max_length=999).rows
    for side in ("chosen", "rejected"):
        prompt, reply = theirs["prompt_ids"], theirs[f"{side}_ids"]
        assert ours[f"{side}_input_ids"] == prompt + reply
        # TRL also scores the line break after the end of the turn, which a model never samples.
        targets = [*reply[:-1], -100] if template else reply
        assert ours[f"{side}_labels"] == [-100] * len(prompt) + targets
