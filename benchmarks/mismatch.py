"""Rules that correct for a sampler whose probabilities aren't the trainer's, compared on one with perturbed weights.

python -m benchmarks.mismatch gradients   # each rule's gradient against the exact on-policy one
python -m benchmarks.mismatch learning    # held-out reward on the built-in task
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from lean_trainer import builtin
from lean_trainer.objectives import Tokens
from lean_trainer.rl import GRPOConfig, GRPOTrainer, LocalSampler, row_mean

# A token's weight, from the trainer's and the sampler's probability of it, its advantage's sign, and its row's ratio.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
RULES: dict[str, Rule] = {
    "none": lambda p, q, sign, row: torch.ones_like(p),
    "cap-2": lambda p, q, sign, row: (p / q).clamp(max=2),  # verl's
    "cap-5": lambda p, q, sign, row: (p / q).clamp(max=5),
    "drop-outside-0.5-5": lambda p, q, sign, row: p / q * ((p / q >= 0.5) & (p / q <= 5)),  # TRL's AsyncGRPO
    "drop-moved-0.3": lambda p, q, sign, row: p / q * ((p - q).abs() <= 0.3),  # prime-rl's
    "drop-gained-0.2": lambda p, q, sign, row: p / q * (sign * (p - q) <= 0.2),  # SkyRL's
    "clip-0.2": lambda p, q, sign, row: p / q * (sign * (p / q - 1) <= 0.2),  # PPO's clip, against the sampler
    "sequence-3": lambda p, q, sign, row: torch.where(row <= 3, row, 0),  # TRL's GRPO
}
VOCABULARY, SAMPLES, BATCH = 12, 16384, 512


def exact_gradient(logits: Tensor, rewards: Tensor, length: int) -> Tensor:
    """Of the expected reward, for a bigram model that is paid for each pair of neighbouring tokens."""
    logits = logits.clone().requires_grad_()
    policy, last, total = logits.softmax(-1), torch.full([VOCABULARY], 1 / VOCABULARY), torch.zeros(())
    for _ in range(length):
        total, last = total + last @ (policy * rewards).sum(-1), last @ policy
    return torch.autograd.grad(total, logits)[0]


def pair_counts(policy: Tensor, length: int) -> Tensor:
    """How often each token follows each other, in each sampled sequence."""
    counts, last, bounds = torch.zeros(SAMPLES, VOCABULARY**2), torch.randint(VOCABULARY, [SAMPLES]), policy.cumsum(-1)
    for _ in range(length):
        token = torch.searchsorted(bounds[last], torch.rand(SAMPLES, 1))[:, 0].clamp(max=VOCABULARY - 1)
        counts[torch.arange(SAMPLES), last * VOCABULARY + token] += 1
        last = token
    return counts.view(SAMPLES, VOCABULARY, VOCABULARY)


def gradient_errors(length: int, noise: float, seed: int) -> Iterator[tuple[str, float, float]]:
    """Each rule's bias, and its root mean square error on one batch, as shares of the exact gradient's norm."""
    torch.manual_seed(seed)
    logits, rewards, direction = torch.randn(3, VOCABULARY, VOCABULARY)
    exact = exact_gradient(2 * logits, rewards, length)
    p, q = (2 * logits).softmax(-1), (2 * logits + noise * direction).softmax(-1)
    counts = pair_counts(q, length)
    returns, row = ((counts * each).sum((1, 2), keepdim=True) for each in (rewards, (p / q).log()))
    advantages = returns - returns.mean()
    for name, rule in RULES.items():
        weighted = counts * rule(p, q, advantages.sign(), row.exp())
        samples = advantages * (weighted - weighted.sum(-1, keepdim=True) * p) / exact.norm()
        mean = samples.mean(0)
        variance = (samples - mean).square().sum() / SAMPLES
        bias = ((mean - exact / exact.norm()).square().sum() - variance / SAMPLES).clamp(min=0)  # less its own noise
        yield name, bias.sqrt().item(), (bias + variance / BATCH).sqrt().item()


def gradients(args: argparse.Namespace) -> None:
    cases, cells = [(length, noise) for length in (4, 256) for noise in (0.1, 0.3, 1.0)], defaultdict(list)
    for case in cases:
        for results in zip(*(list(gradient_errors(*case, seed)) for seed in args.seeds), strict=True):
            names, biases, errors = zip(*results, strict=True)
            cells[names[0]].append(f"{fmean(biases):.2f} / {fmean(errors):.2f}")
    print("| Bias / error |", " | ".join(f"{length} tokens, noise {noise}" for length, noise in cases), "|")
    print("|---|" + "--:|" * len(cases))
    for name in args.rules:
        print(f"| {name} |", " | ".join(cells[name]), "|")


class Perturbed(LocalSampler):
    """Each matrix is off in a fixed direction, by a share of its own size, as after quantising."""

    noise = 0.0

    def load_weights(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        super().load_weights((n, t + (t.ndim > 1) * self.noise * t.std() * draw(t.shape)) for n, t in named_tensors)


def weighted_loss(rule: Rule, logprobs: Tensor, tokens: Tokens) -> Tensor:
    own, sampled, advantages = logprobs.detach(), tokens["sampler_logprobs"], tokens["advantage"]
    row = (row_mean(own - sampled, tokens) * tokens.row_length).exp()
    return -rule(own.exp(), sampled.exp(), advantages.sign(), row) * advantages * logprobs


def learned(rule: Rule, noise: float, steps: int, seed: int) -> tuple[float, float]:
    """The trainer's own held-out reward, and the last step's `sampler_gap`."""
    tokenizer, (train, held_out) = builtin.digit_tokenizer(), builtin.reversal_task()
    model = builtin.small_qwen3(tokenizer, seed)
    config = GRPOConfig(lr=1e-3, batch_size=32, max_new_tokens=4, max_steps=steps, seed=seed, importance_cap=0)
    parts = {"tokenizer": tokenizer, "rewards": builtin.digits_right}
    sampler = Perturbed(model)
    sampler.noise = noise
    trainer = GRPOTrainer(model, config, train_data=train, sampler=sampler, loss=partial(weighted_loss, rule), **parts)
    gap = trainer.fit()["sampler_gap"]
    return GRPOTrainer(model, config, **parts).evaluate(held_out)["reward"], gap


def learning(args: argparse.Namespace) -> None:
    print("| Rule | Held-out reward, by seed | Mean | `sampler_gap` |\n|---|--:|--:|--:|")
    for name in args.rules:
        rewards, gaps = zip(*(learned(RULES[name], args.noise, args.steps, seed) for seed in args.seeds), strict=True)
        by_seed = ", ".join(f"{reward:.2f}" for reward in rewards)
        print(f"| {name} | {by_seed} | {fmean(rewards):.2f} | {fmean(gaps):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("gradients", "learning"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rules", choices=RULES, nargs="+", default=list(RULES))
    parser.add_argument("--noise", type=float, default=0.3, help="for `learning`")
    parser.add_argument("--steps", type=int, default=100, help="for `learning`")
    args = parser.parse_args()
    {"gradients": gradients, "learning": learning}[args.what](args)


if __name__ == "__main__":
    main()
