"""A sampler that is a client of a stock vLLM server. It imports no vLLM, and checks whatever the server answers."""

import asyncio
import shutil
import socket
import tempfile
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor

from lean_trainer.errors import TrainingError, UsageError, require_in_range
from lean_trainer.learner import Learner
from lean_trainer.models.structure import IGNORE, is_peft, without_peft
from lean_trainer.runtime.seeding import derive_seed
from lean_trainer.runtime.threads import EventLoop
from lean_trainer.sampling.protocol import Completion, SamplingSettings
from lean_trainer.sampling.vllm import answers
from lean_trainer.sampling.vllm.server import Refused, Server, logger, misfits, serve_command

T = TypeVar("T")
Probe = list[tuple[list[int], list[Completion]]]  # a few prompts, each with its samples
PROBE = SamplingSettings(group_size=2, max_new_tokens=6, temperature=0.7)
PROBE_PROMPTS, PROBE_PROMPT_TOKENS = 2, 48
# The mean gap in log-probability that rounding may cause: if both sides compute in fp32, and if not.
TOLERANCE_IN_FP32, TOLERANCE_IN_16_BITS = 1e-3, 0.15
# Whatever the model's own generation config says, sample from the whole distribution.
PLAIN = {"min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}
MOST_RESTARTS = 5  # in one batch, which may be what ends it


class Restarted(Exception):
    pass


@dataclass
class Weights:
    """What the server should have."""

    folder: Path
    is_adapter: bool
    version: tuple[int, int]  # which learner's, and after which change
    loaded_on: str | None = None  # the id of one of the server's processes, from before it loaded them
    probe: Probe = field(default_factory=list)  # what the server gave once it had loaded them
    own_logprobs: list[float] = field(default_factory=list)  # the learner's, for those samples


class VLLMSampler:
    """Samples from a vLLM server that you run.

    Weights reach the server through `folder`, which it must see under the same path. Unset: a temporary one.

    A request may take any time, and is sent again once the server has made no progress for `timeout` seconds. So is one
    that is refused as busy, or lost, or garbled, until the server has answered nothing for `retry_seconds`.
    """

    extra_settings = ("stop_strings", "top_k", "top_p")

    def __init__(
        self,
        url: str,
        *,
        folder: str | PathLike[str] | None = None,
        api_key: str | None = None,
        timeout: float = 900,
        retry_seconds: float = 300,
    ) -> None:
        require_in_range("timeout", timeout, above=0)
        require_in_range("retry_seconds", retry_seconds, at_least=0)
        self._server = Server(url, api_key=api_key, timeout=timeout, retry_seconds=retry_seconds)
        self._loop = EventLoop()
        self._folder = None if folder is None else Path(folder).resolve()
        # Others may use the folder too. A server has one run at a time, so what has this name is ours, or a dead run's.
        self._prefix = f"lean-weights-{derive_seed(socket.gethostname(), self._server.url):016x}-"
        self._served: dict[str, Any] = {}  # the server's model config
        self._weights: Weights | None = None
        self._prompts: list[list[int]] = []  # recent ones, to check the next weights on

    def prepare(
        self, learner: Learner, longest: int = 0, interruptible: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        """Refuse a server that doesn't fit the model, or rows of `longest` tokens. All ranks call it."""
        self._interruptible, self._command = interruptible, serve_command(self._server, learner.model, longest)
        self._vocabulary = without_peft(learner.model).config.get_text_config().vocab_size

        async def describe() -> tuple[dict[str, Any], list[str]]:
            try:
                config = await self._server.config()
                base = await self._server.request("/v1/models", read=answers.base_model)
            except Refused as error:
                if error.status != 404:
                    raise UsageError(str(error)) from None
                return {}, ["its control routes are off"]
            served = {name: config["model_config"].get(name) for name in ("max_model_len", "dtype")}
            return served | {"name": base}, misfits(config, learner.model, longest)

        try:
            self._served, problems = self._on_main(learner, describe)
        except TrainingError as error:
            raise UsageError(f"{error}\nStart it with:\n  {self._command}") from None
        if problems:
            raise UsageError(
                f"The vLLM server at {self._server.url} doesn't fit this run: {'; '.join(problems)}. "
                f"Start it with:\n  {self._command}"
            )
        in_fp32 = learner.dtype == torch.float32 and "float32" in str(self._served["dtype"])
        self._tolerance = TOLERANCE_IN_FP32 if in_fp32 else TOLERANCE_IN_16_BITS

    def load_weights(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        raise UsageError("The ranks write a server's weights together, so call sync(learner) instead.")

    def sync(self, learner: Learner) -> None:
        """Have the server load the learner's weights, or only its adapter, and check the result. All ranks call it."""
        ranks, version, old = learner.strategy.ranks, (id(learner), learner.weights_version), self._weights
        # The version counts steps and loads. Weights that were edited by hand show only in their results.
        if old and old.version == version and _own_logprobs(learner, old.probe) == old.own_logprobs:
            return
        if not self._served:
            self.prepare(learner)
        weights = Weights(ranks.on_main(self._new_folder), is_peft(learner.model), version)
        learner.export(weights.folder, dtype=torch.float32 if weights.is_adapter else learner.dtype)
        if ranks.is_main:
            weakref.finalize(weights, shutil.rmtree, weights.folder, ignore_errors=True)
        self._weights = None  # until they are checked, there is nothing to sample from
        prompts = self._prompts or [[(7 * step + first) % self._vocabulary for step in range(8)] for first in (11, 29)]

        async def load() -> tuple[str | None, Probe]:
            groups = await self._sample(weights, prompts, PROBE, range(len(prompts)))
            return weights.loaded_on, list(zip(prompts, groups, strict=True))

        weights.loaded_on, weights.probe = self._on_main(learner, load)
        weights.own_logprobs = _own_logprobs(learner, weights.probe)
        self._compare(learner, weights)
        self._weights = weights
        self._on_main(learner, lambda: self._remove_older(old, weights.folder))

    def _new_folder(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="lean_trainer-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        return self._folder / f"{self._prefix}{uuid.uuid4().hex[:12]}"  # the server caches an adapter by its name

    async def _remove_older(self, old: Weights | None, folder: Path) -> None:
        if old and old.is_adapter:
            with suppress(Refused):  # a server that has restarted no longer has it
                await self._server.request(
                    "/v1/unload_lora_adapter", {"lora_name": old.folder.name}, read=answers.success
                )
        for path in set(folder.parent.glob(self._prefix + "[0-9a-f]" * 12)) - {folder}:
            shutil.rmtree(path, ignore_errors=True)

    def _on_main(self, learner: Learner, requests: Callable[[], Awaitable[T]]) -> T:
        """The main rank talks to the server, and all ranks get the result."""

        def talk() -> T:
            with self._interruptible():
                return self._loop.run(requests())

        return learner.strategy.ranks.on_main(talk)

    def _compare(self, learner: Learner, weights: Weights) -> None:
        served = [value for _, group in weights.probe for each in group for value in each.logprobs]
        gap = fmean(abs(own - theirs) for own, theirs in zip(weights.own_logprobs, served, strict=True))
        if gap <= self._tolerance:
            return
        if weights.is_adapter:
            cause = "It may have another base model or quantisation, or ignore a part of the adapter."
        elif getattr(without_peft(learner.model).config, "tie_word_embeddings", False):
            cause = (
                "This model's head is tied to its embedding, and some builds of vLLM keep the old head when they "
                "reload. Train and serve a copy with tie_word_embeddings=false, or train an adapter."
            )
        else:
            cause = "It may serve another architecture, or have skipped tensors: look for warnings in its log."
        raise TrainingError(
            f"The vLLM server has stale or partial weights: after loading {weights.folder}, its log-probabilities are "
            f"{gap:.3g} from the trainer's, where rounding explains {self._tolerance:g}. {cause}"
        )

    def sample(
        self, prompts: Sequence[Sequence[int]], settings: SamplingSettings, seeds: Sequence[int]
    ) -> list[list[Completion]]:
        if (weights := self._weights) is None:
            raise UsageError("The server has no weights of this run yet. Call sync(learner) first.")
        lists = [[*map(int, prompt)] for prompt in prompts]
        if len(seeds) != len(lists) or not all(lists):
            raise UsageError("sample() needs one seed for each prompt, and at least one token in each.")
        if (longest := max(map(len, lists), default=0) + settings.max_new_tokens) > self._served["max_model_len"]:
            raise UsageError(
                f"A prompt and its reply may have {longest} tokens, and the vLLM server would cut them at "
                f"{self._served['max_model_len']}. Start it with a larger --max-model-len."
            )
        room = min(PROBE_PROMPT_TOKENS, self._served["max_model_len"] - PROBE.max_new_tokens)
        self._prompts = [prompt[:room] for prompt in lists[:PROBE_PROMPTS]] or self._prompts
        return self._loop.run(self._sample(weights, lists, settings, seeds))

    async def _sample(
        self, weights: Weights, prompts: list[list[int]], settings: SamplingSettings, seeds: Sequence[int]
    ) -> list[list[Completion]]:
        """A server that has restarted has its first weights again. It gets ours, and the prompts that are left."""
        groups: dict[int, list[Completion]] = {}
        for _ in range(MOST_RESTARTS):
            with suppress(Restarted):
                process = weights.loaded_on = weights.loaded_on or await self._load(weights)
                return await self._complete(weights, process, prompts, settings, seeds, groups)
            weights.loaded_on = None
            logger.warning("The vLLM server has restarted, so it gets the weights again.")
        raise TrainingError(f"The vLLM server has restarted {MOST_RESTARTS} times in one batch. Its log may say why.")

    async def _load(self, weights: Weights) -> str:
        """Returns a process that has them now. If they have a probe, other ranks may be loading or using them too."""
        name, path, request = weights.folder.name, str(weights.folder), self._server.request
        process = (await self._server.config())["instance_id"]
        try:
            if weights.is_adapter:
                body = {"lora_name": name, "lora_path": path, "load_inplace": True}
                await request("/v1/load_lora_adapter", body, read=answers.success)
            else:
                call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
                await request("/collective_rpc", call, read=answers.results)
                await request("/reset_prefix_cache", {}, read=str if weights.probe else answers.cache_emptied)
        except Refused as error:
            raise TrainingError(f"{error}\nIt must see {path}, and be started with:\n  {self._command}") from None
        if weights.probe:
            prompts, expected = zip(*weights.probe, strict=True)
            groups = await self._complete(weights, process, prompts, PROBE, range(len(prompts)), {})
            if not _gap_between(groups, expected) <= self._tolerance:
                raise TrainingError(
                    f"The vLLM server has restarted, and after loading {path} it gives other log-probabilities than "
                    f"before. Start it with:\n  {self._command}"
                )
        return process

    async def _complete(
        self,
        weights: Weights,
        process: str,
        prompts: Sequence[list[int]],
        settings: SamplingSettings,
        seeds: Sequence[int],
        groups: dict[int, list[Completion]],
    ) -> list[list[Completion]]:
        """One request for each prompt that isn't in `groups`. An answer counts if the server is the same after it."""
        body: dict[str, Any] = PLAIN | {
            "model": weights.folder.name if weights.is_adapter else self._served["name"],
            "n": settings.group_size if settings.temperature else 1,  # it refuses several greedy samples
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "top_k": settings.top_k,
            "top_p": settings.top_p,
            "stop_token_ids": list(settings.stop_token_ids),
            "stop": list(settings.stop_strings),
            "skip_special_tokens": False,  # a stop string may be one
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": f"{weights.folder.name}-{process}",  # no cache from other weights
        }
        read = partial(answers.group, settings, body["n"], self._vocabulary)

        async def complete(index: int) -> list[Completion]:
            seed = derive_seed("vllm", int(seeds[index])) >> 1  # sample i uses seed + i, so neighbours would overlap
            own = body | {"prompt": prompts[index], "seed": seed}
            return await self._server.request("/v1/completions", own, read=read)

        tasks = {asyncio.create_task(complete(index)): index for index in range(len(prompts)) if index not in groups}
        try:
            while tasks:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    with suppress(Refused):  # it may only have restarted, and lost the adapter
                        task.result()
                if not await self._server.still_runs(process):
                    raise Restarted
                groups |= {tasks.pop(task): task.result() for task in done}
        finally:
            for task in tasks:
                task.cancel()  # which frees the server of their work
            await asyncio.gather(*tasks, return_exceptions=True)
        return [groups[index] for index in range(len(prompts))]


def _own_logprobs(learner: Learner, probe: Probe) -> list[float]:
    """The learner's log-probabilities of the probe's samples, in one list. All ranks call it."""
    pairs = [(prompt, each.token_ids) for prompt, group in probe for each in group]
    rows = [{"input_ids": prompt + ids, "labels": [IGNORE] * len(prompt) + ids} for prompt, ids in pairs]
    own = learner.logprobs(learner.strategy.shard(rows), temperature=PROBE.temperature)
    return torch.cat(learner.strategy.gather(own)).tolist()


def _gap_between(groups: list[list[Completion]], expected: Iterable[list[Completion]]) -> float:
    """The mean gap in log-probability, up to where rounding has flipped a token. Infinite if no token is the same."""
    gaps = []
    for new, old in zip(chain(*groups), chain(*expected), strict=True):
        for position, token in enumerate(new.token_ids):
            if token != old.token_ids[position]:
                break
            gaps.append(abs(new.logprobs[position] - old.logprobs[position]))
    return fmean(gaps or [float("inf")])
