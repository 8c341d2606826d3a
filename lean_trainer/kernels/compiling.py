"""`torch.compile` with a check against eager results, and a model's blocks, compiled or recomputed."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lean_trainer.runtime.private import compiler_settings
from lean_trainer.runtime.seeding import seeded_torch

logger = logging.getLogger("lean_trainer")
# The relative error allowed. It is loose because fusing changes half-precision rounding. A wrong kernel is off by more.
TOLERANCE = 0.1
EXCERPT_SIZE = 2**20

Function = Callable[..., Any]


class Compiler:
    """Compiles functions with dynamic shapes.

    If `checked`, each is compared with its eager version, `plain`, on first use. If any differs, all run eagerly.
    """

    def __init__(self, *, checked: bool) -> None:
        self.checked, self.failed = checked, False

    def __call__(
        self, function: Function, *, plain: Function, title: str, around: Callable[[Function], Function] = lambda f: f
    ) -> Function:
        """`around` wraps the function outside the compiler and after the check, as activation checkpointing must."""
        compiled = torch.compile(function, dynamic=True)
        passed: set[tuple[Any, ...]] = set()

        def fast(*args: Any, **kwargs: Any) -> Any:
            with compiler_settings():
                return compiled(*args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            if self.checked and not self.failed and (variant := _variant(args)) not in passed:
                passed.add(variant)
                if problem := _difference(fast, plain, args, kwargs):
                    self.failed = True
                    logger.warning("Compiling %s failed its check, so nothing is compiled: %s", title, problem)
            return around(plain if self.failed else fast)(*args, **kwargs)

        return run


def _variant(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A key for calls that may get a different graph: the grad mode, the block, and which options are set."""
    return torch.is_grad_enabled(), *(each if isinstance(each, nn.Module | bool | None) else ... for each in args)


def _difference(fast: Function, plain: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    try:
        expected, again = (_results(plain, args, kwargs, seed) for seed in (0, 1))
        actual = _results(fast, args, kwargs, 2)
    except Exception as error:  # such as a missing C compiler. A bug in the model is raised again by the eager call.
        return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    for right, other, got in zip(expected, again, actual, strict=True):
        noise = (other - right).norm()  # how much dropout alone changes the result
        if right.isfinite().all() and not (got - right).norm() <= TOLERANCE * right.norm() + 2 * noise:
            return f"its results are off by {(got - right).norm() / right.norm():.0%}"
    return None


def _results(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], seed: int) -> list[Tensor]:
    """The outputs, then all gradients as one vector. It works on copies, and no parameter's `.grad` is touched."""
    args = tuple(a.detach().clone().requires_grad_(a.requires_grad) if isinstance(a, Tensor) else a for a in args)
    tensors = [each for each in args if isinstance(each, Tensor)]
    with seeded_torch(seed, [tensor.device for tensor in tensors[:1]]):
        result = function(*args, **kwargs)
    outputs = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, Tensor)]
    found = [_excerpt(output) for output in outputs]
    weights = [p for each in args if isinstance(each, nn.Module) for p in each.parameters()]
    inputs = [tensor for tensor in tensors + weights if tensor.requires_grad]
    if inputs and outputs[0].requires_grad:
        upstream = torch.arange(outputs[0].numel(), device=outputs[0].device).sin().view_as(outputs[0])
        gradients = torch.autograd.grad(outputs[0], inputs, upstream.to(outputs[0].dtype), materialize_grads=True)
        found.append(torch.cat([_excerpt(gradient) for gradient in gradients]))
    return found


def _excerpt(tensor: Tensor) -> Tensor:
    """A sample of the tensor's rows, small enough that the check adds little to peak memory."""
    lines = tensor.detach().reshape(-1, *tensor.shape[-1:])
    return lines[:: 1 + tensor.numel() // EXCERPT_SIZE].to(torch.float32, copy=True).flatten()


def block_classes(blocks: Sequence[nn.Module], compiler: Compiler | None, *, recompute: bool) -> dict[nn.Module, type]:
    """For each block, a subclass with the new forward. Blocks of one class share it, and so compile only once."""
    if not (compiler or recompute):
        return {}
    around = _recomputed if recompute else lambda forward: forward
    subclasses = {}
    for cls in {type(block) for block in blocks}:
        plain = cls.forward
        forward = compiler(plain, plain=plain, title=cls.__name__, around=around) if compiler else around(plain)
        subclasses[cls] = type(cls.__name__, (cls,), {"forward": forward})
    return {block: subclasses[type(block)] for block in blocks}


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(lambda *inputs: forward(*inputs, **kwargs), *args, use_reentrant=False)

    return recomputed
