"""Train an agent of OpenAI's Agents SDK. Only its model changes, to one that points at the policy.

python examples/agents/openai_agents.py
"""

import random

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool, set_tracing_disabled
from agents.exceptions import MaxTurnsExceeded, ModelBehaviorError
from openai import AsyncOpenAI

from lean_trainer import SingleDevice, load_model, load_tokenizer
from lean_trainer.rl import GRPOConfig, GRPOTrainer

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
STOCK = dict(enumerate(random.Random(0).choices(range(100, 1000), k=464), start=1000))

set_tracing_disabled(True)  # or the SDK uploads every episode to OpenAI


@function_tool(strict_mode=False)
def count_stock(item: int) -> str:
    """How many of an item, by its number, are in stock."""
    return str(STOCK.get(item, "There is no such item."))


clerk = Agent(name="Clerk", instructions="Look the item up, then answer with one number.", tools=[count_stock])


async def agent(policy, row):
    async with AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
        config = RunConfig(model=OpenAIChatCompletionsModel("any", client))
        question = f"How many of item {row['item']} are left?"
        try:
            result = await Runner.run(clerk, question, run_config=config, max_turns=4)
        except (MaxTurnsExceeded, ModelBehaviorError):  # the model's own failures, which it should learn from
            return 0.0
    return float(result.final_output.strip() == str(STOCK[row["item"]]))


def rows(count):
    return [{"item": item} for item in list(STOCK)[:count]]


if __name__ == "__main__":
    data, config = rows(464), GRPOConfig(max_new_tokens=64, eval_every=25, output_dir="runs/openai_agents")
    strategy = SingleDevice()
    model, tokenizer = load_model(MODEL, strategy=strategy), load_tokenizer(MODEL, strategy=strategy)
    parts = {"tokenizer": tokenizer, "train_data": data[64:], "eval_data": data[:64], "strategy": strategy}
    GRPOTrainer(model, config, agent=agent, **parts).fit()
