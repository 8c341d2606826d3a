"""Checkpoints of a multimodal model that hold only its language model, which is all that the first release loaded."""

from collections.abc import Collection, Iterable
from typing import Any

from lean_trainer.models.structure import backbone, is_multimodal, non_text_parameters, without_peft


def current_names(saved: Iterable[str], model: Any) -> dict[str, str]:
    """Each saved tensor's name in today's model, where the language model lies one level deeper."""
    names = {name: name for name in saved}
    if not is_multimodal(model):
        return names
    plain, inner = without_peft(model), backbone(model)
    paths = {module: name for name, module in model.named_modules()}
    if any(f"/{paths[inner]}." in name for name in names):
        return names
    root = f"/{paths[plain]}." if paths[plain] else "/"
    for old, module in (("model", inner), ("lm_head", plain.get_output_embeddings())):
        names = {key: name.replace(f"{root}{old}.", f"/{paths[module]}.", 1) for key, name in names.items()}
    return names


def absent_encoders(names: Collection[str], model: Any) -> set[str]:
    """The vision and audio encoders' tensors, if the checkpoint has none. They keep the values that they came with."""
    non_text = set(non_text_parameters(model))
    owners = {name.rpartition(".")[0] for name, parameter in model.named_parameters() if parameter in non_text}
    own = {f"model/{name}" for name in model.state_dict() if name.rpartition(".")[0] in owners}
    return set() if own & set(names) else own
