"""GRPO as a loop of your own, which resumes. It learns what GRPOTrainer does with `shuffle=False`.

python examples/loop_by_hand.py
"""

from pathlib import Path

from torch.optim import AdamW

from lean_trainer import Learner, SingleDevice
from lean_trainer.builtin import character_tokenizer, digits_right, reversal_task, small_qwen3
from lean_trainer.rl import GRPOConfig, Rollouts, cispo_loss, leave_one_out, to_rows


def optimizer(parameters):
    return AdamW(parameters, lr=1e-3, eps=1e-5)


def train(strategy, checkpoint, steps):
    tokenizer = character_tokenizer("0123456789=")
    model, (data, _) = small_qwen3(tokenizer, seed=0), reversal_task()
    config = GRPOConfig(batch_size=16, group_size=8, max_new_tokens=4)
    rollouts = Rollouts(model, config, tokenizer=tokenizer, rewards=[digits_right])
    learner = Learner(model, strategy=strategy, optimizer=optimizer, max_grad_norm=1.0)

    first = learner.load(checkpoint)["next_step"] if checkpoint.exists() else 0
    for step in range(first, steps):
        rows = data[step * config.batch_size : (step + 1) * config.batch_size]
        groups = rollouts.sample(learner, rows, step=step)  # sync the weights, play, score
        learner.forward_backward(to_rows(groups, advantages=leave_one_out), cispo_loss)
        learner.step()

        rewards = strategy.gather([episode.reward for group in groups for episode in group])
        if strategy.is_main:
            print(f"step {step + 1}  reward {sum(rewards) / len(rewards):.3f}")
        if (step + 1) % 50 == 0 or step + 1 == steps:
            learner.save(checkpoint, state={"next_step": step + 1})
    return learner


if __name__ == "__main__":
    train(SingleDevice(), Path("runs/by_hand"), steps=200)  # or, under torchrun: FSDP2CP(), DeepSpeedZeRO(stage=3), ...
