"""LoRA through peft: adding an adapter, turning it off, and merging it into the plain model's weights."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer.errors import UsageError, require_in_range
from lean_trainer.models.quantized import dequantized_weight, four_bit_layers, is_4bit
from lean_trainer.models.structure import is_peft, non_text_parameters, stored_tensors, without_peft
from lean_trainer.runtime.private import shallow_replica
from lean_trainer.runtime.seeding import derive_seed, seeded_torch

EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
Read = Callable[[str], Tensor]  # gives a whole tensor by its stored name


def add_lora(
    model: Any,
    rank: int,
    *,
    seed: int = 0,
    targets: Sequence[str] = (),
    alpha: float | None = None,
    dropout: float = 0.0,
    train_whole: Sequence[str] = (),
) -> nn.Module:
    """Freeze the model, and give its linear layers an adapter of this rank. Rank 0 changes nothing.

    `targets` and `train_whole` name modules by the ends of their names. The default targets are all linear layers but
    the head and those of frozen vision or audio encoders. `alpha` defaults to twice the rank.
    """
    require_in_range("The LoRA rank", rank, at_least=0)
    require_in_range("LoRA's alpha", alpha, above=0)
    if not 0 <= dropout < 1:
        raise UsageError(f"LoRA's dropout must be at least 0 and below 1, not {dropout}.")
    has_options = bool(targets or alpha or dropout or train_whole)
    if is_peft(model) and (has_options or rank not in (0, getattr(model.active_peft_config, "r", None))):
        raise UsageError(
            "The model has an adapter already, which trains on with its own settings. Drop the LoRA settings, or "
            "export that run with --merge-lora and start from there."
        )
    if not rank and has_options:
        raise UsageError("LoRA's other settings need a rank (--lora-rank).")
    if not rank or is_peft(model):
        return model
    peft = import_peft()
    _require_matches(model, [*targets, *train_whole])
    ties = getattr(model, "all_tied_weights_keys", {})
    tied = [name.rpartition(".")[0] for pair in ties.items() for name in pair]
    # Given only when needed, since older versions of peft lack it.
    keep_ties = {"ensure_weight_tying": True} if any(_matches(name, train_whole) for name in tied) else {}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=dropout,
        target_modules=list(targets) or "all-linear",
        exclude_modules=_left_alone(model) or None,
        modules_to_save=list(train_whole) or None,
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        **keep_ties,
    )
    try:
        with seeded_torch(derive_seed("lora", seed)):
            return peft.get_peft_model(model, config, revision=getattr(model, "hub_revision", None))
    except ValueError as error:
        raise UsageError(f"peft can't add this adapter: {' '.join(str(error).split()):.400}") from None


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise UsageError("LoRA needs peft. Install lean_trainer with its `lora` extra.") from None
    return peft


def _matches(name: str, endings: Sequence[str]) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)


def _require_matches(model: nn.Module, endings: Sequence[str]) -> None:
    """peft ignores a name that matches nothing, as long as another one matches."""
    names = [name for name, _ in model.named_modules()]
    has_experts = any(parameter.ndim == 3 for parameter in model.parameters())  # peft maps gate_proj and so on to them
    for ending in endings:
        if not any(_matches(name, [ending]) for name in names) and not (has_experts and ending in EXPERT_PARTS):
            kinds = sorted({name.rpartition(".")[0].rpartition(".")[2] for name, _ in model.named_parameters()})
            raise UsageError(f"The model has no module named {ending!r}. It has: {', '.join(kinds)}.")


def _left_alone(model: nn.Module) -> list[str]:
    """Frozen encoders, and linear layers that return more than their product, as some routers do."""
    frozen = {parameter for parameter in non_text_parameters(model) if not parameter.requires_grad}
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (module.weight in frozen or (hasattr(module, "top_k") and type(module).forward is not nn.Linear.forward))
    ]


def plain_lora_layers(model: Any) -> dict[str, Any]:
    """The linear layers whose output is `base(x) + scale * B(A(x))`, by their names in the model without peft."""
    if not is_peft(model):
        return {}
    from peft.tuners.lora import LoraLayer

    return {
        name: layer
        for name, layer in without_peft(model).named_modules()
        if isinstance(layer, LoraLayer)
        and (type(layer.base_layer) is nn.Linear or is_4bit(layer.base_layer))
        and type(layer).__name__ in ("Linear", "Linear4bit")
        and list(layer.lora_A) == list(layer.active_adapters)
        and len(layer.lora_A) == 1
        and not (layer.lora_variant or any(layer.lora_bias.values()))
    }


def is_new_adapter(model: Any) -> bool:
    """Whether turning the adapter off gives the starting policy, now and after training."""
    if not is_peft(model) or getattr(model.active_peft_config, "use_dora", False):
        return False
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return all(".lora_A." in name or (".lora_B." in name and not p.any()) for name, p in trained.items())


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """Scale the adapter to zero. peft's own switch also clears `requires_grad`, which DDP, FSDP2 and ZeRO rely on."""
    if not is_peft(model):
        raise UsageError("Only a peft model has an adapter to turn off.")
    layers = {module: module.scaling for module in model.modules() if hasattr(module, "lora_A")}
    for layer, scaling in layers.items():
        layer.scaling = dict.fromkeys(scaling, 0.0)
    try:
        yield
    finally:
        for layer, scaling in layers.items():
            layer.scaling = scaling


# Merging reads one layer at a time, since the model may be sharded.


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
    base = layer if is_4bit(layer) else layer.get_base_layer()
    if base is not layer and (not hasattr(layer, "lora_A") or layer.lora_variant or any(layer.lora_bias.values())):
        raise _refusal(type(layer).__name__, "only plain LoRA can be merged into 4-bit weights")
    plain = nn.Linear(base.in_features, base.out_features, bias=base.bias is not None, device="meta")
    if not shape_only:
        plain.weight = nn.Parameter(dequantized_weight(base).float(), requires_grad=False)
        for adapter in getattr(layer, "active_adapters", ()):
            plain.weight.add_(layer.get_delta_weight(adapter).detach())
        if base.bias is not None:
            plain.bias = nn.Parameter(base.bias.detach().float())
    return plain


def _refusal(what: str, reason: str) -> UsageError:
    return UsageError(
        f"The adapter can't be merged ({what}): {reason.rstrip('.')}. Export the adapter, without --merge-lora "
        "(merge_lora). A sampler needs merged weights too, so choose other peft options for one."
    )
