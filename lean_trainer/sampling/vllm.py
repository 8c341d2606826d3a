"""A sampler that is a client of a stock vLLM server. It imports no vLLM, and checks whatever the server answers."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch
from torch import Tensor

from lean_trainer.errors import TrainingError, UsageError, require_in_range
from lean_trainer.learner import Learner
from lean_trainer.models.outputs import IGNORE
from lean_trainer.models.structure import is_peft, without_peft
from lean_trainer.sampling.protocol import Completion, SamplingSettings
from lean_trainer.sampling.subclasses import overrides, send_named_weights
from lean_trainer.sampling.vllm_server import ConnectionLost, Refused, Server, Unavailable, all_of
from lean_trainer.sampling.vllm_setup import misfits, serve_command
from lean_trainer.seeding import derive_seed
from lean_trainer.threads import EventLoop

T = TypeVar("T")
PREFIX = "lean-weights-"
PROBE = SamplingSettings(group_size=2, max_new_tokens=6, temperature=0.7)
PROBE_PROMPTS, PROBE_PROMPT_TOKENS = 2, 48
# The mean gap in log-probability that rounding may cause: if both sides compute in fp32, and if not.
TOLERANCE_IN_FP32, TOLERANCE_IN_16_BITS = 1e-3, 0.15
# Whatever the model's own generation config says, sample from the whole distribution.
PLAIN = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}


@dataclass
class Weights:
    """What the server should have."""

    folder: Path
    is_adapter: bool
    version: tuple[int, int]  # which learner's, and after which change
    loaded_on: str | None = None  # the server process that is known to have them
    probe: tuple[list[list[int]], list[list[Completion]]] | None = None  # prompts, and samples known to be right


class VLLMSampler:
    """Weights reach the server through `folder`, which it must see under the same path. Unset: a temporary one.

    `timeout` bounds one request, and `retry_seconds` how long the server may stay away.
    """

    extra_settings = ("stop_strings",)

    def __init__(
        self,
        url: str,
        *,
        folder: str | PathLike[str] | None = None,
        api_key: str | None = None,
        timeout: float = 900,
        retry_seconds: float = 300,
    ) -> None:
        if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
            raise UsageError(f"The vLLM server's URL must be like http://127.0.0.1:8000, not {url!r}.")
        require_in_range("timeout", timeout, above=0)
        require_in_range("retry_seconds", retry_seconds, at_least=0)
        url = url.rstrip("/").removesuffix("/v1")
        self._server = Server(url, api_key=api_key, timeout=timeout, retry_seconds=retry_seconds)
        self._loop = EventLoop()
        self._folder = None if folder is None else Path(folder).resolve()
        self._interruptible: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._served: dict[str, Any] = {}  # the server's model config
        self._weights: Weights | None = None
        self._prompts: list[list[int]] = []  # recent ones, to check the next weights on

    def prepare(
        self, learner: Learner, longest: int = 0, interruptible: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        """Refuse a server that doesn't fit the model, or rows of `longest` tokens. All ranks call it."""
        self._interruptible, self._command = interruptible, serve_command(learner.model, longest)

        async def describe() -> tuple[dict[str, Any], list[str]]:
            try:
                config, models = await self._server.config(), await self._server.request("/v1/models")
            except Refused as error:
                if error.status != 404:
                    raise UsageError(str(error)) from None
                return {}, ["its control routes are off"]
            served = {name: config["model_config"].get(name) for name in ("max_model_len", "dtype")}
            base = next(each["id"] for each in models["data"] if not each.get("parent"))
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
        if overrides(self, "load_weights", but_not="sync"):
            return send_named_weights(self, learner)
        strategy, version = learner.strategy, (id(learner), learner.weights_version)
        if self._weights and self._weights.version == version:
            return
        if not self._served:
            self.prepare(learner)
        folder = strategy.collect(self._new_folder() if strategy.is_main else None)[0]
        assert folder is not None
        is_adapter = is_peft(learner.model)
        learner.export(folder, dtype=torch.float32 if is_adapter else learner.dtype)
        old, self._weights = self._weights, None  # until they are checked, there is nothing to sample from
        weights = Weights(folder, is_adapter, version)
        vocabulary = without_peft(learner.model).config.get_text_config().vocab_size
        prompts = self._prompts or [[(7 * step + first) % vocabulary for step in range(8)] for first in (11, 29)]

        async def load() -> tuple[str | None, list[list[int]], list[list[Completion]]]:
            weights.loaded_on = None
            groups = await self._sample(weights, prompts, PROBE, range(len(prompts)), alone=True)
            return weights.loaded_on, prompts, groups

        weights.loaded_on, prompts, groups = self._on_main(learner, load)
        self._compare(learner, weights, prompts, groups)
        weights.probe, self._weights = (prompts, groups), weights
        self._on_main(learner, lambda: self._remove_older(old, folder))

    def _new_folder(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="lean_trainer-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        return self._folder / f"{PREFIX}{uuid.uuid4().hex[:12]}"  # the server caches an adapter by its name and path

    async def _remove_older(self, old: Weights | None, folder: Path) -> None:
        if old and old.is_adapter:
            with suppress(Refused):  # a server that has restarted no longer has it
                await self._server.request("/v1/unload_lora_adapter", {"lora_name": old.folder.name})
        for path in set(folder.parent.glob(f"{PREFIX}*")) - {folder}:
            shutil.rmtree(path, ignore_errors=True)

    def _on_main(self, learner: Learner, attempt: Callable[[], Awaitable[T]]) -> T:
        """The main rank talks to the server, and all ranks get the result."""
        result = None
        with learner.strategy.failing_together(), self._interruptible():
            if learner.strategy.is_main:
                result = self._loop.run(self._server.retrying(attempt))
        return learner.strategy.collect(result)[0]  # type: ignore[return-value]

    def _compare(
        self, learner: Learner, weights: Weights, prompts: list[list[int]], groups: list[list[Completion]]
    ) -> None:
        pairs = [(prompt, each) for prompt, group in zip(prompts, groups, strict=True) for each in group]
        rows = [{"input_ids": p + each.token_ids, "labels": [IGNORE] * len(p) + each.token_ids} for p, each in pairs]
        own = learner.logprobs(learner.strategy.shard(rows), temperature=PROBE.temperature)
        served = torch.tensor([value for _, each in pairs for value in each.logprobs])
        gap = (torch.cat(learner.strategy.gather(own)) - served).abs().mean().item()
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

        async def attempt() -> list[list[Completion]]:
            try:
                return await self._sample(weights, lists, settings, seeds)
            except ConnectionLost:  # it may have restarted
                weights.loaded_on = None
                raise

        return self._loop.run(self._server.retrying(attempt))

    async def _sample(
        self,
        weights: Weights,
        prompts: list[list[int]],
        settings: SamplingSettings,
        seeds: Sequence[int],
        alone: bool = False,
    ) -> list[list[Completion]]:
        """A server that has restarted has its first weights again, so samples count only if it is the same after."""
        if weights.loaded_on is None:
            await self._load(weights, await self._process(), alone=alone)
        process = weights.loaded_on
        try:
            groups = await all_of(
                [self._complete(weights, *each, settings) for each in zip(prompts, seeds, strict=True)]
            )
        except Refused:
            if await self._process() == process:
                raise
        else:
            if await self._process() == process:
                return groups
        raise ConnectionLost("it has restarted")

    async def _process(self) -> str:
        return str((await self._server.config()).get("instance_id"))

    async def _load(self, weights: Weights, process: str, *, alone: bool) -> None:
        """Unless `alone`, other ranks may be loading the same weights, or sampling from them."""
        name, path, request = weights.folder.name, str(weights.folder), self._server.request
        try:
            if not weights.is_adapter:
                await request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
                if not (await request("/reset_prefix_cache", {}) or {}).get("success", True) and alone:
                    raise Unavailable("another client's requests keep it from emptying its prefix cache")
            else:
                await request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "load_inplace": True})
        except Refused as error:
            raise TrainingError(f"{error}\nIt must see {path}, and be started with:\n  {self._command}") from None
        weights.loaded_on = process
        if weights.probe:
            prompts, expected = weights.probe
            weights.loaded_on = None
            groups = await all_of([self._complete(weights, p, seed, PROBE, process) for seed, p in enumerate(prompts)])
            if not _gap_between(groups, expected) <= self._tolerance:
                raise TrainingError(
                    f"The vLLM server has restarted, and after loading {path} it gives other log-probabilities than "
                    f"before. Start it with:\n  {self._command}"
                )
            weights.loaded_on = process

    async def _complete(
        self, weights: Weights, prompt: list[int], seed: int, settings: SamplingSettings, process: str | None = None
    ) -> list[Completion]:
        body = PLAIN | {
            "model": weights.folder.name if weights.is_adapter else self._served["name"],
            "prompt": prompt,
            "n": settings.group_size if settings.temperature else 1,  # it refuses several greedy samples
            "seed": derive_seed("vllm", int(seed)) >> 1,  # sample i uses seed + i, so neighbours would overlap
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "stop_token_ids": list(settings.stop_token_ids),
            "stop": list(settings.stop_strings),
            "skip_special_tokens": False,  # a stop string may be one
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": f"{weights.folder.name}-{process or weights.loaded_on}",  # no cache from other weights
        }
        choices = (await self._server.request("/v1/completions", body))["choices"]
        group = [_completion(choice, settings) for choice in sorted(choices, key=lambda choice: choice["index"])]
        if len(group) != body["n"]:
            raise TrainingError(f"The vLLM server gave {len(group)} completions, and was asked for {body['n']}.")
        return group * (settings.group_size // len(group))


def _completion(choice: dict[str, Any], settings: SamplingSettings) -> Completion:
    ids, reason = choice.get("token_ids") or [], choice.get("finish_reason")
    logprobs = (choice.get("logprobs") or {}).get("token_logprobs") or []
    if reason not in ("stop", "length"):
        raise Unavailable(f"it ended a completion with {reason!r:.40}")
    if not 0 < len(ids) == len(logprobs) <= settings.max_new_tokens or None in logprobs:
        raise TrainingError(f"The vLLM server gave {len(ids)} token ids and {len(logprobs)} log-probabilities.")
    if reason == "length" and len(ids) < settings.max_new_tokens:
        raise TrainingError(
            f"The vLLM server cut a reply at {len(ids)} of {settings.max_new_tokens} tokens. Start it with "
            "--generation-config vllm, and a larger --max-model-len."
        )
    return Completion(ids, logprobs, finished=reason == "stop" or ids[-1] in settings.stop_token_ids)


def _gap_between(groups: list[list[Completion]], expected: list[list[Completion]]) -> float:
    """The mean gap in log-probability, up to where rounding has flipped a token. Infinite if no token is the same."""
    gaps = []
    for new, old in zip(chain(*groups), chain(*expected), strict=True):
        for position, token in enumerate(new.token_ids):
            if token != old.token_ids[position]:
                break
            gaps.append(abs(new.logprobs[position] - old.logprobs[position]))
    return fmean(gaps or [float("inf")])
