"""What a learner changes in its model for the length of a pass: compiled or recomputed blocks, and half weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import nn

from lean_trainer.errors import UsageError
from lean_trainer.kernels.blocks import block_classes
from lean_trainer.kernels.compiling import Compiler
from lean_trainer.kernels.half_weights import HalfWeights, cast_weights, using_half_weights
from lean_trainer.kernels.lora import lora_classes
from lean_trainer.models.overrides import overriding_classes, overriding_forwards
from lean_trainer.models.quantized import four_bit_layers
from lean_trainer.models.structure import find_blocks
from lean_trainer.objectives.base import Objective
from lean_trainer.runtime.private import versions


class FastPaths:
    """Make it after the objective is bound, and before the strategy prepares the model."""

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

    @contextmanager
    def applied(self, *, learning: bool) -> Iterator[None]:
        """It must hold through the backward pass too, which may recompute."""
        copies: HalfWeights = {}
        if self.casts:  # scoring makes its own, so that no copy outlives a step
            copies = self._for_this_step() if learning else cast_weights(self.model, self.dtype)
        with using_half_weights(copies), overriding_classes(self._block_classes), overriding_forwards(self.forwards):
            yield

    def _for_this_step(self) -> HalfWeights:
        current = versions(self.model)
        if not self.half_weights or current != self.versions:
            self.drop_half_weights()
            self.half_weights, self.versions = cast_weights(self.model, self.dtype), current
        return self.half_weights

    def drop_half_weights(self) -> None:
        self.half_weights = {}

    @cached_property
    def _block_classes(self) -> dict[nn.Module, type]:
        """Made on first use, since a strategy may give the blocks classes of its own."""
        return block_classes(self.blocks, self.block_compiler, recompute=self.recompute) | lora_classes(self.model)
