"""The attention function that we register with transformers. It handles packed inputs, and otherwise calls SDPA."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lean_trainer.kernels.attention import Options, soft_capped_attention

ATTENTION_NAME = "lean_trainer"


def register_attention() -> None:
    AttentionInterface.register(ATTENTION_NAME, _attention)
    AttentionMaskInterface.register(ATTENTION_NAME, AttentionMaskInterface()["sdpa"])


def run_backbone(backbone: nn.Module, input_ids: Tensor, position_ids: Tensor, attend: Any) -> Tensor:
    """Hidden states of a pack. Each layer calls `attend(query, key, value, options)` on [tokens, heads, dim]."""
    return backbone_outputs(backbone, input_ids, position_ids, attend)[0][0]


def backbone_outputs(backbone: nn.Module, input_ids: Tensor, position_ids: Tensor, attend: Any) -> Any:
    # transformers passes a 4-D mask through unchanged. With None it would build a dense one, and sync with the host.
    no_mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=input_ids.device)
    inputs = {"input_ids": input_ids[None], "position_ids": position_ids[None], "attention_mask": no_mask}
    return backbone(**inputs, use_cache=False, lean_attend=attend)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    attend = kwargs.pop("lean_attend", None)
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, kwargs.get("dropout", 0.0), kwargs.get("sliding_window"), kwargs.get("softcap"))
    if attend is not None:
        for name in ("s_aux", "position_bias"):
            if kwargs.get(name) is not None:
                raise NotImplementedError(f"its attention takes '{name}'")
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        output = attend(*(t[0].transpose(0, 1).to(value.dtype) for t in (query, key, value)), options)
        return output.contiguous()[None], None
    if options.softcap is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    if attention_mask is None and query.shape[2] > 1:  # transformers omits a plain causal mask
        attention_mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    return soft_capped_attention(query, key, value, attention_mask, options).transpose(1, 2).contiguous(), None
