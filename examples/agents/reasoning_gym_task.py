"""Train SmolLM2-135M on a Reasoning Gym task, through OpenAI's client. It takes under half an hour on a CPU.

python examples/agents/reasoning_gym_task.py

The model reads four statements, such as "Ayan likes rugby.", and must name the person who is asked about. Picking any
of the four names would score 0.25.
"""

import re

import reasoning_gym
from openai import AsyncOpenAI

from lean_trainer import SingleDevice, load_model, load_tokenizer
from lean_trainer.rl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = reasoning_gym.create_dataset("needle_haystack", seed=0, size=10_000, min_num_statements=4, max_num_statements=4)
# With fewer prompts in a step or a higher rate, it may settle on always naming the first or the last person.
SETTINGS = {"lr": 1e-5, "batch_size": 16, "group_size": 6, "max_new_tokens": 5, "max_steps": 36, "eval_every": 12}


async def agent(policy, row):
    messages = [{"role": "system", "content": "Give only the answer."}, {"role": "user", "content": row["question"]}]
    async with AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
        completion = await client.chat.completions.create(model="any", messages=messages)
    first_word = re.match(r"[\w-]*", completion.choices[0].message.content.strip())[0]
    return TASK.score_answer(first_word, row)


def rows(count):
    """Each is generated from its own number, out of billions of combinations."""
    return [TASK[number] for number in range(count)]


if __name__ == "__main__":
    data, config = rows(1000), GRPOConfig(**SETTINGS, output_dir="runs/reasoning_gym")
    strategy = SingleDevice()
    model, tokenizer = load_model(MODEL, strategy=strategy), load_tokenizer(MODEL, strategy=strategy)
    parts = {"tokenizer": tokenizer, "train_data": data[100:], "eval_data": data[:100], "strategy": strategy}
    GRPOTrainer(model, config, agent=agent, **parts).fit()
