"""`nn.DataParallel`: one process, with a replica of the model on each device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from lean_trainer.errors import UsageError
from lean_trainer.runtime.private import shallow_replica
from lean_trainer.runtime.ranks import pick_device, require_one_rank
from lean_trainer.strategies.base import Strategy


class DP(Strategy):
    """Several devices in one process. `devices` defaults to every GPU, and may name a device twice."""

    def __init__(self, *, devices: Sequence[str | torch.device] | None = None) -> None:
        require_one_rank("DP")
        if devices is None:
            devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if not devices:
            raise UsageError("DP found no GPU. Name its devices, as in DP(devices=['cpu', 'cpu']) or --replicas 2.")
        super().__init__(device=devices[0])
        self.devices = [pick_device(device) for device in devices]

    def wrap(self, objective: nn.Module) -> nn.Module:
        return _MicroBatchParallel(super().wrap(objective), self)

    def forward(self, inputs: Sequence[Any], request: Any, *, last: bool) -> list[Any]:
        with self.autocast():
            outputs = self.module(*[(each, request) for each in inputs])
        return outputs if len(self.devices) > 1 else [outputs]  # with one device, DataParallel gathers nothing


class _MicroBatchParallel(nn.DataParallel):
    """Gives each replica a whole micro-batch, so no tensor is ever split and outputs may be ragged.

    torch's own four stages work on GPUs alone. These work on any device.
    """

    def __init__(self, module: nn.Module, strategy: DP) -> None:
        nn.Module.__init__(self)
        self.module, self.autocast = module, strategy.autocast
        self.device_ids: Any = strategy.devices
        self.src_device_obj = self.output_device = strategy.device  # type: ignore[assignment]

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        pairs = zip(inputs, device_ids, strict=False)
        return [(send_to_device(batch, device), request) for (batch, request), device in pairs], [{} for _ in inputs]

    def replicate(self, module: Any, device_ids: Any) -> list[Any]:
        return [module, *(_replica(module, device) for device in device_ids[1:])]

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        grad_enabled = torch.is_grad_enabled()

        def run(replica: nn.Module, arguments: tuple[Any, ...], device: torch.device) -> Any:
            # A new thread inherits neither the grad mode nor autocast.
            on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
            with on_device, torch.set_grad_enabled(grad_enabled), self.autocast():
                return replica(*arguments)

        # One thread per device: replicas that share a device share its generator, so they take turns.
        threads = {device: ThreadPoolExecutor(1) for device in self.device_ids}
        futures = [
            threads[device].submit(run, replica, arguments, device)
            for replica, arguments, device in zip(replicas, inputs, self.device_ids, strict=False)
        ]
        for thread in threads.values():
            thread.shutdown()
        return [future.result() for future in futures]

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return send_to_device(outputs, output_device)


def _replica(module: nn.Module, device: torch.device) -> nn.Module:
    """A copy on `device` whose gradients flow back to the original's parameters."""
    tensors: dict[Tensor, Tensor] = {t: t.to(device, copy=True) for t in (*module.parameters(), *module.buffers())}
    return shallow_replica(module, tensors)
