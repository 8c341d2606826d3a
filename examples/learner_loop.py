"""An RL loop on a Learner and a sampler alone, in which a small model learns to answer with sevens.

python examples/learner_loop.py
"""

from functools import partial

from torch.optim import AdamW

from lean_trainer import Learner, SingleDevice
from lean_trainer.builtin import character_tokenizer, small_qwen3
from lean_trainer.rl import LocalSampler, SamplingSettings, clipped_loss, group_advantages


def loss(logprobs, tokens):
    values, clipped = clipped_loss(logprobs - tokens["old"], tokens["advantage"])
    return values, {"clipped": clipped, "reward": tokens["reward"]}


def train(strategy):
    tokenizer = character_tokenizer("0123456789=")
    model = small_qwen3(tokenizer, seed=0)
    learner = Learner(model, strategy=strategy, optimizer=lambda params: AdamW(params, lr=2e-3), max_grad_norm=1.0)
    sampler = LocalSampler(model, device=strategy.device, dtype=learner.dtype)
    settings = SamplingSettings(group_size=8, max_new_tokens=4)

    def roll_out(numbers):
        prompts, rows = [tokenizer.encode(f"{number}=") for number in numbers], []
        for prompt, group in zip(prompts, sampler.sample(prompts, settings, seeds=numbers), strict=True):
            rewards = [tokenizer.decode(sample.token_ids).count("7") / 4 for sample in group]
            for sample, reward, advantage in zip(group, rewards, group_advantages(rewards), strict=True):
                row = {"input_ids": prompt + sample.token_ids, "labels": [-100] * len(prompt) + sample.token_ids}
                rows.append(row | {"reward": reward, "advantage": advantage})
        return rows

    history = []
    for step in range(30):
        sampler.load_weights(learner.named_weights())
        mine = strategy.shard(range(4 * step, 4 * step + 4))
        rows = strategy.broadcast(partial(roll_out, mine))  # a model-parallel group shares its rows
        for row, old in zip(rows, learner.logprobs(rows), strict=True):
            row["old"] = old
        history.append(learner.forward_backward(rows, loss)["reward"])
        learner.step()
    return history


if __name__ == "__main__":
    print(train(SingleDevice()))  # or, under torchrun: FSDP2CP(cp=2), DeepSpeedZeRO(stage=3), ...
