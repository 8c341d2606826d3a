"""With default settings, files are read as they are, held-out rows are really held out, and the cache is private."""

import gzip
import json
import os
import stat
from pathlib import Path

import datasets
import pytest
from command import run
from helpers import tokenizer

from lean_trainer import Trainer, UsageError, builtin
from lean_trainer.data import read_rows, text_blocks

CODE = "import math\n\n\ndef area(r):\n    if r < 0:\n        raise ValueError(r)\n\n    return math.pi * r**2\n"
PRETRAIN = pytest.param("pretrain_gpt2 --max-length 4", marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("data").mkdir()


@pytest.fixture
def splits(monkeypatch):
    """Runs a recipe for one step, and gives the texts of the training and the held-out rows that its trainer got."""
    given, init = {}, Trainer.__init__

    def recording_init(self, *arguments, **options):
        given.update(options)
        init(self, *arguments, **options)

    def splits(command):
        run(f"{command} --max-steps 1 --batch-size 2 --output-dir out".split())
        column, decode = (
            "chosen_input_ids" if command.startswith("dpo") else "input_ids",
            builtin.byte_tokenizer().decode,
        )
        return [[decode(row[column]) for row in given[name]] for name in ("train_data", "eval_data")]

    monkeypatch.setattr(Trainer, "__init__", recording_init)
    return splits


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def pairs(numbers):
    return [{"prompt": f"q{n}", "completion": f"a{n}"} for n in numbers]


def questions(texts):
    return {text.partition("<eos>")[0] for text in texts}


def documents(blocks):
    return set("".join(blocks).split("<eos>")[:-1])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_text_file_is_trained_on_as_it_is(streaming):
    Path("code.txt").write_text(text := CODE * 100)
    blocks = text_blocks(read_rows("code.txt", streaming=streaming), tokenizer(), length=len(text) + 1)
    assert tokenizer().decode(next(iter(blocks))["input_ids"]) == text + "<eos>"


@pytest.mark.slow
def test_sft_learns_a_text_file_with_its_line_breaks(splits):
    Path("code.txt").write_text(text := "".join(CODE.replace("area", f"area{n}") for n in range(40)))
    write("test.jsonl", pairs([0]))
    train, _ = splits("sft --data code.txt --eval-data test.jsonl")
    assert "".join(train) == text + "<eos>"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["train.csv", "train.csv.gz", "train.jsonl", "train.jsonl.gz"])
def test_a_dataset_folder_gives_what_its_file_alone_gives(name, streaming):
    rows = [{"question": "NA", "answer": "02134", "day": "2024-01-02"}]
    text = json.dumps(rows[0]) if "jsonl" in name else "question,answer,day\nNA,02134,2024-01-02\n"
    Path("data", name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    assert list(read_rows("data", streaming=streaming)) == rows


def test_all_of_eval_data_is_evaluated(splits):
    write("train.jsonl", pairs(range(10)))
    write("test.jsonl", pairs(range(100, 200)))
    assert len(splits("sft --data train.jsonl --eval-data test.jsonl")[1]) == 100


@pytest.mark.slow
def test_eval_rows_are_spread_over_eval_data(splits):
    write("train.jsonl", pairs(range(10)))
    write("test.jsonl", pairs(range(100, 200)))
    _, held_out = splits("sft --data train.jsonl --eval-data test.jsonl --eval-rows 10")
    assert [text[: len("user: q10")] for text in held_out] == [f"user: q{n}" for n in range(10, 20)]


@pytest.mark.parametrize("recipe", ["sft", PRETRAIN])
def test_held_out_rows_are_spread_over_a_sorted_file(splits, recipe):
    write("a.jsonl", [{"text": f"{topic} {n:02d}"} for topic in "ABCDEFGHIJ" for n in range(20)])
    for texts in splits(f"{recipe} --data a.jsonl"):
        assert {text[0] for text in documents(texts)} == set("ABCDEFGHIJ")


@pytest.mark.parametrize("recipe", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_a_question_that_comes_twice_is_held_out_with_both_answers(splits, recipe):
    replies = [{"completion": a} if recipe == "sft" else {"chosen": a, "rejected": "no"} for a in ("one", "two")]
    write("a.jsonl", [{"prompt": f"q{n}"} | reply for reply in replies for n in range(50)])
    train, held_out = splits(f"{recipe} --data a.jsonl")
    assert not questions(train) & questions(held_out)
    assert (len(train), len(held_out)) == (90, 10)


def test_an_agents_rows_that_ask_the_same_question_are_held_out_together():
    from lean_trainer.data import load_splits

    write("a.jsonl", [{"id": number, "Question": f"q{number % 50}"} for number in range(100)])
    train, held_out = load_splits("a.jsonl", prepare=lambda rows: rows)
    assert len(held_out) == 10 and not set(train["Question"]) & set(held_out["Question"])


@pytest.mark.parametrize("recipe", ["sft", PRETRAIN])
def test_eval_data_that_a_glob_matches_too_is_not_trained_on(splits, recipe):
    write("data/train.jsonl", [{"text": f"{n:03d}"} for n in range(30)])
    write("data/test.jsonl", [{"text": f"{n:03d}"} for n in range(29, 40)])
    train, held_out = map(documents, splits(f"{recipe} --data data/*.jsonl --eval-data data/test.jsonl"))
    assert (train, held_out) == ({f"{n:03d}" for n in range(29)}, {f"{n:03d}" for n in range(29, 40)})


@pytest.mark.slow
def test_the_same_data_under_both_flags_is_trained_on_and_evaluated(splits):
    write("a.jsonl", pairs(range(70)))
    train, held_out = splits("sft --data a.jsonl --eval-data ./a.jsonl")
    assert train == held_out
    assert len(train) == 70


@pytest.mark.slow
def test_the_built_in_pretraining_task_trains_on_no_held_out_sentence(splits):
    train, held_out = map(documents, splits("pretrain_gpt2"))
    assert len(held_out) > 50
    assert not train & held_out


@pytest.mark.slow
def test_a_rerun_notices_that_most_of_a_streamed_corpus_has_changed():
    command = "pretrain_gpt2 --data a.jsonl --eval-rows 0 --max-length 4 --batch-size 2 --max-steps 1 --output-dir out"
    write("a.jsonl", [{"text": f"old {n}"} for n in range(1000)])
    run(command.split())
    write("a.jsonl", [{"text": f"{'old' if n < 100 else 'new'} {n}"} for n in range(1000)])
    with pytest.raises(UsageError, match=r"(?s)train_corpus.*--accept-changes"):
        run(command.split())
    run([*command.split(), "--accept-changes"])


@pytest.mark.parametrize("source", ["data/train.jsonl", "data", "tables"])
def test_only_its_owner_can_read_the_cached_copy_of_a_file(source):
    write("data/train.jsonl", [{"text": "a secret"}])
    datasets.Dataset.from_list([{"text": "a secret"}]).to_parquet("tables/train.parquet")
    Path("cache/lean_trainer").mkdir(parents=True)  # as an earlier release left it
    previous = os.umask(0o022)
    try:
        read_rows(source)
    finally:
        os.umask(previous)
    copies = [path for path in Path("cache").rglob("*") if path.is_file() and b"a secret" in path.read_bytes()]
    assert copies
    for copy in copies:
        assert any(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [copy, *copy.parents[:-1]])
