"""Faster linear layers for a model that only decodes, where a call costs about as much as its product."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.torch_private import prepacked_linear

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
PREPACKED_FROM = 2**16  # smaller weights gain nothing


def fuse_linears(model: nn.Module) -> None:
    """Make one product of layers that read the same input. Call it again whenever the weights change."""
    single = {layer for layer in model.modules() if type(layer) is nn.Linear}
    for parent in model.modules():
        for names in SIBLINGS:
            layers: list[Any] = [getattr(parent, name, None) for name in names]
            if single.issuperset(layers) and len({(layer.in_features, layer.bias is None) for layer in layers}) == 1:
                single.difference_update(layers)
                _Siblings(layers)
    for layer in single:
        layer.forward = _linear(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]


def _linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    prepacked = prepacked_linear(weight, bias) if weight.numel() >= PREPACKED_FROM else None
    return prepacked or partial(F.linear, weight=weight, bias=bias)


class _Siblings:
    """The first layer to see an input computes the outputs of all, and the others pick theirs up."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.sizes = [layer.out_features for layer in layers]
        weight = torch.cat([layer.weight for layer in layers])
        self.linear = _linear(weight, None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]))
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}
        for place, (layer, part) in enumerate(zip(layers, weight.split(self.sizes), strict=True)):
            layer.weight.data, layer.forward = part, partial(self.forward, place)  # so no weight is held twice

    def forward(self, place: int, rows: Tensor) -> Tensor:
        if place not in self.waiting or self.waiting[place][0] is not rows:
            outputs = self.linear(rows).split(self.sizes, -1)
            self.waiting = {index: (rows, output.contiguous()) for index, output in enumerate(outputs)}
        return self.waiting.pop(place)[1]
