"""Runs a rank's micro-batches in step with the other ranks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from lean_trainer.models.outputs import Request
from lean_trainer.objectives.base import Limits, MicroBatch, Objective
from lean_trainer.seeding import derive_seed, seeded_host, seeded_torch
from lean_trainer.strategies import Strategy


class Pass:
    """One pass over a global batch. All ranks run equally many rounds: one with too few micro-batches runs fillers."""

    def __init__(
        self, objective: Objective, rows: Sequence[Any], request: Request, limits: Limits, key: tuple[int, ...]
    ) -> None:
        self.strategy, self.request = objective.strategy, request
        self.key = (*key, self.strategy.data_parallel_rank)
        # A random collator is seeded, since TP and CP peers must mask the same tokens.
        seeded = nullcontext() if objective.collate is None else seeded_host(derive_seed("collate", *self.key))
        with self.strategy.ranks.failing_together(), seeded:
            self.batches = objective.micro_batches(rows, request, limits)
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
            outputs = strategy.forward(inputs, self.request, last=index == self.rounds - 1)
            yield list(zip(batches, outputs, strict=True)) if batches else [(None, outputs[0])]


def balanced_share(strategy: Strategy, costs: Sequence[float]) -> list[int]:
    """The indices of this rank's items, chosen so that the data-parallel ranks get about equal total cost."""
    ranks = strategy.data_parallel_size
    (rank,) = strategy.shard(range(ranks))
    costliest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    turns = [*range(ranks), *reversed(range(ranks))]  # dealt back and forth
    return sorted(index for turn, index in enumerate(costliest_first) if turns[turn % len(turns)] == rank)
