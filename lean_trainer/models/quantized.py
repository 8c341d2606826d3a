"""Quantised checkpoints, and bitsandbytes' 4-bit base weights under a LoRA adapter."""

import logging
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lean_trainer.errors import UsageError
from lean_trainer.models.structure import is_peft, is_transformers, non_text_parameters, without_peft

logger = logging.getLogger("lean_trainer")
DEQUANTIZED_ON_LOADING = ("fp8", "mxfp8", "mxfp4", "compressed-tensors")


def is_4bit(module: nn.Module) -> bool:
    bitsandbytes = sys.modules.get("bitsandbytes")  # a layer can't be its unless it is loaded
    return bitsandbytes is not None and isinstance(module, bitsandbytes.nn.Linear4bit)


def four_bit_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_4bit(module)]


def options_for_quantized_checkpoint(config: Any, *, wants_nf4: bool) -> dict[str, Any]:
    """`from_pretrained`'s options that give weights which can be trained through."""
    stored = config.quantization_config
    method = stored.get("quant_method")
    if stored.get("load_in_4bit") and (not wants_nf4 or stored.get("bnb_4bit_quant_type") == "nf4"):
        _require_bitsandbytes()
        return {}
    if method not in DEQUANTIZED_ON_LOADING or wants_nf4:
        what = "be quantised again" if wants_nf4 else "be trained through"
        raise UsageError(f"it is quantised with {method}, and can't {what}. Use the unquantised checkpoint.")
    stored["dequantize"] = True
    return {"config": config}


def nf4_config(empty: Any) -> Any:
    """QLoRA's settings. The head and vision and audio encoders stay as they are."""
    _require_bitsandbytes()
    non_text, head = set(non_text_parameters(empty)), empty.get_output_embeddings()
    linear = {name: module for name, module in empty.named_modules() if isinstance(module, nn.Linear)}
    if any(parameter.ndim == 3 and "experts" in name for name, parameter in empty.named_parameters()):
        logger.warning("bitsandbytes quantises linear layers only, so this model's fused experts keep their size.")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=[
            name
            for name, layer in linear.items()
            if layer is head or layer.weight in non_text or type(layer).forward is not nn.Linear.forward
        ],
    )


def _require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise UsageError("4-bit weights need bitsandbytes. Install lean_trainer with its `qlora` extra.")


def adopt_quantized(model: nn.Module, device: torch.device) -> None:
    """Make the model's 4-bit layers safe to train through and to save. Any other quantisation is refused."""
    layers = four_bit_layers(model)
    for name, parameter in model.named_parameters():
        is_narrow = parameter.dtype.itemsize == 1 and parameter.dtype != torch.bool and is_transformers(model)
        if is_narrow and not is_4bit(model.get_submodule(name.rpartition(".")[0])):
            raise _refusal(f"{name} is stored as {parameter.dtype}")
    if getattr(without_peft(model), "is_quantized", False) and not layers:
        raise _refusal(f"The model is quantised with {without_peft(model).quantization_method}")
    if layers and not is_peft(model) and any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("4-bit weights can't be trained. Add a LoRA adapter (--lora-rank), which is trained instead.")
    for layer in layers:
        if layer.weight.dtype != torch.uint8:
            raise UsageError("4-bit weights must be stored as uint8. Leave bnb_4bit_quant_storage unset.")
        if "block_scales" not in dict(layer.named_buffers()):
            _adopt(layer, device)


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"{what}, which can't be trained through. Use `load_model`, which dequantises FP8 and MXFP4 checkpoints, "
        "or the unquantised checkpoint, with --quantize nf4 if memory is short."
    )


def _adopt(layer: Any, device: torch.device) -> None:
    layer.state_dict()  # undoes the layout that bitsandbytes switches to for inference on a CPU
    layer.to(device)
    layer.quant_state = state = layer.weight.quant_state
    # bitsandbytes keeps the scales outside the module. As buffers, checkpoints hold them and DDP's ranks agree on them.
    layer.register_buffer("block_scales", state.absmax)
    if state.nested:
        layer.register_buffer("scale_scales", state.state2.absmax)
        layer.register_buffer("scale_offset", state.offset)
    layer.__class__ = _trainable_class(layer.__class__)


@cache
def _trainable_class(cls: type) -> type:
    return type(cls.__name__, (cls,), {"forward": _forward})


def _forward(layer: Any, input: Tensor) -> Tensor:
    """bitsandbytes' own forward repacks a CPU's weights in evaluation mode, and then passes no gradient back."""
    import bitsandbytes

    kind = input.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return bitsandbytes.matmul_4bit(input.to(dtype), layer.weight, quant_state=layer.quant_state, bias=bias)


def dequantized_weight(layer: Any) -> Tensor:
    import bitsandbytes

    return bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.quant_state)
