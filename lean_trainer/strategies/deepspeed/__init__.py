"""DeepSpeed's ZeRO stages 0 to 3, with CPU offload and AutoTP.

The engine shards, gathers and reduces. In the middle of its step the user's optimizer runs, on one view of the fp32
partition per parameter: so each parameter keeps its own state, and one that no rank used stays as it is.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor, nn

from lean_trainer.errors import UsageError
from lean_trainer.models.structure import find_blocks, takes_half_weights
from lean_trainer.strategies.base import StepResult, Strategy
from lean_trainer.strategies.deepspeed import engine as engines
from lean_trainer.strategies.deepspeed import private
from lean_trainer.strategies.deepspeed.config import Source, ZeroConfig
from lean_trainer.strategies.optimizers import LossScale, OptimizerFactory, build_optimizer, require_elementwise
from lean_trainer.strategies.shards import from_main, global_norm, used_anywhere

SCALAR_STATE = ("step", "eta", "mu", "mu_product")  # what torch's optimizers keep per parameter, not per element


class DeepSpeedZeRO(Strategy):
    """DeepSpeed's ZeRO. `config` is a file's path or a dict. `stage` and `tp` default to its values, or to 2 and 1.

    A config that names no stage is stage 0, as in DeepSpeed. Its optimizer (AdamW, Adam or SGD) and its scheduler
    (WarmupLR, WarmupDecayLR or WarmupCosineLR) become the trainer's settings, and `total_num_steps` is `max_steps`.
    Stage 3 holds up to a billion gathered weights, unless you lower `stage3_max_live_parameters`. It can't go with
    `tp`. DeepSpeed's own state is global, so all its engines in a process share one device and one `tp`.
    """

    mid_step = False  # a training pass has begun since the last step

    def __init__(
        self,
        *,
        stage: int | None = None,
        tp: int | None = None,
        config: Source = None,
        device: str | torch.device | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(device=device, timeout=timeout)
        deepspeed = engines.import_deepspeed(self.device)
        self.config = ZeroConfig(config, stage=stage, tp=tp)
        self.tp = self.config.tp
        if self.tp > 1 and self.config.stage == 3:
            raise UsageError("tp combines with ZeRO stages 0 to 2, not with 3. Use stage 2, or drop tp.")
        # Stage 3 and AutoTP put collectives in a block. Stages 1 to 3 keep half weights of their own.
        self.allows_compile = self.config.stage < 3 and self.tp == 1
        self.keeps_weights = self.config.stage == 0
        self.join(self.tp, option="tp")
        deepspeed.init_distributed(verbose=False)
        private.lend_groups(self.ranks.data_parallel_group, self.ranks.model_parallel_group)

    def fill(self, settings: dict[str, Any]) -> dict[str, Any]:
        return self.config.fill(settings, self.data_parallel_size)

    def prepare(
        self, objective: nn.Module, *, optimizer: OptimizerFactory | None, dtype: torch.dtype, max_grad_norm: float
    ) -> None:
        deepspeed = engines.import_deepspeed(self.device)
        if dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            where = " in its config" if "precision" in self.config.stated else ""
            raise UsageError(f"DeepSpeed doesn't support fp16 on this {self.device.type.upper()}. Use bf16{where}.")
        if self.is_main:
            self.config.warn_once(fp16=dtype == torch.float16)
        self.describe(objective, dtype, max_grad_norm)
        if self.tp > 1:
            engines.require_autotp(self.model, self.tp)
        self.parameters = dict(self.model.named_parameters())
        trained = self.trainable() if optimizer else {}
        self.stage = self.config.stage if trained or self.config.stage == 3 else 0  # 1 and 2 shard only training state
        originals = {name: parameter.data for name, parameter in self.parameters.items()}
        self._start_engine(deepspeed, objective, list(trained.values()))
        self._find_shards(trained)
        for name in self.parameters:  # the engine made its masters from rounded weights
            original = originals.pop(name)
            self._set_weight(name, from_main(original, self.device, original.dtype))

        self.used = used = set[str]()
        for name, parameter in trained.items():
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: used.add(name))
        self.optimizer = build_optimizer(optimizer, self.trained, self.update) if optimizer else None
        if self.optimizer is not None:
            self.config.require_agreement(self.optimizer)
            if self.stage or self.tp > 1:
                require_elementwise(self.optimizer, "DeepSpeedZeRO")
        power = 16 if self.config.scale_power is None else self.config.scale_power
        self.loss_scale = LossScale(2.0**power) if dtype == torch.float16 else None

    def _start_engine(self, deepspeed: Any, objective: nn.Module, trained: list[nn.Parameter]) -> None:
        # Stage 0 can't accumulate the gradients of half weights in fp32, so it computes under autocast alone.
        weights = self.dtype if self.config.stage and takes_half_weights(self.model) else torch.float32
        zero = self.config.zero_section([p.shape for p in self.parameters.values()]) if self.stage else {}
        config = engines.engine_config(zero, stage=self.stage, tp=self.tp, weights=weights)
        # Under stage 3, autocast's cache would keep a whole copy of every weight.
        mixed, cache = self.dtype != torch.float32, self.stage < 3
        root = engines.Root(
            objective, partial(torch.autocast, self.device.type, self.dtype if mixed else None, mixed, cache)
        )
        for buffer in root.buffers():
            buffer.data = from_main(buffer, self.device)
        waiting = set(root.parameters())
        # Cast straight to the device, except under AutoTP: it cuts a whole model, which may fit only on the host.
        device = self.device if self.tp == 1 else None
        for unit in (*find_blocks(self.model), root):
            for parameter in waiting.intersection(unit.parameters()):
                is_cast = weights != torch.float32 and parameter.is_floating_point()
                dtype = weights if is_cast else self.held_type(parameter)
                parameter.data = parameter.data.to(device, dtype, memory_format=torch.contiguous_format, copy=True)
                waiting.remove(parameter)
            if self.stage == 3:
                deepspeed.zero.Init(module=unit, config_dict_or_path=config)
        self.relay = engines.Relay(trained) if trained else None
        with redirect_stdout(None):  # AutoTP prints its progress
            self.module = self.engine = deepspeed.initialize(model=root, optimizer=self.relay, config=config)[0]
        if self.tp > 1:
            private.skip_input_check(self.engine)
        self.same_path = None
        if self.stage > 1 and self.data_parallel_size > 1 and engines.may_branch(self.model):
            self.same_path = engines.SamePath(self.stage, self.timeout)
            private.announce_collectives(self.engine.optimizer, self.stage, self.same_path)

    def _find_shards(self, trained: dict[str, nn.Parameter]) -> None:
        """AutoTP cuts a weight along one dimension. ZeRO then flattens it, and gives each rank a span."""
        rank, names = self.data_parallel_rank, {parameter: name for name, parameter in self.parameters.items()}
        self.cuts = {
            name: dim
            for name, parameter in (self.parameters.items() if self.tp > 1 else ())
            for dim, size in enumerate(self.weight_specs[name].shape)
            if parameter.shape[dim] != size
        }
        for name, dim in self.cuts.items():
            if self.weight_specs[name].shape[dim] % self.tp:
                raise UsageError(f"tp={self.tp} doesn't divide dimension {dim} of {name}. Change tp, or use stage 3.")
        find = private.pieces_of_sub_groups if self.stage == 3 else private.pieces_of_flat_partition
        found = find(self.engine.optimizer, rank) if self.stage and trained else ()
        self.pieces = {names[parameter]: piece for parameter, piece in found}
        self.spans = {name: piece.span for name, piece in self.pieces.items()}
        if self.stage == 3:
            self.spans = {name: private.partition_of(p, rank)[0] for name, p in self.parameters.items()}
        self.trained = {
            name: nn.Parameter(self._shaped(name, self.pieces[name].master)) if self.stage else parameter
            for name, parameter in trained.items()
        }
        self.unrounded: dict[str, Tensor] = {}  # on the host: frozen weights that the compute type can't hold

    def _shaped(self, name: str, span: Tensor) -> Tensor:
        """A span keeps its weight's number of dimensions, by which optimizer factories tell matrices from biases."""
        return span.view(*[1] * (self.weight_specs[name].ndim - 1), len(span))

    # Computing

    def _linear(self) -> AbstractContextManager[None]:
        return private.stage3_linear() if self.stage == 3 else nullcontext()

    def forward(self, inputs: Sequence[Any], request: Any, *, last: bool) -> list[Any]:
        self.mid_step |= torch.is_grad_enabled()
        with self._linear():
            outputs = [self.engine(send_to_device(each, self.device, non_blocking=True), request) for each in inputs]
        if self.same_path:
            self.same_path()
        return outputs

    def backward(self, loss: Tensor) -> None:
        scale = self.data_parallel_size * (self.loss_scale.value if self.loss_scale else 1)
        with self._linear():  # activation checkpointing runs forward passes in here
            self.engine.backward(loss * scale, scale_wrt_gas=False)

    def step(self, rescale: float = 1.0) -> StepResult:
        assert self.relay is not None
        self.mid_step = False
        if self.stage == 1:
            private.fill_missing_gradients(self.engine.optimizer, [self.parameters[name] for name in self.trained])
        results, update = [], super().step
        self.overflow, self.relay.pending = False, [lambda: results.append(update(rescale))]
        self.engine.step()
        self.overflow = not results  # the engine met a gradient that isn't finite, and dropped them all
        self.relay.step()
        self.used.clear()
        return results[0]

    def discard_gradients(self) -> None:
        super().discard_gradients()
        if not self.mid_step:  # `step` calls this from inside the engine, which then clears its own gradients
            return
        self.mid_step = False
        self.used.clear()
        self.engine.zero_grad()
        if self.stage == 3:
            private.forget_sub_group_gradients(self.engine.optimizer)
        elif self.stage:
            private.forget_flat_gradients(self.engine.optimizer)

    def gradient_norm(self) -> float:
        if self.overflow:
            return math.nan
        used = set(used_anywhere(self.trained, self.used, self.device))
        for name, share in self.trained.items():
            if name not in used:
                share.grad = None
            elif self.stage:
                share.grad = self._shaped(name, self.pieces[name].gradient())
        gradients = {name: share.grad for name, share in self.trained.items() if share.grad is not None}
        replicas = 1 if self.stage else self.data_parallel_size
        copies = {name: replicas * (1 if name in self.cuts else self.tp) for name in gradients}
        return global_norm(gradients, copies, self.device)

    # State

    def consolidate(self, name: str, share: Tensor) -> Tensor:
        if name in self.spans:
            shape = self.parameters[name].shape if name in self.cuts else self.weight_specs[name].shape
            whole = torch.zeros(shape, dtype=share.dtype, device=self.device)
            whole.view(-1)[self.spans[name]] = share.flatten()
            dist.all_reduce(whole, group=self.ranks.data_parallel_group)
            share = whole
        if name in self.cuts:
            parts = [torch.empty_like(share, device=self.device) for _ in range(self.tp)]
            dist.all_gather(parts, share.to(self.device).contiguous(), group=self.ranks.model_parallel_group)
            share = torch.cat(parts, self.cuts[name])
        return share

    def _cut(self, name: str, whole: Tensor) -> Tensor:
        return whole.chunk(self.tp, self.cuts[name])[self.ranks.rank % self.tp] if name in self.cuts else whole

    def share_of(self, name: str, whole: Tensor) -> Tensor:
        whole = self._cut(name, whole)
        return self._shaped(name, whole.flatten()[self.spans[name]]) if name in self.spans else whole

    def _working(self, name: str) -> Tensor:
        """What this rank keeps of the weight that the model computes with."""
        if self.stage < 3:
            return self.parameters[name].detach()
        return self._shaped(name, private.partition_of(self.parameters[name], self.data_parallel_rank)[1])

    def local_weight(self, name: str) -> Tensor:
        if name in self.trained:
            return self.trained[name].detach()
        if name in self.unrounded:
            return self.unrounded[name]
        return self._working(name) if name in self.parameters else super().local_weight(name)

    def weight(self, name: str) -> Tensor:
        return super().weight(name).to(self.weight_specs[name].dtype)

    def _set_weight(self, name: str, whole: Tensor) -> None:
        share, working = self.share_of(name, whole), self._working(name)
        working.copy_(share if self.stage == 3 else self._cut(name, whole))
        self.unrounded.pop(name, None)
        if name in self.trained:
            self.trained[name].detach().copy_(share)
            return
        share = share.to(self.weight_specs[name].dtype)
        if not torch.equal(working.to(share), share):
            self.unrounded[name] = share.to("cpu", copy=True)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        if self.stage == 3:
            self.engine.optimizer.empty_partition_cache()  # weights that stay gathered would keep their old values
        for name in self.parameters:
            self._set_weight(name, tensors[f"model/{name}"])
        super().load(tensors)
        for name in (name for name in self.pieces if not self.weight_specs[name].ndim):
            # The moments of a scalar parameter look like a step count, so they came back whole.
            state = self.optimizer.state.get(self.trained[name], {}) if self.optimizer else {}
            for key in (key for key in state if key not in SCALAR_STATE and isinstance(state[key], Tensor)):
                state[key] = self.share_of(name, state[key])
