"""A pass over a global batch: its rounds, in step with the other ranks, and what it changes in the model meanwhile."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lean_trainer.errors import UsageError
from lean_trainer.kernels.compiling import Compiler, block_classes
from lean_trainer.kernels.linear import HalfWeights, cast_weights, lora_classes, using_half_weights
from lean_trainer.models.overrides import overriding_classes, overriding_forwards
from lean_trainer.models.quantized import four_bit_layers
from lean_trainer.models.structure import find_blocks
from lean_trainer.objectives.base import MicroBatch, MicroBatchLimits, Objective, OutputSpec
from lean_trainer.runtime.private import versions
from lean_trainer.runtime.seeding import derive_seed, seeded_host, seeded_torch
from lean_trainer.strategies import Strategy


class Pass:
    """One pass over a global batch. All ranks run equally many rounds: one with too few micro-batches runs fillers."""

    def __init__(
        self,
        objective: Objective,
        rows: Sequence[Any],
        spec: OutputSpec,
        limits: MicroBatchLimits,
        key: tuple[int, ...],
    ) -> None:
        self.strategy, self.spec = objective.strategy, spec
        self.key = (*key, self.strategy.data_parallel_rank)
        # A random collator is seeded, since the ranks of a model-parallel group must mask the same tokens.
        seeded = nullcontext() if objective.collate is None else seeded_host(derive_seed("collate", *self.key))
        with self.strategy.ranks.failing_together(), seeded:
            self.batches = objective.micro_batches(rows, spec, limits)
        weight, tokens = sum(batch.weight for batch in self.batches), sum(batch.tokens for batch in self.batches)
        counts, *totals = zip(*self.strategy.gather([(len(self.batches), weight, tokens, len(rows))]), strict=True)
        self.weight, self.tokens, self.rows = map(sum, totals)
        self.rounds = math.ceil(max(counts) / len(self.strategy.devices))
        # A filler must be valid input, so it repeats a real micro-batch. A rank that has none borrows one.
        self.filler = min(self.batches, key=lambda batch: batch.tokens, default=None)
        if self.rounds and not min(counts):
            lends = self.strategy.data_parallel_rank == counts.index(max(counts))
            (borrowed,) = self.strategy.gather([self.filler] if lends else [])
            self.filler = self.filler or borrowed

    @contextmanager
    def round(self, index: int) -> Iterator[list[tuple[MicroBatch | None, Any]]]:
        """Run one forward pass on each device. Gives (micro-batch, output) pairs, with None for a filler."""
        strategy, width = self.strategy, len(self.strategy.devices)
        batches = self.batches[index * width : (index + 1) * width]
        assert self.filler is not None
        inputs = [batch.inputs for batch in batches or [self.filler]]
        with seeded_torch(derive_seed(*self.key, strategy.context_parallel_rank, index), strategy.devices):
            outputs = strategy.forward(inputs, self.spec, last=index == self.rounds - 1)
            yield list(zip(batches, outputs, strict=True)) if batches else [(None, outputs[0])]

    def outputs(self) -> Iterator[tuple[MicroBatch, Any]]:
        """For a pass with no gradients: run every round, and give each real micro-batch with its output."""
        for index in range(self.rounds):
            with self.round(index) as outputs:
                real = [(batch, output) for batch, output in outputs if batch]
            yield from real


def balanced_share(strategy: Strategy, costs: Sequence[float]) -> list[int]:
    """The indices of this rank's items, chosen so that the data-parallel ranks get about equal total cost."""
    ranks = strategy.data_parallel_size
    (rank,) = strategy.shard(range(ranks))
    costliest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    turns = [*range(ranks), *reversed(range(ranks))]  # dealt back and forth
    return sorted(index for turn, index in enumerate(costliest_first) if turns[turn % len(turns)] == rank)


class FastPaths:
    """What a learner changes in its model for the length of a pass: compiled or recomputed blocks, and half weights.

    Make it after the objective is bound, and before the strategy prepares the model.
    """

    def __init__(self, objective: Objective, *, activation_checkpointing: bool, compile: bool | None) -> None:
        self.model, self.recompute = objective.model, activation_checkpointing
        strategy, self.dtype = objective.strategy, objective.kernels.dtype
        self.blocks = find_blocks(self.model)
        if (activation_checkpointing or compile) and not self.blocks:
            raise UsageError(
                f"activation_checkpointing and compile work on repeated layers, and {type(self.model).__name__} names "
                "none. Keep them in a ModuleList, and list their class names in the model's `_no_split_modules`."
            )
        if compile and len(set(strategy.devices)) > 1:
            raise UsageError(
                "compile can't run on several devices in one process, since torch's compiler isn't thread-safe. "
                "Use DDP (--strategy ddp), or turn compile off."
            )
        by_default = compile is None and objective.kernels.compiles_by_default and strategy.allows_compile
        by_default &= not four_bit_layers(self.model)
        compiler = Compiler(checked=by_default) if compile or by_default else None
        self.forwards = objective.speed_up(compiler)
        self.block_compiler = compiler if compile or objective.packed else None
        self.casts = strategy.keeps_weights and self.dtype != torch.float32
        self.half_weights: HalfWeights = {}
        self.versions: list[int] = []
        self.recomputes_itself = any(getattr(each, "gradient_checkpointing", False) for each in self.model.modules())
        self._classes: dict[bool, dict[nn.Module, type]] = {}

    @contextmanager
    def applied(self, *, learning: bool) -> Iterator[None]:
        """It must hold through the backward pass too, which may recompute."""
        copies: HalfWeights = {}
        if self.casts:  # scoring makes its own, so that no copy outlives a step
            copies = self._for_this_step() if learning else cast_weights(self.model, self.dtype)
        # transformers' own gradient checkpointing is off whenever dropout is, so ours stands in for it then.
        classes = self._block_classes(self.recompute or (self.recomputes_itself and not self.model.training))
        with using_half_weights(copies), overriding_classes(classes), overriding_forwards(self.forwards):
            yield

    def _for_this_step(self) -> HalfWeights:
        current = versions(self.model)
        if not self.half_weights or current != self.versions:
            self.drop_half_weights()
            self.half_weights, self.versions = cast_weights(self.model, self.dtype), current
        return self.half_weights

    def drop_half_weights(self) -> None:
        self.half_weights = {}

    def _block_classes(self, recompute: bool) -> dict[nn.Module, type]:
        """Made on first use, since a strategy may give the blocks classes of its own."""
        if recompute not in self._classes:
            blocks = block_classes(self.blocks, self.block_compiler, recompute=recompute)
            self._classes[recompute] = blocks | lora_classes(self.model)
        return self._classes[recompute]
