"""Train on a TextArena game: guess a number from hints of higher and lower.

python examples/agents/textarena_game.py
"""

import textarena

from lean_trainer import SingleDevice, load_model, load_tokenizer
from lean_trainer.rl import GRPOConfig, GRPOTrainer

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
GAME = "GuessTheNumber-v0-raw"  # a raw game gives only what is new. Word games download word lists, and this doesn't.


async def agent(policy, row):
    """Games draw from the global `random`. Async agents take turns on one thread, so no two resets can mix."""
    game, messages, done = textarena.make(GAME), [], False
    game.reset(num_players=1, seed=row["seed"])
    while not done:
        _, observations = game.get_observation()
        news = "\n".join(text for sender, text, _ in observations if sender == textarena.GAME_ID)
        messages.append({"role": "user", "content": news})
        messages.append(reply := await policy.chat(messages))
        done, _ = game.step(reply["content"])
    rewards, _ = game.close()
    return rewards[0]


def rows(count):
    return [{"seed": seed} for seed in range(count)]


if __name__ == "__main__":
    data, config = rows(464), GRPOConfig(max_new_tokens=24, eval_every=25, output_dir="runs/textarena")
    strategy = SingleDevice()
    model, tokenizer = load_model(MODEL, strategy=strategy), load_tokenizer(MODEL, strategy=strategy)
    parts = {"tokenizer": tokenizer, "train_data": data[64:], "eval_data": data[:64], "strategy": strategy}
    GRPOTrainer(model, config, agent=agent, **parts).fit()
