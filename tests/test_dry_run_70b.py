"""A 70B Llama as one of 64 ranks, on a fake process group and with fake tensors, which have shapes and no values.

`pytest -s` prints the memory that the rank would hold.
"""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import decoder
from live_bytes import LiveBytes
from ranks import run_ranks
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools import fake_collectives  # noqa: F401 - lets collectives take fake tensors
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from lean_trainer import FSDP2CP, TP, Learner
from lean_trainer.kernels import CpuKernels, CudaKernels
from lean_trainer.objectives import causal_lm
from lean_trainer.objectives.causal_lm.packing import ATTENTION_NAME
from lean_trainer.objectives.causal_lm.probe import enable_packing

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256, "max_position_embeddings": 8192}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
RANKS, RANK, TOKENS, GIB = 64, 11, 4096, 2**30
# The strategy, and the number of pieces that a block's weights are cut into.
LAYOUTS = {
    "fsdp2": (FSDP2CP, 64),
    "cp8": (partial(FSDP2CP, cp=8), 64),
    "replicas2": (partial(FSDP2CP, replicas=2), 32),
    "tp8": (partial(TP, tp=8), 8),
}
# What Python reads from fake tensors: the loss and the gradient norm, and the kernels' checks of themselves.
ANSWERS = {torch.ops.aten._local_scalar_dense.default: 1.0, torch.ops.aten.allclose.default: True}


class RealBookkeeping(TorchDispatchMode):
    """Keeps token ids, offsets and counts real, since Python reads them."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return ANSWERS[function] if function in ANSWERS else function(*args, **kwargs)
        if not tensors and (kwargs.get("dtype") or torch.float32).is_floating_point:
            return function(*args, **kwargs)
        with unset_fake_temporarily():
            return function(*args, **kwargs)


def dry_run(layout, depth):
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=RANKS)
    strategy = LAYOUTS[layout][0](device="cpu")
    gather_objects = dist.all_gather_object

    def gather_real_objects(*args, **kwargs):
        with _disable_current_modes():
            gather_objects(*args, **kwargs)

    dist.all_gather_object = gather_real_objects  # the fake group gives this rank's object for every rank
    support = enable_packing(decoder("llama"))  # the probe compares values, so a small Llama stands in for it

    def switch_attention(model):
        model.set_attn_implementation(ATTENTION_NAME)
        return support

    causal_lm.enable_packing = switch_attention
    CpuKernels.chunk_logits, CpuKernels.strip_logits = CudaKernels.chunk_logits, CudaKernels.strip_logits
    with FakeTensorMode(allow_non_fake_inputs=True), RealBookkeeping():
        config = transformers.LlamaConfig(num_hidden_layers=depth, **LLAMA_70B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        sizes = model.num_parameters(), sum(parameter.numel() for parameter in model.model.layers[0].parameters())
        with LiveBytes(large=2**27) as count:
            with count.phase("prepare"):
                options = {"precision": "bf16", "activation_checkpointing": True, "max_grad_norm": 1.0}
                learner = Learner(model, strategy=strategy, optimizer=partial(torch.optim.AdamW, fused=True), **options)
            with count.phase("step"):
                for parameter in strategy.trained.values():  # as in every step after the first
                    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                    learner.optimizer.state[parameter] = moments | {"step": torch.ones(())}
                result = learner.forward_backward([{"input_ids": list(range(TOKENS))}])
                updated = []
                learner.optimizer.register_step_pre_hook(
                    lambda *_: updated.extend(p.grad.numel() for p in strategy.trained.values())
                )
                assert learner.step().applied
    assert result["weight"] == (TOKENS - 1) * strategy.data_parallel_size
    return *sizes, sum(updated), count.peaks


# All 80 layers take over a minute. With 24, blocks that stayed gathered would already be past the bound.
@pytest.mark.slow
@pytest.mark.parametrize(("layout", "depth"), [("fsdp2", 24), ("cp8", 2), ("replicas2", 2), ("tp8", 2)])
def test_a_70b_llama_takes_a_step_as_one_of_64_ranks(layout, depth):
    ((total, block, updated, peaks),) = run_ranks(1, dry_run, layout, depth, deadline=600)
    print(layout, {phase: f"{peak / GIB:.1f} GiB" for phase, peak in peaks.items()})
    pieces, outside = LAYOUTS[layout][1], total - depth * block
    assert 80 * block + outside == 70_553_706_496
    share = depth * block / pieces + (outside if layout == "tp8" else outside / pieces)
    assert updated == pytest.approx(share, rel=1e-3)
    # Beyond its share, a rank holds the embeddings, the head and two blocks, with their gradients in a step.
    gathered = outside + 2 * block
    assert 4 * share <= peaks["prepare"] < 4 * share + 4 * gathered
    state = (18 if layout == "tp8" else 16) * share  # under TP, with a bf16 copy of the weights
    activations = depth * TOKENS * LLAMA_70B["hidden_size"] * 4
    assert 16 * share <= peaks["step"] < state + 8 * gathered + activations
