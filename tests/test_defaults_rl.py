"""With default settings, rewards and episodes that go wrong give no wrong result, lose no work and leak nothing."""

import asyncio
import copy
import itertools
import json
import math
import os
import random
import signal
import sys
import threading
import time
import tracemalloc

import pytest
import torch
from episodes import ROWS, Guess, Says, Seeded, spread, trained_rows, trainer_for
from helpers import assert_close, decoder, tokenizer, weights
from ranks import run_ranks

from lean_trainer import DDP, TrainingError
from lean_trainer.errors import Interrupted
from lean_trainer.rl import Turn

TOOL_TEMPLATE = (
    "{{ 'T' if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<eos>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def logged(folder):
    return [json.loads(line) for line in (folder / "completions.jsonl").open()]


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


@pytest.mark.parametrize("missing", [math.nan, -math.inf, None])
def test_a_completion_that_a_reward_didnt_score_has_no_advantage(missing, tmp_path):
    rewards = [lambda secret: [missing, -1, -3, -1], lambda secret: [0.5] * 4, lambda secret: [None] * 4]
    trainer_for(rewards=rewards, train_data=ROWS[:1], sampler=Seeded(), output_dir=str(tmp_path)).fit()
    assert [line["reward"] for line in logged(tmp_path)] == [None, -0.5, -2.5, -0.5]
    assert [line["advantage"] for line in logged(tmp_path)] == pytest.approx([0, 0.577, -1.155, 0.577], abs=1e-3)


@pytest.mark.parametrize("prompt", ["Q", ROWS[0]["prompt"]])
def test_rewards_see_the_special_tokens_that_were_sampled(prompt):
    own, seen = tokenizer(), []
    own.add_tokens(["<plan>", "</plan>"], special_tokens=True)

    def note(completions):
        seen.extend(each if isinstance(each, str) else each[0]["content"] for each in completions)
        return [0] * len(completions)

    options = {"tokenizer": own, "sampler": Says(own, "<plan>add</plan>Four.<eos>"), "train_data": [{"prompt": prompt}]}
    trainer_for(decoder(vocab_size=len(own)), rewards=note, **options).fit()
    assert set(seen) == {"<plan>add</plan>Four."}


@pytest.mark.parametrize("wrong", [lambda scores: dict(enumerate(scores)), set, lambda scores: "0123"])
def test_a_reward_that_returns_no_list_is_refused_by_name(wrong):
    def mistaken(secret):
        return wrong([4, 5, 6, 7])

    with pytest.raises(TrainingError, match="mistaken must return a list"):
        trainer_for(rewards=mistaken, train_data=ROWS[:1], sampler=Seeded()).fit()


def test_each_reward_gets_its_own_copy():
    data, seen = [row | {"facts": {"list": []}} for row in copy.deepcopy(ROWS)], []
    before = copy.deepcopy(data)

    def meddling(prompts, completions, completion_ids, facts):
        for prompt, completion, ids, own in zip(prompts, completions, completion_ids, facts, strict=True):
            seen.append((len(prompt), len(completion), ids[-1], len(own["list"])))
            for values in (prompt, completion, ids, own["list"]):
                values.append(completion[0])
        return [0] * len(prompts)

    trainer_for(rewards=[meddling, meddling], train_data=data, sampler=Seeded(), epochs=2).fit()
    assert data == before and set(seen) == {(1, 1, 1, 0)}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_that_exits_is_as_one_that_raises(is_async, tmp_path):
    def leaving(completion_ids, secret):
        return sys.exit() if 3 in secret else spread(completion_ids)

    async def leaving_later(completion_ids, secret):
        return leaving(completion_ids, secret)

    options = {"sampler": Seeded(), "output_dir": str(tmp_path), "reward_timeout": 20}
    with pytest.raises(BaseException, match=r"leaving\w* raised SystemExit") as caught:
        trainer_for(rewards=leaving_later if is_async else leaving, **options).fit()
    assert caught.type is TrainingError and saved_steps(tmp_path) == [1]


def with_tool(tool, **options):
    own = tokenizer()
    own.chat_template = TOOL_TEMPLATE
    sampler = Says(own, '<tool_call>{"name": "fetch"}</tool_call><eos>', "Done<eos>")

    def fetch() -> str:
        """Fetch it."""
        return tool()

    options = {"tokenizer": own, "sampler": sampler, "train_data": ROWS[:1], "max_new_tokens": 50} | options
    return own.decode(trained_rows(trainer_for(tools=[fetch], rewards=spread, group_size=2, **options))[0]["input_ids"])


@pytest.mark.parametrize("result", [b"\x89PNG", (n for n in [1]), {"image": b"\x89"}, object()], ids=type)
def test_a_tools_result_that_has_no_text_is_an_error_to_the_user(result):
    with pytest.raises(TrainingError, match="The tool fetch must return text or JSON"):
        with_tool(lambda: result)


def test_a_tools_array_is_shown_whole():
    assert f"t:{list(range(9))}<eos>" in with_tool(lambda: torch.arange(9))


def test_a_huge_result_is_cut_to_what_fits_before_it_is_tokenised():
    result = "0123456789" * 100_000
    tracemalloc.start()
    try:
        text = with_tool(lambda: result, max_episode_tokens=300)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "t:0123456789" in text and text.endswith("[cut]<eos>a:Done<eos>") and peak < 30 * len(result)


@pytest.mark.parametrize("where", ["tool", "environment"])
def test_a_key_in_an_error_reaches_neither_the_model_nor_the_log(where, tmp_path, capsys):
    def fail():
        raise OSError("401 for https://user:hunter2@example.invalid/v1?q=cats&api_key=Zq81xT0pLm")

    class Failing(Guess):
        def step(self, reply):
            return super().step(reply) if self.secret else fail()

    if where == "tool":
        shown = with_tool(fail, output_dir=str(tmp_path))
    else:
        trainer_for(environment=Failing, sampler=Seeded(), output_dir=str(tmp_path)).fit()
        shown = capsys.readouterr().err
    for text in (shown, str(logged(tmp_path))):
        assert "401" in text and "Zq81xT0pLm" not in text and "hunter2" not in text


@pytest.mark.parametrize("how", ["directly", "in a task"])
def test_an_async_environment_that_exits_loses_only_its_episode(how):
    numbers = itertools.count()

    async def leave():
        sys.exit(1)

    class Leaving(Guess):
        async def step(self, reply):
            if next(numbers) == 0:
                await (leave() if how == "directly" else asyncio.create_task(leave()))
            return super().step(reply)

    records, options = [], {"max_steps": 2, "step_timeout": 5}
    trainer_for(environment=Leaving, sampler=Seeded(), callbacks=[lambda _, r: records.append(r)], **options).fit()
    assert [record["lost_episodes"] for record in records] == [1, 0]


@pytest.mark.slow
def test_an_async_environment_that_blocks_stops_the_run_and_names_the_line(tmp_path):
    release = threading.Event()

    class Blocking(Guess):
        async def step(self, reply):
            if self.secret == 4:
                release.wait(60)
            return super().step(reply)

    line = Blocking.step.__code__.co_firstlineno + 2
    with pytest.raises(TrainingError, match=rf"blocks the event loop at \S*test_defaults_rl.py:{line}"):
        trainer_for(environment=Blocking, sampler=Seeded(), step_timeout=0.5, output_dir=str(tmp_path)).fit()
    release.set()
    assert saved_steps(tmp_path) == [1]


@pytest.mark.slow
def test_with_a_lag_the_time_that_steps_take_changes_no_weight():
    def run(seed):
        delays = random.Random(seed)

        class Varying(Guess):
            def step(self, reply):
                time.sleep(delays.choice([0, 0.05, 0.15, 0.25]))
                return super().step(reply)

        model = decoder(eos_token_id=list(range(1, 30)))
        trainer_for(model, environment=Varying, max_lag=1, max_turns=3, max_steps=3).fit()
        return weights(model)

    assert_close(run(0), run(1), 0)


def signalled_while_a_reward_hangs(folder):
    calls = itertools.count()

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, number):
            return ROWS[number]

    def hanging(completion_ids):
        if next(calls) == 2:
            hangs.set()
            threading.Timer(1, os.kill, [os.getpid(), signal.SIGTERM]).start()
            time.sleep(600)
        return spread(completion_ids)

    hangs, options = threading.Event(), {"max_lag": 1, "max_steps": 9, "output_dir": str(folder)}
    callbacks = [lambda _, record: record["step"] == 2 and hangs.wait(30)]
    with pytest.raises(Interrupted):
        trainer_for(rewards=hanging, train_data=Data(), sampler=Seeded(), callbacks=callbacks, **options).fit()


@pytest.mark.slow
def test_a_signal_saves_a_run_with_a_lag_a_torch_dataset_and_a_reward_that_hangs(tmp_path):
    run_ranks(1, signalled_while_a_reward_hangs, tmp_path, deadline=90)
    assert saved_steps(tmp_path) == [2]


def slow_on_one_rank(folder, lag):
    calls = itertools.count()

    def slow(completion_ids):
        time.sleep(30 * (next(calls) == 4 and os.environ["RANK"] == "1"))
        return spread(completion_ids)

    options = {"strategy": DDP(device="cpu", timeout=15), "max_steps": 9, "output_dir": str(folder), "max_lag": lag}
    with pytest.raises(TrainingError) as caught:
        trainer_for(rewards=slow, sampler=Seeded(), **options).fit()
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_a_plain_reward_that_is_slower_than_the_timeout_on_one_rank_loses_no_step(lag, tmp_path):
    errors = run_ranks(2, slow_on_one_rank, tmp_path, lag)
    assert saved_steps(tmp_path) == [4] and all("The reward slow took over" in error for error in errors)


@pytest.mark.parametrize(("score", "expected"), [(1.0, 0.1), (-2.0, -2.0)])
def test_a_lost_episode_is_no_success_in_evaluation(score, expected):
    class Brittle(Guess):
        def step(self, reply):
            return Turn(reward=score / (self.secret == 0), done=True)

    result = trainer_for(environment=Brittle, sampler=Seeded()).evaluate([ROWS[0] | {"secret": n} for n in range(10)])
    assert result["reward"] == result["reward/environment"] == pytest.approx(expected)


def test_a_run_in_which_nothing_is_scored_stops():
    with pytest.raises(TrainingError, match="no reward function gave a number"):
        trainer_for(rewards=lambda secret: [None] * len(secret), sampler=Seeded()).fit()
