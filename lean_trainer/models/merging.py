"""A peft model's weights as the plain model's, with the adapter merged in, read one layer at a time from shards."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer.errors import UsageError
from lean_trainer.models.quantized import dequantized, four_bit_layers, is_4bit
from lean_trainer.models.structure import is_peft, stored_tensors, without_peft
from lean_trainer.runtime.private import shallow_replica

Read = Callable[[str], Tensor]


@dataclass(frozen=True)
class _Source:
    """Where one tensor of the plain model comes from."""

    attribute: str
    layer: nn.Module | None  # the layer to merge or dequantise, or None for a tensor that is used as it is
    inputs: frozenset[str]  # the names of the stored tensors that its value depends on


def merged_tensors(
    model: nn.Module, specs: Mapping[str, Tensor], read: Read, *, bare: Collection[nn.Module] = ()
) -> Iterator[tuple[str, Tensor]]:
    """The plain model's tensors. A tied one comes once, unless the adapter has made its uses differ.

    The peft layers in `bare` give their base weights, with nothing merged in, or nothing at all if those are 4-bit.
    """
    if not is_peft(model) and not four_bit_layers(model):
        yield from ((name, read(name)) for name in specs)
        return
    names, sources = stored_names(model), _sources(model, bare)
    if not _breaks_ties(model, sources):
        sources = {name: source for name, source in sources.items() if name not in _ties(model)}
    for layer, group in groupby(sources.items(), key=lambda item: item[1].layer):
        merged = None if layer is None else _merged(layer, names, read)
        for name, source in group:
            yield name, read(*source.inputs) if merged is None else getattr(merged, source.attribute).detach()


def merged_config(model: nn.Module) -> Any:
    """A copy of the plain model's config, untied if the adapter changes the embedding and the head differently."""
    config = copy.deepcopy(without_peft(model).config)
    vars(config).pop("quantization_config", None)
    if is_peft(model) and _breaks_ties(model, _sources(model)):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def require_mergeable(model: nn.Module, specs: Mapping[str, Tensor]) -> None:
    """Raise `UsageError` if the adapter can't be merged. It tries on `specs`, which have shapes and no data."""
    for _ in merged_tensors(model, specs, specs.__getitem__):
        pass


def stored_names(model: nn.Module) -> dict[Tensor, str]:
    """The name that each parameter and persistent buffer is stored under, which for a tied one is its first."""
    return {tensor: name for name, tensor in stored_tensors(model).items()}


def _sources(model: Any, bare: Collection[nn.Module] = ()) -> dict[str, _Source]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if is_peft(model) and model.active_peft_config.is_prompt_learning:
        raise _refusal(model.active_peft_config.peft_type.value, "it adds tokens to the input, and changes no weight")
    names, sources = stored_names(model), {}

    def visit(module: Any, prefix: str) -> None:
        if isinstance(module, ModulesToSaveWrapper):
            trained = [module.modules_to_save[name] for name in module.active_adapters]
            return visit(trained[0] if trained else module.original_module, prefix)
        if isinstance(module, TrainableTokensWrapper):
            return visit(module.token_adapter, prefix)
        if module in bare:
            return None if is_4bit(module.base_layer) else visit(module.base_layer, prefix)
        plain = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
        layer = module if module is not plain or is_4bit(plain) else None
        buffers = () if is_4bit(plain) else plain.named_buffers(recurse=False)
        for attribute, tensor in (*plain.named_parameters(recurse=False), *buffers):
            if tensor in names:
                inputs = [tensor] if layer is None else module.parameters()
                sources[prefix + attribute] = _Source(attribute, layer, frozenset(names[each] for each in inputs))
        # A layer that is used twice must be visited twice, and `named_children` would give it once.
        for name, child in plain.named_modules(remove_duplicate=False):
            if name and "." not in name:
                visit(child, f"{prefix}{name}.")

    visit(without_peft(model), "")
    return sources


def _ties(model: nn.Module) -> dict[str, str]:
    """Each tied weight of a transformers model, and the weight that it is loaded from."""
    return getattr(without_peft(model), "all_tied_weights_keys", {})


def _breaks_ties(model: nn.Module, sources: Mapping[str, _Source]) -> bool:
    pairs = [(sources[one], sources[other]) for one, other in _ties(model).items() if {one, other} <= sources.keys()]
    return any(one.inputs != other.inputs for one, other in pairs)


def _merged(layer: Any, names: Mapping[Tensor, str], read: Read) -> nn.Module:
    """Run peft's own `merge` on a copy of the layer that holds whole tensors. Returns the copy's base layer."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if four_bit_layers(layer):
        return _dequantized_and_merged(layer, shape_only=read(names[next(layer.parameters())]).is_meta)
    own = [*layer.parameters(), *layer.buffers()]
    whole = {tensor: read(names[tensor]) if tensor in names else tensor for tensor in own}
    device = whole[own[0]].device
    copies = {  # in fp32, since a 16-bit base would round most of the adapter away
        tensor: nn.Parameter(value.to(device, torch.float32 if value.is_floating_point() else None, copy=True), False)
        for tensor, value in whole.items()
    }
    replica: Any = shallow_replica(layer, copies)
    for module in replica.modules():
        if isinstance(module, BaseTunerLayer):
            # `merge` keeps notes in these, which must not reach the layer that is being trained.
            notes = {key: copy.copy(value) for key, value in vars(module).items() if isinstance(value, list | dict)}
            vars(module).update(notes)
            try:
                module.merge()
            except (NotImplementedError, RuntimeError, ValueError, TypeError) as error:
                if device.type != "meta":  # no fault of the adapter's, such as running out of memory
                    raise
                raise _refusal(names[own[0]], f"peft says: {error}") from None
    return replica.get_base_layer()


def _dequantized_and_merged(layer: Any, *, shape_only: bool) -> nn.Module:
    """peft's own merge would round the sum to 4 bits again. No strategy shards these layers, so they are read as is."""
    if is_4bit(layer):
        return dequantized(layer, shape_only=shape_only)
    if not hasattr(layer, "lora_A") or layer.lora_variant or any(layer.lora_bias.values()):
        raise _refusal(type(layer).__name__, "only plain LoRA can be merged into 4-bit weights")
    plain = dequantized(layer.get_base_layer(), shape_only=shape_only)
    if not shape_only:
        for adapter in layer.active_adapters:
            plain.weight += layer.get_delta_weight(adapter).detach()
    return plain


def _refusal(what: str, reason: str) -> UsageError:
    return UsageError(
        f"The adapter can't be merged ({what}): {reason.rstrip('.')}. Export the adapter, without --merge-lora "
        "(merge_lora). A sampler needs merged weights too, so choose other peft options for one."
    )
