"""Whole weights for other programs: streamed to an inference engine, or written for `from_pretrained`."""

import copy
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lean_trainer.checkpoint.files import Staging, require_finite
from lean_trainer.errors import UsageError
from lean_trainer.models.loading import text_tokenizer
from lean_trainer.models.lora import merged_config, merged_tensors, require_mergeable, stored_names
from lean_trainer.models.source import BASE_RECORD, base_record, processor_files, source_folder, unloaded_tensors
from lean_trainer.models.stop_tokens import generation_config
from lean_trainer.models.structure import fp32_names, is_peft, is_transformers, set_config_dtype, without_peft
from lean_trainer.runtime.private import to_stored_form
from lean_trainer.strategies import Strategy

MARKER = ".lean_trainer_export"
# These initialisations move a part of each base weight into the adapter. Most can't be repeated exactly on loading.
INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def merged_weights(
    model: nn.Module,
    specs: Mapping[str, Tensor],
    read: Callable[[str], Tensor],
    dtype: torch.dtype | None,
    *,
    bare: Collection[nn.Module] = (),
) -> Iterator[tuple[str, Tensor]]:
    """Copies of the weights, adapters merged, in the form that checkpoints on the Hub have.

    Floats are cast to `dtype`, except those that transformers holds in fp32.
    """
    if is_peft(model) and not bare:
        require_mergeable(model, specs)
    dtype = dtype or torch.float32
    kept = fp32_names(model, dtype)

    # transformers may fuse or split the tensors of sibling modules, so siblings are converted together.
    def siblings(item: tuple[str, Tensor]) -> tuple[list[str], bool]:
        return item[0].split(".")[:-2], item[0] in kept

    for (_, is_kept), group in groupby(merged_tensors(model, specs, read, bare=bare), key=siblings):
        tensors = dict(group)
        if is_transformers(model):
            tensors = to_stored_form(without_peft(model), tensors)
        for name, tensor in tensors.items():
            wanted = (torch.float32 if is_kept else dtype) if tensor.is_floating_point() else tensor.dtype
            yield name, tensor.to(wanted, memory_format=torch.contiguous_format, copy=True)


def require_exportable(strategy: Strategy, *, tokenizer: Any, merge_lora: bool) -> None:
    """Refuse before training what `write` could only refuse after it."""
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(f"tokenizer= takes a transformers tokenizer or processor, not a {type(tokenizer).__name__}.")
    if merge_lora or not is_peft(strategy.model):
        require_mergeable(strategy.model, strategy.weight_specs)


def write(path: Path, strategy: Strategy, *, tokenizer: Any, merge_lora: bool, dtype: torch.dtype) -> None:
    """A folder for `from_pretrained`. A peft model gives its adapter, unless `merge_lora` is set."""
    if foreign := strategy.ranks.on_main(partial(_foreign_files, path)):
        raise UsageError(f"{path} holds {foreign[0]}, which no earlier export wrote. Move it, or export elsewhere.")
    require_exportable(strategy, tokenizer=tokenizer, merge_lora=merge_lora)
    require_finite(strategy, path, optimizer=False)
    model: Any = strategy.model
    adapter = is_peft(model) and not merge_lora
    folder, stem = Staging(path, strategy), "adapter_model" if adapter else "model"
    tensors = _adapter_tensors(strategy, dtype) if adapter else _model_tensors(strategy, dtype)
    files = folder.write_tensors(tensors, stem, one_file=adapter)  # peft reads only one file
    folder.check()
    if strategy.is_main:
        folder.attempt(lambda: _index(folder, files, stem), f"{stem}.safetensors")
        if adapter:
            folder.attempt(lambda: _write_adapter_config(model, folder.path), "adapter_config.json")
        elif is_transformers(model):
            folder.attempt(lambda: _write_config(model, folder.path, dtype), "config.json")
        if is_transformers(model) and without_peft(model).can_generate():
            folder.attempt(lambda: _write_generation_config(model, tokenizer, folder.path), "generation_config.json")
        for file in processor_files(model):
            folder.attempt(partial(shutil.copyfile, file, folder.path / file.name), file.name)
        if tokenizer is not None:
            folder.attempt(lambda: tokenizer.save_pretrained(folder.path), "the tokenizer's files")
        folder.write_text(MARKER, "\n".join(file.name for file in folder.path.glob("*")))
    folder.on_main(folder.publish)


def _model_tensors(strategy: Strategy, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    model, specs = strategy.model, strategy.weight_specs
    types = {name: spec.dtype for name, spec in merged_weights(model, specs, specs.__getitem__, dtype)}
    absent = getattr(without_peft(model), "absent_weights", ())  # encoders that the loaded files lacked
    for name, tensor in merged_weights(model, specs, strategy.weight, None):
        if name not in absent:
            yield name, _cast(name, tensor, types[name])
    # Every rank must give the same stream, and on several machines the files may be in one cache only.
    if not strategy.ranks.agree(source_folder(model) is None):
        yield from ((name, tensor) for name, tensor in unloaded_tensors(model) if name not in types)


def _adapter_tensors(strategy: Strategy, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    kept = fp32_names(strategy.model, dtype)
    for name, tensor in _adapter_weights(strategy):
        is_kept = name.removeprefix("base_model.model.").replace(".base_layer.", ".") in kept
        yield name, _cast(name, tensor, torch.float32 if is_kept else dtype)


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
        raise UsageError(f"{name} has values beyond fp16's range. Export in bf16 or fp32 (--export-dtype).")
    return cast


def _foreign_files(path: Path) -> list[str]:
    """An export replaces its folder, so the folder may hold only the files that the last export listed."""
    listed = (path / MARKER).read_text(encoding="utf-8").splitlines() if (path / MARKER).exists() else []
    return sorted({file.name for file in path.iterdir()} - {MARKER, *listed}) if path.exists() else []


def _index(folder: Staging, files: Mapping[str, str], stem: str) -> None:
    """Give a single file the name that `from_pretrained` looks for, or write the index of several."""
    if len(names := set(files.values())) == 1:
        (folder.path / names.pop()).rename(folder.path / f"{stem}.safetensors")
    else:
        size = sum((folder.path / name).stat().st_size for name in names)
        index = {"metadata": {"total_size": size}, "weight_map": files}
        folder.write_text(f"{stem}.safetensors.index.json", json.dumps(index, indent=1))


def _write_config(model: Any, path: Path, dtype: torch.dtype) -> None:
    plain, config = without_peft(model), merged_config(model)
    config.architectures = [type(plain).__name__]
    set_config_dtype(config, dtype)
    if plain.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(plain, path, config=config)
    config.save_pretrained(path)


def _write_generation_config(model: Any, tokenizer: Any, path: Path) -> None:
    # Not `save_pretrained`, which refuses settings that many published models have.
    generation_config(without_peft(model), text_tokenizer(tokenizer)).to_json_file(path / "generation_config.json")


def _adapter_weights(strategy: Strategy) -> Iterator[tuple[str, Tensor]]:
    """The adapter, and any base weights that loading the base again wouldn't give, under the names that peft loads."""
    from peft import get_peft_model_state_dict

    model: Any = strategy.model
    specs, names = strategy.weight_specs, stored_names(model)
    stored_as = {key: names[tensor] for key, tensor in model.state_dict(keep_vars=True).items() if tensor in names}
    # peft chooses and renames the tensors. It is given only the shapes of base weights, so they aren't gathered.
    own = {name: strategy.weight(name) if model.active_adapter in name.split(".") else specs[name] for name in specs}
    state = {key: own[name] for key, name in stored_as.items()}
    chosen = get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=False)
    name_of = {tensor: name for name, tensor in own.items()}
    for key, tensor in chosen.items():
        yield key, (strategy.weight(name_of[tensor]) if tensor.is_meta else tensor).clone()  # two keys may be tied
    given = {name_of.get(tensor) for tensor in chosen.values()}
    for name in sorted(_changed_base_weights(strategy) - given):
        if own[name].is_meta:
            yield name, strategy.weight(name)


def _write_adapter_config(model: Any, path: Path) -> None:
    config = copy.copy(model.active_peft_config)
    config.inference_mode = True
    if os.path.isdir(config.base_model_name_or_path or ""):  # so that it opens from any working directory
        config.base_model_name_or_path = os.path.realpath(config.base_model_name_or_path)
    if _init_changed_the_base(model):
        config.init_lora_weights = True  # the export holds the changed weights, so loading needn't compute them
    config.save_pretrained(path)
    (path / BASE_RECORD).write_text(json.dumps(base_record(model, path), indent=1), encoding="utf-8")


def _changed_base_weights(strategy: Strategy) -> set[str]:
    model: Any = strategy.model
    changed = set(strategy.trained) | {name for name in strategy.weight_specs if ".running_" in name}
    if _init_changed_the_base(model):
        changed |= {name for name in strategy.weight_specs if name.endswith(".base_layer.weight")}
    if is_transformers(model) and strategy.ranks.on_main(partial(_may_be_resized, model)):
        names = stored_names(model)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if layer is not None:
                # What `modules_to_save` replaces is never used.
                changed |= {names[p] for p in layer.parameters() if ".original_module." not in names[p]}
    return changed


def _init_changed_the_base(model: Any) -> bool:
    init = getattr(model.active_peft_config, "init_lora_weights", True)
    return str(init).lower().startswith(INITS_THAT_CHANGE_THE_BASE)


def _may_be_resized(model: Any) -> bool:
    """False only if the base model's own config can be read, and has this vocabulary size."""
    base, revision = without_peft(model), model.active_peft_config.revision
    if not base.name_or_path:
        return True
    try:
        stored, _ = PreTrainedConfig.get_config_dict(base.name_or_path, revision=revision)
    except (OSError, ValueError):
        return True
    size = getattr(base.config.get_text_config(), "vocab_size", None)
    return size != (stored.get("text_config") or stored).get("vocab_size")
