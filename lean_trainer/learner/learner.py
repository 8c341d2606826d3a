"""`Learner`: gradients, steps, scores and checkpoints, with the same results under every strategy."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from lean_trainer.checkpoint import export
from lean_trainer.checkpoint import state as checkpoint
from lean_trainer.errors import UsageError, require_in_range
from lean_trainer.learner.passes import FastPaths, Pass
from lean_trainer.models.lora import adapter_off
from lean_trainer.models.overrides import module_mode
from lean_trainer.models.quantized import adopt_quantized
from lean_trainer.models.structure import drop_hub_kernels, has_head, is_decoder, is_multimodal, own_config
from lean_trainer.objectives import CausalLM, ModelLoss
from lean_trainer.objectives.base import Collate, MicroBatch, MicroBatchLimits, Objective, OutputSpec, WithRouterLoss
from lean_trainer.objectives.causal_lm import Multimodal
from lean_trainer.objectives.rows import Tokens
from lean_trainer.strategies import SingleDevice, StepResult, Strategy
from lean_trainer.strategies.optimizers import OptimizerFactory, relative_rates

Loss = Callable[[Tensor, Tokens], Tensor | tuple[Tensor, Mapping[str, Tensor]]]
Normalize = Literal["tokens", "rows"] | float
Output = Literal["tokens", "logprobs", "logits"] | Callable[[Tensor], Tensor] | None
Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class _Pending:
    """The gradients gathered since the last step."""

    normalize: Normalize | None = None
    divisor: float = 0.0  # what every call divided its loss by: the first call's global weight
    weight: float = 0.0  # the global weight of all calls. `step` rescales the gradients to it.
    calls: int = 0
    finite: bool = True


class Learner:
    """A model, its optimizer and a strategy, for a training loop of your own.

    Every rank makes the same calls, each with its own share of the rows, which may be empty.

    `optimizer` gets (name, parameter) pairs once the model is placed, and returns one optimizer or several.
    Without it the learner only scores.
    `micro_batch_tokens` and `micro_batch_size` bound memory. They change no result, unless a loss couples rows:
    see `together` in `forward_backward`.
    Unless `compile` is set, a decoder is compiled on CUDA, where the strategy allows it.
    Unless `dropout` is set, it is on for cross-entropy, and off for a loss function, which so sees `logprobs`' values.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        strategy: Strategy | None = None,
        optimizer: OptimizerFactory | None = None,
        objective: Objective | None = None,
        max_grad_norm: float | None = None,
        precision: Precision = "auto",
        micro_batch_tokens: int | None = None,
        micro_batch_size: int | None = None,
        activation_checkpointing: bool = False,
        compile: bool | None = None,
        dropout: bool | None = None,
        seed: int = 0,
    ) -> None:
        strategy = strategy or SingleDevice()
        # A strategy holds one model. A second learner gets a copy, with the same ranks and groups.
        self.strategy = copy.copy(strategy) if strategy.prepared else strategy
        if precision not in ("auto", *DTYPES):
            raise UsageError(f"precision must be auto, fp32, bf16 or fp16, not {precision!r}.")
        require_in_range("max_grad_norm", None if max_grad_norm == math.inf else max_grad_norm, at_least=0)
        require_in_range("micro_batch_tokens", micro_batch_tokens, at_least=1)
        require_in_range("micro_batch_size", micro_batch_size, at_least=1)
        asked = {"max_grad_norm": max_grad_norm, "micro_batch_size": micro_batch_size}
        settings = strategy.fill(asked | {"precision": None if precision == "auto" else precision})
        self.dtype = DTYPES[settings["precision"] or default_precision(strategy.device)]
        self.model, self.steps = model, 0
        self.weights_version = 0  # goes up whenever a step or `load` changes the weights
        self._limits = MicroBatchLimits(micro_batch_tokens, settings["micro_batch_size"])
        self.dropout, self._seed, self._pending = dropout, seed, _Pending()

        own_config(model)
        drop_hub_kernels(model)
        adopt_quantized(model, self.strategy.device)
        self.objective = copy.copy(objective) if objective else default_objective(model)
        self.objective.bind(model, self.strategy, self.dtype)
        self._fast_paths = FastPaths(self.objective, activation_checkpointing=activation_checkpointing, compile=compile)
        limit = settings["max_grad_norm"] or 0.0
        self.strategy.prepare(self.objective, optimizer=optimizer, dtype=self.dtype, max_grad_norm=limit)
        self._relative_rates = relative_rates(self.optimizer) if optimizer else []

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if self.strategy.optimizer is None:
            raise UsageError("This Learner has no optimizer. Pass optimizer=lambda params: AdamW(params, lr=...).")
        return self.strategy.optimizer

    def forward_backward(
        self,
        rows: Sequence[Any],
        loss: Loss | None = None,
        *,
        normalize: Normalize = "tokens",
        temperature: float = 1.0,
        entropy: bool = False,
        together: str | None = None,
    ) -> dict[str, float]:
        """Add the gradient of the rows' loss: cross-entropy, or the sum of `loss(logprobs, tokens)`.

        The sum is divided by the global batch's targets, by its rows, or by a number. `loss` may also return a dict
        of per-target metrics. The result holds their global means, with `loss`, `weight` and `tokens`.

        `loss` sees one micro-batch at a time. If it couples rows, name a column in `together`: rows with the same value
        there stay in one micro-batch, even past its limits. Give them to one rank.

        If the call raises, all gradients since the last step are dropped, so that the step can be done again.
        """
        self.optimizer  # noqa: B018 - refuses a learner that can't step before any work is done
        try:
            spec = OutputSpec("logprobs" if loss else "loss", temperature, entropy and loss is not None)
            return self._accumulate(rows, loss, normalize, spec, together)
        except BaseException:
            self.discard_gradients()
            raise

    def discard_gradients(self) -> None:
        """Forget every `forward_backward` since the last step."""
        self._pending = _Pending()
        self._fast_paths.drop_half_weights()
        self.strategy.discard_gradients()

    def _accumulate(
        self, rows: Sequence[Any], loss: Loss | None, normalize: Normalize, spec: OutputSpec, together: str | None
    ) -> dict[str, float]:
        pending = self._pending
        is_divisor = isinstance(normalize, int | float) and 0 < normalize < math.inf
        if not is_divisor and normalize not in ("tokens", "rows"):
            raise UsageError(f"normalize must be 'tokens', 'rows' or a positive number, not {normalize!r}.")
        if pending.normalize not in (None, normalize):
            raise UsageError(f"One step can't mix normalize={pending.normalize!r} and normalize={normalize!r}.")
        sums: dict[str, Any] = {}
        dropout = loss is None if self.dropout is None else self.dropout
        with self._pass(rows, spec, together, grad=True, dropout=dropout) as work:
            weight = {"tokens": work.weight, "rows": work.rows}[normalize] if isinstance(normalize, str) else normalize
            pending.normalize, pending.calls = normalize, pending.calls + 1
            pending.weight = pending.weight + weight if isinstance(normalize, str) else weight
            pending.divisor = pending.divisor or (weight if work.rounds else 0)
            for index in range(work.rounds):
                with work.round(index) as outputs:
                    parts = []
                    for batch, output in outputs:
                        if isinstance(output, WithRouterLoss):  # a mean, which counts by its share of the targets
                            output, mean = output
                            share = mean * (batch.weight if batch else 0)
                            parts.append(share * weight / work.weight)
                            _add(sums, {"router_loss": share, "loss": parts[-1]})
                        # A filler adds nothing, but its backward pass keeps this rank in step with the others.
                        parts.append(_summed_loss(loss, rows, batch, output, sums) if batch else output.sum() * 0)
                    self.strategy.backward(sum(parts[1:], parts[0]) / pending.divisor)
        totals = self._total(sums)
        total = totals.pop("loss", 0.0)
        pending.finite &= math.isfinite(total)
        means = {name: value / work.weight for name, value in totals.items()}
        return {"loss": total / weight if weight else 0.0, "weight": work.weight, "tokens": work.tokens} | means

    def _total(self, sums: dict[str, Any]) -> dict[str, float]:
        shares = self.strategy.gather([{name: float(value) for name, value in sums.items()}])
        return {name: sum(share.get(name, 0.0) for share in shares) for names in shares for name in names}

    def step(self, *, lr: float | None = None) -> StepResult:
        """Clip and apply the gradients. A step with no targets, or a non-finite one, changes nothing on any rank."""
        if lr is not None:
            require_in_range("lr", lr, at_least=0)
            for group, share in zip(self.optimizer.param_groups, self._relative_rates, strict=True):
                group["lr"] = lr * share  # the groups keep the ratios that they were built with
        pending, self._pending = self._pending, _Pending()
        self.steps += 1
        self._fast_paths.drop_half_weights()
        if not pending.divisor:
            return StepResult(0.0, applied=False)
        result = self.strategy.step(pending.divisor / pending.weight if pending.finite else math.nan)
        self.weights_version += result.applied
        return result

    @overload
    def logprobs(
        self,
        rows: Sequence[Any],
        *,
        temperature: float = ...,
        entropy: Literal[False] = ...,
        together: str | None = ...,
    ) -> list[Tensor]: ...
    @overload
    def logprobs(
        self, rows: Sequence[Any], *, temperature: float = ..., entropy: Literal[True], together: str | None = ...
    ) -> tuple[list[Tensor], list[Tensor]]: ...
    def logprobs(
        self, rows: Sequence[Any], *, temperature: float = 1.0, entropy: bool = False, together: str | None = None
    ) -> Any:
        """For each row, its targets' log-probabilities, on the CPU. With `entropy`, a second list has the entropies."""
        scores = self._predict(rows, OutputSpec("logprobs", temperature, entropy), together)
        logprobs = [row[:, 0].contiguous() for row in scores]
        return (logprobs, [row[:, 1].contiguous() for row in scores]) if entropy else logprobs

    def adapter_off(self) -> AbstractContextManager[None]:
        """Score without the LoRA adapter, which for a new adapter is the starting policy."""
        return adapter_off(self.model)

    def predict(self, rows: Sequence[Any], *, output: Output = None) -> list[Tensor]:
        """One unpadded entry for each of this rank's rows, on the CPU."""
        if not (callable(output) or output in (None, "tokens", "logprobs", "logits")):
            raise UsageError(f"output must be 'tokens', 'logprobs', 'logits' or a function, not {output!r}.")
        return self.logprobs(rows) if output == "logprobs" else self._predict(rows, OutputSpec(output))

    def evaluate(self, rows: Sequence[Any]) -> dict[str, float]:
        """The global batch's mean `loss`, and its denominator, `weight`. No gradients are taken."""
        with self._pass(rows, OutputSpec()) as work:
            own = sum(output.sum(dtype=torch.float64) for _, output in work.outputs())
        return {"loss": self._total({"loss": own})["loss"] / (work.weight or 1), "weight": work.weight}

    def _predict(self, rows: Sequence[Any], spec: OutputSpec, together: str | None = None) -> list[Tensor]:
        results = [torch.empty(0, 2) if spec.at_targets else torch.empty(0)] * len(rows)
        with self._pass(rows, spec, together) as work:
            for batch, output in work.outputs():
                for row, value in self.objective.split(batch, output):
                    results[row] = value.clone()  # a view would carry its whole micro-batch into a gather
        return results

    @contextmanager
    def _pass(
        self,
        rows: Sequence[Any],
        spec: OutputSpec,
        together: str | None = None,
        *,
        grad: bool = False,
        dropout: bool = False,
    ) -> Iterator[Pass]:
        """Split the rows into micro-batches, and keep the model in the right modes for the block."""
        require_in_range("temperature", spec.temperature, above=0)
        if together is not None and not self.objective.gives_logprobs:
            raise UsageError("`together` is for loss functions, which need a decoder on the CausalLM objective.")
        if (spec.output == "logprobs" or spec.temperature != 1) and not self.objective.gives_logprobs:
            raise UsageError("Log-probabilities and loss functions need a decoder on the CausalLM objective.")
        # Evaluation draws the same random numbers at every step, so that its results can be compared.
        key = (self._seed, self.steps, self._pending.calls) if grad else (self._seed,)
        with (
            module_mode(self.model, training=dropout),
            torch.set_grad_enabled(grad),
            # Autocast keeps its half copies of the weights until its outermost block ends: one cast per pass.
            torch.autocast(self.strategy.device.type, enabled=False),
            self._fast_paths.applied(learning=grad),
        ):
            yield Pass(self.objective, rows, spec, replace(self._limits, together=together), key)

    def named_weights(self, *, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Copies of the whole weights, one at a time, under the names that checkpoints on the Hub use.

        LoRA is merged, and tied weights come once. Every rank must run the iterator to its end.
        """
        return export.merged_weights(self.model, self.strategy.weight_specs, self.strategy.weight, dtype)

    def weight_specs(self, *, dtype: torch.dtype | None = None) -> list[tuple[str, torch.Size, torch.dtype]]:
        """The names, shapes and types that `named_weights` gives, with no gather."""
        specs = self.strategy.weight_specs
        return [
            (name, t.shape, t.dtype) for name, t in export.merged_weights(self.model, specs, specs.__getitem__, dtype)
        ]

    def save(self, path: str | os.PathLike[str], *, state: Any = None) -> None:
        """Write a checkpoint that any strategy can load. `state` is the loop's own: JSON values, alike on all ranks."""
        if self._pending.calls:
            raise UsageError("A checkpoint holds no gradients. Call step() before save().")
        checkpoint.save(Path(path), {"": self}, state)

    def load(self, path: str | os.PathLike[str]) -> Any:
        """Restore the weights and the optimizer, and return the `state` that was saved with them."""
        loop = checkpoint.load(Path(path), {"": self})["loop"] or {}
        self.discard_gradients()  # they belong to the old weights
        return loop.get(checkpoint.USER_STATE)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        merge_lora: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Write a folder that `from_pretrained` opens. A peft model gives its adapter, unless `merge_lora` is set."""
        export.write(Path(path), self.strategy, tokenizer=tokenizer, merge_lora=merge_lora, dtype=dtype)


def _summed_loss(
    loss: Loss | None, rows: Sequence[Any], batch: MicroBatch, output: Tensor, sums: dict[str, Any]
) -> Tensor:
    """One micro-batch's summed loss. It and its metrics are also added to `sums`."""
    if loss is None:
        _add(sums, {"loss": output})
        return output
    logprobs = output[:, 0]
    result = loss(logprobs, Tokens(rows, batch.rows, batch.lengths, output))
    values, metrics = result if isinstance(result, tuple) else (result, {})
    if values.shape != logprobs.shape:
        raise UsageError(
            f"The loss function must return one value per target, shape {tuple(logprobs.shape)}, and returned "
            f"shape {tuple(values.shape)}. Don't sum or average: `normalize` does that over the global batch."
        )
    if taken := metrics.keys() & {"loss", "weight", "tokens"}:
        raise UsageError(f"The loss function's metric can't be named '{min(taken)}', which the result has.")
    total = values.float().sum()
    _add(sums, {name: torch.as_tensor(value).expand(len(values)) for name, value in metrics.items()} | {"loss": total})
    return total


def _add(sums: dict[str, Any], values: Mapping[str, Tensor]) -> None:
    """The sums stay on the device, so that no micro-batch waits for it."""
    for name, value in values.items():
        sums[name] = sums.get(name, 0.0) + value.detach().sum(dtype=torch.float64)


def default_objective(model: nn.Module, collate: Collate | None = None) -> Objective:
    if is_multimodal(model) and not has_head(model, "ForCausalLM"):
        return ModelLoss(collate) if collate else Multimodal()  # a collator may make inputs for the other encoders
    return CausalLM(collate) if is_decoder(model) else ModelLoss(collate)


def default_precision(device: torch.device) -> Precision:
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
