"""With default settings, all of a row is learned, and every algorithm shows the model a prompt in the same way."""

import json
import re
from pathlib import Path

import pytest
import transformers
from command import run
from helpers import decoder
from test_data_tokens import PLAIN, PROMPT, TOOLS, assistant, make_tokenizer, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lean_trainer import UsageError
from lean_trainer.data import (
    prompt_rows,
    read_rows,
    show_row,
    text_blocks,
    tokenize_pairs,
    tokenize_preferences,
    tokenize_rows,
)
from lean_trainer.rl import Completion, GRPOConfig, GRPOTrainer, Turn

SYSTEM = {"role": "system", "content": "Be brief."}
RENDERED = "<turn>user\nQ<end>\n<turn>assistant\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a recipe adds is removed afterwards


def write(rows):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def dry_run(capsys):
    """What a recipe prints about some rows."""

    def printed(command, rows, tokenizer=None, model=None):
        tokenizer = tokenizer or make_tokenizer()
        (model or decoder(vocab_size=len(tokenizer), max_position_embeddings=2048)).save_pretrained("model")
        tokenizer.save_pretrained("model")
        write(rows)
        recipe, *flags = command.split()
        run([recipe, "--model", "model", "--data", "data.jsonl", "--eval-rows", "0", "--dry-run", *flags])
        return capsys.readouterr().out

    return printed


def shown(row, tokenizer):
    """The rows that one row gives, as text with their targets marked."""
    return [show_row(each, tokenizer) for each in tokenize_rows([row], tokenizer, max_length=999).rows]


@pytest.mark.parametrize(("recipe", "reply"), [("sft", "completion"), ("dpo", "chosen")])
def test_the_default_limit_is_the_models_and_a_longer_row_is_left_out_whole(recipe, reply, dry_run):
    others = {"rejected": "no"} if recipe == "dpo" else {}
    rows = [{"prompt": "Q", reply: "a" * length + "Z", **others} for length in (1200, 3000, *[1] * 30)]
    printed = dry_run(recipe, rows)
    assert f"⟦{'a' * 1200}Z<end>⟧" in printed
    assert "31 rows" in printed and "0 rows cut, 1 left out" in printed
    assert f"⟦{'a' * 10}⟧" in dry_run(f"{recipe} --max-length 30", rows)


def test_a_long_source_and_target_are_kept_whole(dry_run):
    shape = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 257}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=260, **shape))
    printed = dry_run("seq2seq", [{"source": "s" * 700, "target": "t" * 700}], model=model)
    assert "s" * 700 in printed and f"⟦{'t' * 700}</s>⟧" in printed


def test_a_target_that_is_cut_gets_no_eos():
    tokenizer = make_tokenizer(adds="$A </s>")
    [row] = tokenize_pairs([{"source": "a", "target": "bcdefg"}], tokenizer, max_length=4).rows
    assert tokenizer.decode(row["labels"]) == "bcde"


def test_pretraining_loses_no_tokens(dry_run):
    tokenizer, rows = make_tokenizer(), [{"text": "ab" * 1000}]
    blocks = [block["input_ids"] for block in text_blocks(rows, tokenizer, length=1024)]
    assert "".join(map(tokenizer.decode, blocks)) == "ab" * 1000 + "</s>"
    assert "2,001 tokens" in dry_run("pretrain_gpt2 --max-length 1024", rows)


@pytest.mark.parametrize("recipe", ["sft", "grpo_qwen"])
def test_a_run_does_not_start_with_most_rows_left_out(recipe, dry_run):
    unknown = [{"role": "customer", "content": "Q"}, {"role": "agent", "content": "1"}]
    good, bad = {"messages": [user("Q"), assistant("1")]}, {"messages": unknown}
    with pytest.raises(UsageError, match="customer"):
        dry_run(recipe, [good] * 5 + [bad] * 45)
    assert "1 left out" in dry_run(recipe, [good] * 49 + [bad])


def test_rows_that_the_user_asked_to_leave_out_do_not_stop_a_run(dry_run):
    row = {"prompt": "Q", "completion": "A"}
    assert "8 left out" in dry_run("sft --max-length 30", [row, *[row | {"prompt": "Q" * 50}, row | {"weight": 0}] * 4])


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"context": "Ann has 3.", "question": "How many?"}, "Ann has 3.\n\nHow many?"),
        ({"passage": ["Ann has 3.", "Bo has 1."], "question": "Who?"}, "Ann has 3.\n\nBo has 1.\n\nWho?"),
        ({"context": "Ann has 3.", "prompt": "Ann has 3. How many?"}, "Ann has 3. How many?"),
        ({"instruction": "Count.", "context": "Ann has 3.", "input": "Ann"}, "Count.\n\nAnn has 3.\n\nAnn"),
        ({"instruction": "Count.", "question": "How many?"}, "Count.\n\nHow many?"),
        ({"prompt": "Count.", "input": "a b c"}, "Count.\n\na b c"),
    ],
)
def test_a_passage_is_in_the_prompt(row, prompt):
    tokenizer, opening = make_tokenizer(), f"<turn>user\n{prompt}<end>\n<turn>assistant\n⟦3<end>⟧"
    assert shown(row | {"answer": "3"}, tokenizer) == [opening + "\n"]
    [pair] = tokenize_preferences([row | {"chosen": "3", "rejected": "4"}], tokenizer, max_length=999).rows
    assert opening in show_row(pair, tokenizer)
    assert prompt_rows([row | {"answer": "3"}])[0]["prompt"] == [user(prompt)]


@pytest.mark.parametrize("label", [0, 0.0, "0", -1])
def test_a_label_of_zero_marks_a_bad_reply(label):
    with pytest.raises(UsageError, match="marks a bad reply"):
        shown({"prompt": "Q", "completion": "wrong", "label": label}, make_tokenizer())
    assert shown({"text": "A dull film.", "label": label}, make_tokenizer())  # here it is only a class


@pytest.mark.parametrize("template", [PLAIN, None])
def test_a_row_is_not_trained_without_its_tools(template, dry_run):
    row = {"prompt": "Q", "completion": "1", "tools": [{"name": "add"}]}
    with pytest.raises(UsageError, match="tools"):
        shown(row, make_tokenizer(template))
    with pytest.raises(UsageError, match="tools"):
        dry_run("grpo_qwen", [row], make_tokenizer(template))


def test_tools_that_the_system_text_describes_need_nothing_of_the_template():
    row = {"system": "You may call add.", "prompt": "Q", "completion": "1", "tools": [{"name": "add"}]}
    assert "You may call add." in shown(row, make_tokenizer())[0]


ANSWER_ONLY = "{{ m.content.split('</think>')[-1] }}"
LAST_THINKS = PLAIN.replace(
    "{{ m.content }}", "{% if loop.last %}{{ m.content }}{% else %}" + ANSWER_ONLY + "{% endif %}"
)
NONE_THINKS = PLAIN.replace("{{ m.content }}", ANSWER_ONLY).replace("assistant\n", "assistant\n<think>")


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        (LAST_THINKS, "⟦<think>R1</think>A<end>⟧\n", "⟦<think>R2</think>B<end>⟧\n"),
        (NONE_THINKS, "<think>⟦R1</think>A<end>⟧\n", "<think>⟦R2</think>B<end>⟧\n"),
    ],
)
def test_each_reply_is_learned_with_its_reasoning_after_the_prompt_that_asks_for_it(template, first, second):
    messages = [user("Q"), assistant("<think>R1</think>A"), user("Q"), assistant("<think>R2</think>B")]
    assert shown({"messages": messages}, make_tokenizer(template)) == [
        RENDERED + first,
        f"{RENDERED}A<end>\n{RENDERED}{second}",
    ]


def test_reasoning_is_learned_under_a_template_that_has_no_place_for_it():
    row = {"messages": [user("Q"), assistant("A", reasoning_content="R")]}
    assert shown(row, make_tokenizer()) == [f"{RENDERED}⟦<think>\nR\n</think>\n\nA<end>⟧\n"]


def test_system_text_that_only_a_prompt_shows_is_trained_on():
    template = (  # as Mistral's
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert shown(
        {"messages": [SYSTEM, user("Q"), assistant("A"), user("R"), assistant("B")]}, make_tokenizer(template)
    ) == [
        "[INST]Be brief.Q[/INST]⟦A</s>⟧",
        "[INST]Q[/INST]A</s>[INST]Be brief.R[/INST]⟦B</s>⟧",
    ]


def test_a_row_is_not_trained_without_a_turn_that_the_template_drops():
    tokenizer = make_tokenizer(PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(UsageError, match="drops a turn whose role is system"):
        shown({"messages": [SYSTEM, user("Q"), assistant("A")]}, tokenizer)


def calling(arguments):
    return {"messages": [user("Q"), assistant("", tool_calls=[{"function": {"name": "add", "arguments": arguments}}])]}


def test_a_calls_arguments_are_taught_as_an_object():
    tokenizer = make_tokenizer(TOOLS)
    assert shown(calling(json.dumps('{"x": 1}')), tokenizer) == shown(calling({"x": 1}), tokenizer)
    for arguments in ("[1]", [1], '"one"'):
        with pytest.raises(UsageError, match="arguments"):
            shown(calling(arguments), tokenizer)


@pytest.mark.parametrize(
    "call",
    [
        {"type": "tool_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
        {"type": "tool_call", "tool_call": {"name": "add", "arguments": {"x": 1}}},
        {"type": "tool_use", "name": "add", "input": {"x": 1}},
    ],
)
def test_reasoning_and_tool_calls_may_be_content_parts(call):
    tokenizer = make_tokenizer(TOOLS.replace("{{ m.content }}", "{{ m.reasoning_content }}:{{ m.content }}"))
    parts = [{"type": "reasoning", "value": "Hm"}, {"type": "text", "text": "Wait."}, call]
    [text] = shown({"messages": [user("Q"), assistant(parts)]}, tokenizer)
    assert text.endswith('⟦Hm:Wait.{"name": "add", "arguments": {"x": 1}}<end>⟧\n')


def word_tokenizer():
    """A base model's, which like GPT-2's joins a space to the next word, and two line breaks to each other."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ4", "ĊĊ"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ġ", "4"), ("Ċ", "Ċ")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")


@pytest.mark.parametrize(
    ("tokenizer", "prompt", "reply"),
    [
        (word_tokenizer(), "Q: 2+2\nA: ", "4"),
        (word_tokenizer(), "Q: 2+2\nA:", " 4"),
        (word_tokenizer(), "2+2?\n\n", "4"),
        (make_tokenizer(None), "Q: 2+2\nA: ", "4"),
        (make_tokenizer(), RENDERED, "4"),
        (make_tokenizer(), [user(RENDERED + "So")], "4"),
    ],
)
def test_sft_dpo_and_grpo_show_a_prompt_as_the_same_ids(tokenizer, prompt, reply, dry_run):
    row = {"prompt": prompt, "completion": reply}
    [sft] = tokenize_rows([row], tokenizer, max_length=99).rows
    [dpo] = tokenize_preferences(
        [{"prompt": prompt, "chosen": reply, "rejected": reply + "0"}], tokenizer, max_length=99
    ).rows
    assert (dpo["chosen_input_ids"], dpo["chosen_labels"]) == (sft["input_ids"], sft["labels"])
    assert tokenizer.convert_ids_to_tokens(sft["input_ids"]).count("<turn>") in (0, 2)

    Path("score.py").write_text("def score(completions):\n    return [0.0] * len(completions)\n")
    printed = dry_run("grpo_qwen --reward score.py:score", [row], tokenizer)
    ids = sft["input_ids"][: sft["labels"].count(-100)]
    assert f"\n{tokenizer.decode(ids)}\nOther columns" in printed
    assert sampled_prompts(tokenizer, ["4"], rows=prompt_rows([row], tokenizer)) == [ids]


def test_the_instruction_leaves_a_prompts_own_ending_in_place(dry_run):
    row = {"prompt": "Q: 2+2\nA: ", "answer": "4"}
    assert "Add.\nQ: 2+2\nA: \n" in dry_run("grpo_qwen --instruction Add.", [row], make_tokenizer(None))
    printed = dry_run("grpo_qwen --instruction Add.", [row | {"prompt": [user(RENDERED)]}])
    assert "\n<turn>user\nQ\nAdd.<end>\n<turn>assistant\n\n" in printed and printed.count("<turn>user") == 1


def test_verls_ground_truth_is_the_answer():
    row = {"prompt": [user("Q")], "reward_model": {"style": "rule", "ground_truth": "4"}}
    assert prompt_rows([row])[0].get("answer") == "4"


OPENAI = {
    "input": {"messages": [user("Q")], "tools": [], "parallel_tool_calls": True},
    "preferred_output": [assistant("yes")],
    "non_preferred_output": [assistant("no")],
}


def test_openais_pairs_are_read_as_they_are(dry_run):
    assert f"Chosen:\n{RENDERED}⟦yes<end>⟧\n\nRejected:\n{RENDERED}⟦no<end>⟧" in dry_run("dpo", [OPENAI])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "Chosen": "yes", "rejected": "no"},
        {"prompt": "Q", "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"prompt": [user("Q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"prompt": [user("Q")], "chosen": [user("Q"), assistant("yes")], "rejected": [user("Q"), assistant("no")]},
        {"prompt": "Q", "chosen": [user("Q"), assistant("yes")], "rejected": [user("Q"), assistant("no")]},
        {"conversations": [user("Q")], "chosen": assistant("yes"), "rejected": assistant("no")},
        {"chosen": "Human: Q\n\nAssistant: yes", "rejected": "Human: Q\n\nAssistant: no"},
        OPENAI,
    ],
)
def test_the_advice_for_training_on_the_chosen_side_can_be_followed(row):
    tokenizer = make_tokenizer()
    write([row])
    with pytest.raises(UsageError, match="preference pair") as refusal:
        tokenize_rows(read_rows("data.jsonl"), tokenizer, max_length=99)
    advice = re.findall(r"--columns (\w+=\w+)", str(refusal.value))
    [chosen] = tokenize_rows(read_rows("data.jsonl", columns=advice), tokenizer, max_length=99).rows
    assert show_row(chosen, tokenizer) in (f"{RENDERED}⟦yes<end>⟧\n", "H⟦uman: Q\n\nAssistant: yes</s>⟧")


def test_a_reply_is_never_trained_without_its_prompt():
    assert shown({"prompt": "Q", "messages": [assistant("A")]}, make_tokenizer()) == [f"{RENDERED}⟦A<end>⟧\n"]
    with pytest.raises(UsageError, match="no prompt"):
        shown({"messages": [assistant("A")]}, make_tokenizer())


class Scripted:
    """A sampler that gives these replies in turn, each up to its first stop token."""

    def __init__(self, tokenizer, replies):
        self.replies, self.prompts = [tokenizer.encode(reply) for reply in replies], []

    def load_weights(self, named_tensors):
        pass

    def sample(self, prompts, settings, seeds):
        if prompts[0] not in self.prompts:
            self.prompts.append(prompts[0])
        ids = self.replies[len(self.prompts) - 1]
        ids = ids[: next((n + 1 for n, token in enumerate(ids) if token in settings.stop_token_ids), None)]
        return [[Completion(ids, [-4.0] * len(ids), True)] * settings.group_size for _ in prompts]


def sampled_prompts(tokenizer, replies, *, rows=None, answer=None, stops=()):
    """What the sampler is asked to continue in one episode, whose environment gives `answer` to each reply."""

    class Environment:
        def __init__(self, row):
            pass

        def step(self, reply):
            return Turn(answer)

    sampler, rows = Scripted(tokenizer, replies), rows or [{"prompt": [user("Q")]}]
    model = decoder(vocab_size=len(tokenizer), eos_token_id=tokenizer.convert_tokens_to_ids([*stops, "</s>"]))
    config = GRPOConfig(batch_size=1, group_size=2, max_steps=1, max_turns=len(replies) if answer else None)
    options = {"environment": Environment} if answer else {"rewards": lambda completions: [0.0] * len(completions)}
    GRPOTrainer(model, config, tokenizer=tokenizer, train_data=rows, sampler=sampler, **options).fit()
    return sampler.prompts


def after_first_prompt(template, tokens, reply, answer, stops=()):
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(tokens, special_tokens=True)
    first, second = sampled_prompts(tokenizer, [reply, "</s>"], answer=answer, stops=stops)
    return tokenizer.decode(second[len(first) :])


def test_sampling_stops_at_the_templates_end_of_turn():
    assert after_first_prompt(PLAIN, [], "A<end>\n<turn>user\nMore</s>", [user("Q")]) == f"A<end>\n{RENDERED}"


def result(name, content):
    return {"role": "tool", "name": name, "content": content}


# Results follow their calls inside the model's turn, under the name of the call that has their id.
GEMMA_4 = (
    "{% for m in messages if m.role != 'tool' %}<turn>{{ m.role }}\n{% for call in m.tool_calls %}"
    "<call>{{ call.function | tojson }}{% endfor %}{% for result in messages if result.role == 'tool' %}"
    "{% for call in m.tool_calls if call.id == result.tool_call_id %}"
    "<result>{{ call.function.name }}:{{ result.content }}</result>{% endfor %}{% endfor %}"
    "{% if not m.tool_calls %}{{ m.content }}<end>{% elif messages[-1] == m %}<result>{% endif %}{% endfor %}"
    "{% if messages[-1].role != 'tool' %}" + PROMPT + "{% endif %}"
)


@pytest.mark.parametrize(("ending", "added"), [("<result>", ""), ("<end>", "<result>")])
def test_each_of_a_turns_tool_results_has_its_own_name(ending, added):
    tokens, results = ["<call>", "<result>", "</result>"], [result("add", "3"), result("echo", "hi")]
    text = after_first_prompt(GEMMA_4, tokens, f"<call>a<call>b{ending}", results, stops=["<result>", "<end>"])
    assert text == f"<call>a<call>b{ending}{added}add:3</result><result>echo:hi</result>"


# The last reply ends with another token than earlier ones do.
GPT_OSS = PLAIN.replace("<end>\n", "{{ '<return>' if loop.last and m.role == 'assistant' else '<end>' }}")
# Nothing ends a turn but the next one's role.
GLM = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "reply", "answer", "expected"),
    [
        (GPT_OSS, "A<return>", user("R"), "A<return><turn>user\nR<end><turn>assistant\n"),
        (GLM, "A</s>", user("R"), "A</s><user>R<assistant>"),
        (GLM, "A<user>", result("add", "3"), "A<user><tool>3<assistant>"),
        (GLM, "A<user>", user("R"), "A<user>R<assistant>"),
    ],
)
def test_between_turns_come_one_ending_and_then_the_role(template, reply, answer, expected):
    stops = ["<return>", "<user>", "<tool>"]
    assert after_first_prompt(template, [*stops, "<assistant>"], reply, [answer], stops) == expected
