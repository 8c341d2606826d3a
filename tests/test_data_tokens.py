import itertools
import multiprocessing
import re

import datasets
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lean_trainer import UsageError
from lean_trainer.data import encode_prompt, show_row, text_blocks, tokenize_pairs, tokenize_rows
from lean_trainer.data.loader import Cursor, Loader

PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
TURNS = "{% for m in messages %}<turn>{{ m.role }}\nBODY<end>\n{% endfor %}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}") + PROMPT
TAGGED = PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
THINKING = PLAIN.replace("{{ m.c", "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.c")
TOOLS = "{{ tools | tojson }}" + PLAIN.replace(
    "<end>", "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>"
)
# The system text moves to the last user's turn, and there is no generation prompt.
BRACKETS = (
    "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[INST]{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}[/INST]"
    "{% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def make_tokenizer(template=PLAIN, *, adds="$A"):
    """One token a byte. Its pad token is its EOS."""
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<turn>", "<end>"])
    backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 256), ("</s>", 257)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def shown(row, tokenizer):
    return show_row(tokenize_rows([row], tokenizer, max_length=999).rows[0], tokenizer)


def targets(row, tokenizer):
    return re.findall("⟦(.*?)⟧", shown(row, tokenizer), re.DOTALL)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, ["user<end>", "é 2<end>"]),
        (TAGGED, ["user<end>", "é 2<end>"]),
        (THINKING, ["user<end>", "<think></think>é 2<end>"]),
        (BRACKETS, ["user</s>", "é 2</s>"]),
    ],
)
def test_targets_are_the_assistants_turns_and_their_ends(template, expected):
    messages = [{"role": "system", "content": "S"}, user("user"), assistant("user"), user("é 2"), assistant("é 2")]
    tokenizer = make_tokenizer(template)
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    assert targets({"messages": messages}, tokenizer) == expected
    assert re.sub("[⟦⟧]", "", shown({"messages": messages}, tokenizer)) == text


def test_eos_is_added_where_the_template_has_no_end_token():
    template = "{% for m in messages %}{{ m.content }}{{ ' -> ' if m.role == 'user' }}{% endfor %}"
    assert shown({"messages": [user("Q"), assistant("A")]}, make_tokenizer(template)) == "Q -> ⟦A</s>⟧"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), assistant("7")]},
        {"messages": [user([{"type": "text", "text": "Q"}]), assistant("7", tool_calls=None)]},
        {"messages": '[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}]'},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]},
        {"conversation": [{"human": "Q", "assistant": "7"}], "system": None},
        {"prompt": "Q", "completion": "7"},
        {"prompt": [user("Q")], "completion": [assistant("7")]},
        {"Question": "Q", "Answer": 7},
        {"system": "", "query": "Q", "response": "7"},
        {"instruction": "Q", "input": "", "output": "7", "text": "ignored"},
    ],
)
def test_every_shape_gives_the_same_chat(row):
    assert shown(row, make_tokenizer()) == "<turn>user\nQ<end>\n<turn>assistant\n⟦7<end>⟧\n"


def test_alpaca_keeps_its_system_text_and_input():
    row = {"system": "00000", "instruction": "I", "input": "X", "output": "O"}
    assert shown(row, make_tokenizer()).startswith("<turn>system\n00000<end>\n<turn>user\nI\n\nX<end>")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("a"), assistant(""), user("b"), assistant("c")]},
        {"messages": [user("a"), assistant("no", weight=0), user("b"), assistant("c")]},
        {"prompt": [user("a"), assistant("no"), user("b")], "completion": "c"},
    ],
)
def test_empty_and_context_turns_are_not_learned(row):
    assert targets(row, make_tokenizer()) == ["c<end>"]


@pytest.mark.parametrize(
    "call",
    [
        assistant(None, tool_calls=[{"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}]),
        {"role": "assistant", "function_call": {"name": "add", "arguments": '{"x": 1}'}},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
    ],
)
def test_tool_calls_are_targets_and_their_results_are_not(call):
    messages = [user("Q"), call, {"role": "tool", "content": "result"}, assistant("2")]
    row = {"messages": messages, "functions": [{"name": "add"}]}
    assert targets(row, make_tokenizer(TOOLS)) == ['{"name": "add", "arguments": {"x": 1}}<end>', "2<end>"]
    assert shown(row, make_tokenizer(TOOLS)).startswith('[{"type": "function", "function": {"name": "add"}}]')
    with pytest.raises(UsageError, match="doesn't render tool calls"):
        shown({"messages": messages}, make_tokenizer(PLAIN))


def test_a_tool_result_inside_the_assistants_turn_is_not_a_target():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<turn>{{ m.content }}<end><turn>"
        "{% elif m.tool_calls %}{{ m.tool_calls[0].function.name }}<s>"
        "{% elif m.role == 'tool' %}{{ m.content if loop.previtem.tool_calls }}"
        "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    )
    messages = [
        user("Q"),
        assistant("", function_call={"name": "add"}),
        {"role": "tool", "content": "R"},
        assistant("2"),
    ]
    assert shown({"messages": messages}, make_tokenizer(template)) == "<turn>Q<end><turn>⟦add<s>⟧R⟦2<end>⟧"


def test_text_and_pairs_need_no_template_and_end_in_a_target_eos():
    tokenizer = make_tokenizer(None, adds="<s> $A")
    assert shown({"text": "ab"}, tokenizer) == "<s>⟦ab</s>⟧"
    assert shown({"text": "<s>ab</s>"}, tokenizer) == "<s>⟦ab</s>⟧"
    assert shown({"prompt": "Q", "completion": "A"}, tokenizer) == "<s>Q\n⟦A</s>⟧"
    assert shown({"prompt": "Q:", "completion": " A"}, tokenizer) == "<s>Q:⟦ A</s>⟧"
    with pytest.raises(UsageError, match="no chat template"):
        shown({"messages": [user("Q"), assistant("A")]}, tokenizer)
    with pytest.raises(UsageError, match="no chat template"):
        encode_prompt(tokenizer, [user("Q")])


@pytest.mark.parametrize("template", [PLAIN, "{{ bos_token }}" + PLAIN])
def test_one_bos_in_training_and_in_sampling(template):
    tokenizer = make_tokenizer(template, adds="<s> $A")
    prompt = tokenizer.decode(encode_prompt(tokenizer, [user("Q")]))
    assert prompt == "<s><turn>user\nQ<end>\n<turn>assistant\n"
    assert shown({"prompt": "Q", "completion": "A"}, tokenizer).startswith(prompt + "⟦")
    assert tokenizer.decode(encode_prompt(tokenizer, "Q")) == "<s>Q"
    assert tokenizer.decode(encode_prompt(make_tokenizer(), "Q")) == "Q"


def test_summary_counts_rows_cut_and_left_out():
    pairs = [("Q", "A"), ("Q", "A" * 50), *[("Q" * 50, "A")] * 12, ("Q", ""), (None, "A")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    result = tokenize_rows(rows, make_tokenizer(None), max_length=10)
    assert [len(row["input_ids"]) for row in result.rows] == [4, 10]
    assert str(result.summary).splitlines() == [
        "2 rows, 14 tokens, 10 targets; 1 rows cut, 14 left out",
        "  12 (first: row 2): no target lies within the first 10 tokens (--max-length)",
        "  1 (first: row 14): there is no assistant's reply to learn",
        "  1 (first: row 15): a value is missing",
    ]
    assert (result.summary.rows_read, result.summary.unusable) == (16, 2)  # the others are past the user's own limit


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "no rows"),
        ([{"messages": [user("Q")]}], "no assistant's reply"),
        ([{"messages": [{"role": "narrator", "content": "Q"}]}], "unknown role 'narrator'"),
        ([{"title": "a", "body": "b"}], "'title', 'body'"),
        ([{"chosen": [], "rejected": []}], "messages=chosen"),
    ],
)
def test_data_without_targets_is_refused(rows, cause):
    with pytest.raises(UsageError, match=cause):
        tokenize_rows(rows, make_tokenizer(), max_length=99)


def test_ranks_tokenise_once_between_them(monkeypatch):
    context, tokenizer = multiprocessing.get_context("fork"), make_tokenizer()
    calls, render = context.Value("i", 0), tokenizer.apply_chat_template

    def counted(messages, **options):
        with calls.get_lock():
            calls.value += len(messages) == 2 and messages[1].get("name") == "counted"
        return render(messages, **options)

    def tokenize():
        return tokenize_rows([{"messages": [user("Q"), assistant("A", name="counted")]}] * 200, tokenizer)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    ranks = [context.Process(target=tokenize) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert tokenize().summary.rows == calls.value == 200


def test_the_cache_follows_rows_tokenizer_and_length():
    def ids(completion="A", template=PLAIN, adds="$A", max_length=99):
        rows = datasets.Dataset.from_list([{"prompt": "Q", "completion": completion}])
        return tuple(tokenize_rows(rows, make_tokenizer(template, adds=adds), max_length=max_length).rows[0]["labels"])

    assert len({ids(), ids(completion="B"), ids(template=THINKING), ids(adds="<s> $A"), ids(max_length=21)}) == 5


@pytest.mark.parametrize("adds", ["$A", "$A </s>"])
def test_targets_end_in_one_eos_unless_they_are_cut(adds):
    tokenizer = make_tokenizer(adds=adds)
    rows = [{"source": "a", "target": "b"}, {"source": "a", "target": "bcdefg"}, {"source": "a", "target": ""}]
    result = tokenize_pairs(rows, tokenizer, max_length=4)
    assert [tokenizer.decode(row["labels"]) for row in result.rows] == ["b</s>", "bcde"]
    assert (result.summary.targets, result.summary.cut, len(result.summary.left_out_rows)) == (6, 1, 1)
    assert result.rows[0]["attention_mask"] == [1] * len(tokenizer("a").input_ids)
    assert show_row(result.rows[0], tokenizer).endswith("\n⟦b</s>⟧")
    with pytest.raises(UsageError, match="'wrong', 'right'"):
        tokenize_pairs([{"wrong": "a", "right": "b"}], tokenizer, max_length=4)


TEXTS = [{"text": text} for text in ("abcdefghij", "", "k", "lmno", "pqrstu")]


def test_blocks_join_texts_with_eos():
    tokenizer = make_tokenizer()

    def blocks(length):
        return [tokenizer.decode(block["input_ids"]) for block in text_blocks(TEXTS, tokenizer, length=length)]

    assert blocks(6) == ["abcdef", "ghij</s>k", "</s>lmno</s>", "pqrstu"]  # no position predicts the last EOS
    assert blocks(99) == ["abcdefghij</s>k</s>lmno</s>pqrstu</s>"]
    with pytest.raises(UsageError, match="only 'body'"):
        list(text_blocks([{"body": "a"}], tokenizer, length=4))


PIECES = [{"text": text, "continues": text != "fg"} for text in ("ab\n", "\n", " cde", "fg")]


def test_the_pieces_of_a_text_file_are_one_document():
    tokenizer = make_tokenizer(adds="<s> $A")
    blocks = [tokenizer.decode(block["input_ids"]) for block in text_blocks(PIECES * 2, tokenizer, length=5)]
    assert "".join(blocks) == "<s>ab\n\n cdefg</s>" * 2
    rows = tokenize_rows(PIECES, tokenizer).rows
    assert tokenizer.decode([label for labels in rows["labels"] for label in labels[1:]]) == "ab\n\n cdefg</s>"


@pytest.mark.parametrize("workers", [0, 1])
def test_blocks_resume_exactly_from_every_step(workers):
    tokenizer = make_tokenizer(adds="<s> $A")
    stream = text_blocks(datasets.Dataset.from_list(PIECES + TEXTS).to_iterable_dataset(), tokenizer, length=3)
    loader = Loader(stream, batch_size=3, seed=0, shuffle=True, workers=workers)
    whole = list(loader.batches(Cursor(), 2))
    assert list(itertools.chain.from_iterable(batch.rows for batch in whole)) == 2 * list(stream)
    for done, batch in enumerate(whole, 1):
        assert list(loader.batches(batch.cursor, 2)) == whole[done:]


@pytest.mark.download
def test_published_tokenizers():
    smol, gpt2, t5 = map(
        AutoTokenizer.from_pretrained,
        ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"],
    )
    chat = {"messages": [user("Hi"), assistant("Hello!"), user("2 + 2?"), assistant("It is 4.")]}
    assert targets(chat, smol) == ["Hello!<|im_end|>", "It is 4.<|im_end|>"]
    assert shown({"prompt": "Q: ", "completion": "Yes"}, gpt2) == "Q:⟦ Yes<|endoftext|>⟧"
    [pair] = tokenize_pairs([{"source": "he go", "target": "he goes"}], t5, max_length=9).rows
    assert pair["labels"] == t5("he goes").input_ids
