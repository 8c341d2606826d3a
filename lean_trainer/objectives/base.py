"""What the learner asks of an objective."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lean_trainer.kernels import kernels_for
from lean_trainer.kernels.compiling import Compiler
from lean_trainer.models.structure import is_transformers, without_peft
from lean_trainer.strategies import Strategy

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class OutputSpec:
    """What a forward pass returns: "loss" (the sum), "logprobs", "tokens", "logits", or a function of the logits."""

    output: str | Callable[[Tensor], Tensor] | None = "loss"
    temperature: float = 1.0
    entropy: bool = False

    @property
    def at_targets(self) -> bool:
        return self.output in ("loss", "logprobs")


class WithRouterLoss(NamedTuple):
    """What a training pass of a mixture of experts returns, if its config asks for the router's loss."""

    output: Tensor
    router_loss: Tensor  # of this micro-batch, times its coefficient


@dataclass(frozen=True)
class MicroBatch:
    inputs: Any  # what the objective's forward takes
    rows: list[int]  # which of the caller's rows, in the order of the outputs
    weight: float  # its part of the mean's denominator
    tokens: int  # the rows' full length, for throughput
    lengths: Sequence[int] = ()  # outputs per row, where they come as one flat tensor


@dataclass(frozen=True)
class MicroBatchLimits:
    """How rows may be split into micro-batches."""

    tokens: int | None = None
    rows: int | None = None
    together: str | None = None  # a column: rows with the same value in it stay in one micro-batch, past the limits


class Objective(nn.Module):
    """Turns rows into micro-batches of known weight. It is the module that a strategy wraps."""

    model: nn.Module
    collate: Collate | None
    # Whether ranks get rows by their length, to even out the work. Each rank must then read the whole batch.
    balances_by_length = False
    gives_logprobs = False  # of each target, which custom loss functions need
    logits_per_token = 0  # if known, to refuse a prediction that wouldn't fit in memory
    # Only packed blocks are compiled by default. Others may loop over a row's length, and so compile for each new one.
    packed = False

    def __copy__(self) -> "Objective":
        """An unbound copy, so that one objective can be passed to several learners."""
        unbound = object.__new__(type(self))
        vars(unbound).update(vars(self))
        nn.Module.__init__(unbound)
        return unbound

    def bind(self, model: nn.Module, strategy: Strategy, dtype: torch.dtype) -> None:
        """Take the model, before the strategy prepares it."""
        self.model, self.strategy, self.kernels = model, strategy, kernels_for(strategy.device, dtype)
        self.columns = None
        # As in HF Trainer, columns that the model doesn't take never reach transformers' collators, which would fail.
        stock = self.collate is None or getattr(self.collate, "__module__", "").startswith("transformers.")
        if stock and is_transformers(model):
            arguments = inspect.signature(without_peft(model).forward).parameters
            self.columns = {*arguments, "label", "label_ids", "special_tokens_mask"}

    def speed_up(self, compiler: Compiler | None) -> Mapping[nn.Module, Callable[..., Any]]:
        """Compile the objective's own work, and return faster forwards for some of the model's modules."""
        return {}

    def usable(self, rows: Sequence[Any]) -> list[Any]:
        """Fresh rows for the collator, which may change them in place."""
        return [
            {key: value for key, value in row.items() if self.columns is None or key in self.columns}
            if isinstance(row, Mapping)
            else row
            for row in rows
        ]

    def token_budget(self, limits: MicroBatchLimits, longest: int) -> int:
        """By default there is room for the longest row twice, so that a long prompt is still shared."""
        return limits.tokens or max(self.kernels.micro_batch_tokens * self.strategy.context_parallel_size, 2 * longest)

    def check(self, row: Any) -> bool:
        """Raise `UsageError` if the row can't be used. Return False if it is known to have no target."""
        return True

    def micro_batches(self, rows: Sequence[Any], spec: OutputSpec, limits: MicroBatchLimits) -> list[MicroBatch]:
        """Micro-batches for the rows. For a loss, those of weight zero are left out."""
        raise NotImplementedError

    def split(self, batch: MicroBatch, output: Any) -> Iterable[tuple[int, Tensor]]:
        """One micro-batch's predictions, on the CPU, as (row, entry) pairs."""
        raise NotImplementedError


def row_length(row: Any) -> int:
    """How many tokens a row has, or 0 if it isn't tokenised."""
    return len(row["input_ids"]) if isinstance(row, Mapping) and "input_ids" in row else 0
