"""LoRA through peft: adding an adapter, and turning it off."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from lean_trainer.errors import UsageError, require_in_range
from lean_trainer.models.quantized import is_4bit
from lean_trainer.models.structure import is_peft, non_text_parameters, without_peft
from lean_trainer.runtime.seeding import derive_seed, seeded_torch

EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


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
