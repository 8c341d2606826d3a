"""The sampler that runs in the trainer's own process."""

import math
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer.checkpoint.export import merged_weights
from lean_trainer.errors import UsageError, require_in_range
from lean_trainer.kernels import kernels_for
from lean_trainer.kernels.kv_cache import CacheShape
from lean_trainer.kernels.portable import DecodingLinear
from lean_trainer.learner import Learner
from lean_trainer.models.frozen_copy import FrozenCopy
from lean_trainer.models.quantized import is_4bit
from lean_trainer.objectives.causal_lm.probe import enable_packing
from lean_trainer.sampling.drawing import check_prompts
from lean_trainer.sampling.engine import Engine, working_ways
from lean_trainer.sampling.engine.network import Network
from lean_trainer.sampling.engine.runner import Runner
from lean_trainer.sampling.engine.scheduler import group_by_prompt, plan_cache
from lean_trainer.sampling.linears import fuse_linears, gather_factors, load_factors, unmerged_layers
from lean_trainer.sampling.padded import PaddedDecoder, without_cudnn_attention
from lean_trainer.sampling.protocol import (
    GATHERING_SECONDS,
    Completion,
    Dialogue,
    Request,
    SamplingSettings,
    SingleTurn,
    converse,
    send_named_weights,
)

GIB = 2**30


class LocalSampler:
    """Decodes on its own whole copy of `model`, so it needs no collective.

    At most `max_rows` completions are written at a time, and fewer if their cache would be over `cache_gib`.
    Unless `compile` is set, blocks are compiled on CUDA. Stop strings need the `tokenizer`.
    """

    def __init__(
        self,
        model: Any,
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        max_rows: int = 256,
        cache_gib: float | None = None,
        compile: bool | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.dtype, self._tokenizer = dtype, tokenizer
        self.extra_settings = ("top_k", "top_p") + (() if tokenizer is None else ("stop_strings",))
        require_in_range("max_rows", max_rows, at_least=1)
        require_in_range("cache_gib", cache_gib, above=0)
        self._copy = FrozenCopy(model, torch.device(device), dtype)
        self._kernels = kernels_for(torch.device(device), dtype)
        bases = {name: layer.base_layer for name, layer in unmerged_layers(model, dtype).items()}
        self._shared = {name: layer for name, layer in bases.items() if is_4bit(layer)}
        self._copy.share(self._shared)
        if self._copy.nbytes > (room := self._kernels.memory_left()):
            raise UsageError(
                f"The built-in sampler needs a whole copy of the model, {self._copy.nbytes / GIB:.3g} GiB, and "
                f"{device} has room for {room / GIB:.3g}. Sharding doesn't shrink that copy. Use a smaller model or a "
                "larger device, or sample elsewhere: pass --sampler-url (vLLM), or give GRPOTrainer a `sampler`."
            )
        self._max_rows, self._cache_gib = max_rows, cache_gib
        self._compile = self._kernels.compiles_by_default if compile is None else compile
        self._decoder: Network | PaddedDecoder | None = None
        self._runner: Runner | None = None
        self._adapted: set[Any] = set()  # the layers that have an adapter beside them

    def load_weights(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """They are copied in place, so recorded steps use them too."""
        if self._shared:
            raise UsageError("This sampler shares the model's 4-bit weights, so call sync(learner) instead.")
        self._copy.load(named_tensors)
        for layer in self._adapted:  # these weights come with the adapter merged in
            layer.lora_up.zero_()
        self._refresh()

    def sync(self, learner: Learner) -> None:
        """Take the learner's weights, an adapter unmerged in 16 bits. All ranks call it. Group leaders keep them."""
        if self._overrides("load_weights", but_not="sync"):
            return send_named_weights(self, learner)
        strategy, dtype = learner.strategy, self._copy.dtype
        unmerged = unmerged_layers(learner.model, dtype)
        bare = set(unmerged.values())
        weights = merged_weights(learner.model, strategy.weight_specs, strategy.weight, dtype, bare=bare)
        factors = gather_factors(learner, unmerged)
        if not strategy.ranks.is_group_leader:
            for _ in chain(weights, factors):  # gathering each tensor is a collective
                pass
            return
        self._copy.load(weights)
        if unmerged and not self._adapted:
            self._runner = None  # its recorded steps lack the adapter
        for name, down, up in factors:
            self._adapted.add(layer := self._copy.model.get_submodule(name))
            load_factors(layer, down, up, dtype)
        self._refresh()

    def _overrides(self, method: str, *, but_not: str) -> bool:
        """Whether a subclass replaced one of the protocol's methods, and not the faster one that stands in for it."""
        owners = (vars(owner) for owner in (self, *type(self).__mro__))
        return but_not not in next(names for names in owners if method in names or but_not in names)

    def _refresh(self) -> None:
        if self._decoder is None:
            return self._set_up()
        for linear in self._linears:
            linear.refresh()

    def _set_up(self) -> None:
        model, kernels, self._own_thread = self._copy.model, self._kernels, threading.get_ident()
        support = enable_packing(model)
        compile = self._compile and support.obstacle is None
        self._linears = fuse_linears(model, DecodingLinear if compile else kernels.decoding_linear)
        with torch.inference_mode():
            if support.obstacle:
                self._decoder = PaddedDecoder(model, self._tokenizer)
            else:
                network = Network(model, support.rule)
                self._records, self._compiled = working_ways(network, kernels, compile=compile)
                self._decoder = network

    @torch.inference_mode()
    def sample(
        self, prompts: Sequence[Sequence[int]], settings: SamplingSettings, seeds: Sequence[int]
    ) -> list[list[Completion]]:
        lists = [np.asarray(prompt, dtype=np.int64).tolist() for prompt in prompts]
        if len(seeds) != len(lists):
            raise UsageError("sample() needs one seed for each prompt.")
        self._check(lists, settings)
        if not lists:
            return []
        if isinstance(self._decoder, PaddedDecoder):
            row_bytes = self._decoder.row_bytes(max(map(len, lists)) + settings.max_new_tokens)
            rows = min(self._max_rows, int(self._budget(row_bytes) // row_bytes))
            # torch's switch is for the whole process, so it must not be touched while another thread trains.
            with without_cudnn_attention() if self._is_alone else nullcontext():
                return self._decoder.run(lists, settings, seeds, rows)
        size, dialogue = settings.group_size, SingleTurn()
        requests = [
            Request(prompt, seed, settings.max_new_tokens, range(number * size, (number + 1) * size))
            for number, (prompt, seed) in enumerate(zip(lists, seeds, strict=True))
        ]
        self._run_engine(requests, settings, dialogue)
        return [[dialogue.completions[context] for context in request.contexts] for request in requests]

    @torch.inference_mode()
    def converse(self, requests: Sequence[Request], settings: SamplingSettings, dialogue: Dialogue, room: int) -> None:
        """Sample until the dialogue is over, with `room` tokens in the cache for each history after its prompt."""
        if isinstance(self._decoder, PaddedDecoder) or self._overrides("sample", but_not="converse"):
            return converse(self, requests, settings, dialogue)
        evicted = 0
        while requests or dialogue.unanswered:
            if requests:
                self._check([request.prompt for request in requests], settings)
                requests, evicted = self._run_engine(requests, settings, dialogue, room=room, expected=evicted)
            else:
                requests = list(filter(None, dialogue.answers(wait=True, gather=GATHERING_SECONDS).values()))

    def _run_engine(
        self,
        requests: Sequence[Request],
        settings: SamplingSettings,
        dialogue: Dialogue,
        *,
        room: int = 0,
        expected: int = 0,
    ) -> tuple[list[Request], int]:
        """Run on a cache that is sized for the requests, and for `expected` more.

        Returns the requests that need another cache, and how many sequences were still waiting for their next turn.
        """
        kernels, network = self._kernels, self._decoder
        assert isinstance(network, Network)
        groups = group_by_prompt(requests)
        sizes = [sum(len(request.contexts) for request in group) for group in groups]
        new_tokens = kernels.capacity(max(room, *(request.max_new_tokens for request in requests)))
        prompt_tokens = max(len(request.prompt) for request in requests)
        numbers = sum(layer.key_heads * (layer.key_dim + layer.value_dim) for layer in network.layers)
        token_bytes = numbers * kernels.cache_dtype().itemsize
        tokens = self._budget(token_bytes * (prompt_tokens + new_tokens)) / token_bytes
        most = CacheShape(self._max_rows, new_tokens, len(groups) + expected, prompt_tokens)
        shape = plan_cache(most, math.ceil(sum(sizes) / len(sizes)), tokens)
        settings = replace(settings, group_size=max(sizes))
        # Neither capturing a graph nor compiling is safe while another thread trains.
        is_alone = self._is_alone
        runner, self._runner = self._runner, None  # after an error its slots are in any state, so it isn't kept
        if not (is_alone and runner and runner.serves(shape, settings)):
            del runner  # first, to free its memory
            record = kernels.recorder() if self._records and is_alone else None
            compiled, tokenizer = self._compiled and is_alone, self._tokenizer
            runner = Runner(network, kernels, shape, settings, tokenizer=tokenizer, record=record, compiled=compiled)
        engine = Engine(runner)
        deferred = engine.run(groups, dialogue)
        if runner.shape.tokens * token_bytes <= kernels.kept_cache_bytes:  # or else its memory goes back to training
            self._runner = runner
        return deferred, len(engine.scheduler.paused)

    @property
    def _is_alone(self) -> bool:
        """False on the thread that samples ahead, while the main one trains."""
        return threading.get_ident() == self._own_thread

    def _budget(self, row_bytes: float) -> float:
        """In bytes. The default gives way to a row that needs more, and the user's own doesn't."""
        if self._cache_gib is None:
            return max(self._kernels.cache_budget, row_bytes)
        if row_bytes > self._cache_gib * GIB:
            raise UsageError(
                f"One completion needs a cache of {row_bytes / GIB:.3g} GiB, and the budget is {self._cache_gib:.3g}. "
                "Raise --sampler-cache-gib (LocalSampler's cache_gib), or lower max_new_tokens or max_episode_tokens."
            )
        return self._cache_gib * GIB

    def _check(self, prompts: list[list[int]], settings: SamplingSettings) -> None:
        if self._decoder is None:
            raise UsageError("The sampler has no weights yet. Call load_weights(learner.named_weights()) first.")
        if settings.stop_strings and self._tokenizer is None:
            raise UsageError("Stop strings need a tokenizer: LocalSampler(model, tokenizer=tokenizer).")
        if min(settings.group_size, settings.max_new_tokens) < 1 or not 0 <= settings.temperature < math.inf:
            raise UsageError(f"Sampling needs sizes of 1 or more, and a temperature of 0 or more, not {settings}.")
        check_prompts(prompts, self._copy.model.get_input_embeddings().weight.shape[0])
