"""The files that a model was loaded from: what identifies them, and the parts of them that an export passes on."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor

from lean_trainer.errors import UsageError
from lean_trainer.models.lora import import_peft
from lean_trainer.models.quantized import four_bit_layers
from lean_trainer.models.structure import without_peft
from lean_trainer.runtime.private import ignored_on_loading, optional_file

PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
BASE_RECORD = "base_model.json"  # what peft's config doesn't say of an adapter's base


def source_folder(model: Any) -> Path | None:
    """The folder on this machine that the model was loaded from. `load_model` notes a Hub model's commit."""
    plain = without_peft(model)
    if not (name := getattr(plain, "name_or_path", None)):
        return None
    if Path(name).is_dir():
        return Path(name)
    try:
        config = try_to_load_from_cache(name, "config.json", revision=getattr(plain, "hub_revision", None))
    except ValueError:  # not a Hub id, so a folder that is gone
        return None
    return Path(config).parent if isinstance(config, str) else None


def _weight_files(folder: Path) -> list[Path]:
    """Those that `from_pretrained` reads."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return []


def processor_files(model: Any) -> list[Path]:
    folder = source_folder(model)
    return [folder / name for name in PROCESSOR_FILES if (folder / name).is_file()] if folder else []


def unloaded_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Tensors that transformers skips on purpose, such as a multi-token prediction head that vLLM can use."""
    folder, patterns = source_folder(model), ignored_on_loading(without_peft(model))
    if folder is None or not patterns:
        return
    for path in _weight_files(folder):
        if path.suffix == ".safetensors" and path.is_file():
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 - it is no dict
                    if any(re.search(pattern, name) for pattern in patterns):
                        yield name, file.get_tensor(name)


def model_identity(model: Any) -> dict[str, str]:
    """The SHA-256 of each config and weight file that the model was loaded from, by name. The base is read once."""
    plain = without_peft(model)
    if not hasattr(plain, "source_identity"):
        folder = source_folder(model)
        remember_identity(model, _digests([folder / "config.json", *_weight_files(folder)] if folder else []))
    adapter = getattr(plain, "adapter_folder", None)
    return plain.source_identity | _digests([adapter / name for name in ADAPTER_FILES] if adapter else [])


def remember_identity(model: Any, identity: dict[str, str]) -> None:
    """For a model whose weights have been replaced by those of other files, as by resuming."""
    without_peft(model).source_identity = dict(identity)


def _digests(paths: list[Path]) -> dict[str, str]:
    paths = [path for path in paths if path.is_file()]
    with ThreadPoolExecutor() as pool:
        return {path.name: digest for path, digest in zip(paths, pool.map(_digest, paths), strict=True)}


def _digest(path: Path) -> str:
    if path.name == "config.json":
        config = json.loads(path.read_bytes()) | {"transformers_version": None}  # saving it again changes no model
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    if (blob := path.resolve()).parent.name == "blobs" and len(blob.name) == 64:  # the Hub's cache names them so
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class AdapterBase:
    """The model that an adapter was trained on. peft's own adapters give only its name and revision."""

    name: str
    revision: str | None
    files: dict[str, str] = field(default_factory=dict)
    quantization: dict[str, Any] | None = None

    @classmethod
    def read(cls, adapter: Any, **options: Any) -> "AdapterBase | None":
        """None unless `adapter` is one, with no model of its own. `options` are the Hub's."""
        if optional_file(adapter, "config.json", **options) or not optional_file(adapter, ADAPTER_FILES[0], **options):
            return None
        config = import_peft().PeftConfig.from_pretrained(str(adapter), **options)
        if not (name := config.base_model_name_or_path):
            raise UsageError("it is an adapter that names no base model. Export that run with --merge-lora.")
        path = optional_file(adapter, BASE_RECORD, **options)
        record = json.loads(Path(path).read_bytes()) if path else {}
        if os.path.isabs(name) and not os.path.isdir(name):
            moved = record.get("relative_path") and Path(adapter, record["relative_path"])  # along with the adapter
            if not moved or not moved.is_dir():
                raise UsageError(
                    f"it is an adapter whose base model, {name}, is gone. "
                    "Set base_model_name_or_path in its adapter_config.json to where that is now."
                )
            name = str(moved)
        return cls(name, config.revision, record.get("files", {}), record.get("quantization"))

    def require_unchanged(self, model: Any) -> None:
        now = model_identity(model) if self.files else {}
        if changed := sorted(name for name in self.files | now if self.files.get(name) != now.get(name)):
            raise UsageError(
                f"its base model, {self.name}, has changed since the adapter was trained: {', '.join(changed[:3])}. "
                f"Put the earlier files back or, to use these, remove `files` from the adapter's {BASE_RECORD}."
            )


def base_record(model: Any, adapter_folder: Path) -> dict[str, Any]:
    """What an adapter's export writes to `BASE_RECORD`."""
    plain = without_peft(model)
    is_local = os.path.isdir(getattr(plain, "name_or_path", ""))
    return {
        "relative_path": os.path.relpath(os.path.realpath(plain.name_or_path), adapter_folder) if is_local else None,
        "files": {name: digest for name, digest in model_identity(model).items() if name not in ADAPTER_FILES},
        "quantization": plain.config.to_dict().get("quantization_config") if four_bit_layers(model) else None,
    }
