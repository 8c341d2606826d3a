"""A decoder on the packed path, as the engine runs it: with the attention that each call is given."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer.kernels.attention import Options
from lean_trainer.kernels.compiling import Compiler, block_classes
from lean_trainer.kernels.kv_cache import LayerShape
from lean_trainer.kernels.scoring import LogitRule
from lean_trainer.models.overrides import overriding_classes
from lean_trainer.models.structure import backbone, find_blocks
from lean_trainer.objectives.causal_lm.packing import run_backbone

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


class Network:
    """Layers are told apart by the order in which they call attention."""

    def __init__(self, model: Any, rule: LogitRule) -> None:
        self.backbone, self.head, self.rule = backbone(model), model.get_output_embeddings(), rule
        self.vocabulary = model.get_input_embeddings().weight.shape[0]
        self.layers: list[LayerShape] = []

        def measure(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            self.layers.append(LayerShape(key.shape[1], key.shape[2], value.shape[2], options))
            return query.new_zeros(*query.shape[:2], value.shape[2])

        zero = torch.zeros(1, dtype=torch.int64, device=model.device)
        self.width = run_backbone(self.backbone, zero, zero, measure).shape[1]

    @cached_property
    def compiled_blocks(self) -> dict[nn.Module, type]:
        return block_classes(find_blocks(self.backbone), Compiler(checked=False), recompute=False)

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend, *, compiled: bool = False) -> Tensor:
        if not compiled:
            return run_backbone(
                self.backbone, tokens, positions, lambda query, key, value, _: attend(query, key, value)
            )
        token = _attend.set(attend)
        try:
            with overriding_classes(self.compiled_blocks):
                return run_backbone(self.backbone, tokens, positions, _call_operator)
        finally:
            _attend.reset(token)

    def logits(self, hidden: Tensor) -> Tensor:
        in_fp32 = self.head.weight.dtype == torch.float32  # some models keep their head so, whatever the rest is
        return self.rule(self.head(hidden.float() if in_fp32 else hidden))


def _call_operator(query: Tensor, key: Tensor, value: Tensor, _: Options) -> Tensor:
    return _cached_attention(query, key, value)


@torch.library.custom_op("lean_trainer::cached_attention", mutates_args=())
def _cached_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Hides the cache from the compiler, so that all layers share one graph and the cache is never copied."""
    return _attend.get()(query, key, value).contiguous()


@_cached_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])
