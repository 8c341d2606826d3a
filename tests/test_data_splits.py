"""`load_splits`: mixing sources, holding rows out, and naming each row's file."""

import json
from collections import Counter
from pathlib import Path

import datasets
import pytest
from helpers import tokenizer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lean_trainer import UsageError
from lean_trainer.data import load_splits, read_rows, text_blocks, tokenize_rows
from lean_trainer.data.dataset import row_name
from lean_trainer.data.loader import Cursor, Loader, read_batch

quick = settings(
    max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def texts(name, count):
    return write(name, [{"text": f"Row {n} of {name}"} for n in range(count)])


def loader(data):
    return Loader(data, batch_size=50, seed=0, shuffle=False)


def served(data):
    return [row for batch in loader(data).batches(Cursor(), 1) for row in batch.rows] if data else []


def splits(data, prepare=lambda rows: rows, **options):
    return [served(rows) for rows in load_splits(data, prepare=prepare, **options)]


def tokenized(rows):
    return tokenize_rows(rows, tokenizer(), max_length=200)


@quick
@given(st.lists(st.tuples(st.integers(1, 25), st.sampled_from([0.3, 1, 2.5])), min_size=1, max_size=3), st.booleans())
def test_a_mix_keeps_the_shares_and_leaves_no_row_out(sources, streaming):
    sizes, weights = zip(*sources, strict=True)
    files = [texts(f"{file}.jsonl", size) for file, size in enumerate(sizes)]
    names = [[f"Row {n} of {file}" for n in range(size)] for file, size in zip(files, sizes, strict=True)]
    every_row = {name: 1 for own in names for name in own}
    assert Counter(row["text"] for row in splits(files, eval_rows=0, streaming=streaming)[0]) == every_row

    rows = splits(files, weights=weights, eval_rows=0, streaming=streaming)[0]
    seen = Counter(row["text"] for row in rows)
    assert seen.keys() == every_row.keys()
    repeats = [[seen[name] for name in own] for own in names]
    assert min(map(max, repeats)) == 1  # the epoch is no longer than it has to be
    for counts, weight in zip(repeats, weights, strict=True):
        assert max(counts) - min(counts) <= 1
        assert abs(sum(counts) - len(rows) * weight / sum(weights)) <= 1.5
    assert rows == [{"text": row_name(row, 0, "")} for row in rows]


def test_weights_that_would_repeat_a_source_without_end_are_refused():
    with pytest.raises(UsageError, match="more than 1,000 times"):
        splits([texts("a.jsonl", 5), texts("b.jsonl", 5)], weights=[1e300, 1e-300])


@pytest.mark.parametrize("streaming", [False, True])
def test_held_out_rows_come_evenly_from_the_sources_and_keep_their_names(streaming):
    files = [texts("a.jsonl", 100), texts("b.jsonl", 20), texts("c.jsonl", 5)]
    train, held_out = splits(files, weights=[1, 1, 1], eval_rows=12, streaming=streaming)
    assert Counter(row["text"].split()[-1] for row in held_out) == {"a.jsonl": 4, "b.jsonl": 2}
    assert len({row["text"] for row in train}) == 125 - 6
    assert len({row["text"] for row in train + held_out}) == 125
    assert all(row_name(row, 0, "") == row["text"] for row in train + held_out)


def test_a_row_keeps_its_name_when_others_are_left_out_or_filtered():
    write("a.jsonl", [{"text": f"{n}", "weight": n % 2} for n in range(6)])
    train, _ = load_splits("a.jsonl", prepare=tokenized)
    rest = train.filter(lambda _, number: number > 0, with_indices=True, keep_in_memory=True)
    assert [row_name(row, 0, "") for row in served(rest)] == ["Row 3 of a.jsonl", "Row 5 of a.jsonl"]


def test_origins_are_no_part_of_the_fingerprint():
    train, _ = load_splits(texts("a.jsonl", 30), prepare=tokenized, eval_data=texts("b.jsonl", 3))
    assert loader(train).fingerprint() == loader(tokenized(read_rows("a.jsonl")).rows).fingerprint()


def test_rows_that_prepare_selects_keep_their_values_and_their_fingerprint():
    rows = [{"prompt": f"q{n}", "extra": {"x": 0.3, "y": None, "z": "42"}} for n in range(4)]

    def select(rows):
        return rows.select([0, 3], keep_in_memory=True)

    train, _ = load_splits(write("a.jsonl", rows), prepare=select)
    assert served(train) == [rows[0], rows[3]]
    assert loader(train).fingerprint() == loader(select(read_rows("a.jsonl"))).fingerprint()


def test_rows_that_share_an_instruction_are_compared_whole():
    poems = [{"prompt": "Write a poem.", "completion": f"Poem {n}"} for n in range(60)]
    train, held_out = splits(write("a.jsonl", poems[:50]), tokenized)
    assert (len(train), len(held_out)) == (45, 5)
    train, held_out = splits("a.jsonl", tokenized, eval_data=write("b.jsonl", poems[48:]))
    assert (len(train), len(held_out)) == (48, 12)
    train, held_out = splits(write("a.jsonl", poems[:4]), tokenized, eval_data=write("b.jsonl", poems[4:6]))
    assert (len(train), len(held_out)) == (4, 2)


def test_a_question_with_more_answers_than_eval_rows_is_held_out_whole():
    write("a.jsonl", [{"prompt": f"q{n // 5}", "answer": n} for n in range(100)])
    train, held_out = splits("a.jsonl", eval_rows=3)
    assert (len(train), len(held_out)) == (95, 3)
    assert held_out[0]["prompt"] not in {row["prompt"] for row in train}


@pytest.mark.parametrize("streaming", [False, True])
def test_no_row_of_an_eval_file_is_trained_on_though_few_are_evaluated(streaming):
    texts("a.jsonl", 5)
    train, held_out = splits("*.jsonl", eval_data=texts("b.jsonl", 20), eval_rows=2, streaming=streaming)
    assert (len(train), len(held_out)) == (5, 2)


def test_data_that_is_all_held_out_is_refused():
    with pytest.raises(UsageError, match="leaves none to train on"):
        splits(texts("a.jsonl", 5), eval_data=["a.jsonl", texts("b.jsonl", 5)])


def test_a_twentieth_of_the_rows_may_be_unusable():
    def rows(bad):
        return write("a.jsonl", [{"prompt": f"q{n}", "completion": "" if n < bad else "a"} for n in range(40)])

    assert len(splits(rows(bad=2), tokenized, eval_rows=0)[0]) == 38
    with pytest.raises(UsageError, match=r"(?s)3 of 40 rows .*--allow-left-out.*In a\.jsonl"):
        splits(rows(bad=3), tokenized)
    with pytest.raises(UsageError, match="3 of 40 rows"):
        splits(texts("b.jsonl", 5), tokenized, eval_data="a.jsonl")
    assert len(splits("a.jsonl", tokenized, eval_rows=0, allow_left_out=True)[0]) == 37


def test_a_built_in_task_holds_out_its_last_rows_or_its_own():
    rows = [{"prompt": f"q{n}"} for n in range(50)]
    assert splits(None, built_in=lambda: rows) == [rows[:45], rows[45:]]
    assert splits(None, built_in=lambda: (rows[20:], rows[:20]), eval_rows=15) == [rows[20:], rows[:15]]


def test_a_text_files_held_out_pieces_leave_the_rest_as_it_is():
    text = "".join(f"Line {n} of the book.\n" for n in range(12_000))
    Path("a.txt").write_text(text)
    train, held_out = splits("a.txt", streaming=True, eval_rows=2)
    assert len(held_out) == 2
    documents = "".join(row["text"] + ("" if row.get("continues") else "|") for row in train)
    for row in held_out:
        text = text.replace(row["text"], "|")
    assert documents == text.removeprefix("|").removesuffix("|") + "|"


def test_a_streams_corpus_is_fingerprinted_beyond_its_first_rows():
    def fingerprints():
        rows = read_rows("a.jsonl", streaming=True, columns=["text=text"])
        streams = [rows, rows.shuffle(seed=0), load_splits("a.jsonl", prepare=lambda rows: rows, streaming=True)[0]]
        return [
            loader(text_blocks(each, tokenizer(), length=4)).corpus_fingerprint() for each in [*streams, list(rows)]
        ]

    rows = [{"text": f"{n:04d}"} for n in range(300)]
    write("a.jsonl", rows)
    before = fingerprints()
    assert before == fingerprints()
    write("a.jsonl", [*rows[:-1], {"text": "last"}])
    assert not set(before) & set(fingerprints())


def test_rows_picked_by_number_are_those_that_the_loader_serves():
    turns = [[{"role": "user", "content": "a", "name": "me"}], [{"role": "user", "content": "b"}]]
    data = datasets.Dataset.from_dict({"prompt": turns})
    assert read_batch(data, [0, 1], seed=0) == served(data) == [{"prompt": each} for each in turns]
    assert served(data.to_iterable_dataset()) == served(data)
