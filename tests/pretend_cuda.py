"""A pretend GPU, on which the CUDA path runs with real values and a tensor left on the wrong device is an error.

Every tensor really lives on the CPU. Those whose storage is marked report `cuda:0`, and follow CUDA's rules: no
operator mixes them with the host's, NumPy can't read them, and nothing waits for them during a graph's capture.
Streams, NCCL, the compiler and the real kernels are not modelled. tests/test_gpu.py runs those.
"""

import threading
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.library import _scoped_library
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from lean_trainer.kernels import CudaKernels

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
aten, stock = torch.ops.aten, torch._C.TensorBase
READS_VALUES = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose}
SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
TAKES_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
TAKES_ANY_DEVICE = {aten._has_compatible_shallow_copy_type, aten.set_}
state = SimpleNamespace(capturing=None, sync_debug_mode=0, replays=0)


# Stand-ins for the operators that only CUDA has


def plain_flash(query, key, value, starts, key_starts, max_q, max_k, causal, scale, left, used=None):
    """FlashAttention 2's variable-length forward pass, as its C++ source defines it."""
    for numbers in (starts, key_starts, *([] if used is None else [used])):
        assert numbers.dtype == torch.int32 and numbers.is_contiguous()
    assert len(starts) == len(key_starts) and all(t.stride(-1) == 1 for t in (query, key, value))
    assert query.dtype == key.dtype == value.dtype
    outputs, log_sums = [], []
    for index, (first, last) in enumerate(pairwise(starts.tolist())):
        count = int(key_starts[index + 1] - key_starts[index] if used is None else used[index])
        assert last - first <= max_q and 0 < count <= max_k
        keys, values = (t.narrow(0, key_starts[index], count).float() for t in (key, value))
        keys, values = (t.repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query[first:last].float(), keys) * scale
        if causal:
            behind = torch.arange(count - (last - first), count)[:, None] - torch.arange(count)
            scores = scores.masked_fill((behind < 0) | (behind > (left if left >= 0 else count)), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(query.dtype), torch.cat(log_sums, 1)


@contextmanager
def cuda_only_operators():
    """Gives them CPU kernels. Yields the keys' type and number of heads in each forward call of flash attention."""
    calls = []

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, seqused_k=None, **window):
        calls.append((k.dtype, k.shape[1]))
        causal, left = causal or window.get("window_size_right") == 0, window.get("window_size_left", -1)
        with torch.autocast("cpu", enabled=False):
            output, log_sum = plain_flash(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, left, seqused_k)
        return output, log_sum, *torch.empty(3, 0)

    def backward(upstream, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, *_, scale, window_size_left, **__):
        with torch.inference_mode(False):  # turns autograd back on, which is off inside an operator
            inputs = [t.detach().requires_grad_() for t in (q, k, v)]
            output, _ = plain_flash(*inputs, cu_q, cu_k, max_q, max_k, True, scale, window_size_left)
            return torch.autograd.grad(output, inputs, upstream)

    def product_in_fp32(left, right, out_dtype):
        assert left.dtype == right.dtype and out_dtype == torch.float32
        return torch.bmm(left.float(), right.float())

    with _scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        library.impl("bmm.dtype", product_in_fp32, "CPU")
        yield calls


# CUDA's rules for operators


def on_gpu(tensor):
    """Inside an operator the mode is off, and all tensors are the CPU tensors that they really are."""
    return _get_current_dispatch_mode() is not None and is_marked(tensor)


def is_marked(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def mark(tensor):
    tensor.untyped_storage().on_gpu = not tensor.is_meta
    return tensor


def is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def tensors_in(*values):
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in flat if isinstance(each, Tensor)]


def wait_for_gpu(reason):
    if state.capturing or state.sync_debug_mode:
        raise RuntimeError(f"{reason} makes the host wait for the GPU, which is not allowed here")


def check_devices(operator, args, inputs):
    """For an operator with at least one input on the GPU. CUDA takes a host tensor with no dimensions as a number."""
    kind = operator.overloadpacket
    on_host = [tensor for tensor in inputs if tensor.ndim and tensor.numel() and not is_marked(tensor)]
    if kind is aten.copy_:
        is_non_blocking = len(args) > 2 and args[2]
        if on_host and not is_non_blocking:
            wait_for_gpu(operator)
        return
    if kind in TAKES_HOST_INDICES and is_marked(args[0]):
        indices = tensors_in(args[1])
        if any(index.dtype == torch.bool or not is_marked(index) for index in indices):
            wait_for_gpu(operator)
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
    if on_host and kind not in TAKES_ANY_DEVICE:
        shapes = [list(tensor.shape) for tensor in on_host]
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {shapes} on the CPU")
    if kind in READS_VALUES or kind in SIZED_BY_VALUES:
        wait_for_gpu(operator)


@cache
def is_composite(operator):
    has_parts = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    return has_parts and operator.overloadpacket not in READS_VALUES


class CudaRules(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_composite(operator):  # in inference mode it arrives whole, and would hide what it is made of
            with self:
                return operator.decompose(*args, **kwargs)
        inputs = tensors_in(*args, *kwargs.values())
        runs_on_gpu = any(map(is_marked, inputs))
        if runs_on_gpu:
            check_devices(operator, args, inputs)
        if is_cuda(kwargs.get("device")):
            runs_on_gpu, kwargs = True, kwargs | {"device": CPU}
        if runs_on_gpu and kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for the generator of {operator}")
        if state.capturing:
            state.capturing.keep_what_is_overwritten(operator, args)
        result = operator(*args, **kwargs)
        if runs_on_gpu and operator.overloadpacket is not aten.copy_:
            for tensor in tensors_in(result):
                mark(tensor)
        if state.capturing and not operator.is_view:
            state.capturing.calls.append((operator, args, kwargs, result))
        return result


class Graph:
    """Repeats the captured operators on the very same tensors, with none of the Python code around them."""

    def __init__(self):
        self.calls, self.overwritten = [], []

    def keep_what_is_overwritten(self, operator, args):
        for argument, value in zip(operator._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tensors_in(value)]

    @contextmanager
    def capture(self, *_, **__):
        state.capturing = self
        try:
            yield
        finally:
            state.capturing = None
        while self.overwritten:  # a real capture computes nothing
            stock.copy_(*self.overwritten.pop())

    def replay(self):
        state.replays += 1
        with _disable_current_modes():
            for operator, args, kwargs, result in self.calls:
                for captured, fresh in zip(tensors_in(result), tensors_in(operator(*args, **kwargs)), strict=True):
                    captured.copy_(fresh)


# The methods that move tensors, or read them without an operator


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        with _disable_current_modes():
            copy = tensor.detach().clone()
        return copy if is_marked(tensor) else mark(copy)

    @staticmethod
    def backward(ctx, gradient):
        return Transfer.apply(gradient)


def to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and (tensor.is_meta or device.type == "meta"):
        return stock.to(tensor, CPU if is_cuda(device) else device, dtype)
    if device is not None and is_cuda(device) != on_gpu(tensor):
        if state.capturing or not non_blocking:
            wait_for_gpu("A copy between devices")
        tensor = Transfer.apply(tensor)
    return stock.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=memory_format or torch.preserve_format)


def numpy(tensor, *, force=False):
    if on_gpu(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return stock.numpy(tensor, force=force)


def tolist(tensor):
    if on_gpu(tensor):
        wait_for_gpu("tolist")
    return stock.tolist(tensor)


def built_on_the_host(make):
    def make_and_move(data, *args, device=None, **kwargs):
        return to(make(data, *args, **kwargs), GPU) if is_cuda(device) else make(data, *args, device=device, **kwargs)

    return make_and_move


def install():
    """For the rest of this process. Libraries that look for CUDA as they load must be imported first."""
    patch_tensors()
    patch_autocast()
    patch_the_cuda_module()
    CudaKernels.compiles_by_default = False
    start_thread = threading.Thread._bootstrap_inner
    threading.Thread._bootstrap_inner = lambda thread: (CudaRules().__enter__(), start_thread(thread))
    CudaRules().__enter__()


def patch_tensors():
    Tensor.device = property(lambda tensor: GPU if on_gpu(tensor) else stock.device.__get__(tensor))
    Tensor.is_cuda = property(on_gpu)
    Tensor.to, Tensor.numpy, Tensor.tolist = to, numpy, tolist
    Tensor.cpu, Tensor.cuda = lambda tensor: to(tensor, CPU), lambda tensor: to(tensor, GPU)
    Tensor.new_tensor = lambda tensor, data, **kwargs: to(stock.new_tensor(tensor, data, **kwargs), tensor.device)
    _device_constructors()  # `with torch.device(...)` lists the functions it applies to once, and needs the real ones
    torch.tensor, torch.as_tensor = built_on_the_host(torch.tensor), built_on_the_host(torch.as_tensor)


def patch_autocast():
    """The CPU's autocast stands in for CUDA's."""

    def on_the_cpu(function):
        return lambda device_type="cuda": function(device_type.replace("cuda", "cpu"))

    set_up = torch.autocast.__init__
    torch.autocast.__init__ = lambda own, device_type, *args, **kwargs: set_up(
        own, device_type.replace("cuda", "cpu"), *args, **kwargs
    )
    torch.is_autocast_enabled = on_the_cpu(torch.is_autocast_enabled)
    torch.get_autocast_dtype = on_the_cpu(torch.get_autocast_dtype)


def patch_the_cuda_module():
    generator = torch.Generator()
    constants = {
        "_lazy_init": None,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_properties": SimpleNamespace(total_memory=80 * 2**30),
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "graph_pool_handle": None,
        "Stream": mock.Mock(),
        "current_stream": mock.Mock(),
        "stream": nullcontext(),
        "device": nullcontext(),
    }
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, Graph.capture
    torch.cuda.default_generators = (generator,)
    torch.cuda.get_rng_state = lambda device: generator.get_state()
    torch.cuda.set_rng_state = lambda new, device: generator.set_state(new)
    torch.cuda.get_sync_debug_mode = lambda: state.sync_debug_mode
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(state, "sync_debug_mode", mode)
