"""Finds out, by running it on a few tokens, whether a decoder gives its own results on the packed path."""

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lean_trainer.kernels.attention import Options
from lean_trainer.kernels.portable import Kernels
from lean_trainer.kernels.scoring import LogitRule
from lean_trainer.models.overrides import overriding_forwards
from lean_trainer.models.structure import backbone, find_blocks, is_multimodal, own_config
from lean_trainer.objectives.causal_lm.head import logits_at
from lean_trainer.objectives.causal_lm.packing import ATTENTION_NAME, build_pack, run_backbone
from lean_trainer.runtime.private import attention_name, without_gpu_kernels

# The probe runs before the model is sharded, on one CPU thread. Past this many weights, only new kinds of block run.
PROBED_PARAMETERS = 500_000_000
POSITION_NAMES = ("layer_idx", "layer_id", "layer_number")
# Takes each layer's router logits [tokens, experts], and a mask [rows, length] that is 0 for padding.
RouterLoss = Callable[[Sequence[Tensor], Tensor], Tensor]


@dataclass(frozen=True)
class PackingSupport:
    rule: LogitRule
    obstacle: str | None  # why the model can't be packed
    plain_loss: bool  # its own loss is cross-entropy and `router_loss`, and nothing more
    plain_head: bool  # its logits are `rule(head(hidden))`
    head_by_position: bool  # its head can be run on some positions alone
    router_loss: RouterLoss | None
    causal: bool  # no position's logits depend on later tokens


@torch.no_grad()
def enable_packing(model: Any) -> PackingSupport:
    """Switch the model to the packing attention function, unless that would change its results."""
    own_config(model)
    config = model.config.get_text_config()
    scale = getattr(config, "logit_scale", None) or 1 / (getattr(config, "logits_scaling", None) or 1)
    rule = LogitRule(scale, getattr(config, "final_logit_softcapping", None))
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids, router_loss = torch.arange(5, 12, device=model.device) % vocabulary, _find_router_loss(model)

    language_model = backbone(model) if is_multimodal(model) else model  # encoders keep their own attention
    original, training = attention_name(language_model), model.training
    model.eval()
    if "flash" in original:  # the model may still be on the CPU, and in fp32
        language_model.set_attn_implementation("eager")
    with _skipping_repeated_blocks(backbone(model)), without_gpu_kernels():
        plain_head, plain_loss = _check_head(model, rule, ids, router_loss)
        head_by_position = plain_head or _head_works_by_position(model, ids)
        causal = _is_causal(model, ids)
        obstacle = _obstacle_in_config(model) or (None if plain_head else "its head is more than a linear layer")
        if obstacle is None:
            rows = [ids, torch.cat([ids[:4], ids[:2]])]  # they share a prefix
            expected = torch.cat([_hidden_states(model, row)[0] for row in rows])
            language_model.set_attn_implementation(ATTENTION_NAME)
            obstacle = _obstacle_in_pack(model, [row.cpu().numpy() for row in rows], expected)
    if obstacle and attention_name(language_model) != original:
        language_model.set_attn_implementation(original)
    model.train(training)
    router_loss = router_loss if plain_head else None
    return PackingSupport(rule, obstacle, plain_loss, plain_head, head_by_position, router_loss, causal)


def _hidden_states(model: Any, ids: Tensor) -> Tensor:
    return backbone(model)(input_ids=ids[None], use_cache=False)[0]


def _is_close(actual: Tensor, expected: Tensor, model: Any) -> bool:
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.1
    return not (actual.float() - expected.float()).norm() > tolerance * expected.float().norm()


def _is_causal(model: Any, ids: Tensor) -> bool:
    other = torch.cat([ids[:2], ids[2:].flip(0)])
    first, second = (model(input_ids=each[None], use_cache=False).logits[0, :2] for each in (ids, other))
    return _is_close(second, first, model)


def _obstacle_in_config(model: Any) -> str | None:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    return None if model.is_backend_compatible() else "it doesn't use transformers' attention interface"


def _check_head(model: Any, rule: LogitRule, ids: Tensor, router_loss: RouterLoss | None) -> tuple[bool, bool]:
    """Whether the logits are `rule(head(hidden))`, and whether the loss is their cross-entropy and `router_loss`."""
    head = model.get_output_embeddings()
    seen: dict[str, Tensor] = {}

    def replace_output(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # Values large enough to show a soft cap, which an untrained head's would not.
        seen.update(input=inputs[0], raw=torch.linspace(-8, 8, output.numel(), device=ids.device).view(output.shape))
        return seen["raw"].clone()

    with _hook(backbone(model), lambda _, __, output: seen.update(hidden=output[0])), _hook(head, replace_output):
        try:
            output = model(input_ids=ids[None], labels=ids[None], use_cache=False)
        except (RuntimeError, ValueError):  # it has no loss of its own on text alone, so there is none to differ from
            output = model(input_ids=ids[None], use_cache=False)
    loss = F.cross_entropy(output.logits[0, :-1].float(), ids[1:])
    plain_head = (
        len(seen) == 3
        and torch.equal(seen["input"], seen["hidden"])
        and seen["raw"].shape == output.logits.shape
        and torch.allclose(rule(seen["raw"]), output.logits.float(), atol=1e-4)
        and not (is_multimodal(model) and _changes_the_inputs(model, ids, seen["hidden"]))
    )
    if router_loss and plain_head and getattr(output, "router_logits", None):
        loss += router_loss(output.router_logits, torch.ones_like(ids)[None])
    return plain_head, output.loss is None or not abs(output.loss - loss) > 1e-4


def _changes_the_inputs(model: Any, ids: Tensor, hidden: Tensor) -> bool:
    """Whether a multimodal model gives its language model more than the token ids, such as a mask of its own."""
    try:
        return not _is_close(_hidden_states(model, ids), hidden, model)
    except Exception:  # whatever fails, the whole model can still be called
        return True


def _head_works_by_position(model: Any, ids: Tensor) -> bool:
    inputs, places = {"input_ids": torch.stack([ids, ids.flip(0)])}, torch.tensor([9, 2, 3], device=ids.device)
    expected = logits_at(model, inputs, places, early=False).float()
    try:
        actual = logits_at(model, inputs, places, early=True).float()
    except Exception:  # whatever fails, the head can still run at every position
        return False
    return actual.shape == expected.shape and bool((actual - expected).norm() <= 0.01 * expected.norm())


def _obstacle_in_pack(model: Any, rows: list[np.ndarray], expected: Tensor) -> str | None:
    # The first row is all NaN, which reaches the others through any layer that mixes tokens, however faintly.
    poisoned = 3
    pack, places = build_pack([np.zeros(poisoned, dtype=np.int64), *rows], share=True)
    pack = pack.to(model.device)
    windows = set()

    def poison(module: nn.Module, inputs: Any, embeddings: Tensor) -> None:
        embeddings[:, :poisoned] = torch.nan

    def attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        windows.add(options.window)
        return Kernels(model.device, model.dtype).attention(pack.segments, query, key, value, options)

    try:
        with _hook(model.get_input_embeddings(), poison):
            hidden = run_backbone(backbone(model), pack.input_ids, pack.position_ids, attend)
    except Exception as error:  # whatever fails, the model can still take the padded path
        return f"a packed forward pass failed: {error}"
    hidden = hidden[np.concatenate(places[1:])]
    if not windows or hidden.isnan().any() > expected.isnan().any():
        return "it mixes tokens outside attention"
    if not _is_close(hidden, expected, model):
        return "a packed forward pass gives other results than its own"
    config = model.config.get_text_config()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(config, "sliding_window", None) and not any(windows):
        return "its sliding window is applied through the mask alone"
    return None


def _hook(module: nn.Module | None, hook: Any) -> AbstractContextManager[Any]:
    return nullcontext() if module is None else module.register_forward_hook(hook)


def _find_router_loss(model: Any) -> RouterLoss | None:
    """A mixture of experts' load-balancing loss, to call apart from its `forward`, which computes all logits.

    It is found by transformers' usual names. The probe then checks the result against the model's own loss.
    """
    config = model.config.get_text_config()
    function = getattr(sys.modules.get(type(model).__module__), "load_balancing_loss_func", None)

    def setting(*names: str) -> Any:
        values = (getattr(owner, name, None) for name in names for owner in (model, config))
        return next((value for value in values if value is not None), None)

    chosen, coefficient = setting("num_experts_per_tok", "moe_k"), setting("router_aux_loss_coef", "aux_loss_coef")
    if not (getattr(config, "output_router_logits", False) and function and chosen and coefficient):
        return None
    return lambda logits, is_real: coefficient * function(tuple(logits), logits[0].shape[-1], chosen, is_real)


def _skipping_repeated_blocks(model: Any) -> AbstractContextManager[None]:
    """Past the first `PROBED_PARAMETERS` weights, a block that is built like an earlier one returns its input."""
    outputs: dict[Hashable, Any] = {}

    def forward(block: nn.Module, kind: Hashable, may_skip: bool, *args: Any, **kwargs: Any) -> Any:
        if not (may_skip and kind in outputs):
            outputs[kind] = type(block).forward(block, *args, **kwargs)
            return outputs[kind]
        hidden = (*args, *kwargs.values())[0]
        return (hidden, *outputs[kind][1:]) if isinstance(outputs[kind], tuple | list) else hidden

    forwards, kinds, parameters = {}, set(), 0
    for block in find_blocks(model):
        kind = _kind(block)
        forwards[block] = partial(forward, block, kind, kind in kinds and parameters >= PROBED_PARAMETERS)
        kinds.add(kind)
        parameters += sum(parameter.numel() for parameter in block.parameters())
    return overriding_forwards(forwards)


def _kind(block: nn.Module) -> Any:
    """Its modules' classes and settings, such as a sliding window, apart from its position in the model."""

    def settings(module: nn.Module) -> tuple[Any, ...]:
        plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | None)}
        return tuple(item for item in plain.items() if item[0] not in POSITION_NAMES)

    return tuple((name, type(module), settings(module)) for name, module in block.named_modules())
