import json

import datasets
import pytest

from lean_trainer.data import parse, prompt_rows, read_rows
from lean_trainer.errors import UsageError

ROWS = [{"prompt": "00000", "completion": "NA"}, {"prompt": 'café, "x"\ny', "completion": "2024-01-02"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n00000,NA\n"café, ""x""\ny",2024-01-02\n'
SEMICOLONS = 'prompt;completion\n00000;NA\n"café, ""x""\ny";2024-01-02\n'
USER = {"role": "user", "content": "Q"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def write(tmp_path):
    def write(name, contents):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return str(tmp_path / name)

    return write


SAVED_FORMS = {
    "clean.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "declared.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "spaced.csv": SEMICOLONS.replace(";", ", "),
    "padded.csv": '\nprompt,completion,\n,,\n00000,NA,\nprompt,completion,\n"café, ""x""\ny",2024-01-02,\n,,\n',
    "indexed.csv": ',prompt,completion\n0,00000,NA\n1,"café, ""x""\ny",2024-01-02\n',
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_saved_form_gives_the_same_text(write, name, streaming):
    assert list(read_rows(write(name, SAVED_FORMS[name]), streaming=streaming)) == ROWS


@pytest.mark.parametrize("streaming", [False, True])
def test_parquet_and_text(tmp_path, write, streaming):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    assert list(read_rows(str(tmp_path / "rows.parquet"), streaming=streaming)) == ROWS
    assert list(read_rows(write("a.txt", " one\r\n\r\ntwo"), streaming=streaming)) == [
        {"text": " one"},
        {"text": "two"},
    ]


def test_json_values_come_back_as_written(write):
    rows = [{"a": {"x": 0.3}, "b": "42", "c": 2**70}, {"a": {"y": None}, "b": 42, "c": 1}]
    assert list(read_rows(write("a.json", json.dumps(rows)))) == rows


@pytest.mark.parametrize("size", range(1, 40, 3))
def test_json_is_read_across_chunks(write, monkeypatch, size):
    monkeypatch.setattr(parse, "CHUNK_CHARACTERS", size)
    rows = [{"text": "é😀" * n, "flag": False, "number": -1.5e-7} for n in range(9)]
    assert list(read_rows(write("a.json", json.dumps(rows, indent=1)))) == rows
    with pytest.raises(UsageError, match="line 7: not valid JSON"):
        read_rows(write("b.jsonl", JSONL * 3 + "{'text': 1}\n" + JSONL))


BROKEN_FILES = {
    "empty.jsonl": ("", "has no rows"),
    "header.csv": ("prompt,completion\n", "has no rows"),
    "latin.csv": (CSV.encode("cp1252"), "not UTF-8"),
    "wide.jsonl": (JSONL.encode("utf-16"), "not UTF-8"),
    "cut.jsonl": (JSONL[:-9], "line 2: not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "before its array is closed"),
    "strings.json": ('["a"]', "must be an object"),
    "half.jsonl": ('{"text": "a\\ud83d"}', "half of a Unicode character"),
    "title.csv": ("My data\n" + CSV, "line 2: 2 cells, but the header names 1"),
    "padded-title.csv": ("My data,\n" + CSV, "line 2: 2 cells, but the header names 1"),
    "comma.csv": (CSV + "a,b,c\n", "line 5: 3 cells"),
    "quote.csv": (CSV + '"a,b\nc,d\n', "line 5: broken quoting"),
    "twice.csv": ("a,a\n1,2\n", "repeats"),
    "cut.parquet": (b"PAR1", "not a whole Parquet file"),
    "book.xlsx": (b"PK", "Can't tell the format"),
}


@pytest.mark.parametrize("name", BROKEN_FILES)
def test_a_broken_file_is_refused_with_its_cause(write, name):
    contents, cause = BROKEN_FILES[name]
    with pytest.raises(UsageError, match=cause):
        read_rows(write(name, contents))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"no file .*absent\.jsonl"):
        read_rows(str(tmp_path / "absent.jsonl"))


def test_an_edited_file_is_read_again(write):
    assert read_rows(write("a.txt", "one"))[0] != read_rows(write("a.txt", "two"))[0]


@pytest.mark.parametrize("streaming", [False, True])
def test_columns_are_renamed_swapped_and_replaced(write, streaming):
    path = write("a.csv", "a,b,c\n1,2,3\n")

    def read(*columns):
        return list(read_rows(path, columns=columns, streaming=streaming))

    assert read("x=a") == [{"x": "1", "b": "2", "c": "3"}]
    assert read("a=b", "b=a") == [{"a": "2", "b": "1", "c": "3"}]
    assert read("a=c") == [{"a": "3", "b": "2"}]
    with pytest.raises(UsageError, match=r"no column 'd'\. The data has: a, b, c"):
        read("x=d")
    with pytest.raises(UsageError, match="ours=theirs"):
        read("x")


@pytest.fixture
def repository(tmp_path, write):
    def make(*configs):
        listed = []
        for config in configs:
            files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in ("train", "test")]
            listed.append({"config_name": config, "data_files": files})
            for file in files:
                write(file["path"], json.dumps({"text": f"{config} {file['split']}"}))
        write("README.md", f"---\nconfigs: {json.dumps(listed)}\n---\n")
        return str(tmp_path)

    return make


def test_a_dataset_id_picks_config_and_split(repository):
    name = repository("socratic", "main")
    texts = [read_rows(name + suffix)[0]["text"] for suffix in ("", ":socratic", ":socratic:test", "::test")]
    assert texts == ["main train", "socratic train", "socratic test", "main test"]
    with pytest.raises(UsageError, match=r"valid.*train.*test"):
        read_rows(name, split="valid")


def test_without_a_main_config_the_choices_are_listed(repository):
    with pytest.raises(UsageError, match=r"easy.*hard"):
        read_rows(repository("easy", "hard"))


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "Q", "answer": "A"}, "A"),
        ({"prompt": "Q", "answer": ["A", "B"]}, ["A", "B"]),
        ({"problem": "Q", "solution": "A"}, "A"),
        ({"instruction": "Q", "input": "", "output": "A"}, "A"),
        ({"messages": [USER], "ground_truth": 0}, 0),
        ({"messages": [USER, {"role": "assistant", "content": "A"}]}, "A"),
        ({"messages": [USER, {"role": "assistant", "content": "working"}], "answer": "A"}, "A"),
        ({"prompt": [USER]}, None),
    ],
)
def test_prompt_rows_from_each_shape(write, row, answer):
    row = {**row, "level": 3}
    path = write("a.jsonl", json.dumps(row))
    for rows in [row], read_rows(path), read_rows(path, streaming=True):
        [result] = prompt_rows(rows)
        assert (result["prompt"], result.get("answer"), result["level"]) == ([USER], answer, 3)


def test_prompt_rows_names_what_it_cannot_use():
    with pytest.raises(UsageError, match="'title', 'body'"):
        prompt_rows([{"title": "a", "body": "b"}])
    with pytest.raises(UsageError, match=r"Row 1 .*prompt is empty"):
        prompt_rows([{"prompt": "Q"}, {"prompt": " "}])
