"""Models and tokenizers from the Hub or a folder, as they were saved. A part that the files lack is never made up."""

import copy
import os
import socket
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, Protocol

import torch
import transformers
from accelerate.utils import patch_environment
from huggingface_hub import constants, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from lean_trainer.errors import UsageError
from lean_trainer.models.lora import import_peft
from lean_trainer.models.quantized import nf4_config, options_for_quantized_checkpoint
from lean_trainer.models.source import PROCESSOR_FILES, AdapterBase
from lean_trainer.models.structure import non_text_parameters
from lean_trainer.runtime.private import forget_renaming, optional_file, to_stored_form
from lean_trainer.runtime.ranks import Ranks
from lean_trainer.runtime.seeding import seeded_torch

Name = str | os.PathLike[str]
COMPILED_PREFIX = r"_orig_mod\."  # torch.compile adds it to the names of a module's weights
SCALE_NAMES = ("weight_scale", "scale_inv")
WHOLE_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model")


class Placement(Protocol):
    """What loading needs of a `Strategy`."""

    ranks: Ranks
    device: torch.device

    def require_4bit(self) -> None: ...


def load_model(
    name: Name,
    *,
    strategy: Placement,
    trust_remote_code: bool = False,
    revision: str | None = None,
    quantize: Literal["nf4"] | None = None,
) -> Any:
    """A model whose weights are still the memory-mapped files, in their stored type.

    A node's ranks share those pages, and a sharding strategy copies out one block at a time.
    `revision` is a branch, a tag or a commit on the Hub. An exported adapter gives its base model, quantised as it was
    in training, with that adapter.
    """
    if quantize not in (None, "nf4"):
        raise UsageError(f"quantize must be 'nf4' or None, not {quantize!r}.")
    base = _load_in_turns(AdapterBase.read, name, revision, strategy.ranks, "model")
    quantization = quantize or (base and base.quantization)
    load = partial(_model, trust_remote_code=trust_remote_code, quantization=quantization, strategy=strategy)
    if base is None:
        return _load_in_turns(load, name, revision, strategy.ranks, "model")
    model = _load_in_turns(load, base.name, base.revision, strategy.ranks, "adapter's base model")

    def load_adapter(name: Name, **options: Any) -> Any:
        if strategy.ranks.is_main:  # it reads all of the base's files
            base.require_unchanged(model)
        return _with_adapter(model, name, **options)

    return _load_in_turns(load_adapter, name, revision, strategy.ranks, "adapter")


def load_config(
    name: Name, *, strategy: Placement, trust_remote_code: bool = False, revision: str | None = None
) -> Any:
    """The config of a Hub model or a folder, without its weights. For an adapter, its base model's."""
    if base := _load_in_turns(AdapterBase.read, name, revision, strategy.ranks, "model"):
        name, revision = base.name, base.revision
    load = partial(transformers.AutoConfig.from_pretrained, trust_remote_code=trust_remote_code)
    return _load_in_turns(load, name, revision, strategy.ranks, "config of")


def load_tokenizer(
    name: Name, *, strategy: Placement, trust_remote_code: bool = False, revision: str | None = None
) -> Any:
    """The tokenizer of a Hub model or a folder. For an adapter that has none, its base model's."""

    def load(name: Name, **options: Any) -> Any:
        if not optional_file(name, "tokenizer_config.json", **options) and (base := AdapterBase.read(name, **options)):
            name, options["revision"] = base.name, base.revision
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
        cached = partial(optional_file, name, revision=options["revision"], local_files_only=True)
        _require_vocabulary(tokenizer, cached)
        return tokenizer

    return _load_in_turns(load, name, revision, strategy.ranks, "tokenizer of")


def text_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer inside a processor, with the processor's chat template. Anything else is returned as it is."""
    if not isinstance(tokenizer, transformers.ProcessorMixin) or not hasattr(tokenizer, "tokenizer"):
        return tokenizer
    inner = copy.copy(tokenizer.tokenizer)
    inner.chat_template = tokenizer.chat_template or inner.chat_template
    return inner


def _require_vocabulary(tokenizer: Any, find: Callable[[str], str | None]) -> None:
    """With no files, transformers builds a tokenizer that has only special tokens, and turns every text into those."""
    files = tokenizer.vocab_files_names
    if not files or any(map(find, WHOLE_TOKENIZER_FILES)):  # a tokenizer of bytes needs no file
        return
    needed = [files[key] for key in ("vocab_file", "merges_file") if key in files]
    if not any(map(find, files.values())) or not all(map(find, needed)):
        lacking = " and ".join(file for file in needed if not find(file)) or "vocabulary"
        raise UsageError(f"it has no tokenizer.json, and no {lacking}. Save the model's tokenizer there.")


def _load_in_turns(load: Callable[..., Any], name: Name, revision: str | None, ranks: Ranks, what: str) -> Any:
    """The main rank asks the Hub, and every other rank loads the commit that it got.

    Machines may not share a cache, so the first rank of each other machine goes next, and downloads what it lacks.
    The remaining ranks only read their cache.
    """
    cache = (socket.gethostname(), constants.HF_HUB_CACHE)
    downloads = ranks.collect(cache).index(cache) == ranks.rank
    loaded = problem = None
    for my_turn in (ranks.is_main, downloads and not ranks.is_main, not downloads):
        if my_turn:
            try:
                loaded = load(name, revision=revision, local_files_only=not downloads)
                revision = _cached_commit(name, revision)
            except (OSError, ValueError, ImportError, SafetensorError) as error:
                problem = " ".join(str(error).split()).partition(" Model type should be one of")[0][:500]
                problem = problem.replace("trust_remote_code=True", "--trust-remote-code")
                if all(os.path.exists(os.path.join(name, each)) for each in ("final", "metrics.jsonl")):
                    problem = f"it is a run's folder. The trained model is {os.path.join(name, 'final')}."
        problems, revisions = zip(*ranks.collect((problem, revision)), strict=True)
        if failed := [each for each in problems if each is not None]:
            raise UsageError(f"Can't load the {what} '{name}': {failed[0]}")
        revision = revisions[0]
    return loaded


def _cached_commit(name: Name, revision: str | None) -> str | None:
    """The commit that a branch or a tag stood for when this machine last asked."""
    if os.path.exists(name):
        return revision
    paths = (try_to_load_from_cache(str(name), f"{stem}.json", revision=revision) for stem in ("config", "tokenizer"))
    return next((Path(path).parent.name for path in paths if isinstance(path, str)), revision)


def _model_class(config: Any) -> Any:
    """An auto class, unless that would drop a part of the checkpoint: a task's head, or a vision encoder."""
    saved_as = (config.architectures or [""])[0]
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    saved = getattr(transformers, saved_as, auto) if saved_as else auto
    if saved_as.endswith(("Classification", "ForMaskedLM", "ForQuestionAnswering")):
        return saved
    is_text_only = config.get_text_config() is config and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_text_only or config.is_encoder_decoder:
        return auto
    if getattr(saved, "config_class", None) is type(config) and saved.can_generate():
        return saved
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if is_known else auto


def empty_model(config: Any, *, trust_remote_code: bool = False) -> Any:
    """The model on the meta device, where it takes no memory."""
    cls = _model_class(config)
    with torch.device("meta"):
        if hasattr(cls, "from_config"):
            return cls.from_config(config, trust_remote_code=trust_remote_code)
        return cls(config)


def _model(name: Name, *, trust_remote_code: bool, quantization: Any, strategy: Placement, **options: Any) -> Any:
    """`quantization` is "nf4", bitsandbytes' settings, or None. `options` are the Hub's."""
    if quantization:
        strategy.require_4bit()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    changes: dict[str, Any] = {}
    if getattr(config, "quantization_config", None):
        changes = options_for_quantized_checkpoint(config, wants_nf4=quantization == "nf4")
    elif quantization:
        empty = empty_model(config, trust_remote_code=trust_remote_code)
        settings = nf4_config(empty) if quantization == "nf4" else transformers.BitsAndBytesConfig(**quantization)
        changes = {"quantization_config": settings, "device_map": {"": strategy.device}}
    # The seed makes absent encoders the same on every rank. With ACCELERATE_USE_FSDP, which `accelerate launch` sets,
    # transformers would give zeros to every rank but the first.
    with seeded_torch(0), patch_environment(ACCELERATE_USE_FSDP="false"):
        model, report = _model_class(config).from_pretrained(
            os.path.realpath(name) if os.path.isdir(name) else name,  # an adapter names its base by this
            dtype="auto",
            key_mapping={COMPILED_PREFIX: ""},
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            use_kernels=False,  # see `drop_hub_kernels`
            trust_remote_code=trust_remote_code,
            **options | changes,
        )
    with suppress(AttributeError):  # a dequantised model has forgotten all its renamings
        forget_renaming(model, COMPILED_PREFIX)
    _require_all_weights(model, report)
    model.hub_revision = _cached_commit(name, options["revision"])  # for the export, and for an adapter
    if non_text_parameters(model):
        for file in PROCESSOR_FILES:  # into the cache, from which the export copies them
            optional_file(name, file, **options)
    return model


def _require_all_weights(model: Any, report: Mapping[str, Any]) -> None:
    """transformers fills what it can't load with random numbers. Only encoders that text never runs may be absent."""
    unused = sorted(report["unexpected_keys"])
    if scales := [key for key in unused if key.endswith(SCALE_NAMES)]:
        raise UsageError(f"its weights are quantised, and its config doesn't say how to apply {scales[0]}.")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise UsageError(f"its {name} has the shape {tuple(stored)}, and its config.json asks for {tuple(wanted)}.")
    tensors, encoders = model.state_dict(keep_vars=True), set(non_text_parameters(model))
    missing = {name: tensors[name] for name in sorted(report["missing_keys"]) if tensors[name].is_floating_point()}
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in missing}
    absent = {name: owner for name, owner in owners.items() if encoders and encoders.issuperset(owner.parameters())}
    # A weight that lies beside an encoder, as LLaVA's `image_newline` does, may be absent along with it.
    if needed := [name for name in missing if name not in absent and not (absent and missing[name] in encoders)]:
        hint = f" They hold {unused[0]}, which it has no place for." if unused else ""
        raise UsageError(f"its files lack {len(needed)} of the model's weights, such as {needed[0]}.{hint}")
    for name, owner in absent.items():
        owner.register_forward_pre_hook(partial(_refuse_absent, name))
    model.absent_weights = set(to_stored_form(model, missing))  # the export leaves them out


def _refuse_absent(name: str, *_: Any) -> NoReturn:
    raise UsageError(f"These inputs need {name}, which the model's files lack. Train it on text alone.")


def _with_adapter(model: Any, name: Name, **options: Any) -> Any:
    """The base model with an exported adapter, ready to train on."""
    path = Path(cached_file(name, "adapter_model.safetensors", **options))
    embedding = next(key for key, module in model.named_modules() if module is model.get_input_embeddings())
    with safe_open(path, "pt") as file:
        for key in set(file.keys()) & {f"base_model.model.{embedding}{part}.weight" for part in ("", ".base_layer")}:
            model.resize_token_embeddings(file.get_slice(key).get_shape()[0], mean_resizing=False)
    if optional_file(name, "generation_config.json", **options):  # it has the stop tokens that were taught
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # peft would go on with new weights for those
        try:
            peft_model = import_peft().PeftModel
            adapted = peft_model.from_pretrained(model, str(name), is_trainable=True, torch_device="cpu", **options)
        except (UserWarning, KeyError, RuntimeError) as error:
            raise UsageError(f"its weights don't fit its config and its base model. {error!s:.300}") from None
    adapted.active_peft_config.base_model_name_or_path = model.name_or_path
    adapted.active_peft_config.revision = model.hub_revision
    model.adapter_folder = path.parent.absolute()
    return adapted
