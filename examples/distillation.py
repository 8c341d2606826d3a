"""On-policy distillation: the student samples, and follows the gradient of each token's reverse KL to a teacher.

python examples/distillation.py
"""

from torch.optim import AdamW

from lean_trainer import Learner, SingleDevice
from lean_trainer.builtin import character_tokenizer, reversal_task, small_qwen3
from lean_trainer.rl import GRPOConfig, Rollouts, to_rows


def reverse_kl(logprobs, tokens):
    gap = logprobs.detach() - tokens["teacher"]
    return gap * logprobs, {"kl": gap}


def train(strategy, steps):
    """Returns each step's KL. The two models share a tokenizer."""
    tokenizer = character_tokenizer("0123456789=")
    model, (data, _) = small_qwen3(tokenizer, seed=0), reversal_task()
    config = GRPOConfig(batch_size=16, group_size=4, max_new_tokens=4)
    rollouts = Rollouts(model, config, tokenizer=tokenizer)  # no rewards: the teacher scores each token
    student = Learner(model, strategy=strategy, optimizer=lambda params: AdamW(params, lr=3e-3), max_grad_norm=1.0)
    teacher = Learner(small_qwen3(tokenizer, seed=1, initializer_range=0.2), strategy=strategy)

    history = []
    for step in range(steps):
        prompts = data[step * config.batch_size : (step + 1) * config.batch_size]
        rows = to_rows(rollouts.sample(student, prompts, step=step))
        for row, logprobs in zip(rows, teacher.logprobs(rows), strict=True):
            row["teacher"] = logprobs
        history.append(student.forward_backward(rows, reverse_kl)["kl"])
        student.step()
    return history


if __name__ == "__main__":
    print([round(kl, 2) for kl in train(SingleDevice(), steps=100)[::10]])
