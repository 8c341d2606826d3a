"""The language-model head, a chunk of positions at a time, so that the logits never exist all at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.allocator import large_cast, large_product
from lean_trainer.models import standing_in

IGNORE = -100
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}
# On a CPU the fp32 passes over a chunk go in strips that stay in cache.
STRIP_LOGITS = {"cpu": 2**20, "cuda": 2**27}


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output: scale it, then cap it softly."""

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


@dataclass(frozen=True)
class Request:
    """What a forward pass returns: "loss" (the sum), "logprobs", "tokens", "logits", or a function's values."""

    output: str | Callable[[Tensor], Tensor] | None = "loss"
    temperature: float = 1.0
    entropy: bool = False

    @property
    def at_targets(self) -> bool:
        return self.output in ("loss", "logprobs")


def read_logits(logits: Tensor, labels: Tensor, request: Request) -> Tensor:
    """The request's answer for fp32 logits [positions, vocabulary]. Log-probabilities come as [positions, 1 or 2]."""
    if request.at_targets:
        logprobs = logits.log_softmax(-1)
        columns = [logprobs.gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels != IGNORE)]
        if request.entropy:
            columns.append(-(logprobs.exp() * logprobs).sum(-1))
        return -columns[0].sum()[None] if request.output == "loss" else torch.stack(columns, 1)
    if callable(request.output):
        values = request.output(logits)
        if not isinstance(values, Tensor) or values.shape[:1] != logits.shape[:1]:
            raise ValueError("`output` gets logits [positions, vocabulary], and must return one entry per position.")
        return values
    return logits if request.output == "logits" else logits.argmax(-1)


def run_head(head: nn.Module, rule: LogitRule, hidden: Tensor, labels: Tensor, request: Request) -> Tensor:
    """Answer the request from hidden states [positions, width], calling the head module exactly once.

    Some engines gather a module's weights around each call, so all ranks must call it equally often.
    """
    # Cut over ranks, or adapted: only the module knows its result.
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return read_logits(rule(head(hidden[None])[0], request.temperature), labels, request)

    def chunked(hidden: Tensor) -> Tensor:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        with torch.autocast(kind, enabled=False):
            if request.at_targets:
                job = _Job(rule, request, labels, torch.is_grad_enabled())
                return _ChunkedLogprobs.apply(hidden.to(dtype), head.weight, head.bias, job)
            weight, bias = _cast(dtype, head.weight, head.bias)
            chunks = hidden.to(dtype).split(_rows(CHUNK_LOGITS, weight))
            return torch.cat([read_logits(rule(F.linear(chunk, weight, bias)), labels, request) for chunk in chunks])

    with standing_in({head: chunked}):
        return head(hidden)


@dataclass(frozen=True)
class _Job:
    rule: LogitRule
    request: Request
    labels: Tensor
    differentiate: bool


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps no logits. The summed loss gets its gradients in the forward pass; other outputs recompute."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, job: _Job) -> Tensor:
        summed = job.request.output == "loss"
        ctx.job, ctx.fused = job, summed and job.differentiate
        upstream = torch.full((len(hidden), 1), -1.0, device=hidden.device) if ctx.fused else None
        values, ctx.gradients = _sweep(hidden, weight, bias, job, upstream, ctx.needs_input_grad)
        if not ctx.fused:
            ctx.save_for_backward(hidden, weight, bias)
        return -values[:, 0].sum()[None] if summed else values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.fused:
            gradients, ctx.gradients = ctx.gradients, None
            return *(None if each is None else _fp32(each).mul_(upstream) for each in gradients), None
        hidden, weight, bias = ctx.saved_tensors
        with torch.autocast(hidden.device.type, enabled=False):
            gradients = _sweep(hidden, weight, bias, ctx.job, upstream, ctx.needs_input_grad)[1]
        if gradients[1] is not None:  # autograd would cast it into a new buffer
            gradients[1] = large_cast(gradients[1], weight.dtype)
        return *gradients, None


def _sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, job: _Job, upstream: Tensor | None, needed: tuple[bool, ...]
) -> tuple[Tensor, list[Tensor | None]]:
    """Log-probabilities (and entropies), and given `upstream` the gradients of hidden, weight and bias."""
    weight, bias = _cast(hidden.dtype, weight, bias)
    values = hidden.new_empty(len(hidden), 1 + job.request.entropy, dtype=torch.float32)
    gradients: list[Tensor | None] = [None, None, None]
    hidden_gradients = []
    chunk_rows, strip_rows = _rows(CHUNK_LOGITS, weight), _rows(STRIP_LOGITS, weight)
    for start in range(0, len(hidden), chunk_rows):
        chunk = hidden[start : start + chunk_rows]
        raw = large_product(chunk, weight.T, bias)
        for index, strip in enumerate(raw.split(strip_rows)):
            at = slice(start + index * strip_rows, start + index * strip_rows + len(strip))
            values[at] = _score(strip, job.labels[at], job, None if upstream is None else upstream[at])
        if upstream is None:
            continue
        # `raw` now holds its own gradient.
        hidden_gradients.append((raw @ weight).float())
        for slot in (1, 2):
            if needed[slot]:
                part = large_product(raw.T, chunk) if slot == 1 else raw.sum(0, dtype=torch.float32)
                gradients[slot] = part if (total := gradients[slot]) is None else _add_in_fp32(total, part)
    if hidden_gradients:
        gradients[0] = torch.cat(hidden_gradients)
    return values, gradients


def _score(raw: Tensor, labels: Tensor, job: _Job, upstream: Tensor | None) -> Tensor:
    """Score a strip of the head's output. Given `upstream`, overwrite the strip with its gradient."""
    logits = job.rule(raw, job.request.temperature)
    logprobs = logits.log_softmax(-1)
    real, index = (labels != IGNORE)[:, None], labels.clamp(min=0)[:, None]
    values = logprobs.gather(1, index) * real
    if job.request.entropy:
        values = torch.cat([values, -(logprobs.exp() * logprobs).sum(-1, keepdim=True)], 1)
    if upstream is not None:
        pull = upstream[:, :1] * real
        push = pull + upstream[:, 1:] * (logprobs + values[:, 1:]) if job.request.entropy else pull
        gradient = logprobs.exp_().mul_(-push).scatter_add_(1, index, pull)
        raw.copy_(job.rule.backward(gradient, logits, job.request.temperature))
    return values


def _cast(dtype: torch.dtype, weight: Any, bias: Any) -> tuple[Tensor, Tensor | None]:
    return large_cast(weight, dtype), None if bias is None else bias.to(dtype)


def _fp32(gradient: Tensor) -> Tensor:
    return large_cast(gradient, torch.float32)


def _add_in_fp32(total: Tensor, part: Tensor) -> Tensor:
    # A CPU adds mixed types through a new copy, so the copy is pooled there. CUDA needs none.
    return _fp32(total).add_(_fp32(part) if part.is_cpu else part)


def _rows(budgets: dict[str, int], weight: Tensor) -> int:
    return max(1, budgets.get(weight.device.type, budgets["cpu"]) // len(weight))
