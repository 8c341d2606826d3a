"""Every use of DeepSpeed's private names. tests/test_deepspeed_private.py has a test for each."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Piece(NamedTuple):
    """The elements of one parameter that this rank updates."""

    span: slice  # within the flattened parameter
    master: Tensor  # a view of the engine's fp32 partition
    gradient: Callable[[], Tensor]  # the same elements' reduced gradient, during the engine's step


def need_no_compiler() -> None:
    """On a CPU, DeepSpeed would build its shared-memory collectives. gloo serves as well."""
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__ = {}  # reading it would run a compiler, to probe every op


def lend_groups(data_parallel_group: Any, model_parallel_group: Any) -> None:
    """Give DeepSpeed our process groups. Those that it would make have torch's default timeout."""
    from deepspeed.utils import groups

    groups._WORLD_GROUP = torch.distributed.group.WORLD
    if model_parallel_group is not None and groups._TENSOR_MODEL_PARALLEL_GROUP is None:
        groups._DATA_PARALLEL_GROUP = data_parallel_group
        groups._TENSOR_MODEL_PARALLEL_GROUP = groups._MODEL_PARALLEL_GROUP = model_parallel_group


def partition_of(parameter: Any, rank: int) -> tuple[slice, Tensor]:
    """Stage 3: where this rank's part of a parameter lies, and its working values, without the padding."""
    size = parameter.ds_tensor.numel()
    start, stop = (min(edge * size, parameter.ds_numel) for edge in (rank, rank + 1))
    return slice(start, stop), parameter.ds_tensor.detach()[: stop - start]


def pieces_of_flat_partition(zero: Any, rank: int) -> Iterator[tuple[nn.Parameter, Piece]]:
    """Stages 1 and 2: the parameters are views of one buffer, which is cut evenly over the ranks."""
    (master,), (parameters,) = zero.single_partition_of_fp32_groups, zero.bit16_groups
    for parameter in parameters:
        offset = parameter.storage_offset() - rank * len(master)
        start, stop = (min(max(edge, 0), parameter.numel()) for edge in (-offset, len(master) - offset))
        place = slice(offset + start, offset + stop) if stop > start else slice(0, 0)
        yield parameter, Piece(slice(start, stop), master.detach()[place], partial(_gradient, master, place))


def _gradient(master: Any, place: slice) -> Tensor:
    return master.grad[place]


def pieces_of_sub_groups(zero: Any, rank: int) -> Iterator[tuple[nn.Parameter, Piece]]:
    """Stage 3: each parameter is cut evenly, and a sub-group's parts lie one after another."""

    def gradient(group: int, index: int, place: slice) -> Tensor:
        # Only the sub-group that the engine is about to update has had its gradients flattened.
        if (flat := zero.fp32_partitioned_groups_flat[group].grad) is not None:
            return flat[place]
        return zero.averaged_gradients[group][index][: place.stop - place.start]

    for group, (master, parameters) in enumerate(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)):
        offset = 0
        for index, parameter in enumerate(parameters):
            span, values = partition_of(parameter, rank)
            place = slice(offset, offset + len(values))
            yield parameter, Piece(span, master.detach()[place], partial(gradient, group, index, place))
            offset += parameter.ds_tensor.numel()


def fill_missing_gradients(zero: Any, parameters: Iterable[Any]) -> None:
    """Stage 1 reduces only the gradients that a rank has, so all ranks must have the same ones."""
    for parameter in parameters:
        if zero.get_gradient_for_reduction(parameter) is None:
            if zero.use_grad_accum_attribute:
                parameter.grad_accum = torch.zeros_like(parameter, dtype=torch.float32)
            else:
                parameter.grad = torch.zeros_like(parameter)


def forget_flat_gradients(zero: Any) -> None:
    """Stages 1 and 2: drop the gradients and the state of a pass in progress, with no communication."""
    _leave_backward(zero)
    for bucket in zero.ipg_buckets.values():
        bucket.clear()
    zero.extra_large_param_to_reduce.clear()
    zero.params_already_reduced = [False] * len(zero.params_already_reduced)
    zero._clear_previous_reduced_grads()
    zero._release_ipg_buffers()
    zero._release_preflattened_grad_buffers()
    zero.averaged_gradients = dict.fromkeys(zero.averaged_gradients)
    zero.all_grad_tensors = dict.fromkeys(zero.all_grad_tensors)
    if zero.cpu_offload:
        zero.reset_cpu_buffers()
        zero._offload_accumulated_param_ids.clear()
        zero._offload_partition_only_param_ids.clear()
        zero._offload_unpublished_param_ids.clear()


def forget_sub_group_gradients(zero: Any) -> None:
    """The same for stage 3, which also releases the weights that it has gathered."""
    _leave_backward(zero)
    for bucket in zero.ipg_buckets.values():
        bucket.clear_params()
    zero.parameter_offload.release_backward_leftovers()
    if not (coordinator := zero._get_param_coordinator()).is_invalid_trace():
        coordinator._invalidate_trace()  # or it would prefetch in the order of the pass that was cut short
    zero.empty_partition_cache()
    for module in zero.module.modules():
        module.applied_pre_backward_ref_cnt = 0


def _leave_backward(zero: Any) -> None:
    from deepspeed import get_accelerator

    get_accelerator().synchronize()  # a reduction may still run on a side stream
    zero._backward_hook_state.backward_active_depth = 0
    zero.zero_grad()


def announce_collectives(zero: Any, stage: int, announce: Callable[..., None]) -> None:
    """Call `announce(*numbers)` before each gather and each reduction, with numbers that tell what it moves."""

    def before(owner: Any, method: str, describe: Callable[..., Iterable[int]]) -> None:
        original = getattr(owner, method)

        def announced(*args: Any, **kwargs: Any) -> Any:
            announce(*describe(*args, **kwargs))
            return original(*args, **kwargs)

        setattr(owner, method, announced)

    def waiting(identify: Callable[[Any], int]) -> Callable[..., list[int]]:
        return lambda *_, **__: [identify(entry) for bucket in zero.ipg_buckets.values() for entry in bucket.params]

    if stage == 2:
        before(zero, "reduce_ipg_grads", waiting(lambda entry: entry[2]))
        return
    gatherer = getattr(zero, "parameter_offload", zero)  # with no optimizer, there is only the gatherer
    before(gatherer.get_param_coordinator(), "fetch_sub_module", lambda module, forward: (-1 - forward, module.ds_id))
    if gatherer is not zero:
        reduce = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
        before(zero, reduce, waiting(lambda parameter: parameter.ds_id))


def skip_input_check(engine: Any) -> None:
    """AutoTP would pickle the first inputs to compare them among its ranks, and a request may hold a lambda."""
    engine.first_dataloader_check.remove()


@contextmanager
def stage3_linear() -> Iterator[None]:
    """torch's `linear` keeps each gathered weight alive until the backward pass. DeepSpeed's own doesn't.

    The engine would put it in place for the whole process, and for good.
    """
    from deepspeed.runtime.zero.linear import zero3_linear_wrap

    original, nn.functional.linear = nn.functional.linear, zero3_linear_wrap
    try:
        yield
    finally:
        nn.functional.linear = original
