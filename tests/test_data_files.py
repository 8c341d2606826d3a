import bz2
import errno
import gzip
import json
import lzma
import re
import resource
import signal
import tracemalloc
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lean_trainer import UsageError
from lean_trainer.data import prompt_rows, read_rows
from lean_trainer.data.dataset import hash_arrow, hash_rows
from lean_trainer.data.files import cache as data_cache
from lean_trainer.data.files import parse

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
    "title.csv": "My data\n" + CSV,
    "padded-title.csv": "My data,\nExported on 2024-01-02,\n,\n" + CSV,
    "title-with-comma.csv": "Support tickets, March\n\n" + CSV,
    "title-and-semicolons.csv": '"Tickets, all of them"\n' + SEMICOLONS,
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "packed.tsv.xz": lzma.compress(SEMICOLONS.replace(";", "\t").encode()),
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
    path = write("a.txt", "\ufeff one\r\n\r\ntwo")
    assert list(read_rows(path, streaming=streaming)) == [{"text": " one\n\ntwo"}]
    assert list(read_rows(path, streaming=streaming, by_line=True)) == [{"text": " one"}, {"text": "two"}]
    assert list(read_rows(path, streaming=streaming, columns=["prompt=text"])) == [
        {"prompt": " one"},
        {"prompt": "two"},
    ]


@pytest.mark.parametrize("unit", ["one line\n", "a paragraph\nof two lines\n\n", "word ", "猫", "😀x"])
def test_the_pieces_of_a_long_text_join_to_the_whole(write, unit):
    text = unit * (12_000 // len(unit.encode())) + "\n"
    rows = list(read_rows(write("a.txt", text)))
    assert "".join(row["text"] for row in rows) == text
    assert all(row["text"].strip() and len(row["text"].encode()) <= 4000 for row in rows)
    assert [row["continues"] for row in rows] == [True] * (len(rows) - 1) + [None]
    if unit.endswith("\n"):
        assert rows[0]["text"].endswith(unit)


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
    "unknown-title.csv": ("My data\na,b\n1,2\n", "line 2: 2 cells, but the header names 1"),
    "late-error.csv": ("My data\n\n" + CSV + "a,b,c\n", "line 7: 3 cells"),
    "comma.csv": (CSV + "a,b,c\n", "line 5: 3 cells"),
    "quote.csv": (CSV + '"a,b\nc,d\n', "line 5: broken quoting"),
    "twice.csv": ("a,a\n1,2\n", "repeats"),
    "cut.parquet": (b"PAR1", "not a whole Parquet file"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "Can't read .* ended before"),
    "plain.csv.xz": (CSV, "Can't read .* format not supported"),
    "book.xlsx": (b"PK", "Can't tell the format"),
}


@pytest.mark.parametrize("name", BROKEN_FILES)
def test_a_broken_file_is_refused_with_its_cause(write, name):
    contents, cause = BROKEN_FILES[name]
    with pytest.raises(UsageError, match=cause):
        read_rows(write(name, contents))


def test_a_line_that_groups_the_columns_is_a_title(write):
    path = write("a.csv", "Texts,,Notes\nprompt,completion,level\na,b,1\n")
    assert list(read_rows(path)) == [{"prompt": "a", "completion": "b", "level": "1"}]


def test_a_title_is_found_above_the_columns_that_the_user_names(write):
    path = write("a.csv", "March\nticket,reply\na,b\n")
    assert list(read_rows(path, columns=["prompt=ticket"])) == [{"prompt": "a", "reply": "b"}]


@pytest.mark.parametrize(
    "text", ["kind,body\nquestion,Why?\n", "word\ntext\n", "Row id,body\ninput,x\n", "prompt,kind\ninput,output\n"]
)
def test_a_row_that_holds_a_columns_name_is_no_header(write, text):
    header, row = (line.split(",") for line in text.splitlines())
    assert list(read_rows(write("a.csv", text))) == [dict(zip(header, row, strict=True))]


LARGE = 50_000_000
PAST_A_LIMIT = {
    "large.jsonl": (lambda: JSONL + json.dumps({"text": "a" * LARGE}), "more than 10,000,000 characters"),
    "large.csv": (lambda: CSV + "a," + "b" * LARGE, "more than 10,000,000 characters"),
    "unclosed.csv": (lambda: CSV + 'a,"' + ("b" * 999 + "\n") * (LARGE // 1000), "never closed"),
    "large.txt": (lambda: "a\nb\n" + "c" * LARGE, "more than 10,000,000 characters"),
    "deep.jsonl": (lambda: JSONL + '{"a":' + "[" * 101 + "]" * 101 + "}", "more than 100 levels"),
    "deeper.jsonl": (lambda: JSONL + '{"a":' * 990 + "1" + "}" * 990, "more than 100 levels"),
    "deepest.json": (lambda: "[" + JSONL + "[" * 10**6, "more than 100 levels"),
    "digits.jsonl": (lambda: JSONL + '{"a": ' + "9" * 5000 + "}", "integer of more than 4,300 digits"),
    "half.jsonl": (lambda: JSONL + '{"a": [{"\\uDC00": 1}]}', "half of a Unicode character"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_row_past_a_limit_is_named_without_being_held_whole(write, name):
    make, reason = PAST_A_LIMIT[name]
    path = write(name, make())
    for streaming in (False, True):
        tracemalloc.start()
        with pytest.raises(UsageError, match=rf"Row 2 of .*{name} \(line \d\) .*{reason}"):
            list(read_rows(path, streaming=streaming, by_line=True))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.5 * LARGE  # the csv module takes 4 bytes a character, and doubles its buffer


def test_rows_within_the_limits_are_read(write):
    rows = [
        {"a": "😀 \\ud83d", "b": [[n] for n in range(200)]},
        {"a": "[" * 3_000_000, "b": json.loads("[" * 99 + "]" * 99)},
    ]
    assert list(read_rows(write("a.jsonl", "\n".join(map(json.dumps, rows))))) == rows


def test_a_large_parquet_row_is_named(tmp_path):
    pq.write_table(pa.table({"text": ["a"] * 300 + ["b" * LARGE]}), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match=r"Row 300 of .*a\.parquet"):
        read_rows(str(tmp_path / "a.parquet"))


def test_rows_with_a_key_each_are_refused(write):
    with pytest.raises(UsageError, match=r"Row 499 of .*a\.jsonl"):
        read_rows(write("a.jsonl", "\n".join(json.dumps({"text": "a", f"key{n}": n}) for n in range(2000))))


def test_rows_in_memory_that_cannot_be_hashed_are_named():
    with pytest.raises(UsageError, match=r"Row 1 .*digits"):
        hash_rows([{"a": 1}, {"a": 10**5000}])


TOOL_ROWS = [
    {"tools": [{"name": "f", "arguments": {"x": 0.3, "day": "2024-01-02", "n": 1}}]},
    {"tools": [{"name": "g", "arguments": {"word": "42", "none": None, "n": 1.5}}]},
]


@pytest.mark.parametrize("streaming", [False, True])
def test_tool_data_is_not_altered(tmp_path, write, streaming):
    write("a.jsonl", "\n".join(map(json.dumps, TOOL_ROWS)))
    texts = pa.array([[json.dumps(tool) for tool in row["tools"]] for row in TOOL_ROWS])
    (tmp_path / "folder").mkdir()
    pq.write_table(pa.table({"tools": texts.cast(pa.list_(pa.json_()))}), tmp_path / "folder" / "train.parquet")
    for name in ("a.jsonl", "folder/train.parquet", "folder"):
        rows = read_rows(str(tmp_path / name), columns=["functions=tools"], streaming=streaming)
        assert repr([row["functions"] for row in rows]) == repr([row["tools"] for row in TOOL_ROWS])
    rows = read_rows([str(tmp_path / "a.jsonl"), write("b.jsonl", json.dumps(TOOL_ROWS[1]))], streaming=streaming)
    assert repr(list(rows)) == repr([*TOOL_ROWS, TOOL_ROWS[1]])


def test_parquet_gives_the_rows_and_the_fingerprint_of_load_dataset(tmp_path):
    table = {"ids": [[n, 2] for n in range(700)], "kind": pa.array(["a", None] * 350).dictionary_encode()}
    pq.write_table(pa.table(table | {"turn": [{"a": "x"}] * 700}), path := str(tmp_path / "a.parquet"))
    theirs = datasets.load_dataset("parquet", data_files=path, split="train")
    assert list(read_rows(path)) == list(read_rows(path, streaming=True)) == list(theirs)
    assert hash_arrow(read_rows(path)) == hash_arrow(theirs)


def test_escapes_in_column_names_are_shown_escaped(write):
    for text, columns in (("\x1b[2J,b\n1,2\n", ["x=y"]), ("\x1b[2J,b\n1\n", []), ("\x1b[2J,\x1b[2J\n1,2\n", [])):
        with pytest.raises(UsageError, match=re.escape(r"\x1b[2J")):
            read_rows(write("a.csv", text), columns=columns)


def cut_after_one_batch(path):
    with path.open("r+b") as file:
        pa.ipc.open_stream(file).read_next_batch()
        file.truncate(file.tell())


def zero_a_page(path):
    with path.open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))


def change_the_note(path):
    note = path.with_suffix(".json")
    note.write_text(note.read_text().replace("seven", "eight"))


def cut_the_note(path):
    path.with_suffix(".json").write_bytes(b'{"no\xff')


@pytest.mark.parametrize("damage", [cut_after_one_batch, zero_a_page, change_the_note, cut_the_note, Path.unlink])
def test_a_damaged_cache_is_rebuilt(tmp_path, damage):
    rows, builds = [{"n": n + 1} for n in range(2500)], []

    def read():
        tables = data_cache.to_tables(rows, {"n": datasets.Value("int64")})
        stored, note = data_cache.cached_tables("key", lambda: tables, make_note=lambda: builds.append(1) or "seven")
        return stored.to_list(), note

    assert read() == read() == (rows, "seven")
    assert len(builds) == 1
    damage(*tmp_path.glob("cache/lean_trainer/*.arrow"))
    assert read() == (rows, "seven")
    assert len(builds) == 2


@pytest.mark.parametrize("room", [0, 10_000])
def test_a_full_disk_is_one_line_and_leaves_no_entry(tmp_path, write, room):
    path, limits = write("a.csv", "text\n" + "line\n" * 5000), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write past the limit fails, as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(UsageError, match=r"^Can't write the data cache .*\.arrow: File too large\. .*$"):
            read_rows(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.suffix for file in tmp_path.glob("cache/lean_trainer/*")} <= {".lock"}
    assert len(read_rows(path)) == 5000


def test_a_warm_cache_is_read_without_writing(tmp_path, write, monkeypatch):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    paths = [write("a.jsonl", JSONL), str(tmp_path / "a.parquet")]
    for path in paths:
        read_rows(path)

    def read_only(*_, **__):  # permissions wouldn't stop root, and every write to the cache starts with a lock
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("filelock.BaseFileLock.acquire", read_only)
    for path in paths:
        assert list(read_rows(path)) == list(read_rows(path, streaming=True)) == ROWS
    with pytest.raises(UsageError, match=r"Read-only file system.*HF_DATASETS_CACHE"):
        read_rows(write("new.txt", "a"))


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


@pytest.mark.parametrize("streaming", [False, True])
def test_nested_columns(write, streaming):
    rows = [{"model": {"truth": "7", "all": [1, 2]}, "a.b": "x"}, {"model": {"all": []}, "a.b": "y"}]
    path = write("a.json", json.dumps(rows))
    read = read_rows(path, columns=["answer=model.truth", "last=model.all.-1", "c=a.b"], streaming=streaming)
    assert list(read) == [
        {"model": rows[0]["model"], "answer": "7", "last": 2, "c": "x"},
        {"model": rows[1]["model"], "answer": None, "last": None, "c": "y"},
    ]
    with pytest.raises(UsageError, match=r"no column 'model\.gold'.* model\.truth"):
        read_rows(path, columns=["answer=model.gold"], streaming=streaming)


@pytest.mark.parametrize("streaming", [False, True])
def test_several_sources_each_take_the_columns_that_they_have(tmp_path, write, streaming):
    write("part-1.csv", "ask\nb\n")
    write("part-0.jsonl", '{"query": "a"}')
    sources = [str(tmp_path / "part-*"), write("other.jsonl", '{"prompt": ["c"]}')]
    rows = read_rows(sources, columns=["prompt=ask", "prompt=query"], streaming=streaming)
    assert [row["prompt"] for row in rows] == (["a", ["c"], "b"] if streaming else ["a", "b", ["c"]])
    with pytest.raises(UsageError, match="no column 'x'"):
        read_rows(sources, columns=["prompt=x"], streaming=streaming)
    with pytest.raises(UsageError, match=r"part-1\.csv is named twice"):
        read_rows([*sources, str(tmp_path / "part-1.csv")])
    with pytest.raises(UsageError, match="No file matches"):
        read_rows([*sources, str(tmp_path / "*.tsv")])


def test_a_file_whose_name_looks_like_a_glob_is_read(write):
    write("a1.txt", "other")
    assert list(read_rows(write("a[1].txt", "this"))) == [{"text": "this"}]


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


def test_a_folders_splits_are_sliced_and_added(tmp_path, write):
    for name in ("train", "test"):
        write(f"{name}.csv", "text\n" + "".join(f"{name} {n}\n" for n in range(10)))
    assert list(read_rows(f"{tmp_path}::train[:20%]+test[-1:]")["text"]) == ["train 0", "train 1", "test 9"]


def test_an_empty_file_among_a_folders_others_adds_nothing(tmp_path, write):
    (tmp_path / "folder").mkdir()
    write("folder/train-0.jsonl", JSONL)
    write("folder/train-1.jsonl", "\n")
    assert list(read_rows(str(tmp_path / "folder"))) == ROWS


def test_a_cards_options_for_reading_are_followed(tmp_path, write):
    write("README.md", "---\nconfigs: [{config_name: default, data_files: a.json, field: rows}]\n---\n")
    write("a.json", json.dumps({"version": 1, "rows": [{"text": "a"}]}))
    assert list(read_rows(str(tmp_path))) == [{"text": "a"}]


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


@pytest.mark.parametrize(("given", "added"), [("a", "\n\na"), ("case", ""), ("Put it in upper case.", "")])
def test_an_input_is_left_off_only_if_the_prompt_really_holds_it(given, added):
    [row] = prompt_rows([{"prompt": "Put it in upper case.", "input": given}])
    assert row["prompt"][0]["content"] == "Put it in upper case." + added


def test_prompt_rows_names_what_it_cannot_use():
    with pytest.raises(UsageError, match="'title', 'body'"):
        prompt_rows([{"title": "a", "body": "b"}])
    with pytest.raises(UsageError, match=r"Row 1 .*prompt is empty"):
        prompt_rows([{"prompt": "Q"}, {"prompt": " "}])
