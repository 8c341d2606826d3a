"""Every use of other libraries' private names. Each has a test. DeepSpeed's are in `strategies/deepspeed/`.

Only torch is imported at the top, so that importing the package stays quick.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

# torch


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


def remove_ddp_hooks(wrapper: Any) -> None:
    """Detach a `DistributedDataParallel` from its parameters now. A traceback may keep it alive for long."""
    wrapper._remove_autograd_hooks()


def reset_fsdp(root: Any) -> None:
    """Reshard an FSDP2 model and forget the pass in progress, with no communication."""
    if not (state := root._get_fsdp_state())._is_root:  # no forward pass has run yet
        return
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:  # torch 2.11
        root.set_requires_gradient_sync(False)
        state._root_post_backward_final_callback()
        root.set_requires_gradient_sync(True)
        state._state_ctx.iter_forward_root = None


def prepack(weight: Tensor) -> Tensor | None:
    """A copy of a linear layer's weight in oneDNN's layout, or None where oneDNN can't use one."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return None
    if weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        return torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return None


def prepacked_linear(rows: Tensor, prepacked: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, prepacked, bias, "none", [], "")


def softmax_backward(upstream: Tensor, output: Tensor) -> Tensor:
    """The gradient of a softmax over the last dimension, in one pass."""
    return torch._softmax_backward_data(upstream, output, -1, output.dtype)


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """In place, and on CUDA in one fused call."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def flash_attention_from_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_starts: Tensor,
    key_starts: Tensor,
    used: Tensor,
    max_keys: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Unmasked attention of equal runs of queries, each over its `used` keys, and the log-sum-exp [heads, queries].

    torch 2.11 has `seqused_k` on this operator only, and not yet on `varlen_attn`.
    """
    lengths = len(query) // len(used), max_keys
    return torch.ops.aten._flash_attention_forward(
        query, key, value, query_starts, key_starts, *lengths, 0.0, False, False, scale=scale, seqused_k=used
    )[:2]


@contextmanager
def compiler_settings() -> Iterator[None]:
    """What `torch.compile` needs to give a block one graph for all packs."""
    import torch._dynamo.config as dynamo
    import torch.fx.experimental._config as shapes

    with (
        # All of transformers' blocks enter through one wrapper, so every model and mode counts toward one limit.
        # DDP's splitting of graphs gains nothing where each block is a graph already.
        dynamo.patch(recompile_limit=max(64, dynamo.recompile_limit), optimize_ddp=False),
        # A model's floats are constants. Taken for inputs at first, they would have it traced twice.
        dynamo.patch(specialize_float=True),
        # Sizes that are equal in the first pack by chance would be taken to be equal always.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


def mark_static(tensor: Tensor, dim: int) -> None:
    """Have the compiler build this size in, which lets it use wider loads."""
    torch._dynamo.mark_static(tensor, dim)


def versions(model: nn.Module) -> list[int]:
    """A count for each parameter, which goes up when it is changed in place, unless through `.data`."""
    return [parameter._version for parameter in model.parameters()]


# transformers


def block_class_names(model: nn.Module) -> set[str]:
    """The classes that a model, or any model inside it, names as its repeated blocks."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def attention_name(model: nn.Module) -> str:
    return model.config._attn_implementation  # type: ignore[union-attr, return-value]


def without_gpu_kernels() -> AbstractContextManager[Any]:
    """Have models use their PyTorch code, as they do for export, and not fla's, mamba_ssm's or causal_conv1d's.

    transformers 5.17 calls those kernels whenever they are installed, even with tensors that are on the CPU.
    """
    return mock.patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True)


def ignored_on_loading(model: nn.Module) -> set[str]:
    """Patterns for the names of stored tensors that `from_pretrained` skips with no warning."""
    return set(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def fp32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns for the names of tensors that `from_pretrained(dtype=dtype)` upcasts to fp32."""
    return list(model._get_dtype_plan(dtype))


def forget_renaming(model: Any, pattern: str) -> None:
    """Drop an entry of `from_pretrained`'s `key_mapping`, which saving would otherwise undo."""
    model._weight_conversions = [each for each in model._weight_conversions if pattern not in each.source_patterns]


def optional_file(name: Any, file: str, **options: Any) -> str | None:
    """The local path of a file in a folder or a Hub repository, or None if there is no such file."""
    from transformers.utils import cached_file

    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, file, **quiet, **options)


def to_stored_form(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename, split or merge tensors as `save_pretrained` would. Fused experts, for one, are stored singly."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def compiled_chat_template(source: str) -> Any:
    """The sandboxed Jinja template that `apply_chat_template` renders."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


# accelerate


class _PlainLogger(logging.LoggerAdapter):
    @cache  # noqa: B019 - one small object for each run
    def warning_once(self, message: str) -> None:
        self.warning(message)


@contextmanager
def trackers_without_state() -> Iterator[None]:
    """Give the trackers a plain logger. Their own raises unless accelerate's global state is set up."""
    from accelerate import tracking

    own = tracking.logger
    tracking.logger = _PlainLogger(logging.getLogger(tracking.__name__))
    try:
        yield
    finally:
        tracking.logger = own


# datasets


def stream_of(make_rows: Callable[[], Iterable[dict[str, Any]]]) -> Any:
    """An IterableDataset. The public `from_generator` writes a lock file, so it fails with a read-only cache."""
    from datasets import DatasetInfo
    from datasets.iterable_dataset import ExamplesIterable, IterableDataset

    examples = ExamplesIterable(lambda: enumerate(make_rows()), {})
    return IterableDataset(examples, info=DatasetInfo(builder_name="generator"))
