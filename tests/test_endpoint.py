"""The endpoint, through OpenAI's own client and real HTTP. The same agent on `policy.chat` is the reference."""

import asyncio
import json
import os
import resource
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import httpx2
import openai
import pytest
from episodes import ROWS, Says, Seeded, ids_of, records_of, trainer_for
from fake_vllm import FakeServer
from helpers import assert_close, decoder, tokenizer
from layouts import LAYOUTS
from ranks import run_ranks
from test_data_templates import published
from transformers.utils import get_json_schema

from lean_trainer.rl import Completion, VLLMSampler, calculator, to_rows

TOOLS = [get_json_schema(calculator)]
END = "<|im_end|>"


@pytest.fixture(autouse=True)
def without_certificates(monkeypatch, tmp_path):
    """Reading them is most of what it costs to make a client."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


def user(text):
    return {"role": "user", "content": text}


def client_of(policy, **options):
    return openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key, **options)


def ask(policy, text="Q", **fields):
    return client_of(policy).chat.completions.create(**{"model": "any", "messages": [user(text)]} | fields)


def groups_of(agent, sampler=None, rows=ROWS[:1], model=None, **options):
    trainer = trainer_for(model, agent=agent, sampler=sampler or Seeded(), **{"group_size": 2} | options)
    try:
        return trainer.rollouts.sample(trainer.learner, rows, step=0)
    finally:
        trainer.rollouts.close()


def episode_of(agent, *arguments, **options):
    episode = groups_of(agent, *arguments, **options)[0][0]
    assert episode.error is None
    return episode


# One agent, and three ways for it to reach the policy


def chat_with(way, policy):
    async def direct(messages, max_tokens=None, **fields):
        return await policy.chat(messages, max_new_tokens=max_tokens, **fields)

    async def whole(messages, **fields):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            completion = await client.chat.completions.create(model="any", messages=messages, **fields)
        return completion.choices[0].message.model_dump()

    async def streamed(messages, **fields):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in await client.chat.completions.create(
                model="any", messages=messages, stream=True, **fields
            ):
                state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0].message.model_dump()

    return {"direct": direct, "whole": whole, "streamed": streamed}[way]


async def plan_and_answer(chat, row):
    """It continues a conversation, makes calls at once, and opens fresh contexts."""
    messages = [user(f"Plan {row['secret']}")]
    messages += [await chat(messages, max_tokens=3), user("Go on")]
    replies = await asyncio.gather(chat(messages, stop=["e", "t"]), chat([user("Aside")]))
    last = await chat([user("".join(reply["content"] for reply in replies))])
    return sum(map(ord, last["content"])) % 7


async def converse(chat, row):
    """One call at a time. With a lag the sampler's rounding is in the loss, and it depends on what comes together."""
    messages = [user(f"Talk {row['secret']}")]
    for _ in range(2 + row["secret"] % 2):
        messages += [await chat(messages), user("Go on")]
    return sum(map(ord, messages[-2]["content"])) % 7


async def calculate(chat, row):
    messages = [user(f"Sum {row['secret']}")]
    while (reply := await chat(messages, tools=TOOLS)).get("tool_calls") and len(messages) < 6:
        messages.append(reply)
        for call in reply["tool_calls"]:
            arguments = call["function"]["arguments"]
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": calculator(**arguments)})
    return len(messages)


class CallsTools(Seeded):
    """By its seed, a reply makes no call, one or two, in JSON that no serialiser would write."""

    def __init__(self, own_tokenizer):
        self.encode = own_tokenizer.encode

    def sample(self, prompts, settings, seeds):
        call = '<tool_call>{"name":"calculator","arguments":{ "expression":"%d*7"}}</tool_call>'
        replies = [self.encode((call % (seed % 10) * (seed % 3) or "Done") + END) for seed in seeds]
        return [[Completion(ids, [-4.0] * len(ids), True)] for ids in replies]


def with_tools(sampler_of):
    own = published("qwen2_5")
    model = decoder(vocab_size=len(own), eos_token_id=own.convert_tokens_to_ids(END), max_position_embeddings=2048)
    return {"model": model, "tokenizer": own, "sampler": sampler_of(own), "max_new_tokens": 200}


def trained(way, program, layout="single", **options):
    async def agent(policy, row):
        return await program(chat_with(way, policy), row)

    options |= with_tools(CallsTools) | {"max_steps": 1} if program is calculate else {}
    options = {"batch_size": 2, "group_size": 2, "max_steps": 2} | options
    trainer = trainer_for(agent=agent, strategy=LAYOUTS[layout][1](), **options)
    records = records_of(trainer)
    assert all(record["lost_episodes"] == 0 and record["turns"] > 1 for record in records)
    assert any(record["grad_norm"] > 0 for record in records)
    return {name: weight.clone() for name, weight in trainer.learner.named_weights()}


def compare(program, ways, layout="single", **options):
    expected = trained("direct", program, layout, **options)
    for way in ways:
        assert_close(trained(way, program, layout, **options), expected, 0)


@pytest.mark.parametrize("program", [plan_and_answer, calculate])
def test_an_openai_agent_gives_the_weights_of_the_same_agent_on_chat(program):
    compare(program, ["whole", "streamed"])


def compare_both(layout):
    compare(plan_and_answer, ["whole"], layout, max_steps=1)
    compare(converse, ["whole"], layout, max_lag=1)
    compare(calculate, ["streamed"], layout)


@pytest.mark.slow
def test_it_does_so_on_two_ranks_and_with_a_lag():
    run_ranks(2, compare_both, "ddp2")


@pytest.mark.slow
def test_it_does_so_with_vllm(tmp_path):
    decoder().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    server = FakeServer(tmp_path / "model").start().wait()
    try:
        direct, served = (
            trained(way, plan_and_answer, sampler=VLLMSampler(server.url), max_lag=1, max_episode_tokens=100)
            for way in ("direct", "whole")
        )
    finally:
        server.kill()
    assert_close(served, direct, 0)


def test_the_order_in_which_requests_come_decides_no_row():
    def rows(slow):
        async def agent(policy, row):
            async def say(word):
                await asyncio.sleep(0.3 * (word == slow))
                await chat_with("whole", policy)([user(word)])

            await asyncio.gather(say("a"), say("b"))
            await say("End")

        episode = episode_of(agent)
        assert episode.messages[-2] == user("End")
        return to_rows([[episode]])

    assert rows("a") == rows("b")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["threads", "async"])
def test_256_episodes_at_once_lose_none(kind):
    """Nothing is sampled until all have asked, with fewer open files allowed at first than that takes."""
    all_ready, asked = threading.Barrier(256), []

    class Waits(Seeded):
        def sample(self, prompts, settings, seeds):
            while len(asked) < 256:
                time.sleep(0.05)
            return super().sample(prompts, settings, seeds)

    def in_thread(policy, row):
        client, messages = client_of(policy), [user("Q")]
        all_ready.wait(timeout=120)
        asked.append(policy.api_key)
        messages += [client.chat.completions.create(model="any", messages=messages).choices[0].message, user("On")]
        return client.chat.completions.create(model="any", messages=messages).usage.total_tokens

    async def on_loop(policy, row):
        client, messages = openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key), [user("Q")]
        asked.append(policy.api_key)
        first = await client.chat.completions.create(model="any", messages=messages)
        messages += [first.choices[0].message, user("On")]
        return (await client.chat.completions.create(model="any", messages=messages)).usage.total_tokens

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        groups = groups_of(in_thread if kind == "threads" else on_loop, Waits(), ROWS[:4], group_size=64)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for episode in (episode for group in groups for episode in group):
        assert (episode.error, episode.replies) == (None, 2)
        assert [episode.reward] == [len(sequence["input_ids"]) for sequence in episode.sequences]
    assert len(set(asked)) == 256


# What a reply holds


@pytest.mark.parametrize(
    ("fields", "content", "sampled", "reason"),
    [
        ({}, "one two", "one two<eos>", "stop"),
        ({"stop": " t"}, "one", "one t", "stop"),
        ({"stop": ["wo", "ne"]}, "o", "one", "stop"),
        ({"max_tokens": 2}, "on", "on", "length"),
        ({"max_completion_tokens": 2, "stop": "two"}, "on", "on", "length"),
    ],
)
def test_a_reply_has_its_usage_and_token_ids_whole_or_streamed(fields, content, sampled, reason):
    class Counts(Seeded):
        def sample(self, prompts, settings, seeds):
            ids = ids_of("one two<eos>")[: settings.max_new_tokens]
            return [[Completion(ids, [-1.0] * len(ids), len(ids) == 8)] for _ in prompts]

    prompt, ids = ids_of("u:Q<eos>a:"), ids_of(sampled)

    def agent(policy, row):
        whole = ask(policy, extra_body={"return_token_ids": True}, **fields)
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        first, second, last = ask(policy, extra_body={"return_token_ids": True}, **stream, **fields)
        assert whole.choices[0].message.content == first.choices[0].delta.content == content
        assert whole.choices[0].finish_reason == second.choices[0].finish_reason == reason
        assert whole.prompt_token_ids == first.prompt_token_ids == prompt
        assert whole.choices[0].token_ids == first.choices[0].token_ids == ids
        assert whole.usage == last.usage and (last.usage.prompt_tokens, last.usage.completion_tokens) == (6, len(ids))
        assert [model.id for model in client_of(policy).models.list()] == ["policy"]

    assert episode_of(agent, Counts(), max_new_tokens=9).token_ids == ids * 2


def test_a_tool_call_that_cant_be_read_is_text_and_can_be_continued():
    text = "<tool_call>{oops</tool_call>"

    def agent(policy, row):
        choice = ask(policy, tools=TOOLS).choices[0]
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
        ask(policy, tools=TOOLS, messages=[user("Q"), choice.message, user([{"type": "text", "text": "Again"}])])

    episode = episode_of(agent, **with_tools(lambda own: Says(own, text + END, "Done" + END)))
    assert (episode.replies, len(episode.sequences)) == (2, 1)


def test_the_runs_sampling_settings_hold_and_the_agent_is_told_once(caplog):
    def asking(**fields):
        return lambda policy, row: len(ask(policy, **fields).choices)

    expected = groups_of(asking(temperature=0.7, top_p=1, n=1, user="me"), temperature=0.7)
    assert not caplog.messages
    assert groups_of(asking(temperature=0, top_p=0.5, max_tokens=99), temperature=0.7) == expected
    told = sorted(message.split()[4] for message in caplog.messages)
    assert told == ["max_tokens=99,", "temperature=0,", "top_p=0.5,"]


# Errors


def test_what_cant_be_honoured_gets_openais_error_and_the_episode_goes_on():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {}}}
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{"}}
    cases = [
        ({"messages": [user([image])]}, 400, None, "only text"),
        ({"n": 2}, 400, "unsupported_value", "n can only be 1"),
        ({"response_format": schema}, 400, "unsupported_value", "response_format"),
        ({"tool_choice": "required"}, 400, "unsupported_value", "tool_choice"),
        ({"extra_body": {"best_of": 3}}, 400, "unsupported_parameter", "best_of"),
        ({"max_tokens": 0}, 400, None, "max_tokens"),
        ({"stop": [""]}, 400, None, "none of them empty"),
        ({"tools": [{"type": "custom"}]}, 400, None, "function tools"),
        ({"messages": []}, 400, None, "Messages must be"),
        ({"messages": "Q"}, 400, None, "must be a list"),
        ({"messages": [{"role": "robot", "content": "Q"}]}, 400, None, "role"),
        ({"messages": [user("Q"), {"role": "assistant", "tool_calls": [call]}]}, 400, None, "JSON"),
        ({"messages": [user("?" * 200)]}, 400, "context_length_exceeded", "max_episode_tokens"),
        ({"messages": [user("?" * 300)]}, 400, "context_length_exceeded", "max_episode_tokens"),  # the row's own
        ({"messages": [user("?" * 4 * 2**20)]}, 413, "request_too_large", "4 MiB"),
    ]

    def agent(policy, row):
        for fields, status, code, words in cases:
            with pytest.raises(openai.APIStatusError, match=words) as caught:
                ask(policy, **fields)
            assert (caught.value.status_code, caught.value.code) == (status, code)
            assert caught.value.type == "invalid_request_error"
        with pytest.raises(openai.NotFoundError, match="chat/completions"):
            client_of(policy).responses.create(model="any", input="Q")
        headers = {"Authorization": f"Bearer {policy.api_key}"}
        for body in (b"{", b"[]", b"\xff", b'{"messages": [{"role": "user", "content": "\\ud800"}]}'):
            response = httpx2.post(f"{policy.base_url}/chat/completions", content=body, headers=headers)
            assert response.status_code == 400 and response.json()["error"]["message"]
        ask(policy)

    assert episode_of(agent, rows=[{"prompt": [user("?" * 300)]}], max_episode_tokens=100).replies == 1


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_episode_tokens": 25}])
def test_a_limit_ends_the_episode_as_it_does_on_chat(limit):
    def played(way):
        async def agent(policy, row):
            messages, chat = [user("Go")], chat_with(way, policy)
            while row["secret"] or len(messages) == 1:
                messages += [await chat(messages), user("On")]
            return 1

        return groups_of(agent, rows=ROWS[:2], **limit)

    short, endless = played("whole")
    assert [short, endless] == played("direct")
    assert [(each.error, each.replies > 1) for each in endless] == [(None, True)] * 2


def test_a_mistake_after_a_limit_still_loses_the_episode():
    def agent(policy, row):
        reply = ask(policy).choices[0].message
        try:
            ask(policy, messages=[user("Q"), reply, user("On")])
        except openai.BadRequestError:
            return 1 / 0

    assert "ZeroDivisionError" in groups_of(agent, max_turns=1)[0][0].error


@pytest.mark.parametrize("by", ["client", "agent"])
def test_a_retried_request_is_trained_on_once_and_two_equal_ones_twice(by):
    retried = threading.Semaphore(0)

    class Slow(Seeded):
        def sample(self, prompts, settings, seeds):
            assert self.calls or (retried.acquire(timeout=60) and retried.acquire(timeout=60))
            return super().sample(prompts, settings, seeds)

    def agent(policy, row):
        attempts = []

        def before(request):
            attempts.append(request)
            if len(attempts) == 1:
                request.extensions["timeout"] = httpx2.Timeout(60, read=0.2).as_dict()
            elif len(attempts) == 2:
                retried.release()

        http = httpx2.Client(event_hooks={"request": [before]})
        client = client_of(policy, http_client=http, max_retries=int(by == "client"))
        for _ in range(2 if by == "client" else 3):
            with suppress(openai.APITimeoutError):
                client.chat.completions.create(model="any", messages=[user("Q")])
        return len(attempts)

    episode, expected = episode_of(agent, Slow()), episode_of(lambda policy, _: [ask(policy), ask(policy)] and 3)
    assert episode == expected and episode.replies == 2


def test_a_retry_gets_the_reply_that_was_lost_on_its_way():
    def agent(policy, row):
        again = {"extra_headers": {"x-stainless-retry-count": "1"}}
        assert ask(policy).choices == ask(policy, **again).choices
        ask(policy, "The first attempt never came", **again)

    assert episode_of(agent).replies == 2


# The server


def test_a_key_is_good_for_one_episode_and_is_not_logged_and_the_server_ends_with_the_run(tmp_path):
    policies, of_first_step = [], []

    def agent(policy, row):
        policies.append((policy.base_url, policy.api_key))
        for url, key in [(policy.base_url, "wrong"), *of_first_step]:
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=url, api_key=key).models.list()
        if row["secret"] == 1:
            raise ValueError(f"with {policy.api_key}")
        return len(ask(policy).choices[0].message.content)

    options = {"batch_size": 2, "group_size": 2, "max_steps": 2, "output_dir": tmp_path}
    trainer = trainer_for(agent=agent, sampler=Seeded(), **options)
    trainer.callbacks.append(lambda *_: of_first_step.extend(policies[:1]))
    assert [record["lost_episodes"] for record in records_of(trainer)] == [2, 0]
    log = (tmp_path / "completions.jsonl").read_text()
    assert "with ***" in log and not any(key in log for _, key in policies)
    (address,) = {urlsplit(url) for url, _ in policies}
    assert address.hostname == "127.0.0.1"
    with socket.socket() as probe:  # nothing listens there any more
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((address.hostname, address.port))


def test_a_proxy_in_the_environment_sees_no_request(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "example.test")
        monkeypatch.setenv("NO_PROXY", "example.test")
        assert episode_of(lambda policy, row: len(ask(policy).choices), step_timeout=20).reward == 1
    assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == "example.test,127.0.0.1"


def test_a_blocking_client_in_an_async_agent_gets_its_reply():
    async def agent(policy, row):
        return len(ask(policy).choices)

    assert episode_of(agent).reward == 1


def test_a_waiting_request_is_answered_when_the_run_fails():
    errors, ended = [], threading.Semaphore(0)

    class Breaks(Seeded):
        def sample(self, prompts, settings, seeds):
            raise OSError("broken")

    def agent(policy, row):
        try:
            ask(policy)
        except openai.APIError as error:
            errors.append(error)
        ended.release()

    with pytest.raises(OSError, match="broken"):
        groups_of(agent, Breaks())
    assert ended.acquire(timeout=60) and ended.acquire(timeout=60) and len(errors) == 2
