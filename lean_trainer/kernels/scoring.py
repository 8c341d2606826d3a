"""Log-probabilities, entropies and their gradient, for a few rows of logits at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lean_trainer.models.structure import IGNORE
from lean_trainer.runtime.private import mark_static


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output: a scale, then a tanh soft cap."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        logits = raw.float()
        if self.softcap:
            return torch.tanh(logits * (self.scale / self.softcap)) * (self.softcap / temperature)
        return logits if self.scale == temperature else logits * (self.scale / temperature)

    def backward(self, gradient: Tensor, logits: Tensor, temperature: float) -> Tensor:
        if self.softcap:
            gradient *= 1 - (logits * (temperature / self.softcap)) ** 2
        return gradient if self.scale == temperature else gradient.mul_(self.scale / temperature)


def score(
    raw: Tensor, labels: Tensor, upstream: Tensor | None, rule: LogitRule, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability (and entropy), and `raw`. With `upstream`, `raw` is overwritten by its gradient."""
    logits = rule(raw, temperature)
    logprobs = logits.log_softmax(-1)
    real, index = (labels != IGNORE)[:, None], labels.clamp(min=0)[:, None]
    values = logprobs.gather(1, index) * real
    if entropy:
        values = torch.cat([values, -(logprobs.exp() * logprobs).sum(-1, keepdim=True)], 1)
    if upstream is not None:
        label_gradient = upstream[:, :1] * real
        softmax_weight = label_gradient + upstream[:, 1:] * (logprobs + values[:, 1:]) if entropy else label_gradient
        gradient = logprobs.exp_().mul_(-softmax_weight).scatter_add_(1, index, label_gradient)
        raw.copy_(rule.backward(gradient, logits, temperature))
    return values, raw


def fusable_score(
    raw: Tensor, labels: Tensor, upstream: Tensor | None, rule: LogitRule, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    """`score` for the compiler. A comparison replaces the gather and scatter, so it fuses with no fp32 copy."""
    mark_static(raw, 1)
    logits = rule(raw, temperature)
    is_label = torch.arange(raw.shape[1], device=raw.device) == labels[:, None]
    real, log_total = (labels != IGNORE)[:, None], logits.logsumexp(-1, keepdim=True)
    logprobs = logits - log_total
    values = (torch.where(is_label, logits, 0).sum(-1, keepdim=True) - log_total) * real
    if entropy:
        values = torch.cat([values, -(logprobs.exp() * logprobs).sum(-1, keepdim=True)], 1)
    if upstream is not None:
        label_gradient = upstream[:, :1] * real
        softmax_weight = label_gradient + upstream[:, 1:] * (logprobs + values[:, 1:]) if entropy else label_gradient
        raw.copy_(rule.backward(is_label * label_gradient - logprobs.exp() * softmax_weight, logits, temperature))
    return values, raw
