"""The linear layers of the sampler's copy: fused for speed, or with a LoRA adapter beside them.

Each gets a subclass, and not a `forward` of its own, which would make the compiler build a graph for every block.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.kernels.portable import DecodingLinear
from lean_trainer.learner import Learner
from lean_trainer.models.lora import plain_lora_layers, stored_names
from lean_trainer.models.quantized import dequantized_weight, is_4bit

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
MakeLinear = Callable[[Tensor, Tensor | None], DecodingLinear]


# Fusing, since in decoding a call costs about as much as its product


def fuse_linears(model: nn.Module, make: MakeLinear) -> list[DecodingLinear]:
    """Make one product of layers that read the same input. Refresh the products whenever the weights change."""
    single: set[Any] = {layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)}
    # A weight that several layers share can be a view of one joined matrix only.
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    joinable = {layer for layer in single if all(uses[parameter] == 1 for parameter in layer.parameters())}
    products = []
    for parent in model.modules():
        for names in SIBLINGS:
            layers: list[Any] = [getattr(parent, name, None) for name in names]
            if joinable.issuperset(layers) and len(set(map(_kind, layers))) == 1:
                single.difference_update(layers)
                products.append(_Siblings(layers, make).linear)
    for layer in single:
        layer.__class__, layer.product = _Single, make(layer.weight, layer.bias)
        products.append(layer.product)
    return products


def _kind(layer: nn.Linear) -> tuple[Any, ...]:
    """The types count too: a model in half precision may keep some tensors in fp32."""
    return layer.in_features, *(parameter.dtype for parameter in layer.parameters())


class _Single(nn.Linear):
    product: DecodingLinear

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input)


class _Sibling(nn.Linear):
    siblings: "_Siblings"
    place: int

    def forward(self, input: Tensor) -> Tensor:
        return self.siblings.forward(self.place, input)


class _Siblings:
    """The first layer to see an input computes the outputs of all, and the others pick theirs up."""

    def __init__(self, layers: Sequence[Any], make: MakeLinear) -> None:
        self.sizes = [layer.out_features for layer in layers]
        bias = None if layers[0].bias is None else self._join([layer.bias for layer in layers])
        self.linear = make(self._join([layer.weight for layer in layers]), bias)
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}
        for place, layer in enumerate(layers):
            layer.__class__, layer.siblings, layer.place = _Sibling, self, place

    def _join(self, parameters: list[Tensor]) -> Tensor:
        """The parameters become views of the result, so nothing is held twice and new weights reach it."""
        whole = torch.cat(parameters)
        for parameter, part in zip(parameters, whole.split(self.sizes), strict=True):
            parameter.data = part
        return whole

    def forward(self, place: int, rows: Tensor) -> Tensor:
        if place not in self.waiting or self.waiting[place][0] is not rows:
            outputs = self.linear(rows).split(self.sizes, -1)
            self.waiting = {index: (rows, output.contiguous()) for index, output in enumerate(outputs)}
        return self.waiting.pop(place)[1]


# LoRA, apart from the base weights. Merged in bf16, most of a small update would be lost.


def unmerged_layers(model: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The LoRA layers to keep so, by their names without peft. In fp32 merging loses nothing, and decodes faster."""
    layers = plain_lora_layers(model).items()
    return {name: layer for name, layer in layers if dtype != torch.float32 or is_4bit(layer.base_layer)}


def gather_factors(learner: Learner, layers: dict[str, Any]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each layer's name and its two low-rank factors, the second one scaled. All ranks go through them."""
    names = stored_names(learner.model)
    for name, layer in layers.items():
        (adapter,) = layer.active_adapters
        down, up = (learner.strategy.weight(names[part[adapter].weight]) for part in (layer.lora_A, layer.lora_B))
        yield name, down, up * layer.scaling[adapter]


def load_factors(layer: Any, down: Tensor, up: Tensor, dtype: torch.dtype) -> None:
    """Copy them in place into a layer of the sampler's, which the first time gets buffers for them."""
    if not hasattr(layer, "lora_up"):
        dtype, device = dtype if is_4bit(layer) else layer.weight.dtype, layer.weight.device
        for buffer, factor in (("lora_down", down), ("lora_up", up)):
            layer.register_buffer(buffer, torch.empty(factor.shape, dtype=dtype, device=device), persistent=False)
        vars(layer).pop("forward", None)  # a hook's, which would hide the subclass's
        layer.__class__ = _adapted_class(layer.__class__)
    layer.lora_down.copy_(down)
    layer.lora_up.copy_(up)


@cache
def _adapted_class(cls: type) -> type:
    return type(cls.__name__, (cls,), {"forward": _adapted_forward})


def _adapted_forward(layer: Any, input: Tensor) -> Tensor:
    """The adapter's output is added inside the base's product. Added to the rounded product, it too would be lost."""
    rows = input.flatten(0, -2).to(layer.lora_down.dtype)
    weight = dequantized_weight(layer).to(rows.dtype) if is_4bit(layer) else layer.weight
    output = torch.addmm(F.linear(F.linear(rows, layer.lora_down), layer.lora_up), rows, weight.T)
    return (output if layer.bias is None else output + layer.bias.to(output.dtype)).unflatten(0, input.shape[:-1])
