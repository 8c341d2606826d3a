"""examples/agents/, with the real libraries. A scripted model is right half the time, and the weights must move."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from episodes import Seeded
from helpers import decoder
from test_data_templates import published

import lean_trainer
from lean_trainer.rl import Completion, GRPOTrainer, group_relative

pytestmark = pytest.mark.examples
EXAMPLES = Path(__file__).parents[1] / "examples/agents"
END = "<|im_end|>"


def tool_user(call):
    """It calls the tool with the question's numbers, and then repeats the result."""

    def reply(prompt):
        if results := re.findall(r"<tool_response>\n(\d+)", prompt):
            return results[-1]
        return f"<tool_call>{call % tuple(re.findall(r'[0-9]{4}', prompt))}</tool_call>"

    return reply


def find_name(prompt):
    liking = re.search(r"Who (.*)\? Reply", prompt)[1]
    return re.search(rf"(\S+) {re.escape(liking)}\.", prompt)[1]


def bisect(prompt):
    low, high = 1, 20
    for hint in re.findall(r"number is (higher|lower)", prompt):
        guess = (low + high) // 2
        low, high = (guess + 1, high) if hint == "higher" else (low, guess - 1)
    return f"[{(low + high) // 2}]"


SOLVERS = {
    "openai_client": tool_user('{"name": "multiply", "arguments": {"a": %s, "b": %s}}'),
    "openai_agents": tool_user('{"name": "count_stock", "arguments": {"item": %s}}'),
    "reasoning_gym_task": find_name,
    "textarena_game": bisect,
}


class Scripted(Seeded):
    """Greedy, it solves the task. Sampled, it gives up at once in half of the episodes."""

    def __init__(self, tokenizer, solve):
        self.tokenizer, self.solve = tokenizer, solve

    def sample(self, prompts, settings, seeds):
        groups = []
        for prompt, seed in zip(map(self.tokenizer.decode, prompts), seeds, strict=True):
            is_first_turn = prompt.count("<|im_start|>assistant") == 1
            gives_up = "Pass" in prompt or (settings.temperature and is_first_turn and seed % 2)
            ids = self.tokenizer.encode(("Pass" if gives_up else self.solve(prompt)) + END)
            groups.append([Completion(ids, [-4.0] * len(ids), True)])
        return groups


@pytest.fixture(scope="module")
def hosts():
    """Those that this process has looked up or connected to."""
    seen = set()

    def note(event, arguments):
        if event == "socket.getaddrinfo":
            seen.add(arguments[0])
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            seen.add(arguments[1][0])

    sys.addaudithook(note)
    return seen


@pytest.mark.parametrize("name", SOLVERS)
def test_an_example_trains_and_scores_right_answers_and_stays_on_loopback(name, hosts, tmp_path, monkeypatch):
    own, trainers, groups = published("qwen2_5"), [], []
    model = decoder(vocab_size=len(own), eos_token_id=own.convert_tokens_to_ids(END), max_position_embeddings=4096)

    def advantages(group):
        groups.append(group)
        return group_relative(group)

    def small_trainer(model, config, *, train_data, eval_data, **parts):
        assert not any(row in train_data for row in eval_data)
        parts |= {"train_data": train_data[:2], "eval_data": eval_data[:2], "sampler": Scripted(own, SOLVERS[name])}
        config = replace(config, batch_size=2, group_size=4, max_steps=1, max_new_tokens=99)
        trainers.append(GRPOTrainer(model, config, advantages=advantages, **parts))
        return trainers[0]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lean_trainer, "load_model", lambda name, *, strategy: model)
    monkeypatch.setattr(lean_trainer, "load_tokenizer", lambda name, *, strategy: own)
    monkeypatch.setattr("lean_trainer.rl.GRPOTrainer", small_trainer)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    record = trainers[0].progress.record
    assert (record["lost_episodes"], record["eval_reward"]) == (0, 1)
    assert 0 < record["reward"] < 1 and record["grad_norm"] > 0
    assert hosts <= {"127.0.0.1", b"127.0.0.1"}
    # Whatever the library does to a reply that it passes back, the conversation goes on from the sampled tokens.
    assert {len(episode.sequences) for group in groups for episode in group} == {1}
