"""Train an agent that is written against OpenAI's client. `solve` knows nothing of training.

python examples/agents/openai_client.py
"""

import json
import random

from openai import OpenAI

from lean_trainer import SingleDevice, load_model, load_tokenizer
from lean_trainer.rl import GRPOConfig, GRPOTrainer

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "multiply", "description": "a times b.", "parameters": NUMBERS}}]


def run_tool(name, arguments):
    if name != "multiply" or not all(isinstance(arguments.get(key), int) for key in "ab"):
        return "Error: call multiply with two integers, a and b."
    return str(arguments["a"] * arguments["b"])


def solve(client, question):
    messages = [{"role": "user", "content": question}]
    for _ in range(4):
        reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = run_tool(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def agent(policy, row):
    """One episode, on a thread of its own. What it returns is the reward."""
    with OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
        answer = solve(client, f"What is {row['a']} times {row['b']}?")
    return float(str(row["a"] * row["b"]) in answer.replace(",", ""))


def rows(count):
    numbers = random.Random(0).sample(range(1000, 10000), 2 * count)
    return [{"a": a, "b": b} for a, b in zip(numbers[:count], numbers[count:], strict=True)]


if __name__ == "__main__":
    data, config = rows(464), GRPOConfig(max_new_tokens=96, eval_every=25, output_dir="runs/openai_client")
    strategy = SingleDevice()
    model, tokenizer = load_model(MODEL, strategy=strategy), load_tokenizer(MODEL, strategy=strategy)
    parts = {"tokenizer": tokenizer, "train_data": data[64:], "eval_data": data[:64], "strategy": strategy}
    GRPOTrainer(model, config, agent=agent, **parts).fit()
