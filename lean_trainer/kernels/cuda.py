"""`Kernels` for CUDA: flash attention, and CUDA graphs to avoid launch overhead."""

import gc
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from lean_trainer.kernels.attention import AttentionOp, Options, Segments, batched_attention
from lean_trainer.kernels.kv_cache import CacheShape, DecodeBatch, LayerCache, LayerShape
from lean_trainer.kernels.portable import Kernels, Recorder, Step
from lean_trainer.runtime.private import flash_attention_from_cache

logger = logging.getLogger("lean_trainer")
# torch 2.11 has no `enable_gqa`, and always accepts grouped queries.
GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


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
        self.flash = dtype != torch.float32 and packed_kernel_works(device, dtype)

    def attention(self, segments: Segments, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if self.flash and flash_supports(query.shape[-1], value.shape[-1], options):
            return packed_attention(segments, query, key, value, options)
        return _attention(segments, query, key, value, options)

    def cache_dtype(self) -> torch.dtype:
        in_half = self.dtype != torch.float32 and cache_works(LayerCache, self.device, self.dtype)
        return self.dtype if in_half else torch.float32

    def layer_cache(self, shape: CacheShape, layer: LayerShape) -> LayerCache:
        able = self.flash and flash_supports(layer.key_dim, layer.value_dim, layer.options)
        if able and cache_works(FlashLayerCache, self.device, self.dtype):
            return FlashLayerCache(shape, layer, self.device, self.dtype)
        return super().layer_cache(shape, layer)

    def memory_left(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory - torch.cuda.memory_allocated(self.device)

    def recorder(self) -> Recorder:
        """All its graphs share one memory pool. That is safe, since a step writes its results to existing tensors."""
        return partial(_Graph, device=self.device, pool=torch.cuda.graph_pool_handle())

    @contextmanager
    def forbidding_sync(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


# CUDA graphs, which launch all of a decoding step's kernels in one call


class _Graph:
    def __init__(self, step: Step, *, device: torch.device, pool: Any) -> None:
        self.step, self.device, self.pool = step, device, pool
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        with torch.cuda.device(self.device):
            if self.graph is None:
                self.graph = self._run_and_capture()
            else:
                self.graph.replay()

    def _run_and_capture(self) -> torch.cuda.CUDAGraph:
        # Compiling and cuBLAS's set-up can't be captured, so run the first step normally, on the capture stream.
        stream, graph = _capture_stream(self.device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()
            # Capturing runs nothing. Other threads, such as NCCL's watchdog, may go on using CUDA meanwhile.
            with _collector_off(), torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"):
                self.step()
        torch.cuda.current_stream().wait_stream(stream)
        return graph


@contextmanager
def _collector_off() -> Iterator[None]:
    """If the garbage collector freed another sampler's graph during a capture, that would spoil the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


# torch's flash attention, for packs and for decoding. Each use is checked against the portable code first.


def flash_supports(key_dim: int, value_dim: int, options: Options) -> bool:
    return not options.dropout and not options.softcap and key_dim == value_dim <= 256 and key_dim % 8 == 0


def packed_attention(segments: Segments, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """The kernel aligns the causal mask bottom-right, which is what a shared prefix needs."""
    output = varlen_attn(
        query.contiguous(),
        segments.gather(key).contiguous(),
        segments.gather(value).contiguous(),
        segments.offsets[0],
        segments.offsets[1],
        segments.max_queries,
        segments.max_keys,
        scale=options.scale,
        window_size=(options.window - 1 if options.window else -1, 0),
        **GROUPED,  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output


class FlashLayerCache(LayerCache):
    def allocate(self, zeros: Callable[..., Tensor]) -> None:
        """In memory the heads come after the tokens, as flash attention reads them."""
        super().allocate(lambda *sizes: zeros(*sizes).permute(1, 2, 0, 3).contiguous().permute(2, 0, 1, 3))

    def attend(self, batch: DecodeBatch, query: Tensor) -> Tensor:
        """Attend to the prompts and to the generated tokens separately, then merge the two by their log-sum-exps."""
        # Treat the query heads that share a key head as query positions, so that its keys are read once.
        stacked = query.unflatten(1, (self.layer.key_heads, -1)).transpose(1, 2).contiguous()
        used = batch.once(("used", self.ring), lambda: (batch.positions + 1).clamp(max=self.ring))
        own, own_mass = self._attend(batch, "own", stacked, self.keys, self.values, batch.slots, used)
        prompt, prompt_mass = self._attend_to_prompts(batch, stacked)
        share = torch.sigmoid(prompt_mass - own_mass)[..., None]
        merged = torch.addcmul(own * (1 - share), prompt, share)  # in fp32, as `share` is
        return merged.transpose(1, 2).to(query.dtype, memory_format=torch.contiguous_format).flatten(1, 2)

    def _attend_to_prompts(self, batch: DecodeBatch, query: Tensor) -> tuple[Tensor, Tensor]:
        window, cached = self.layer.options.window, (self.prompt_keys, self.prompt_values)
        if window is None or window >= self.shape.prompt_tokens + self.shape.new_tokens:
            # A prompt's completions all see the whole of it, so they read it together.
            prompts = batch.once("prompts", lambda: torch.arange(self.shape.prompts, device=query.device))
            output, mass = self._attend(
                batch, "shared", batch.by_cell(query, 0), *cached, prompts, batch.prompt_lengths
            )
            return batch.by_row(output, 0), batch.by_row(mass, 0)

        def find_visible() -> tuple[Tensor, Tensor]:
            # The kernel's log-sum-exp over no keys may be either infinity, so a row reads one, which is then ignored.
            visible = batch.visible_prompt_tokens(window)
            return visible.clamp(min=1), (visible == 0)[:, None, None]

        used, is_past_prompt = batch.once(("visible", window), find_visible)
        output, mass = self._attend(batch, "windowed", query, *cached, batch.prompt_of_row, used)
        return output, mass.masked_fill(is_past_prompt, -torch.inf)

    def _attend(
        self, batch: DecodeBatch, part: str, query: Tensor, keys: Tensor, values: Tensor, places: Tensor, used: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Split `query`, [rows, repeats, heads, dim], evenly over `places`, and attend to each one's `used` tokens."""
        _, count, width, _ = keys.shape
        run, options = len(query) // len(places) * query.shape[1], self.layer.options

        def layout() -> dict[str, Tensor]:
            query_starts = torch.arange(len(places) + 1, device=places.device) * run
            key_starts = F.pad(places, (0, 1), value=count) * width
            return {"query_starts": query_starts.int(), "key_starts": key_starts.int(), "used": used.int()}

        keys, values = (cached.permute(1, 2, 0, 3).flatten(0, 1) for cached in (keys, values))
        sizes = {"max_keys": width, "scale": options.scale} | batch.once((part, run, options.window), layout)
        output, log_sum = flash_attention_from_cache(query.flatten(0, 1), keys, values, **sizes)  # type: ignore[arg-type]
        return output.view(query.shape), log_sum.T.unflatten(0, query.shape[:2])


@cache
@torch.inference_mode(False)  # the check needs autograd, and the sampler calls it in inference mode
def packed_kernel_works(device: torch.device, dtype: torch.dtype) -> bool:
    # Three segments, of which the second shares 25 tokens with the first.
    offsets = torch.tensor([[0, 40, 49, 62], [0, 40, 74, 87]], dtype=torch.int32)
    key_index = torch.cat([torch.arange(40), torch.arange(25), torch.arange(40, 62)])
    segments = Segments(offsets, offsets, key_index, 40, 40).to(device)
    *tensors, upstream = _random(device, dtype, *((62, heads, 64) for heads in (4, 2, 2, 4)))

    def results(attend: Callable[..., Tensor]) -> list[Tensor]:
        found = []
        for options in (Options(0.1), Options(0.1, window=8)):
            inputs = [tensor.clone().requires_grad_() for tensor in tensors]
            output = attend(segments, *inputs, options)
            found += [output, *torch.autograd.grad(output, inputs, upstream)]
        return found

    return _agree(
        "Flash attention", lambda: results(packed_attention), lambda: results(Kernels(device, dtype).attention)
    )


@cache
def cache_works(kind: type[LayerCache], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this kind of cache, in half precision, attends as the portable one does in fp32."""
    # Three rows of two prompts, with two cells for each prompt. A window of 24 holds all, some and none of a prompt.
    layout = [0, 2, 3], [17, 0, 39], [2, 0, 3], [1, 0, 0, 2], [1, 50], [1, 0, 1]

    def result(kind: type[LayerCache], cache_dtype: torch.dtype, window: int | None) -> Tensor:
        cached = kind(CacheShape(4, 40, 2, 50), LayerShape(2, 64, 64, Options(0.3, window=window)), device, cache_dtype)
        tensors = cached.prompt_keys, cached.prompt_values, cached.keys, cached.values
        query, *contents = _random(device, dtype, (3, 6, 64), *(tensor.shape for tensor in tensors))
        for tensor, content in zip(tensors, contents, strict=True):
            tensor.copy_(content)
        batch = DecodeBatch(*(torch.tensor(values, device=device) for values in layout), span=40)  # type: ignore[misc, arg-type]
        return cached.attend(batch, query)

    return _agree(
        "Flash decoding" if kind is FlashLayerCache else "Decoding in half precision",
        lambda: [result(kind, dtype, window) for window in (None, 24)],
        lambda: [result(LayerCache, torch.float32, window) for window in (None, 24)],
    )


def _random(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def _agree(title: str, fast: Callable[[], list[Tensor]], portable: Callable[[], list[Tensor]]) -> bool:
    try:
        torch.testing.assert_close(fast(), portable(), atol=0.06, rtol=0.03)
    except (AssertionError, RuntimeError, TypeError) as error:
        logger.warning("%s failed its check, so slower attention is used: %s", title, error)
        return False
    return True
