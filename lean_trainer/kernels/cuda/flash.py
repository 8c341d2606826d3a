"""torch's flash attention, for packs and for decoding. Each use is checked against the portable code first."""

import inspect
import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from lean_trainer.kernels.attention import Options, Segments
from lean_trainer.kernels.kv_cache import CacheShape, DecodeBatch, LayerCache, LayerShape
from lean_trainer.kernels.portable import Kernels
from lean_trainer.private.torch import flash_attention_from_cache

logger = logging.getLogger("lean_trainer")
# torch 2.11 has no `enable_gqa`, and always accepts grouped queries.
GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def supports(key_dim: int, value_dim: int, options: Options) -> bool:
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
    def attend(self, batch: DecodeBatch, query: Tensor) -> Tensor:
        """Attend to the prompts and to the generated tokens separately, then merge the two by their log-sum-exps."""
        # Treat the query heads that share a key head as query positions, so that its keys are read once.
        stacked = query.unflatten(1, (self.layer.key_heads, -1)).transpose(1, 2).contiguous()
        prompts = batch.once("prompts", lambda: torch.arange(self.shape.prompts, device=query.device))
        used = batch.once("used", lambda: batch.positions + 1)
        own, own_mass = self._attend(batch, "own", stacked, self.keys, self.values, batch.slots, used)
        on_grid = batch.by_cell(stacked, 0)
        shared = self._attend(
            batch, "shared", on_grid, self.prompt_keys, self.prompt_values, prompts, batch.prompt_lengths
        )
        prompt, prompt_mass = (batch.by_row(tensor, 0) for tensor in shared)
        share = torch.sigmoid(prompt_mass - own_mass)[..., None]
        merged = torch.addcmul(own * (1 - share), prompt, share)  # in fp32, as `share` is
        return merged.transpose(1, 2).to(query.dtype, memory_format=torch.contiguous_format).flatten(1, 2)

    def _attend(
        self, batch: DecodeBatch, part: str, query: Tensor, keys: Tensor, values: Tensor, places: Tensor, used: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Split `query`, [rows, repeats, heads, dim], evenly over `places`, and attend to each one's `used` tokens."""
        _, count, width, _ = keys.shape
        run = len(query) // len(places) * query.shape[1]

        def layout() -> dict[str, Tensor]:
            query_starts = torch.arange(len(places) + 1, device=places.device) * run
            key_starts = F.pad(places, (0, 1), value=count) * width
            return {"query_starts": query_starts.int(), "key_starts": key_starts.int(), "used": used.int()}

        keys, values = (cached.permute(1, 2, 0, 3).flatten(0, 1) for cached in (keys, values))
        sizes = {"max_keys": width, "scale": self.layer.options.scale} | batch.once((part, run), layout)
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
def decoding_kernel_works(device: torch.device, dtype: torch.dtype) -> bool:
    # Three rows of two prompts, with two cells for each prompt.
    layout = [0, 2, 3], [0, 17, 39], [2, 0, 3], [1, 0, 0, 2], [1, 50], [50, 1, 50]
    shape, layer = CacheShape(4, 40, 2, 50), LayerShape(2, 64, 64, Options(0.3))

    def result(kind: type[LayerCache]) -> list[Tensor]:
        cached = kind(shape, layer, device, dtype)
        tensors = cached.prompt_keys, cached.prompt_values, cached.keys, cached.values
        query, *contents = _random(device, dtype, (3, 6, 64), *(tensor.shape for tensor in tensors))
        for tensor, content in zip(tensors, contents, strict=True):
            tensor.copy_(content)
        batch = DecodeBatch(*(torch.tensor(values, device=device) for values in layout), span=40)  # type: ignore[misc, arg-type]
        return [cached.attend(batch, query)]

    return _agree("Flash decoding", lambda: result(FlashLayerCache), lambda: result(LayerCache))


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
