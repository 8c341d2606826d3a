"""The interface that each device implements, with plain PyTorch defaults that run on any device."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.kernels.attention import AttentionOp, Options, Segments, batched_attention
from lean_trainer.kernels.kv_cache import CacheShape, LayerCache, LayerShape

_attention = AttentionOp("portable", batched_attention)
Step = Callable[[], None]
Recorder = Callable[[Step], Step]


class DecodingLinear:
    """A linear layer for inference, whose weights are updated in place."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def refresh(self) -> None:
        """Called after the weights have changed."""

    def __call__(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.weight, self.bias)


class Kernels:
    """A device's subclass overrides what it can do faster. The results are the same, up to rounding."""

    compiles_by_default = False
    micro_batch_tokens = 1024
    chunk_logits = 2**25  # how many logits the head computes at a time
    strip_logits = 2**20  # how many of those go through the fp32 softmax at a time

    cache_budget = 4 * 2**30  # the sampler's default, in bytes
    kept_cache_bytes = 0  # a cache up to this size is kept between rollouts, with its CUDA graphs
    steps_between_checks = 4  # decoding steps between the host's checks for finished rows
    batch_size_ratio = 0.5  # as rows finish, the decoding batch shrinks by this factor
    smallest_batch = 8
    records_steps = False  # whether `recorder` captures graphs

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    # Training

    def attention(self, segments: Segments, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """Causal attention within each segment, on [tokens, heads, dim]. It compiles with no graph break."""
        return _attention(segments, query, key, value, options)

    def forward_overrides(self, model: nn.Module, *, compiled: bool) -> dict[nn.Module, Callable[..., Tensor]]:
        """Faster forwards for some modules of a decoder on the packed path."""
        return {}

    def reusing_memory(self) -> AbstractContextManager[None]:
        """Within this context, large buffers may be reused from step to step."""
        return nullcontext()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
        """A buffer that may be large, on the device of `like`."""
        return like.new_empty(shape, dtype=dtype)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else self.empty(tensor.shape, dtype, tensor).copy_(tensor)

    def add_in_fp32(self, total: Tensor, part: Tensor) -> Tensor:
        return self.cast(total, torch.float32).add_(part)

    # Decoding

    def memory_left(self) -> int:
        """An upper bound on the bytes that can still be allocated: here, all of the host's memory."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def cache_dtype(self) -> torch.dtype:
        """Attention's scores are computed in fp32, so any other type would be cast in every step."""
        return torch.float32

    def layer_cache(self, shape: CacheShape, layer: LayerShape) -> LayerCache:
        return LayerCache(shape, layer, self.device, self.cache_dtype())

    def capacity(self, new_tokens: int) -> int:
        """How many cache positions to allocate for a row of up to `new_tokens`."""
        return new_tokens

    def span(self, longest: int, capacity: int) -> int:
        """How many of a row's cached tokens a step reads, if no row has more than `longest`.

        Each different value needs its own captured graph.
        """
        return capacity

    def decoding_linear(self, weight: Tensor, bias: Tensor | None) -> DecodingLinear:
        return DecodingLinear(weight, bias)

    def recorder(self) -> Recorder:
        """Returns a wrapper that captures a step and then replays it. Each wrapped call runs exactly one step."""
        return lambda step: step

    @contextmanager
    def forbidding_sync(self) -> Iterator[None]:
        """In this context, or a step that it decorates, a host-device sync raises, since it can't be captured."""
        yield
