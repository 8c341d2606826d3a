"""The language-model head, a chunk of positions at a time, so that the logits never exist all at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.kernels.compiling import Compiler
from lean_trainer.kernels.linear import HalfLinear
from lean_trainer.kernels.portable import Kernels
from lean_trainer.kernels.scoring import LogitRule, fusable_score, score
from lean_trainer.models.overrides import overriding_forwards
from lean_trainer.models.structure import IGNORE
from lean_trainer.objectives.base import OutputSpec


def read_logits(logits: Tensor, labels: Tensor, spec: OutputSpec) -> Tensor:
    """The requested output, from fp32 logits [positions, vocabulary]. Log-probabilities are [positions, 1 or 2]."""
    if spec.at_targets:
        logprobs = logits.log_softmax(-1)
        columns = [logprobs.gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels != IGNORE)]
        if spec.entropy:
            columns.append(-(logprobs.exp() * logprobs).sum(-1))
        return -columns[0].sum()[None] if spec.output == "loss" else torch.stack(columns, 1)
    if callable(spec.output):
        values = spec.output(logits)
        if not isinstance(values, Tensor) or values.shape[:1] != logits.shape[:1]:
            raise ValueError("`output` gets logits [positions, vocabulary], and must return one entry per position.")
        return values
    return logits if spec.output == "logits" else logits.argmax(-1)


def logits_at(model: Any, inputs: Mapping[str, Tensor], places: Tensor, *, early: bool) -> Tensor:
    """A model's own logits at `places` in its flattened batch. If `early`, its head runs on those positions only."""
    if not early:
        return model(**inputs, use_cache=False).logits.flatten(0, 1).index_select(0, places)
    layer = model.get_output_embeddings()

    def at_places(hidden: Tensor) -> Tensor:
        return type(layer).forward(layer, hidden.flatten(0, 1).index_select(0, places)[None])

    with overriding_forwards({layer: at_places}):
        return model(**inputs, use_cache=False).logits[0]


class Head:
    """Computes losses and predictions from hidden states. With a compiler, the work on the logits is fused."""

    def __init__(self, rule: LogitRule, kernels: Kernels, compiler: Compiler | None = None) -> None:
        self.rule, self.kernels = rule, kernels
        self.fused_score = compiler(fusable_score, plain=score, title="the head") if compiler else score

    def run(self, layer: nn.Module, hidden: Tensor, labels: Tensor, spec: OutputSpec) -> Tensor:
        """`hidden` is [positions, width].

        The layer is called exactly once: some engines gather its weights around each call, on all ranks together.
        """
        # A tensor-parallel or LoRA head isn't a plain matrix product, so call it whole, with no chunking.
        if type(layer).forward not in (nn.Linear.forward, HalfLinear.forward) or "forward" in vars(layer):
            return read_logits(self.rule(layer(hidden[None])[0], spec.temperature), labels, spec)

        def chunked(hidden: Tensor) -> Tensor:
            kind = hidden.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
            with torch.autocast(kind, enabled=False):
                if spec.at_targets:
                    call = _HeadCall(self, spec, labels, torch.is_grad_enabled(), getattr(layer, "half_weight", None))
                    return _ChunkedLogprobs.apply(hidden.to(dtype), layer.weight, layer.bias, call)
                weight, bias = self.cast(dtype, getattr(layer, "half_weight", layer.weight), layer.bias)
                chunks = hidden.to(dtype).split(max(1, self.kernels.chunk_logits // len(weight)))
                return torch.cat([read_logits(self.rule(F.linear(c, weight, bias)), labels, spec) for c in chunks])

        with overriding_forwards({layer: chunked}):
            return layer(hidden)

    def cast(self, dtype: torch.dtype, weight: Any, bias: Any) -> tuple[Tensor, Tensor | None]:
        return self.kernels.cast(weight, dtype), None if bias is None else bias.to(dtype)

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        """A matrix product that autograd doesn't track."""
        out = self.kernels.empty((len(left), right.shape[1]), left.dtype, left)
        return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)

    def score(self, strip: Tensor, labels: Tensor, upstream: Tensor | None, spec: OutputSpec) -> Tensor:
        """Score some rows of logits. With `upstream`, they are overwritten by their gradient."""
        function = self.fused_score if len(strip) > 1 else score  # a size of 1 would cause a recompile
        # Detached, so that the compiled code doesn't depend on the shapes that these are views of.
        upstream = None if upstream is None else upstream.detach()
        return function(strip.detach(), labels.detach(), upstream, self.rule, spec.temperature, spec.entropy)[0]


@dataclass(frozen=True)
class _HeadCall:
    head: Head
    spec: OutputSpec
    labels: Tensor
    differentiate: bool
    half_weight: Tensor | None  # the weight in the compute type, if it has been cast already


class _ChunkedLogprobs(torch.autograd.Function):
    """A summed loss computes its gradients in the forward pass. Other outputs keep one chunk of logits, which takes
    no more memory than computing it did, and recompute the rest.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: _HeadCall) -> Tensor:
        summed = call.spec.output == "loss"
        ctx.call, ctx.fused, ctx.kept = call, summed and call.differentiate, []
        upstream = torch.full((len(hidden), 1), -1.0, device=hidden.device) if ctx.fused else None
        values, ctx.gradients = _score_chunks(hidden, weight, bias, call, upstream, ctx.needs_input_grad, ctx.kept)
        if not ctx.fused:
            ctx.save_for_backward(hidden, weight, bias)
        return -values[:, 0].sum()[None] if summed else values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, cast = ctx.call, ctx.call.head.kernels.cast
        if ctx.fused:
            gradients, ctx.gradients = ctx.gradients, None
            return *(None if each is None else cast(each, torch.float32).mul_(upstream) for each in gradients), None
        hidden, weight, bias = ctx.saved_tensors
        with torch.autocast(hidden.device.type, enabled=False):
            _, gradients = _score_chunks(
                hidden, weight, bias, call, upstream.contiguous(), ctx.needs_input_grad, ctx.kept
            )
        if gradients[1] is not None:  # autograd would cast it into a new buffer
            gradients[1] = cast(gradients[1], weight.dtype)
        return *gradients, None


def _score_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    call: _HeadCall,
    upstream: Tensor | None,
    needed: tuple[bool, ...],
    kept: list[Tensor],
) -> tuple[Tensor, list[Tensor | None]]:
    """Log-probabilities (and entropies), and with `upstream` also the gradients of hidden, weight and bias.

    Without `upstream` it ends on the first chunk, and leaves those logits in `kept` for the backward pass to start on.
    """
    head, kernels = call.head, call.head.kernels
    weight, bias = head.cast(hidden.dtype, weight if call.half_weight is None else call.half_weight, bias)
    values = hidden.new_empty(len(hidden), 1 + call.spec.entropy, dtype=torch.float32)
    gradients: list[Tensor | None] = [None, None, None]
    hidden_gradients = []
    chunk_rows, strip_rows = (max(1, count // len(weight)) for count in (kernels.chunk_logits, kernels.strip_logits))
    starts = range(0, len(hidden), chunk_rows)
    for start in reversed(starts) if upstream is None else starts:
        chunk = hidden[start : start + chunk_rows]
        raw = kept.pop() if kept else head.product(chunk, weight.T, bias)
        for index, strip in enumerate(raw.split(strip_rows)):
            at = slice(start + index * strip_rows, start + index * strip_rows + len(strip))
            values[at] = head.score(strip, call.labels[at], None if upstream is None else upstream[at], call.spec)
        if upstream is None:
            kept += [raw] if call.differentiate and not start else []
            continue
        # `score` has overwritten `raw` with its gradient.
        hidden_gradients.append((raw @ weight).float())
        for slot in (1, 2):
            if needed[slot]:
                part = head.product(raw.T, chunk) if slot == 1 else raw.sum(0, dtype=torch.float32)
                gradients[slot] = part if (total := gradients[slot]) is None else kernels.add_in_fp32(total, part)
    if hidden_gradients:
        gradients[0] = torch.cat(hidden_gradients)
    return values, gradients
