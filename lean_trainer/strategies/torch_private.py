"""Every use of torch's private names. tests/test_private_names.py has a test for each."""

from collections.abc import Mapping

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
