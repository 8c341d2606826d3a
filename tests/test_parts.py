"""GRPO with a user's own agent, advantages, loss, filter and curriculum."""

import asyncio
import itertools
import json
import random
import threading
import time
from functools import cache

import pytest
import torch
from episodes import ROWS, Says, Seeded, ids_of, plain_sgd, records_of, spread, trained_rows, trainer_for
from helpers import assert_close, decoder, plain_logits, plain_logprobs, plain_train, tokenizer, weights
from layouts import LAYOUTS
from ranks import run_ranks

from lean_trainer import Learner, TrainingError, UsageError
from lean_trainer.rl import GRPOConfig, LimitReached, Rollouts, calculator, leave_one_out, to_rows

ENDS_OFTEN = {"eos_token_id": list(range(1, 30))}
THREE_LAYOUTS = ["single", "cp2", pytest.param("zero3", marks=pytest.mark.slow)]


def user(text):
    return {"role": "user", "content": text}


def on_ranks(function, layout, *arguments):
    ranks = LAYOUTS[layout][0]
    return function(layout, *arguments) if ranks == 1 else run_ranks(ranks, function, layout, *arguments)[-1]


def groups_of(agent, sampler=None, rows=ROWS[:2], own_tokenizer=None, **options):
    own_tokenizer = own_tokenizer or tokenizer()
    ending = ENDS_OFTEN if sampler is None else {"eos_token_id": own_tokenizer.eos_token_id}
    model = decoder(vocab_size=max(131, len(own_tokenizer)), **ending)
    config = GRPOConfig(**{"group_size": 2, "max_new_tokens": 5} | options)
    rollouts = Rollouts(model, config, tokenizer=own_tokenizer, agent=agent, sampler=sampler)
    return rollouts.sample(Learner(model), rows, step=0)


async def plan_then_answer(policy, row):
    """Two calls at once, then a fresh context of two turns."""
    plans = await asyncio.gather(*(policy.chat([user(f"{word} {row['secret']}")]) for word in ("Plan", "Doubt")))
    messages = [user("".join(plan["content"] for plan in plans)[:6] + "?")]
    messages += [await policy.chat(messages), user("Sure?")]
    return sum(map(ord, (await policy.chat(messages))["content"] + plans[0]["content"])) % 7


def rising(group):
    mean = sum(episode.reward for episode in group) / len(group)
    return [[(each.reward - mean) * (1 + place / 10) for place in range(len(each.token_ids))] for each in group]


def own_loss(logprobs, tokens):
    ratio = (logprobs - tokens["old_logprobs"]).exp()
    return -ratio * tokens["advantage"] * (1 + tokens["secret"]) - 0.3 * tokens.entropy


def step_with_own_parts(layout, normalization):
    seen = []
    options = {"advantages": lambda group: (seen.append(group), rising(group))[1], "loss": own_loss}
    options |= {"agent": plan_then_answer, "normalization": normalization, "max_steps": 1, "max_new_tokens": 3}
    trainer = trainer_for(decoder(**ENDS_OFTEN), strategy=LAYOUTS[layout][1](), **options)
    trainer.fit()
    return seen, dict(trainer.learner.named_weights())


@cache
def plain_step(normalization):
    groups = step_with_own_parts("single", normalization)[0]

    def loss(model, _):
        values = []
        for group in groups:
            for episode, advantages in zip(group, rising(group), strict=True):
                logprobs = torch.cat([plain_logprobs(model, row) for row in episode.sequences])
                assert_close(torch.tensor(episode.logprobs), logprobs.detach(), 1e-4)
                logits = [
                    plain_logits(model, row)[:-1][torch.tensor(row["labels"][1:]) >= 0] for row in episode.sequences
                ]
                entropy = torch.distributions.Categorical(logits=torch.cat(logits)).entropy()
                values.append(-logprobs * torch.tensor(advantages) * (1 + episode.row["secret"]) - 0.3 * entropy)
        return (torch.cat(values) if normalization == "dapo" else torch.stack([v.mean() for v in values])).mean()

    plain_train(model := decoder(), [None], plain_sgd, loss=loss)
    return groups, weights(model)


@pytest.mark.parametrize("layout", THREE_LAYOUTS)
def test_a_step_with_own_parts_equals_plain_pytorch(layout):
    (groups, actual), (expected_groups, expected) = on_ranks(step_with_own_parts, layout, "dapo"), plain_step("dapo")
    episodes = [episode for group in groups for episode in group]
    assert [(len(episode.sequences), episode.replies) for episode in episodes] == [(3, 4)] * 12
    assert [each.sequences for each in episodes] == [each.sequences for group in expected_groups for each in group]
    assert_close(actual, expected)


def test_a_mean_for_each_episode_spans_its_contexts():
    assert_close(step_with_own_parts("single", "grpo")[1], plain_step("grpo")[1])


def test_the_kl_term_and_the_gap_go_on_with_an_own_loss():
    def vanilla(logprobs, tokens):
        return -tokens["advantage"] * logprobs

    own, built_in = (trainer_for(rewards=spread, kl_coefficient=0.5, **options) for options in ({"loss": vanilla}, {}))
    record = own.fit()
    assert record["kl"] == pytest.approx(built_in.fit()["kl"], rel=1e-3) and record["sampler_gap"] < 1e-5
    assert_close(weights(own.model), weights(built_in.model))


def test_an_own_loss_gets_the_rows_with_no_advantage():
    def same(secret):
        return secret

    record = trainer_for(rewards=same, loss=lambda logprobs, tokens: -tokens.entropy, max_steps=1).fit()
    assert record["grad_norm"] > 0 and record["no_signal_share"] == 1


def test_logs_and_refills_use_the_own_advantages_and_each_is_computed_once(tmp_path):
    numbers = []

    def odd_rows(group):
        numbers.append(group[0].row_number)
        return [(index + 1.0) * (group[0].row["secret"] % 2) for index in range(len(group))]

    options = {"advantages": odd_rows, "max_refills": 3, "max_steps": 1, "output_dir": str(tmp_path)}
    rows = trained_rows(trainer_for(rewards=spread, sampler=Seeded(), **options))
    assert numbers == list(range(6)) and [row["secret"] for row in rows] == [1] * 4 + [3] * 4 + [5] * 4
    lines = [json.loads(line) for line in (tmp_path / "completions.jsonl").open()]
    assert all(line["advantage"] in ((1, 2, 3, 4) if line["row"] % 2 else (0,)) for line in lines)


def test_keep_decides_what_refills_replace():
    options = {"keep": lambda group: group[0].row["secret"] > 1, "max_refills": 1, "max_steps": 1, "kl_coefficient": 1}
    assert {row["secret"] for row in trained_rows(trainer_for(rewards=spread, **options))} == {2, 3, 4}


def test_leave_one_out_is_each_reward_less_the_mean_of_the_others():
    (group,) = groups_of(plan_then_answer, Seeded(), ROWS[:1], group_size=5)
    total = sum(episode.reward for episode in group)
    assert leave_one_out(group) == pytest.approx([each.reward - (total - each.reward) / 4 for each in group])


class Recent:
    """Its picks depend on every rollout that it has seen."""

    def __init__(self):
        self.scores = [1.0] * len(ROWS)

    def next_rows(self, count, generator):
        return generator.choices(range(len(ROWS)), self.scores, k=count)

    def observe(self, groups):
        for group in groups:
            self.scores[group[0].row_number] = 0.1 + sum(each.reward for each in group) ** 2 % 11

    def state_dict(self):
        return {"scores": self.scores}

    def load_state_dict(self, state):
        self.scores = state["scores"]


class RunningBaseline:
    baseline = 0.0

    def __call__(self, group):
        self.baseline += 0.3 * (group[0].reward - self.baseline)
        return [episode.reward - self.baseline for episode in group]

    def state_dict(self):
        return {"baseline": self.baseline}

    def load_state_dict(self, state):
        self.baseline = state["baseline"]


def with_curriculum(layout, folder, steps, options, fail_at=None):
    def loss(logprobs, tokens):
        assert trainer.progress.step != fail_at
        return -(logprobs - tokens["old_logprobs"]).exp() * tokens["advantage"] / (1 + tokens["secret"])

    parts = {"curriculum": Recent(), "advantages": RunningBaseline(), "loss": loss, "strategy": LAYOUTS[layout][1]()}
    settings = {"max_steps": steps, "output_dir": folder and str(folder), "max_new_tokens": 2}
    trainer = trainer_for(rewards=spread, **settings | parts | options)
    trainer.fit()
    return dict(trainer.learner.named_weights()), parts["curriculum"].scores


def has_a_six(group):
    return any(episode.reward == 6 for episode in group)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_lag": 2}, {"max_lag": 1, "updates_per_rollout": 2, "max_refills": 1, "keep": has_a_six}],
    ids=["no lag", "lag", "lag and refills"],
)
def test_a_curriculum_resumes_bit_for_bit(options, tmp_path):
    with_curriculum("single", tmp_path, 3, options)
    with pytest.raises(AssertionError):  # after the parts have seen a rollout that is then not learned from
        with_curriculum("single", tmp_path, 7, options, fail_at=4)
    assert_close(with_curriculum("single", tmp_path, 7, options), with_curriculum("single", None, 7, options), 0)


@pytest.mark.slow
def test_a_curriculum_picks_the_same_rows_on_two_ranks(tmp_path):
    on_ranks(with_curriculum, "fsdp2", tmp_path, 2, {"max_lag": 1})
    expected = with_curriculum("single", None, 4, {"max_lag": 1})
    assert_close(with_curriculum("single", tmp_path, 4, {"max_lag": 1}), expected, 1e-4)


def test_a_row_that_is_picked_twice_is_sampled_twice():
    curriculum, seen = Recent(), []
    curriculum.next_rows, curriculum.observe = lambda count, generator: [4] * count, seen.extend
    assert len(records_of(trainer_for(rewards=spread, curriculum=curriculum))) == 2
    assert len({str([each.token_ids for each in group]) for group in seen}) == 6


def test_the_order_in_which_calls_come_decides_nothing():
    def episodes(slow):
        async def agent(policy, row):
            async def ask(messages, word):
                await asyncio.sleep(0.15 * (word == slow))
                return await policy.chat([*messages, user(word)])

            opening = [user("Start")]
            opening.append(await policy.chat(opening))
            await asyncio.gather(ask(opening, "a"), ask(opening, "b"), ask([], "a"), ask([], "b"))
            await policy.chat([user("End")])

        return [(each.sequences, each.messages) for group in groups_of(agent) for each in group]

    first = episodes("a")
    assert first == episodes("b") and all(messages[-2] == user("End") for _, messages in first)


def test_a_call_that_continues_another_goes_on_from_its_tokens_and_each_is_a_target_once():
    async def agent(policy, row):
        reply = await policy.chat([user("Q")])
        for word in "xy":
            await policy.chat([user("Q"), {"role": "assistant", "content": reply["content"]}, user(word)])
        await policy.chat([user("Q"), {"role": "assistant", "content": "Edited"}, user("z")])

    first = [2, 70, 1]  # the text of <unk> would be tokenised otherwise
    ((episode, _),) = groups_of(agent, Says(tokenizer(), first, "ok<eos>"), ROWS[:1])
    x, y, z = episode.sequences
    assert x["input_ids"] == ids_of("u:Q<eos>a:") + first + ids_of("u:x<eos>a:ok<eos>")
    assert y["input_ids"] == ids_of("u:Q<eos>a:") + first + ids_of("u:y<eos>a:ok<eos>")
    assert z["input_ids"] == ids_of("u:Q<eos>a:Edited<eos>u:z<eos>a:") + first
    assert episode.token_ids == first + ids_of("ok<eos>ok<eos>") + first


def test_generate_takes_and_gives_tokens():
    async def agent(policy, row):
        first = await policy.generate([5, 6], max_new_tokens=2)
        second = await policy.generate([5, 6, *first.token_ids, 7])
        return float(len(first.token_ids) <= 2) + sum(first.logprobs + second.logprobs)

    for episode in groups_of(agent)[0]:
        (row,) = to_rows([[episode]])
        assert episode.reward == pytest.approx(1 + plain_logprobs(decoder(), row).sum().item(), abs=1e-3)


def test_a_plain_function_is_an_agent_too():
    def plain(policy, row):
        messages = [user(str(row["secret"]))]
        return len(policy.chat([*messages, policy.chat(messages), user("More")])["content"])

    async def coroutine(policy, row):
        messages = [user(str(row["secret"]))]
        return len((await policy.chat([*messages, await policy.chat(messages), user("More")]))["content"])

    assert groups_of(plain, Seeded()) == groups_of(coroutine, Seeded())


def test_an_agent_gets_the_tool_calls_of_a_reply():
    from test_data_templates import published

    async def agent(policy, row):
        reply = await policy.chat([user("Q")], tools=[calculator])
        (call,) = reply["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": calculator(**call["function"]["arguments"])}
        await policy.chat([user("Q"), reply, result], tools=[calculator])
        return float(reply["content"] == "So:")

    own, call = published("qwen2_5"), '{"name": "calculator", "arguments": {"expression": "6*7"}}'
    sampler = Says(own, f"So:<tool_call>{call}</tool_call><|im_end|>", "Done<|im_end|>")
    ((episode, _),) = groups_of(agent, sampler, ROWS[:1], own, max_new_tokens=99)
    (sequence,) = episode.sequences
    assert episode.reward == 1 and "<tool_response>\n42" in own.decode(sequence["input_ids"])


@pytest.mark.parametrize("limit", [{"max_turns": 3}, {"max_episode_tokens": 30}])
def test_a_call_past_a_limit_raises_in_the_agent(limit):
    async def agent(policy, row):
        messages = [user("Go")]
        try:
            while True:
                messages += [await policy.chat(messages), user("On")]
        except LimitReached:
            return len(messages) // 2

    for episode in groups_of(agent, Seeded(), **limit)[0]:
        assert episode.reward == episode.replies > 1
        assert episode.replies == 3 if "max_turns" in limit else episode.cut_off


@pytest.mark.parametrize("lag", [0, 1])
def test_agents_may_wait_for_each_other(lag, monkeypatch):
    monkeypatch.setattr("lean_trainer.rl.scheduler.LOCKSTEP_SECONDS", 0.05)
    pool = asyncio.Semaphore(5)

    async def agent(policy, row):
        async with pool:
            return await plan_then_answer(policy, row)

    record = trainer_for(agent=agent, max_lag=lag, max_steps=1, max_new_tokens=2, train_data=ROWS[:3]).fit()
    assert (record["lost_episodes"], record["turns"]) == (0, 4)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda policy: policy.chat([{"content": "?"}]), "a role and a content"),
        (lambda policy: policy.chat([user("?" * 5000)]), "positions"),
        (lambda policy: policy.generate([999]), "below 131"),
        (lambda policy: None, "no call"),
        (lambda policy: time.sleep(3), "step_timeout"),
    ],
)
def test_an_agents_mistake_loses_only_its_episode(fault, cause):
    def agent(policy, row):
        return fault(policy) if row["secret"] else len(policy.chat([user("?")]))

    good, bad = groups_of(agent, Seeded(), step_timeout=0.5 if cause == "step_timeout" else None)
    assert [each.reward for each in good + bad] == [2, 2, None, None] and cause in bad[0].error


class Stateful:
    def __init__(self, state):
        self.state_dict, self.load_state_dict = lambda: state, print

    def __call__(self, group):
        return [0] * len(group)


def bad_curriculum(picks):
    curriculum = Recent()
    curriculum.next_rows = lambda count, generator: picks
    return curriculum


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": "ppo"}, UsageError, "one of dapo"),
        ({"loss": own_loss, "clip_high": 0.3}, UsageError, "clip_high"),
        ({"loss": lambda logprobs, tokens: logprobs.mean(), "kl_coefficient": 1}, UsageError, "one value per token"),
        ({"loss": lambda logprobs, tokens: (logprobs, {"entropy": logprobs})}, UsageError, "named 'entropy'"),
        ({"keep": bool}, UsageError, "max_refills"),
        ({"advantages": lambda group: [1.0]}, TrainingError, "list with 4 entries"),
        ({"advantages": lambda group: [float("nan")] * 4}, TrainingError, "finite"),
        ({"advantages": lambda group: [[1.0] * 99] * 4}, TrainingError, "sampled tokens"),
        ({"advantages": Stateful({"a": torch.ones(1)})}, UsageError, "JSON values"),
        ({"advantages": Stateful({"a": {1: 2}})}, UsageError, "would come back as a string"),
        ({"curriculum": random.Random()}, UsageError, "next_rows"),
        ({"curriculum": bad_curriculum([0, 1, 6])}, TrainingError, "3 row numbers below 6"),
        ({"curriculum": Recent(), "train_data": iter(ROWS)}, UsageError, "stream"),
        ({"agent": plan_then_answer, "tools": [calculator]}, UsageError, "not both"),
        ({"agent": lambda policy, row: policy.chat([user("?")])}, TrainingError, "as a number"),
    ],
)
def test_a_part_that_cant_work_is_named(options, error, message):
    with pytest.raises(error, match=message):
        trainer_for(rewards=spread, sampler=Seeded(), **options).fit()


def test_rewards_see_the_calls_in_their_order():
    async def agent(policy, row):
        messages = [user("Solve")]
        messages += [await policy.chat(messages), user("Again")]
        await policy.chat([user("Judge")])
        await policy.chat(messages)

    episode = groups_of(agent, Seeded())[0][0]
    assert [episode.prompt, episode.messages[1::2]] == [[user("Solve")], [user("Judge"), user("Again")]]


@pytest.mark.parametrize(("returned", "expected"), [(2, 0), (-2, -2), (None, None)])
def test_an_agent_that_runs_into_a_limit_has_no_success(returned, expected):
    numbers = itertools.count()

    async def agent(policy, row):
        reply = await policy.chat([user("Go")])
        if next(numbers):
            return returned
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(go_on(policy, reply))

    async def go_on(policy, reply):
        await policy.chat([user("Go"), reply, user("On")])

    (group,) = groups_of(agent, Seeded(), ROWS[:1], max_turns=1)
    assert [(episode.reward, episode.error) for episode in group] == [(expected, None), (returned, None)]


def test_a_plain_agent_that_has_timed_out_is_not_left_waiting():
    ended = threading.Semaphore(0)

    def agent(policy, row):
        try:
            time.sleep(0.6)
            policy.chat([user("Late")])
        finally:
            ended.release()

    groups_of(agent, Seeded(), ROWS[:1], step_timeout=0.2)
    assert ended.acquire(timeout=20) and ended.acquire(timeout=20)
