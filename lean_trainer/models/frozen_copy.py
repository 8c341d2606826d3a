"""A second, whole copy of a model, filled from a stream of named weights."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lean_trainer.errors import UsageError
from lean_trainer.models.lora import merged_config
from lean_trainer.models.quantized import four_bit_layers
from lean_trainer.models.structure import fp32_names, stored_tensors, without_peft
from lean_trainer.runtime.private import to_stored_form
from lean_trainer.runtime.seeding import seeded_torch

Tensors = Mapping[str, Tensor]
Writer = Callable[[Tensors, Tensor], None]


class FrozenCopy:
    """A whole copy of a model, as for generating, which `load(learner.named_weights())` fills.

    It takes no memory until it is loaded. `model` may be sharded: only its class and config are used.
    """

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.original, self.device, self.dtype = without_peft(model), device, dtype
        with init_empty_weights(include_buffers=False), seeded_torch(0):
            self.model: Any = type(self.original)(merged_config(model))
        self.model.tie_weights()
        if getattr(text := self.model.config.get_text_config(), "output_router_logits", False):
            text.output_router_logits = False  # only training needs them, and `generate` can fail on them
        self.model.generation_config = copy.deepcopy(self.original.generation_config)
        self.model.eval().requires_grad_(False)
        self.writers = _writers(self.original, stored_tensors(self.model))
        self.loaded = False

    def share(self, layers: Mapping[str, nn.Module]) -> None:
        """Use these frozen layers, by name, in place of copies. Call it before the first `load`."""
        for name, layer in layers.items():
            self.model.set_submodule(name, copy.deepcopy(layer, {id(t): t for t in (layer.weight, *layer.buffers())}))
        self.writers = {key: write for key, write in self.writers.items() if key.rpartition(".")[0] not in layers}

    def _own_parameters(self) -> dict[nn.Parameter, torch.dtype]:
        """Those that aren't shared, each with the type to hold it in."""
        shared = {parameter for layer in four_bit_layers(self.model) for parameter in layer.parameters()}
        kept = fp32_names(self.original, self.dtype)
        return {
            parameter: torch.float32 if name in kept else self.dtype
            for name, parameter in self.model.named_parameters()
            if parameter not in shared
        }

    @property
    def nbytes(self) -> int:
        """The memory that its weights take once it is loaded."""
        return sum(parameter.numel() * dtype.itemsize for parameter, dtype in self._own_parameters().items())

    @torch.no_grad()
    def load(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Copy in the weights that `Learner.named_weights` gives, one at a time and in place."""
        if not self.loaded:
            for parameter, dtype in self._own_parameters().items():
                empty = torch.empty(parameter.shape, dtype=dtype, device=self.device)
                torch.utils.swap_tensors(parameter, nn.Parameter(empty, requires_grad=False))
        own, waiting = stored_tensors(self.model.to(self.device)), dict(self.writers)
        for name, tensor in named_tensors:
            if name not in waiting:
                raise UsageError(f"{type(self.model).__name__} has no weight named {name}.")
            waiting.pop(name)(own, tensor)
        if waiting:
            raise UsageError(f"The weights lack {next(iter(waiting))}.")
        self.loaded = True


def _writers(model: nn.Module, tensors: Tensors) -> dict[str, Writer]:
    """For each stored name, a function `write(tensors, value)`. Only the shapes of `tensors` are read here.

    Most stored tensors are a view of one of the model's: the whole of it, or one expert's slice of the fused experts.
    """
    specs = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    owners = {spec.untyped_storage(): name for name, spec in specs.items()}
    with _KeepViews():
        stored = to_stored_form(model, dict(specs))
    writers: dict[str, Writer] = {}
    for stored_name, view in stored.items():
        if owner := owners.get(view.untyped_storage()):
            writers[stored_name] = partial(_write_view, owner, view)
            specs.pop(owner, None)
    # The rest are joined with their siblings, or have their rows reordered.
    for _, group in groupby(specs.items(), key=lambda item: item[0].split(".")[:-2]):
        siblings = dict(group)
        for stored_name in to_stored_form(model, siblings):
            writers[stored_name] = partial(_write_rearranged, model, list(siblings), stored_name)
    return writers


class _KeepViews(TorchFunctionMode):
    """Skips `contiguous()`, with which transformers' conversions turn a view into a copy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.contiguous else function(*args, **(kwargs or {}))


def _write_view(name: str, view: Tensor, tensors: Tensors, value: Tensor) -> None:
    offset = tensors[name].storage_offset() + view.storage_offset()
    tensors[name].as_strided(view.shape, view.stride(), offset).copy_(value)


def _write_rearranged(model: nn.Module, names: list[str], stored_name: str, tensors: Tensors, value: Tensor) -> None:
    """Convert the elements' positions instead of their values, which tells where each stored value belongs."""
    flat = torch.cat([tensors[name].flatten() for name in names])

    def unflatten(whole: Tensor) -> dict[str, Tensor]:
        parts = whole.split([tensors[name].numel() for name in names])
        return {name: part.view_as(tensors[name]) for name, part in zip(names, parts, strict=True)}

    positions = to_stored_form(model, unflatten(torch.arange(len(flat), device=flat.device)))[stored_name]
    flat[positions] = value.to(flat)
    for name, part in unflatten(flat).items():
        tensors[name].copy_(part)
