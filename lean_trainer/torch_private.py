"""Every use of torch's private names. tests/test_structure.py has a test for each."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn


def shallow_replica(module: nn.Module, tensors: Mapping[Tensor, Tensor]) -> nn.Module:
    """A copy of the module tree with `tensors[t]` in place of each parameter and buffer `t`.

    Unlike on torch's own replicas, `parameters()` still works here, and so do transformers' `.dtype` and `.device`.
    """
    replica = module._replicate_for_data_parallel()
    replica._parameters = {name: None if t is None else tensors[t] for name, t in module._parameters.items()}
    replica._buffers = {name: None if t is None else tensors[t] for name, t in module._buffers.items()}
    replica._modules = {
        name: None if child is None else shallow_replica(child, tensors) for name, child in module._modules.items()
    }
    return replica


def prepacked_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """`linear` with a copy of the weight already in oneDNN's layout, or None where oneDNN can't do that.

    A CPU otherwise lays the weight out anew in every call, which for a few rows takes as long as the product.
    """
    if not (
        weight.is_cpu
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    ):
        return None
    if not (
        weight.dtype == torch.float32
        or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ):
        return None
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")


def softmax_backward(upstream: Tensor, output: Tensor) -> Tensor:
    """The gradient of a softmax over the last dimension, in one pass."""
    return torch._softmax_backward_data(upstream, output, -1, output.dtype)
