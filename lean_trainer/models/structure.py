"""What the other layers need to know of a model: its kind, its parts, and the types of its tensors."""

import copy
import inspect
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from lean_trainer.runtime.private import block_class_names, fp32_patterns

IGNORE = -100  # the label of a position that is not a target
# These stretch every sequence alike. "dynamic" isn't one: its result would depend on the other rows of a micro-batch.
FIXED_SCALINGS = ("linear", "yarn", "llama3")


def is_peft(model: nn.Module) -> bool:
    """Whether the model has a peft adapter."""
    peft = sys.modules.get("peft")  # a model can't be peft's unless peft is loaded
    return peft is not None and isinstance(model, peft.PeftModel)


def without_peft(model: Any) -> Any:
    """The model inside a peft wrapper, its adapter layers still in place. Any other model is returned as it is."""
    return model.get_base_model() if is_peft(model) else model


def is_transformers(model: nn.Module) -> bool:
    return isinstance(without_peft(model), PreTrainedModel)


def has_head(model: nn.Module, *endings: str) -> bool:
    """Whether this is a transformers model whose class, or a base of it, has a name with one of the endings."""
    return is_transformers(model) and any(cls.__name__.endswith(endings) for cls in type(without_peft(model)).__mro__)


def is_decoder(model: nn.Module) -> bool:
    """Whether it continues text. It may also have encoders for images or sound."""
    if has_head(model, "ForCausalLM", "LMHeadModel"):
        return True
    plain = without_peft(model)
    if not is_transformers(model) or plain.config.is_encoder_decoder or not plain.can_generate():
        return False
    inputs = inspect.signature(plain.forward).parameters
    required = {name for name, each in inputs.items() if each.default is each.empty and each.kind != each.VAR_KEYWORD}
    return {"input_ids", "labels"} <= inputs.keys() and required <= {"input_ids"}


def is_multimodal(model: nn.Module) -> bool:
    """Whether this decoder's language model is only a part of it, with a config of its own."""
    plain = without_peft(model)
    return is_decoder(model) and plain.config.get_text_config() is not plain.config


def backbone(model: Any) -> Any:
    """The module that turns token ids into hidden states."""
    plain = without_peft(model)
    if not is_multimodal(plain):
        return plain.base_model
    language_model = plain.get_decoder()
    return getattr(language_model, "base_model", language_model)  # some have their head inside


def non_text_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters outside the language model: vision and audio encoders, and their projectors."""
    if not is_multimodal(model):
        return []
    plain = without_peft(model)
    parts = [plain.get_decoder(), plain.get_input_embeddings(), plain.get_output_embeddings()]
    language = {parameter for part in parts if part is not None for parameter in part.parameters()}
    return [parameter for parameter in plain.parameters() if parameter not in language]


def freeze_towers(model: nn.Module) -> nn.Module:
    """Freeze the vision and audio encoders, which text gives no gradient. It saves optimizer state and fp32 copies."""
    for parameter in non_text_parameters(model):
        parameter.requires_grad_(False)
    return model


def max_positions(config: Any) -> int | None:
    """`max_position_embeddings`, or more if RoPE scaling extends it. None if the config sets no limit."""
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if not limit or limit < 0:
        return None
    if rope.get("rope_type") in FIXED_SCALINGS:
        return max(limit, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def takes_half_weights(model: nn.Module) -> bool:
    """Whether all its parameters may be rounded to 16 bits for computing.

    Other modules than transformers' may not. BatchNorm's weights must match its fp32 statistics, and a router with a
    rounded bias picks other experts.
    """
    if not is_transformers(model) or any(hasattr(module, "running_mean") for module in model.modules()):
        return False
    biases = {name for name, _ in without_peft(model).named_parameters() if name.endswith("_bias")}
    return not (biases and biases & fp32_names(model, torch.bfloat16))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers by name, a tied one under its first name only."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    persistent = model.state_dict(keep_vars=True)
    return tensors | {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def own_config(model: nn.Module) -> None:
    """Give the model a copy of its config, so that changing it leaves models that shared it alone."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)


def drop_hub_kernels(model: nn.Module) -> None:
    """Undo `use_kernels`, which later versions of `from_pretrained` set by default.

    On a GPU, each switch between training and evaluation mode would download kernels and swap them in, in the middle of
    a run. Those for evaluation mode may have no backward pass, and a model with no dropout is trained in that mode.
    """
    for module in list(model.modules()):
        if isinstance(module, PreTrainedModel) and module.use_kernels and hasattr(module, "reset_kernels"):
            module.reset_kernels()


def set_config_dtype(config: Any, dtype: torch.dtype | None) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            set_config_dtype(part, dtype)


def has_dropout(model: nn.Module) -> bool:
    """Look at dropout layers, and at the rates that modules keep for `functional.dropout`."""
    return any(
        (isinstance(module, nn.Dropout) and module.p > 0)
        or any("drop" in key and isinstance(rate, float) and rate > 0 for key, rate in vars(module).items())
        for module in model.modules()
    )


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost repeated layers: the units of sharding, activation checkpointing and compiling."""
    names = block_class_names(model) | {"TransformerEncoderLayer", "TransformerDecoderLayer"}

    def inside(parent: nn.Module) -> list[nn.Module]:
        found = []
        for child in parent.children():
            repeated = isinstance(parent, nn.ModuleList | nn.Sequential) and type(child).__name__ in names
            found += [child] if repeated else inside(child)
        return found

    return list(dict.fromkeys(inside(model)))


def held_types(model: nn.Module, compute: torch.dtype) -> dict[str, torch.dtype]:
    """Floats are fp32, except that under bf16 compute an adapter's base and frozen encoders stay in 16 bits."""
    tensors = stored_tensors(model)
    types = {name: torch.float32 if t.is_floating_point() else t.dtype for name, t in tensors.items()}
    if compute != torch.bfloat16 or not takes_half_weights(model):
        return types
    non_text = set(non_text_parameters(model))
    # A module that is trained whole may return fp32, which a 16-bit LayerNorm can't take on a CPU.
    smallest_ndim = 2 if any(".modules_to_save." in name for name in tensors) else 0
    for name, parameter in model.named_parameters():
        is_base = is_peft(model) and model.active_adapter not in name.split(".") and parameter.ndim >= smallest_ndim
        if (is_base or parameter in non_text) and not parameter.requires_grad and parameter.dtype.itemsize == 2:
            types[name] = parameter.dtype
    return types


def fp32_names(model: nn.Module, dtype: torch.dtype) -> frozenset[str]:
    """The tensors that `from_pretrained(dtype=dtype)` holds in fp32, such as a router's bias, by their plain names."""
    plain = without_peft(model)
    if dtype.itemsize >= 4 or not is_transformers(plain):
        return frozenset()
    known = vars(plain).setdefault("fp32_names_by_dtype", {})
    if dtype not in known:
        config = copy.deepcopy(plain.config)
        set_config_dtype(config, None)
        # Some are listed by the model's class. Others are just created in fp32, which only building the model shows.
        try:
            with torch.device("meta"), _DefaultDtype(dtype):
                built = type(plain)(config).state_dict()
        except TypeError:  # a subclass whose constructor takes more than a config
            built = {name: torch.empty(0, dtype=dtype) for name in plain.state_dict()}
        patterns = [pattern.replace("*", ".*") for pattern in fp32_patterns(plain, dtype)]
        known[dtype] = frozenset(
            name
            for name, tensor in built.items()
            if tensor.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
        )
    return known[dtype]


class _DefaultDtype(TorchFunctionMode):
    """`torch.set_default_dtype` for this thread alone, since a sampler may be running in another."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = [*args, *(kwargs or {}).values()]
        given += [each for group in given if isinstance(group, list | tuple) for each in group]  # as `cat` takes
        is_asked_for = function is Tensor.float or any(getattr(each, "dtype", each) is torch.float32 for each in given)
        is_default = isinstance(result, Tensor) and result.dtype == torch.float32 and not is_asked_for
        return result.to(self.dtype) if is_default else result
