"""The template and the tokenizer decide a row's ids, and its targets are the replies with their whole endings."""

import itertools
import json
import re
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import datasets
import jinja2
import pytest
from helpers import decoder
from hypothesis import given, settings
from hypothesis import strategies as st
from test_data_tokens import PLAIN, TOOLS, assistant, make_tokenizer, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lean_trainer import UsageError
from lean_trainer.data import (
    encode_prompt,
    prompt_rows,
    read_rows,
    show_row,
    tokenize_pairs,
    tokenize_preferences,
    tokenize_rows,
)
from lean_trainer.data.loader import Loader
from lean_trainer.rl import GRPOConfig, GRPOTrainer

CONTROLS = ("<s>", "</s>", "<turn>", "<end>")
ADDS = ("$A", "<s> $A", "$A </s>", "<s> $A </s>")


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def pieces_tokenizer(kind, template, adds):
    """Like SentencePiece's: spaces are part of tokens, and the control tokens are in the model's own vocabulary."""
    pieces = [*CONTROLS, "<unk>", "▁", "\n", "é", *map(chr, range(33, 127)), "▁a", "ab"]
    if kind == "unigram":
        model = models.Unigram([(piece, -1.0) for piece in pieces], unk_id=4)
    else:
        model = models.BPE({piece: number for number, piece in enumerate(pieces)}, [("▁", "a"), ("a", "b")])
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Replace("▁", " ")
    backend.add_special_tokens(list(CONTROLS))
    backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


@dataclass
class Style:
    """A template and a tokenizer, with what they should make of a reply."""

    kind: str
    adds: str
    opening: str
    header: str
    ending: str
    separator: str
    trims: bool
    reasoning: str  # which turns keep theirs
    arguments: str  # the form that tool calls must have

    def tokenizer(self):
        thinks = {"last": "loop.last", "all": "true"}[self.reasoning]
        arguments = "call.function.arguments | tojson" if self.arguments == "object" else "'' + call.function.arguments"
        template = (
            f"{self.opening}{{{{ tools | tojson if tools }}}}{{% for m in messages %}}"
            + self.header.replace("ROLE", "{{ m.role }}").replace("NUMBER", "{{ loop.index }}")
            + f"{{{{ '(' + m.reasoning_content + ')' if m.reasoning_content and {thinks} }}}}"
            + ("{{ m.content | trim }}" if self.trims else "{{ m.content }}")
            + f"{{% for call in m.tool_calls %}}{{{{ call.function.name }}}}{{{{ {arguments} }}}}{{% endfor %}}"
            + f"{{{{ {self.ending + self.separator!r} }}}}{{% endfor %}}{{% if add_generation_prompt %}}"
            + self.header.replace("ROLE", "assistant").replace("NUMBER", "{{ messages | length + 1 }}")
            + "{% endif %}"
        )
        if self.kind == "bytes":
            return make_tokenizer(template, adds=self.adds)
        return pieces_tokenizer(self.kind, template, self.adds)

    def text(self, tokenizer, messages, **options):
        if self.arguments == "string":
            messages = json.loads(json.dumps(messages))
            for call in itertools.chain.from_iterable(turn.get("tool_calls", ()) for turn in messages):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def ids(self, tokenizer, text):
        needs_bos = self.adds.startswith("<s>") and not text.startswith("<s>")
        return [tokenizer.bos_token_id] * needs_bos + tokenizer(text, add_special_tokens=False).input_ids

    def target(self, turn):
        calls = (call["function"] for call in turn.get("tool_calls", ()))
        return (
            (f"({turn['reasoning_content']})" if "reasoning_content" in turn else "")
            + (turn["content"].strip() if self.trims else turn["content"])
            + "".join(call["name"] + json.dumps(call["arguments"], ensure_ascii=False) for call in calls)
            + self.ending
        )


styles = st.builds(
    Style,
    kind=st.sampled_from(["bytes", "bpe", "unigram"]),
    adds=st.sampled_from(ADDS),
    opening=st.sampled_from(["", "{{ bos_token }}", "<turn>Be brief.<end>\n"]),
    header=st.sampled_from(["<turn>ROLE\n", "### ROLE:\n", "<turn>NUMBER ROLE\n"]),
    ending=st.sampled_from(["<end>", "</s>", "<end></s>", "\n<|done|>", " [END]</s>", "<end> over"]),
    separator=st.sampled_from(["", "\n"]),
    trims=st.booleans(),
    reasoning=st.sampled_from(["last", "all"]),
    arguments=st.sampled_from(["object", "string"]),
)
WORDS = ("a", "ab", " ", "\n", "é", "assistant", "user", "7", '"', "{{ x }}")


def texts(words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=4).map("".join).filter(str.strip)


@st.composite
def chats(draw, words=WORDS):
    text = texts(words)
    messages = [{"role": "system", "content": draw(text)}] if draw(st.booleans()) else []
    for _ in range(draw(st.sampled_from([1, 1, 2, 3, 14]))):
        messages.append(user(draw(text)))
        thought = {"reasoning_content": "So " + draw(text)} if draw(st.integers(0, 3)) == 0 else {}
        if draw(st.integers(0, 4)) == 0:
            call = {"type": "function", "function": {"name": "find", "arguments": {"word": draw(text)}}}
            messages += [assistant("", tool_calls=[call], **thought), {"role": "tool", "content": draw(text)}]
        messages.append(assistant(draw(text), **thought))
    return messages


def encode(tokenizer, row):
    [tokens] = tokenize_rows([row], tokenizer).rows
    return tokens["input_ids"], tokens["labels"]


def runs(tokenizer, labels):
    groups = itertools.groupby(labels, key=lambda label: label != -100)
    return [as_text(tokenizer, list(group)) for is_target, group in groups if is_target]


def as_text(tokenizer, ids):
    return tokenizer.backend_tokenizer.decoder.decode(tokenizer.convert_ids_to_tokens(ids))


def expected_rows(style, messages):
    """Each row's turns and targets. A reply whose reasoning the history drops ends a row of its own."""
    replies = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    alone = [index for index in replies[:-1] if style.reasoning == "last" and "reasoning_content" in messages[index]]
    rows = [(messages[: index + 1], [style.target(messages[index])]) for index in alone]
    return [*rows, (messages, [style.target(messages[index]) for index in replies if index not in alone])]


@seeded(32)
@given(styles, st.lists(chats(), min_size=3, max_size=3))
def test_ids_are_the_templates_and_targets_are_the_replies(style, conversations):
    tokenizer = style.tokenizer()
    rows = tokenize_rows([{"messages": messages} for messages in conversations], tokenizer).rows
    expected = [row for messages in conversations for row in expected_rows(style, messages)]
    for row, (messages, replies) in zip(rows, expected, strict=True):
        assert row["input_ids"] == style.ids(tokenizer, style.text(tokenizer, messages))
        assert all(label in (token, -100) for token, label in zip(row["input_ids"], row["labels"], strict=True))
        assert runs(tokenizer, row["labels"]) == replies
        prompt = style.text(tokenizer, messages[:-1], add_generation_prompt=True)
        assert encode_prompt(tokenizer, messages[:-1]) == style.ids(tokenizer, prompt)


@seeded(25)
@given(styles, st.lists(chats((*WORDS[:4], "<end>", "</s>", "<turn>")), min_size=2, max_size=2))
def test_control_text_in_a_message_stays_text(style, conversations):
    style.header = "<turn>ROLE\n"
    style.ending = style.ending if "<end>" in style.ending else "<end>"
    tokenizer = style.tokenizer()

    def controls(ids):
        return [token for token in tokenizer.convert_ids_to_tokens(ids) if token in CONTROLS]

    rows = tokenize_rows([{"messages": messages} for messages in conversations], tokenizer).rows
    expected = [row for messages in conversations for row in expected_rows(style, messages)]
    for row, (messages, replies) in zip(rows, expected, strict=True):
        harmless = json.loads(re.sub("<end>|</s>|<turn>", "x", json.dumps(messages)))
        assert controls(row["input_ids"]) == controls(style.ids(tokenizer, style.text(tokenizer, harmless)))
        assert as_text(tokenizer, row["input_ids"]).endswith(style.text(tokenizer, messages))
        assert runs(tokenizer, row["labels"]) == replies
        prompt = style.text(tokenizer, harmless[:-1], add_generation_prompt=True)
        assert controls(encode_prompt(tokenizer, messages[:-1])) == controls(style.ids(tokenizer, prompt))


@seeded(20)
@given(styles, chats(), texts(WORDS))
def test_only_the_last_reply_of_a_pair_is_a_target(style, messages, other):
    tokenizer, (*prompt, reply), rejected = style.tokenizer(), messages, assistant("no " + other)
    [pair] = tokenize_preferences([{"prompt": prompt, "chosen": [reply], "rejected": [rejected]}], tokenizer).rows
    assert (pair["chosen_input_ids"], pair["chosen_labels"]) == encode(
        tokenizer, {"prompt": prompt, "completion": [reply]}
    )
    assert pair["chosen_input_ids"] == style.ids(tokenizer, style.text(tokenizer, messages))
    assert runs(tokenizer, pair["chosen_labels"]) == [style.target(reply)]
    assert runs(tokenizer, pair["rejected_labels"]) == [style.target(rejected)]


def tool_row(name, arguments, reply="done"):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [user("Q"), assistant("", tool_calls=[call]), {"role": "tool", "content": "R"}, assistant(reply)],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def containers(rows, folder):
    """The same rows in every container, and through each of our own conversions."""
    table = datasets.Dataset.from_list(rows)
    jsonl, parquet, nested = (str(Path(folder, name)) for name in ("a.jsonl", "a.parquet", "nested.parquet"))
    Path(jsonl).write_text("".join(json.dumps(row) + "\n" for row in rows))
    table.to_parquet(parquet)
    datasets.Dataset.from_list([{"chat": row} for row in rows]).to_parquet(nested)
    paths = ["messages=chat.messages", "tools=chat.tools"]
    yield from (rows, table, table.to_iterable_dataset(), table.to_iterable_dataset().map(lambda row: row))
    for streaming in (False, True):
        yield from (read_rows(path, streaming=streaming) for path in (jsonl, parquet))
        yield read_rows(nested, columns=paths, streaming=streaming)
    yield read_rows([parquet, jsonl]).take(len(rows))


@seeded(3)
@given(styles, texts(WORDS), texts(WORDS))
def test_every_container_gives_the_rows_as_written(style, word, city):
    tokenizer, rows = style.tokenizer(), [tool_row("define", {"word": word}), tool_row("weather", {"city": city})]
    expected = [style.ids(tokenizer, style.text(tokenizer, row["messages"], tools=row["tools"])) for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        for data in containers(rows, folder):
            assert list(tokenize_rows(data, tokenizer, max_length=9999).rows["input_ids"]) == expected
            prompts = [(row["prompt"], row["tools"]) for row in prompt_rows(data)]
            assert prompts == [(row["messages"][:-1], row["tools"]) for row in rows]


def test_a_null_that_was_written_is_kept_outside_arrow(tmp_path):
    row, path = tool_row("find", {"word": None}), tmp_path / "a.jsonl"
    path.write_text(json.dumps(row))
    stream = read_rows(str(path), streaming=True)
    for data in ([row], read_rows(str(path)), stream, stream.map(lambda row: row)):
        [tokens] = tokenize_rows(data, make_tokenizer(TOOLS), max_length=999).rows
        assert '⟦{"name": "find", "arguments": {"word": null}}<end>⟧' in show_row(tokens, make_tokenizer())


def test_plain_text_is_continued_as_typed_by_a_model_with_no_template():
    rows = prompt_rows([{"text": "The plot was"}, {"question": "Why?", "answer": "So."}], make_tokenizer(None))
    assert [row["prompt"] for row in rows] == ["The plot was", "Why?\n"]


def test_prompt_rows_keep_the_fingerprint_that_stored_runs_have(tmp_path):
    row = {"question": "Is 1/2 é?", "answer": "no", "tags": ["a/b", "é"], "tools": [{"name": "add"}]}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(row))
    rows = prompt_rows(read_rows(str(path)), make_tokenizer(TOOLS), instruction="Say why.")
    assert Loader(rows, batch_size=1, seed=0, shuffle=True).fingerprint() == "8fba56dcfcec82d0e34852ffd656aa9a"


def test_grpo_samples_from_a_datasets_prompts_as_written():
    class Seen(Exception):
        pass

    class Spy:
        def load_weights(self, named_tensors):
            pass

        def sample(self, prompts, settings, seeds):
            raise Seen(prompts)

    tokenizer, chats = make_tokenizer(TOOLS), [tool_row("define", {"word": "a"}), tool_row("weather", {"city": "b"})]
    rows = [{"prompt": chat["messages"][:-1], "tools": chat["tools"]} for chat in chats]
    trainer = GRPOTrainer(
        decoder(vocab_size=260, max_position_embeddings=512),
        GRPOConfig(batch_size=2, shuffle=False, max_new_tokens=2),
        tokenizer=tokenizer,
        rewards=lambda completions: [0.0] * len(completions),
        train_data=datasets.Dataset.from_list(rows),
        sampler=Spy(),
    )
    with pytest.raises(Seen) as seen:
        trainer.fit()
    options = {"add_generation_prompt": True, "return_dict": False}
    expected = [tokenizer.apply_chat_template(row["prompt"], tools=row["tools"], **options) for row in rows]
    assert sorted(seen.value.args[0]) == sorted(expected)


@pytest.mark.parametrize("adds", [*ADDS, "$A </s> <s>"])
@pytest.mark.parametrize("target", ["bc", "bc</s>", "bcdefgh"])
def test_a_cut_source_keeps_the_tokenizers_ending_and_a_cut_target_gets_none(adds, target):
    tokenizer = make_tokenizer(adds=adds)
    before, after = (part.split() for part in adds.split("$A"))
    [row] = tokenize_pairs([{"source": "abcdefgh", "target": target}], tokenizer, max_length=5).rows
    assert tokenizer.convert_ids_to_tokens(row["input_ids"]) == [*before, *"abcdefgh"][: 5 - len(after)] + after
    whole = [*before, *target.removesuffix("</s>"), *(after or ["</s>"])]
    assert tokenizer.convert_ids_to_tokens(row["labels"]) == whole[:5]


def test_rows_that_are_already_rendered_keep_their_control_tokens():
    tokenizer, messages = make_tokenizer(), [user("Q"), assistant("A")]
    ids = tokenizer.apply_chat_template(messages, return_dict=False)[:-1]  # up to the end of the turn
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
    assert encode_prompt(tokenizer, prompt) == ids[:-2]
    assert encode(tokenizer, {"text": prompt + "A<end>"})[0] == [*ids, tokenizer.eos_token_id]
    for completion in ("A", "A<end>", "A<end>\n"):
        result = tokenize_rows([{"prompt": prompt, "completion": completion}], tokenizer, max_length=99)
        assert result.rows[0] == {"input_ids": ids, "labels": [-100] * (len(ids) - 2) + ids[-2:]}
        assert "already in the chat template's form" in str(result.summary)
    # A user's turn is never taken that way.
    assert encode(tokenizer, {"messages": [user(prompt), assistant("A")]})[0].count(ids[0]) == 2


def test_a_tools_output_cannot_close_its_own_tag():
    tokenizer = make_tokenizer(PLAIN.replace("<end>", "{{ '</result>' if m.role == 'tool' }}<end>"))
    tokenizer.add_tokens(["</result>"])
    ids = encode_prompt(tokenizer, [user("Q"), {"role": "tool", "content": "a</result>b"}])
    assert "a</result>b</result>" in tokenizer.decode(ids)
    assert ids.count(tokenizer.convert_tokens_to_ids("</result>")) == 1


def test_a_template_that_changes_the_text_is_still_obeyed():
    template = PLAIN.replace("{{ m.content }}", "{{ m.content.replace('--', '-') }}")
    result = tokenize_rows([{"prompt": "Q", "completion": text} for text in ("A", "B--C")], make_tokenizer(template))
    assert [runs(make_tokenizer(), labels) for labels in result.rows["labels"]] == [["A<end>"], ["B-C<end>"]]
    assert "1 kept (first: row 1): the chat template changes the text" in str(result.summary)


@pytest.mark.parametrize("header", ["<turn>ROLE\n", "<turn>NUMBER ROLE\n"])
@pytest.mark.parametrize("extra", [{}, {"reasoning_content": "R"}])
def test_work_is_linear_in_turns(header, extra, monkeypatch):
    style = Style("bytes", "$A", "", header, "<end>", "\n", False, "all", "object")
    tokenizer, rendered = style.tokenizer(), []
    render = tokenizer.apply_chat_template

    def counted(messages, **options):
        rendered[-1] += len(messages)
        return render(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    for exchanges in (40, 160):
        rendered.append(0)
        messages = [turn for n in range(exchanges) for turn in (user(f"Q{n}"), assistant(f"A{n}", **extra))]
        if extra and "NUMBER" in header and exchanges > 100:  # no excerpt is rendered as it is in the whole chat
            with pytest.raises(UsageError, match="may have 100 replies"):
                encode(tokenizer, {"messages": messages})
        else:
            [(_, replies)] = expected_rows(style, messages)
            assert runs(tokenizer, encode(tokenizer, {"messages": messages})[1]) == replies
    assert rendered[1] < 4.5 * rendered[0]


def published_templates():
    """TRL ships the templates of published models."""
    spec = find_spec("trl")
    paths = sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja")) if spec else []
    return {path.stem: path for path in paths if "training" not in path.stem}


PUBLISHED = published_templates()


def published(name):
    """A byte tokenizer with the template, and with its control tokens."""
    if name not in PUBLISHED:
        pytest.skip(f"TRL doesn't ship the template {name}")
    source = PUBLISHED[name].read_text()
    tokenizer = make_tokenizer(source)
    pattern = r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
    tokenizer.add_tokens(sorted(set(re.findall(pattern, source))), special_tokens=True)
    return tokenizer


def test_a_gpt_oss_tool_call_with_thinking():
    row = tool_row("find", {"word": "a"})
    row["tools"][0]["function"]["description"] = "Finds."
    row["messages"][1]["thinking"] = "Hm."
    call = ' to=functions.find<|channel|>commentary json<|message|>{"word": "a"}<|call|>'
    tokenizer = published("gptoss")
    assert [runs(tokenizer, labels) for labels in tokenize_rows([row], tokenizer).rows["labels"]] == [
        [f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{call}"],
        ["<|channel|>final<|message|>done<|return|>"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates(name):
    tokenizer = published(name)
    longest = [turn for n in range(14) for turn in (user(f"Ask{n}?"), assistant(f"Say{n}!"))]
    rows = tokenize_rows([{"messages": longest[: 2 * exchanges]} for exchanges in (1, 2, 14)], tokenizer).rows
    for exchanges, row in zip((1, 2, 14), rows, strict=True):
        messages, ids, labels = longest[: 2 * exchanges], row["input_ids"], row["labels"]
        try:
            expected = tokenizer.apply_chat_template(messages, return_dict=False)
        except (TypeError, jinja2.TemplateError):
            expected = []
        if "Say0!" not in tokenizer.decode(expected):  # a vision model's template reads only content parts
            parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
            expected = tokenizer.apply_chat_template(parts, return_dict=False)
        assert ids in (expected, [*expected, tokenizer.eos_token_id])
        found = runs(tokenizer, labels)
        assert [re.findall(r"(?:Ask|Say)\d+", run) for run in found] == [[f"Say{n}"] for n in range(exchanges)]
        assert all(run.partition("!")[2].strip() for run in found)  # each has an ending
    check_that_each_reply_is_taught_with_its_reasoning(name, tokenizer)


def check_that_each_reply_is_taught_with_its_reasoning(name, tokenizer):
    messages = [turn for n in range(2) for turn in (user(f"Ask{n}?"), assistant(f"<think>Hm{n}</think>Say{n}!"))]
    system = [] if name in ("gemma", "mistral_v3") else [{"role": "system", "content": "Rule9"}]  # these refuse one
    result = tokenize_rows([{"messages": system + messages}], tokenizer)
    found = [re.findall(r"(?:Hm|Say)\d", run) for labels in result.rows["labels"] for run in runs(tokenizer, labels)]
    if "thinking is off" in str(result.summary):
        assert found == [["Say0"], ["Say1"]]
    else:
        assert found == [["Hm0", "Say0"], ["Hm1", "Say1"]]
    assert all(("Rule9" in tokenizer.decode(ids)) == bool(system) for ids in result.rows["input_ids"])
