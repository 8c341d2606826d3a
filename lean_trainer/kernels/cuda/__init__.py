"""`Kernels` for CUDA: flash attention, and CUDA graphs to avoid launch overhead."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from lean_trainer.kernels.attention import Options, Segments, batched_attention
from lean_trainer.kernels.attention_op import AttentionOp
from lean_trainer.kernels.cuda import flash, graphs
from lean_trainer.kernels.kv_cache import CacheShape, LayerCache, LayerShape
from lean_trainer.kernels.portable import Kernels, Recorder


def _ungrouped_attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """Split grouped-query attention into ungrouped calls. Without flash, SDPA would use quadratic memory for it."""
    groups = query.unflatten(1, (key.shape[1], -1))
    return torch.stack([batched_attention(heads, key, value, options) for heads in groups.unbind(2)], 2).flatten(1, 2)


_attention = AttentionOp("cuda", _ungrouped_attention)


class CudaKernels(Kernels):
    compiles_by_default = True
    micro_batch_tokens = 8192
    chunk_logits = 2**28
    strip_logits = 2**27
    steps_between_checks = 8
    records_steps = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        # Fractions of total memory, not of free memory, so that a resumed run decodes in the same batches.
        memory = torch.cuda.get_device_properties(device).total_memory
        self.cache_budget, self.kept_cache_bytes = memory // 4, memory // 20
        self.flash = dtype != torch.float32 and flash.packed_kernel_works(device, dtype)

    def attention(self, segments: Segments, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if self.flash and flash.supports(query.shape[-1], value.shape[-1], options):
            return flash.packed_attention(segments, query, key, value, options)
        return _attention(segments, query, key, value, options)

    def layer_cache(self, shape: CacheShape, layer: LayerShape) -> LayerCache:
        window = layer.options.window
        # A prompt's completions read its keys in one call, so they can't each have their own sliding window.
        sees_all = window is None or window >= shape.prompt_tokens + shape.new_tokens
        able = self.flash and sees_all and flash.supports(layer.key_dim, layer.value_dim, layer.options)
        if able and flash.decoding_kernel_works(self.device, self.dtype):
            return flash.FlashLayerCache(shape, layer, self.device, self.dtype)
        return super().layer_cache(shape, layer)

    def memory_left(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory - torch.cuda.memory_allocated(self.device)

    def recorder(self) -> Recorder:
        return graphs.recorder(self.device)

    def forbidding_sync(self) -> AbstractContextManager[None]:
        return graphs.forbidding_sync()
