"""Tool calls under the chat templates of published models, with no response template given."""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
from episodes import ROWS, Says, Seeded, trainer_for
from helpers import decoder
from test_data_templates import PUBLISHED, published
from test_data_tokens import make_tokenizer

from lean_trainer.rl import Completion
from lean_trainer.rl.answers import answer_reward

# Mistral's two older formats, which TRL doesn't ship. The model writes an id, and the result must repeat it.
WITH_IDS = (
    "{{ '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' if tools }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
    "{{ raise_exception('a bad id') if m.tool_call_id | length != 9 }}"
    "[TOOL_RESULTS]{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.tool_calls %}CALLS</s>{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
OWN = {
    "mistral_list": "[TOOL_CALLS] [{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}]",
    "mistral_ids": "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
}
FAMILIES = ["qwen3", "qwen3_5_think", "qwen3_coder_v2", "llama3_1", "mistral_medium_3_5", *OWN]
FAMILIES += ["glm4_7", "gemma4_v5", "gptoss"]
WITHOUT_TOOLS = "qwen2_5_vl|llama3_1_v2"
VERSIONS = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in PUBLISHED
    if re.match("qwen2_5|qwen3|llama3_[12]|mistral_(large|medium)|glm|gemma4", name)
    and not (name in FAMILIES or re.fullmatch(WITHOUT_TOOLS, name))
]
BOOKING = {"code": "007", "note": ' a "b"\n\tc, d:{é}', "nights": 2, "paid": False, "rooms": [{"beds": [1, 2.5]}]}


def book(code: str, note: str, nights: int, paid: bool, rooms: list[dict]) -> str:
    """Book rooms.

    Args:
        code: The hotel's code.
        note: For the hotel.
        nights: How many.
        paid: Whether it is paid.
        rooms: What each has.
    """
    given = {"code": code, "note": note, "nights": nights, "paid": paid, "rooms": rooms}
    return "Booked" if repr(given) == repr(BOOKING) else repr(given)


def today() -> str:
    """Tell the day."""
    return "Monday"


@cache
def tokenizer_of(name):
    tokenizer = make_tokenizer(WITH_IDS.replace("CALLS</s>", OWN[name] + "</s>")) if name in OWN else published(name)
    tags = re.findall(
        r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]", tokenizer.chat_template
    )
    tokenizer.add_tokens(sorted({*tags}))
    tokenizer.add_tokens(re.findall(r'<\|"\|>', tokenizer.chat_template)[:1], special_tokens=True)
    return tokenizer


def play(name, sampler, **options):
    """One episode. The model's own config names no stop token but EOS."""
    tokenizer = tokenizer_of(name)
    model = decoder(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=9999)
    options = ({} if "agent" in options else {"tools": [book, today]}) | options
    trainer = trainer_for(
        model, tokenizer=tokenizer, sampler=sampler, rewards=answer_reward, group_size=2, max_new_tokens=999, **options
    )
    row = ROWS[0] | {"answer": "42"}
    if thinks(name):
        row["chat_template_kwargs"] = {"enable_thinking": True}
    [[episode, _]] = trainer.rollouts.sample(trainer.learner, [row], step=0)
    assert episode.error is None
    return episode


def thinks(name):
    return "enable_thinking" in tokenizer_of(name).chat_template


class Recites(Seeded):
    """It goes on with the text from wherever the prompt ends, until a stop token."""

    def __init__(self, tokenizer, text):
        self.tokenizer, self.text = tokenizer, text

    def sample(self, prompts, settings, seeds):
        return [[self.reply(prompt, settings.stop_token_ids)] * settings.group_size for prompt in prompts]

    def reply(self, prompt, stops):
        shown = self.tokenizer.decode(prompt)
        assert self.text[: len(shown)] == shown
        ids = self.tokenizer.encode(self.text[len(shown) :])
        ids = ids[: next(index for index, token in enumerate(ids) if token in stops) + 1]
        return Completion(ids, [-1.0] * len(ids), True)


def finished_chat(name):
    """Two turns of calls and an answer, as the template renders them."""
    calls = [("book", BOOKING, "Booked"), ("today", {}, "Monday")]
    turns = [calls[:1] if name.startswith(("llama", "gptoss")) else calls, calls[1:]]  # these make one call at a time
    thought, chat = {"reasoning_content": "Is it 41?"}, list(ROWS[0]["prompt"])
    for turn in turns:
        ids = [f"id{len(chat)}abcde{number}" for number in range(len(turn))]
        functions = [{"name": tool, "arguments": arguments} for tool, arguments, _ in turn]
        made = [{"id": id_, "type": "function", "function": each} for id_, each in zip(ids, functions, strict=True)]
        chat.append({"role": "assistant", "content": "", "tool_calls": made, **thought})
        chat += [{"role": "tool", "tool_call_id": id_, "content": c[2]} for id_, c in zip(ids, turn, strict=True)]
    chat.append({"role": "assistant", "content": "It is 42.", "thinking": "Is it 41?", **thought})
    text = tokenizer_of(name).apply_chat_template(chat, tools=[book, today], tokenize=False, enable_thinking=True)
    return text.rstrip() + "<|user|>" * name.startswith("glm")  # GLM ends a reply with the next role


async def over_the_wire(policy, row):
    """It keeps its messages as an OpenAI client does."""
    messages = list(row["prompt"])
    while calls := (reply := await policy.chat(messages, tools=[book, today])).get("tool_calls"):
        sent = [c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}} for c in calls]
        messages.append({"role": "assistant", "content": reply["content"] or None, "refusal": None, "tool_calls": sent})
        for call in calls:
            result = {"book": book, "today": today}[call["function"]["name"]](**call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert len(set(ids)) == len(ids)
    return float(reply["content"] == "It is 42.")


@pytest.mark.parametrize("name", [*FAMILIES, *VERSIONS])
def test_an_episode_is_what_the_template_renders_for_the_finished_chat(name):
    tokenizer, text = tokenizer_of(name), finished_chat(name)
    episode = play(name, Recites(tokenizer, text))
    [row] = episode.sequences
    assert tokenizer.decode(row["input_ids"]) == text
    assert (episode.replies, episode.reward) == (3, 1)
    assert not re.search("Booked|Monday", tokenizer.decode(episode.token_ids))

    own = play(name, Recites(tokenizer, text), agent=over_the_wire)
    assert (own.sequences, own.rewards["agent"]) == ([row], 1)


def xml(body):
    return f"</think><tool_call>\n<function=today>\n{body}</tool_call>"


CALL = '<tool_call>{"name": "today", "arguments": {}}</tool_call>'
HARMONY = "<|channel|>analysis<|message|>Say to=functions.book?<|end|><|start|>assistant<|channel|>"
GLM, GEMMA = "<tool_call>today</tool_call>", "<|tool_call>call:today{}<tool_call|>"
MISTRAL = "[TOOL_CALLS]today[ARGS]{}"
LLAMA = '{"name": "today", "parameters": {}}'


@pytest.mark.parametrize(
    ("name", "reply", "results"),
    [
        ("qwen3", f"<think>{CALL}</think>No.<|im_end|>", ""),
        ("qwen3_thinking_2507", f"{CALL}</think>No.<|im_end|>", ""),  # the prompt opens the reasoning
        ("qwen3", f"<tool_call>{{oops</tool_call>{CALL}{CALL[:-12]}<|im_end|>", "Error Monday Error"),
        ("qwen3", CALL.replace("{}", "[1]") + CALL.replace("today", "<b>") + "<|im_end|>", "Error Error"),
        ("qwen3_5_think", xml("</function>\n") + xml("<parameter=a>\n1\n</function>") + "<|im_end|>", "Monday Error"),
        ("qwen3_5_think", xml("stray</function>") + xml("</function>")[:-12] + "<|im_end|>", "Error Error"),
        ("qwen3_5_think", xml("<parameter=a>1<parameter=b>2</parameter></function>") + "<|im_end|>", "Error"),
        ("glm4_7", f"</think>{GLM.replace('day', 'day<arg_key>a')}{GLM}<|observation|>", "Error Monday"),
        ("llama3_1", '{"name": "Ann", "age": 42}<|eot_id|>', ""),
        ("llama3_1", f"<|python_tag|>{LLAMA}<|eom_id|>", "Monday"),
        ("llama3_1", f"{LLAMA}; {LLAMA}<|eot_id|>", "Error"),
        ("mistral_medium_3_5", f"{MISTRAL[:-1]}{MISTRAL}[TOOL_CALLS]</s>", "Error Monday Error"),
        ("mistral_list", '[TOOL_CALLS] [{"name": "today", "arguments": {}}, 7]</s>', "Monday Error"),
        ("mistral_list", '[TOOL_CALLS] [{"name": "today"</s>', "Error"),
        ("gemma4_v5", f"{GEMMA.replace('{}', '{a}')}{GEMMA}<|tool_response>", "Error Monday"),
        ("gptoss", HARMONY + "commentary to=functions.today <|constrain|>json<|message|>{}<|call|>", "Monday"),
        ("gptoss", HARMONY + "commentary to=functions.today<|message|>{<|call|>", "Error"),
        ("gptoss", HARMONY + "final<|message|>Write to=me.<|return|>", ""),
    ],
)  # fmt: skip
def test_only_whole_calls_are_made_and_the_model_is_told_of_the_others(name, reply, results):
    tokenizer = tokenizer_of(name)
    episode = play(name, Says(tokenizer, reply, "</think>Done</s>"))
    answers = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert [re.sub(r": (a call|a reply|calls)\b.*", "", answer) for answer in answers] == results.split()
    [row] = episode.sequences
    assert reply in tokenizer.decode(row["input_ids"]) and episode.replies == 1 + bool(results)


def test_a_call_that_is_cut_off_is_not_made_by_anothers_response_template():
    from trl.chat_template_utils import qwen3_5_template

    class CutOff(Says):
        def sample(self, *arguments):
            return [[replace(each, finished=False) for each in group] for group in super().sample(*arguments)]

    sampler = CutOff(tokenizer_of("qwen3_5_think"), xml("</function>") + xml("<parameter=a>")[:-12], "No")
    episode = play("qwen3_5_think", sampler, response_template=qwen3_5_template)
    assert [each["content"] for each in episode.messages[1:3]] == [
        "Monday",
        "Error: the call is malformed or unfinished.",
    ]


def test_bare_values_get_the_types_of_a_schema_that_pydantic_wrote():
    properties = {"room": {"$ref": "#/$defs/Room"}, "floor": {"anyOf": [{"$ref": "#/$defs/Floor"}]}}
    definitions = {"Room": {"type": "object"}, "Floor": {"enum": ["1", "2"]}}
    schema = {"name": "today", "parameters": {"properties": properties, "$defs": definitions}}
    seen = []

    async def agent(policy, row):
        seen.append(await policy.chat(row["prompt"], tools=[{"type": "function", "function": schema}]))

    body = '<parameter=room>\n{"beds": 2}\n</parameter>\n<parameter=floor>\n1\n</parameter>\n</function>\n'
    reply = "Hm." + xml(body).replace("</think>", "</think>So:") + "<|im_end|>"
    play("qwen3_5_think", Says(tokenizer_of("qwen3_5_think"), reply), agent=agent)
    assert (seen[0]["reasoning_content"], seen[0]["content"]) == ("Hm.", "So:")
    assert seen[0]["tool_calls"][0]["function"]["arguments"] == {"room": {"beds": 2}, "floor": "1"}


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": None},
        {"properties": {"room": {"enum": None}}},
        {"properties": {"room": {"$ref": "#/$defs/Any"}}, "$defs": {"Any": True}},
    ],
)
def test_a_schema_that_cant_be_read_leaves_a_bare_value_as_text(parameters):
    tools, seen = [{"type": "function", "function": {"name": "today", "parameters": parameters}}], []

    async def agent(policy, row):
        seen.append(await policy.chat(row["prompt"], tools=tools))

    reply = xml("<parameter=room>\n2\n</parameter>\n</function>\n") + "<|im_end|>"
    play("qwen3_5_think", Says(tokenizer_of("qwen3_5_think"), reply), agent=agent)
    assert seen[0]["tool_calls"][0]["function"]["arguments"] == {"room": "2"}


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_a_fresh_context_may_be_in_openais_wire_format(name):
    call = {"id": "call_1", "type": "function", "function": {"name": "today", "arguments": {"a": 1}}}
    chat = [*ROWS[0]["prompt"], {"role": "assistant", "content": "", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "call_1", "content": "Monday"}, {"role": "assistant", "content": "Ok"}]
    chat += ROWS[1]["prompt"]
    wire = json.loads(json.dumps(chat))
    wire[1]["content"], wire[1]["tool_calls"][0]["function"]["arguments"], wire[3]["tool_calls"] = None, '{"a":1}', None

    async def agent(policy, row):
        await policy.chat(wire, tools=[today])

    tokenizer = tokenizer_of(name)
    [row] = play(name, Says(tokenizer, "</s>"), agent=agent).sequences
    expected = tokenizer.apply_chat_template(chat, tools=[today], add_generation_prompt=True, return_dict=False)
    assert row["input_ids"][:-1] == expected


def test_of_two_replies_that_differ_only_in_reasoning_the_one_passed_back_is_continued():
    tokenizer = tokenizer_of("qwen3")

    class Thinks(Seeded):
        def sample(self, prompts, settings, seeds):
            replies = [tokenizer.encode(f"<think>{seed}</think>Yes<|im_end|>") for seed in seeds]
            return [[Completion(ids, [-1.0] * len(ids), True)] * settings.group_size for ids in replies]

    async def agent(policy, row):
        for reply in [await policy.chat(row["prompt"], tools=[today]) for _ in range(2)]:
            await policy.chat([*row["prompt"], reply, {"role": "user", "content": "Sure?"}], tools=[today])

    rows = play("qwen3", Thinks(), agent=agent).sequences
    assert [tokenizer.decode([label for label in row["labels"] if label >= 0]).count("Yes") for row in rows] == [2, 2]
