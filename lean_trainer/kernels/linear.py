"""Faster linear layers for training in half precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.models.lora import plain_lora_layers
from lean_trainer.models.overrides import overriding_classes

HalfWeights = dict[nn.Module, dict[str, Tensor | None]]


# Half-precision copies of linear layers' and experts' weights, cast once per step and not per micro-batch


class HalfLinear(nn.Linear):
    """Gives the same result as `nn.Linear` under autocast, from a weight that is cast already."""

    half_weight: Tensor
    half_bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == self.half_weight.dtype:
            return F.linear(input, self.half_weight, self.half_bias)
        return F.linear(input, self.weight, self.bias)


def cast_weights(model: nn.Module, dtype: torch.dtype) -> HalfWeights:
    """The casts are differentiable, so gradients still accumulate on the fp32 weights, in fp32."""
    copies: HalfWeights = {}
    for module in model.modules():
        if type(module) is nn.Linear and isinstance(module.weight, nn.Parameter):
            if module.weight.dtype == torch.float32:  # a frozen 16-bit weight gets no second copy
                bias = None if module.bias is None else module.bias.to(dtype)
                copies[module] = {"weight": module.weight.to(dtype), "bias": bias}
        elif is_fused_experts(module):
            own = module.named_parameters(recurse=False)
            copies[module] = {name: parameter.to(dtype) for name, parameter in own}
    for module in model.modules():  # peft adds its adapter to the experts' own parameters
        if hasattr(module, "parameter_name") and hasattr(module, "get_base_layer"):
            copies.pop(module.get_base_layer(), None)  # type: ignore[operator]
    return copies


def is_fused_experts(module: nn.Module) -> bool:
    """transformers' experts interface. Its grouped product runs in the weights' type, whatever autocast says."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


@contextmanager
def using_half_weights(copies: HalfWeights) -> Iterator[None]:
    linear: list[Any] = [module for module in copies if type(module) is nn.Linear]
    experts = [module for module in copies if type(module) is not nn.Linear]
    for layer in linear:  # as buffers, so the compiler treats their shapes as static
        layer.register_buffer("half_weight", copies[layer]["weight"], persistent=False)
        layer.register_buffer("half_bias", copies[layer]["bias"], persistent=False)
    for module in experts:  # an attribute hides the parameter of the same name
        vars(module).update(copies[module])
    try:
        with overriding_classes(dict.fromkeys(linear, HalfLinear)):
            yield
    finally:
        for layer in linear:
            del layer.half_weight, layer.half_bias
        for module in experts:
            for name in copies[module]:
                del vars(module)[name]


# A LoRA layer with fewer passes over memory than peft's, which first copies its input to fp32


def lora_classes(model: nn.Module) -> dict[nn.Module, type]:
    return {layer: _lora_subclass(layer.__class__) for layer in plain_lora_layers(model).values()}


@cache
def _lora_subclass(cls: Any) -> type:
    def forward(layer: Any, input: Tensor) -> Tensor:
        if layer.disable_adapters or layer.merged or not torch.is_autocast_enabled(input.device.type):
            return cls.forward(layer, input)
        (name,) = layer.active_adapters
        input = input.to(torch.get_autocast_dtype(input.device.type))
        # The layers are called as modules, since sharding engines gather weights in their hooks.
        low_rank = layer.lora_A[name](layer.lora_dropout[name](input)) * layer.scaling[name]
        return layer.base_layer(input) + layer.lora_B[name](low_rank)

    return type(cls.__name__, (cls,), {"forward": forward})
