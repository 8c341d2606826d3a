"""What a run will ask of one rank, worked out from its flags and from a copy of its model with no weights."""

import math
from fnmatch import fnmatchcase
from typing import Any

import torch

from lean_trainer.cli.layout import Layout
from lean_trainer.errors import UsageError
from lean_trainer.kernels import CpuKernels, CudaKernels
from lean_trainer.learner.learner import DTYPES, default_precision
from lean_trainer.models.structure import backbone, find_blocks, held_types, max_positions, non_text_parameters
from lean_trainer.objectives.causal_lm.packing import grown_pack_tokens
from lean_trainer.rl import DPOConfig, GRPOConfig
from lean_trainer.strategies.deepspeed.config import ZeroConfig
from lean_trainer.strategies.shards import tensor_parallel_plan

ROW_LENGTH, PROMPT_LENGTH = 1024, 256  # assumed where no flag says
NF4 = 0.516  # bytes for a number: four bits, and a one-byte scale for every 64 numbers


class Workload:
    """`model` is on the meta device, with any adapter. Raises `UsageError` if the layout can't take it."""

    def __init__(self, config: Any, layout: Layout, model: Any, *, quantized: bool = False) -> None:
        self.config, self.layout, self.strategy = config, layout, layout.strategy or "single"
        self.on_gpu = layout.device == "cuda" or (layout.device is None and torch.cuda.is_available())
        self.kernels = CudaKernels if self.on_gpu else CpuKernels
        self.is_grpo, self.is_dpo = isinstance(config, GRPOConfig), isinstance(config, DPOConfig)
        self.has_sampler = self.is_grpo and not getattr(config, "sampler_url", None)
        uses_reference = self.is_dpo or (self.is_grpo and config.kl_coefficient > 0)
        self.has_reference = uses_reference and not getattr(config, "lora_rank", 0)  # a new adapter is switched off

        self.zero = _zero_config(layout) if self.strategy == "deepspeed" else None
        self.zero_stage = self.zero.stage if self.zero else 0
        self.tp = self.zero.tp if self.zero else layout.tp or (layout.ranks if self.strategy == "tp" else 1)
        self.cp, self.replicas = layout.cp or 1, layout.replicas or 1
        self.data_parallel_size = layout.ranks // (self.tp * self.cp)
        # The ranks that FSDP2 or ZeRO spreads the model's state over.
        self.shards = layout.ranks // self.replicas if self.strategy == "fsdp2" else self.data_parallel_size
        self.copies_on_device = self.replicas if self.strategy == "dp" and not self.on_gpu else 1  # they share the CPU

        self.settings = self._settings()
        self.moments = 0 if self.settings["optim"] == "sgd" else 2
        self.compute_bytes = DTYPES[self.settings["precision"]].itemsize
        self.model = ModelSize(model, compute=DTYPES[self.settings["precision"]], quantized=quantized, tp=self.tp)

        length = getattr(config, "max_length", None) or ROW_LENGTH
        if self.is_grpo:
            length = config.max_episode_tokens or PROMPT_LENGTH + config.max_new_tokens * (config.max_turns or 1)
        self.row_length = min(length, max_positions(model.config.get_text_config(decoder=True)) or length)
        self.tokens = math.ceil(self._micro_batch_tokens(model) / self.cp)

    def _settings(self) -> dict[str, Any]:
        """As `TrainConfig.filled` would give them, though it needs the real strategy."""
        defaults = {name: getattr(self.config, name) for name in ("batch_size", "micro_batch_size", "optim")}
        given = {name: value if self.config.is_set(name) else None for name, value in defaults.items()}
        given["precision"] = None if self.config.precision == "auto" else self.config.precision
        defaults["precision"] = "bf16" if self.on_gpu else "fp32"
        if self.on_gpu and torch.cuda.is_available():
            defaults["precision"] = default_precision(torch.device("cuda"))
        if self.zero:
            given = self.zero.fill(given, self.data_parallel_size)
        return {name: given[name] or default for name, default in defaults.items()}

    def _micro_batch_tokens(self, model: Any) -> int:
        """With every row at full length. A row, or a DPO pair, is never split, even if it is over the limits."""
        devices = self.replicas if self.strategy == "dp" else self.data_parallel_size
        smallest = 2 if self.is_dpo else 1
        rows = math.ceil(self.settings["batch_size"] / devices) * (self.config.group_size if self.is_grpo else smallest)
        rows = min(rows, self.settings["micro_batch_size"] or rows)
        budget = self.config.micro_batch_tokens or max(self.kernels.micro_batch_tokens * self.cp, 2 * self.row_length)
        if self.is_grpo and not self.config.micro_batch_tokens:  # a pack may grow, to hold a long shared prompt once
            budget = max(budget, min(4 * budget, grown_pack_tokens(model)))
        return max(smallest * self.row_length, min(budget, rows * self.row_length))


class ModelSize:
    """Counts of numbers, unless named as bytes. "Local" counts are what tensor parallelism leaves on one rank."""

    def __init__(self, model: Any, *, compute: torch.dtype, quantized: bool, tp: int) -> None:
        config, blocks = model.config.get_text_config(decoder=True), find_blocks(model)
        cut = _cut_parameters(model, tp) if tp > 1 else set()
        local = {p: p.numel() // tp if p in cut else p.numel() for p in model.parameters()}
        self.shapes = [p.shape for p in local]
        self.parameters, self.local_parameters = sum(p.numel() for p in local), sum(local.values())
        self.local_trained = sum(count for p, count in local.items() if p.requires_grad)

        layers = (layer for block in blocks for layer in block.modules() if isinstance(layer, torch.nn.Linear))
        frozen = {layer.weight for layer in layers if not layer.weight.requires_grad}
        in_4_bits = frozen - set(non_text_parameters(model)) if quantized else set()
        types = held_types(model, compute)
        sizes = {p: NF4 if p in in_4_bits else types[name].itemsize for name, p in model.named_parameters()}
        self.local_bytes = sum(local[p] * size for p, size in sizes.items())
        self.local_in_fp32 = sum(local[p] for p, size in sizes.items() if size == 4)
        self.in_4_bits = sum(p.numel() for p in in_4_bits)

        block_sizes = [sum(local[p] for p in block.parameters()) for block in blocks]
        self.largest_block = max(block_sizes, default=0)
        self.outside_blocks = self.local_parameters - sum(block_sizes)  # mostly the embeddings and the head
        self.blocks, self.width = max(len(blocks), 1), config.hidden_size
        self.vocabulary = len(model.get_input_embeddings().weight)
        self.is_encoder_decoder = model.config.is_encoder_decoder

        # For each token, summed over the blocks:
        heads = getattr(config, "num_attention_heads", 0)  # recurrent models have none
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
        self.attention_heads = heads * len(blocks)
        self.keys_and_values = 2 * len(blocks) * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
        self.inner_width = sum(_inner_width(block, config) for block in blocks)


def _inner_width(block: torch.nn.Module, config: Any) -> float:
    """Each of a block's matrices has the hidden size on one side. This is the sum of the other sides."""
    total = 0.0
    for name, weight in block.named_parameters():
        used = getattr(config, "num_experts_per_tok", None) if ".experts." in f".{name}" else None
        if weight.ndim == 3 and used:  # stacked experts, of which a token visits only a few
            total += weight[0].numel() * used / config.hidden_size
        elif weight.ndim == 2 and config.hidden_size in weight.shape and ".lora_" not in name:
            total += weight.numel() / config.hidden_size
    return total


def _cut_parameters(model: Any, tp: int) -> set[torch.Tensor]:
    patterns = [pattern for pattern, style in tensor_parallel_plan(model, tp).items() if "wise" in style]
    return {
        module.weight
        for name, module in backbone(model).named_modules()
        if isinstance(module, torch.nn.Linear) and any(fnmatchcase(name, pattern) for pattern in patterns)
    }


def _zero_config(layout: Layout) -> ZeroConfig:
    try:
        zero = ZeroConfig(layout.deepspeed_source(), stage=layout.zero_stage, tp=layout.tp)
    except ModuleNotFoundError as error:
        raise UsageError(f"Reading a DeepSpeed file needs the `deepspeed` extra ({error}).") from None
    if layout.ranks % zero.tp or (zero.tp > 1 and zero.stage == 3):
        raise UsageError(f"tp={zero.tp} must divide the {layout.ranks} rank(s), and goes with ZeRO stages 0 to 2.")
    return zero
