"""`--dry-run`: the recipe's own dry run, then the bytes that one device will hold at the peak of a training step.

tests/test_memory_plan.py compares the plan with real runs.
"""

import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from lean_trainer.cli.layout import Layout
from lean_trainer.cli.workload import PROMPT_LENGTH, ModelSize, Workload
from lean_trainer.errors import UsageError, printable
from lean_trainer.kernels import CpuKernels
from lean_trainer.kernels.cpu import MAX_SCORES
from lean_trainer.models.loading import empty_model, load_config
from lean_trainer.models.lora import add_lora, import_peft
from lean_trainer.models.source import AdapterBase
from lean_trainer.recipes.flags import DecoderFlags
from lean_trainer.recipes.helpers import with_lora
from lean_trainer.strategies import SingleDevice, Strategy
from lean_trainer.trainer.config import TrainConfig

logger = logging.getLogger("lean_trainer")
FP32, GIB = 4, 2**30  # bytes
GPU_MEMORY = 80 * GIB  # assumed, for the sampler's default budget
SAMPLER_ROWS = 256  # LocalSampler's default


def dry_run(recipe: Any, config: Any, layout: Layout) -> None:
    """The recipe runs on the CPU in this one process, unless a launcher has started ranks already."""
    strategy = layout.build() if "RANK" in os.environ else SingleDevice(device="cpu")
    try:
        recipe.main(config, strategy)
    except UsageError:
        with suppress(UsageError):  # the plan needs only config.json, so give it even if the tokenizer is missing
            _show_plan(config, layout, strategy)
        raise
    _show_plan(config, layout, strategy)


def _show_plan(config: Any, layout: Layout, strategy: Strategy) -> None:
    """A model that can't be sized only gets a warning, since the recipe's own dry run is of use without a plan."""
    try:
        model = _empty_model(config, strategy)
    except UsageError as error:
        if strategy.is_main:
            logger.warning("No memory plan. %s", printable(str(error)))
        return
    base = AdapterBase.read(config.model, revision=getattr(config, "revision", None))
    with torch.device("meta"):
        if base:  # --model is an adapter, whose training goes on
            adapter = import_peft().PeftConfig.from_pretrained(config.model, revision=getattr(config, "revision", None))
            model = import_peft().get_peft_model(model, replace(adapter, inference_mode=False))
        elif isinstance(config, DecoderFlags):
            model = with_lora(config, model)
        else:
            model = add_lora(model, getattr(config, "lora_rank", 0))
    quantized = bool(getattr(config, "quantize", None) or (base and base.quantization))
    table = _table(Workload(config, layout, model, quantized=quantized))
    if strategy.is_main:
        print(table)


def _empty_model(config: Any, strategy: Strategy) -> Any:
    if not isinstance(config, TrainConfig) or not isinstance(name := getattr(config, "model", None), str | os.PathLike):
        raise UsageError("It reads the config of --model, and this run builds its own model.")
    trust, revision = getattr(config, "trust_remote_code", False), getattr(config, "revision", None)
    model_config = load_config(name, strategy=strategy, trust_remote_code=trust, revision=revision)
    try:
        model = empty_model(model_config, trust_remote_code=trust)
    except ValueError as error:
        raise UsageError(f"Can't build a language model from the config: {str(error).splitlines()[0]}") from None
    if not hasattr(model.config.get_text_config(decoder=True), "hidden_size"):
        raise UsageError(f"{type(model_config).__name__} has no hidden_size.")
    return model.to(model_config.dtype or torch.float32)


def _table(work: Workload) -> str:
    memory, lengths = estimate(work), f"{work.tokens:,} tokens, in rows of {work.row_length:,}"
    if work.is_grpo:
        lengths += f" (prompts of {PROMPT_LENGTH} are assumed)"
    elif getattr(work.config, "max_length", 0) is None:
        lengths += " (assumed: for longer rows, add --max-length)"
    rows = [
        ("weights", memory.weights, ""),
        ("gradients", memory.gradients, ""),
        ("optimizer", memory.optimizer, ""),
        ("activations", memory.activations, lengths),
    ]
    if work.is_grpo or work.is_dpo:
        rows.append(("reference", memory.reference, ""))
    if work.has_sampler:
        rows.append(("sampler", memory.sampler, "a whole copy of the model"))
        rows.append(("sampler cache", memory.sampler_cache, "never held together with the activations"))
    rows.append(("peak", memory.peak, ""))
    if memory.offloaded:
        rows.append(("host memory", memory.offloaded, "offloaded by each rank"))

    strategy = f"ZeRO stage {work.zero_stage}" if work.zero else work.strategy
    unit, unit_bytes = ("GiB", GIB) if memory.peak >= GIB else ("MiB", 2**20)
    lines = [
        f"\nMemory for one {'GPU' if work.on_gpu else 'CPU process'}: {work.model.parameters:,} parameters, "
        f"{work.settings['precision']}, {strategy}, {work.layout.ranks} rank(s)",
        *(f"  {part:<14}{size / unit_bytes:>9,.2f} {unit}  {note}".rstrip() for part, size, note in rows),
    ]
    if work.on_gpu:
        lines.append("An estimate of tensors only, never checked on a GPU. Leave room for CUDA and its allocator.")
    else:
        lines.append("An estimate of tensors only. To plan for GPUs, even with none here, add --device cuda.")
    return "\n".join(lines)


@dataclass
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float = 0  # or the temporaries that follow them, if those are larger
    reference: float = 0
    sampler: float = 0
    sampler_cache: float = 0
    offloaded: float = 0  # to the host, from a GPU

    @property
    def peak(self) -> float:
        """The sampler frees its cache before the training passes, so only the larger of the two counts."""
        kept = self.weights + self.gradients + self.optimizer + self.reference + self.sampler
        return kept + max(self.activations, self.sampler_cache)


def estimate(work: Workload) -> Memory:
    model = work.model
    if work.strategy == "fsdp2":
        memory = _fsdp2(model, work)
    elif work.zero and work.zero_stage:
        memory = _zero(model, work, work.zero.zero_section(model.shapes))
    else:
        memory = _unsharded(model, work)
    memory.activations = max(memory.activations, _activations(model, work) * work.copies_on_device)
    if not work.has_reference:
        memory.reference = 0
    if work.has_sampler:
        copies = 1 if work.on_gpu else 2  # a CPU also keeps the weights in oneDNN's layout
        memory.sampler = copies * work.compute_bytes * (model.parameters - model.in_4_bits)  # it shares those
        memory.sampler_cache = _sampler_cache(model, work)
    return memory


def _unsharded(model: ModelSize, work: Workload) -> Memory:
    """One device, DP, DDP, TP and ZeRO stage 0: fp32 weights, with a half-precision copy for mixed precision."""
    trained = model.local_trained
    half = work.compute_bytes if work.compute_bytes < FP32 else 0
    gradient_copies = 2 if work.strategy == "ddp" else 1  # DDP's buckets are a second copy
    # Once the activations are freed, the half weights' gradients take their place, or ZeRO's all-reduce buffer.
    after_backward = max(half * trained, FP32 * min(trained, 500_000_000) if work.strategy == "deepspeed" else 0)
    return Memory(
        weights=(model.local_bytes + half * model.local_in_fp32) * work.copies_on_device,
        gradients=FP32 * trained * gradient_copies,
        optimizer=FP32 * work.moments * trained,
        activations=after_backward,
        reference=model.local_bytes,
    )


def _fsdp2(model: ModelSize, work: Workload) -> Memory:
    parameters, trained = model.local_parameters, model.local_trained
    gathered = model.outside_blocks + 2 * model.largest_block  # the block in use, and the next one
    reducing = (work.compute_bytes + FP32) * trained / parameters  # for each weight: its whole gradient, and a copy
    return Memory(
        weights=model.local_bytes / work.shards + work.compute_bytes * gathered,
        gradients=FP32 * trained / work.shards + reducing * model.largest_block,
        optimizer=FP32 * work.moments * trained / work.shards,
        activations=reducing * model.outside_blocks,  # reduced last, once the activations are freed
        reference=model.local_bytes / work.shards,
    )


def _zero(model: ModelSize, work: Workload, options: dict[str, Any]) -> Memory:
    """Stages 1 to 3: weights in the compute type, and a shard of fp32 master weights."""
    parameters, trained = model.local_parameters, model.local_trained
    shard = FP32 * trained / work.shards
    bucket = FP32 * options["reduce_bucket_size"]
    working = work.compute_bytes * parameters / (work.shards if work.zero_stage == 3 else 1)
    memory = Memory(weights=working + shard, gradients=shard, optimizer=work.moments * shard, reference=working)
    if work.zero_stage == 1:
        memory.gradients += FP32 * trained + bucket
    else:
        memory.gradients += bucket
        # Reducing a bucket copies it twice. By then the backward pass has freed that share of the activations.
        share = min(1, bucket / (FP32 * trained))
        memory.activations = 2 * share * FP32 * trained + (1 - share) * _activations(model, work)
    if work.zero_stage == 3:
        # DeepSpeed keeps a weight gathered if the backward pass will soon need it. These are its defaults.
        kept = min(options.get("max_live_parameters", 1e9), options.get("max_reuse_distance", 1e9))
        in_use = model.largest_block + options.get("prefetch_bucket_size", 5e7)
        memory.weights += work.compute_bytes * min(parameters, kept + in_use)
    if work.on_gpu and "offload_optimizer" in options:
        memory.offloaded += 3 * shard + memory.optimizer  # the master weights, their gradients, and a staging copy
        memory.weights -= shard
        memory.gradients -= shard
        memory.optimizer = 0
    elif "offload_optimizer" in options:
        memory.gradients += shard
    if work.on_gpu and "offload_param" in options:
        memory.offloaded += working * (2 if work.has_reference else 1)
        memory.weights -= working
        memory.reference = 0
    return memory


def _activations(model: ModelSize, work: Workload) -> float:
    """What the forward pass of one micro-batch keeps for the backward pass, as a Llama's does without compiling."""
    has_half_weights = work.strategy == "fsdp2" or work.zero_stage > 0  # the others use autocast
    residual_bytes = work.compute_bytes if has_half_weights else FP32
    # An RMSNorm keeps its input in fp32, its normalised input and its output. The CPU's bf16 kernel keeps less.
    cpu_half = work.compute_bytes < FP32 and not work.on_gpu
    norm_bytes = residual_bytes + work.compute_bytes if cpu_half else FP32 + 2 * residual_bytes
    per_token: float = 2 * model.blocks * model.width * norm_bytes
    # A gated MLP keeps four tensors for its three matrices, and attention about as many for each of its own.
    per_token += 4 / 3 * model.inner_width * work.compute_bytes / work.tp
    if model.is_encoder_decoder or (cpu_half and work.row_length**2 <= MAX_SCORES):  # the attention weights are kept
        per_token += model.attention_heads * work.row_length * work.compute_bytes / work.tp
    if work.config.activation_checkpointing:  # each block's input, and everything for the one being recomputed
        per_token = model.blocks * model.width * residual_bytes + per_token / model.blocks
    return work.tokens * per_token + _head(model, work)


def _head(model: ModelSize, work: Workload) -> float:
    logits = work.tokens * model.vocabulary
    if model.is_encoder_decoder:  # the model's own loss keeps all its logits, their log-softmax and its gradient
        return logits * (work.compute_bytes + 2 * FP32)
    chunk, strip = min(logits, work.kernels.chunk_logits), min(logits, work.kernels.strip_logits)
    trains_head = model.local_trained == model.local_parameters
    gradient_bytes = FP32 + work.compute_bytes if logits > chunk else FP32  # the sum so far, and one chunk's part
    weight_gradient = gradient_bytes * model.vocabulary * model.width if trains_head else 0
    return chunk * work.compute_bytes + 2 * strip * FP32 + weight_gradient


def _sampler_cache(model: ModelSize, work: Workload) -> float:
    config, prompts = work.config, math.ceil(work.settings["batch_size"] / work.data_parallel_size)
    rows = min(prompts * config.group_size, SAMPLER_ROWS)
    tokens = rows * max(work.row_length - PROMPT_LENGTH, config.max_new_tokens) + min(prompts, rows) * PROMPT_LENGTH
    needed = tokens * model.keys_and_values * (work.compute_bytes if work.on_gpu else FP32)
    default_budget = GPU_MEMORY / 4 if work.on_gpu else CpuKernels.cache_budget
    return min(needed, (config.sampler_cache_gib or 0) * GIB or default_budget)
