"""PPO with a critic, whose values give each token an advantage of its own.

python examples/ppo.py
"""

import torch
from torch.optim import AdamW

from lean_trainer import Learner, SingleDevice
from lean_trainer.builtin import character_tokenizer, reversal_task, small_qwen3
from lean_trainer.rl import GRPOConfig, Rollouts, ppo_loss, to_rows


def sevens(completions):
    return [text.count("7") / 4 for text in completions]


def values_of(critic, episode):
    """The value before each sampled token. The critic is a decoder, and one of its logits is the value."""
    ids = episode.sequences[0]["input_ids"]
    return critic(torch.tensor([ids[:-1]])).logits[0, -len(episode.token_ids) :, 0]


def generalized_advantages(values, reward, decay=0.95):
    advantages, later = [], 0.0
    for value, following in reversed(list(zip(values, [*values[1:], reward], strict=True))):
        later = following - value + decay * later
        advantages.insert(0, later)
    return advantages


def train(strategy, steps):
    """Returns each step's mean reward, and the critic's squared error."""
    tokenizer = character_tokenizer("0123456789=")
    model, (data, _) = small_qwen3(tokenizer, seed=0), reversal_task()
    config = GRPOConfig(batch_size=8, group_size=2, max_new_tokens=4)
    rollouts = Rollouts(model, config, tokenizer=tokenizer, rewards=[sevens])
    policy = Learner(model, strategy=strategy, optimizer=lambda params: AdamW(params, lr=1e-3), max_grad_norm=1.0)
    critic = small_qwen3(tokenizer, seed=1)  # small enough for every rank to train a copy, on all episodes
    critic_optimizer = AdamW(critic.parameters(), lr=1e-3)

    history = []
    for step in range(steps):
        prompts = data[step * config.batch_size : (step + 1) * config.batch_size]
        groups = strategy.gather(rollouts.sample(policy, prompts, step=step))
        episodes, errors = [episode for group in groups for episode in group], []
        for episode in episodes:
            values = values_of(critic, episode)
            episode.advantage = generalized_advantages(values.tolist(), episode.reward)
            errors.append(values - (values.detach() + torch.tensor(episode.advantage)))
        critic_loss = torch.cat(errors).square().mean()
        critic_loss.backward()
        critic_optimizer.step()
        critic_optimizer.zero_grad()

        rows = to_rows(strategy.shard(groups))
        for _ in range(2):  # the second update is what the clipping is for
            policy.forward_backward(rows, ppo_loss)
            policy.step()
        history.append((sum(episode.reward for episode in episodes) / len(episodes), critic_loss.item()))
    return history


if __name__ == "__main__":
    print([round(reward, 2) for reward, _ in train(SingleDevice(), steps=60)[::5]])
