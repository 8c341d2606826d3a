"""The `Sampler` protocol, and the sampler that runs in the trainer's own process."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from lean_trainer.errors import TrainingError, UsageError
from lean_trainer.lm.decoding import Decoder
from lean_trainer.lm.fusing import fuse_linears
from lean_trainer.lm.probe import Verdict, enable_packing
from lean_trainer.lm.twin import Twin

NOISE_STEPS = 16  # random numbers are drawn for this many tokens at a time


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    group_size: int = 1
    max_new_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy, with log-probabilities at temperature 1
    stop_token_ids: tuple[int, ...] = ()


@dataclass
class Completion:
    token_ids: list[int]  # the stop token included
    logprobs: list[float]  # at the sampling temperature
    finished: bool  # by a stop token, not by the length limit


class Sampler(Protocol):
    def load_weights(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take the policy's current weights, as `Learner.named_weights` gives them."""

    def sample(
        self, prompts: Sequence[Sequence[int]], settings: SamplingSettings, seeds: Sequence[int]
    ) -> list[list[Completion]]:
        """For each prompt, `group_size` completions that depend on its seed, not on the other prompts."""


class LocalSampler:
    """Decodes on its own whole copy of `model`, so it needs no collective. `max_rows` bounds the cache's memory."""

    def __init__(
        self, model: Any, *, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32, max_rows: int = 256
    ) -> None:
        self._twin, self._max_rows = Twin(model, torch.device(device), dtype), max_rows
        self._twin.model.generation_config = GenerationConfig()  # the model's own top_k and penalties don't apply
        self._verdict: Verdict | None = None

    def load_weights(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._twin.load(named_tensors)
        self._verdict = self._verdict or enable_packing(self._twin.model)
        fuse_linears(self._twin.model)

    @torch.inference_mode()
    def sample(
        self, prompts: Sequence[Sequence[int]], settings: SamplingSettings, seeds: Sequence[int]
    ) -> list[list[Completion]]:
        if self._verdict is None:
            raise UsageError("The sampler has no weights yet. Call load_weights(learner.named_weights()) first.")
        if len(seeds) != len(prompts) or not all(map(len, prompts)):
            raise UsageError("sample() needs one seed for each prompt, and at least one token in each.")
        size, padded = settings.group_size, self._verdict.obstacle is not None
        groups: list[list[Completion]] = []
        per_batch = 1 if padded else max(1, self._max_rows // size)
        for start in range(0, len(prompts), per_batch):
            batch = [np.asarray(prompt, dtype=np.int64) for prompt in prompts[start : start + per_batch]]
            rows = _Rows(seeds[start : start + per_batch], settings)
            (self._generate if padded else self._decode)(batch, rows, settings)
            groups += [rows.completions[first : first + size] for first in range(0, len(rows.completions), size)]
        return groups

    def _decode(self, prompts: list[np.ndarray], rows: "_Rows", settings: SamplingSettings) -> None:
        assert self._verdict is not None
        model = self._twin.model
        decoder = Decoder(model.base_model, prompts, settings.group_size)
        hidden = decoder.prefill()
        while True:
            tokens = rows.extend(self._verdict.rule(model.get_output_embeddings()(hidden)))
            going = rows.going()
            if not going:
                return
            if len(going) <= 0.875 * len(tokens):  # dropping rows moves the cache, so it waits for a few
                places = torch.tensor(going, device=tokens.device)
                decoder.keep_rows(places)
                rows.keep(going)
                tokens = tokens[places]
            hidden = decoder.advance(tokens)

    def _generate(self, prompts: list[np.ndarray], rows: "_Rows", settings: SamplingSettings) -> None:
        """For a model that can't be packed: its own `generate` keeps the cache, and each token is chosen here."""

        def force(_: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, rows.extend(logits.float())[:, None], 0)

        ids = torch.from_numpy(prompts[0]).to(self._twin.device).repeat(settings.group_size, 1)
        self._twin.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=[force],
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=list(settings.stop_token_ids) or None,
            pad_token_id=0,
        )


class _Rows:
    """The completions being written, each with a random stream of its own."""

    def __init__(self, seeds: Sequence[int], settings: SamplingSettings) -> None:
        self.settings, self.step = settings, 0
        self.streams = [
            np.random.default_rng([seed, sample]) for seed in seeds for sample in range(settings.group_size)
        ]
        self.completions = [Completion([], [], finished=False) for _ in self.streams]
        self.active = list(self.completions)
        self.noise: Tensor | None = None

    def going(self) -> list[int]:
        if self.step == self.settings.max_new_tokens:
            return []
        return [place for place, completion in enumerate(self.active) if not completion.finished]

    def keep(self, places: list[int]) -> None:
        self.active, self.streams = [self.active[p] for p in places], [self.streams[p] for p in places]
        self.noise = None if self.noise is None else self.noise[places]

    def extend(self, logits: Tensor) -> Tensor:
        """Choose each active row's next token from fp32 logits."""
        temperature = self.settings.temperature
        probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
        tokens = self._draw(probabilities) if temperature else logits.argmax(-1)
        logprobs = probabilities.gather(1, tokens[:, None])[:, 0].log()
        for completion, token, logprob in zip(self.active, tokens.tolist(), logprobs.tolist(), strict=True):
            if not completion.finished:
                if math.isnan(logprob):
                    raise TrainingError(
                        "The model's logits are not finite, so nothing can be sampled. Try bf16 or fp32."
                    )
                completion.token_ids.append(token)
                completion.logprobs.append(logprob)
                completion.finished = token in self.settings.stop_token_ids
        self.step += 1
        return tokens

    def _draw(self, probabilities: Tensor) -> Tensor:
        """An exponential race among blocks of the vocabulary, then one within the winner.

        It is exact and as steady under rounding as Gumbel-max, with about 2 * sqrt(vocabulary) random numbers.
        """
        rows, vocabulary = probabilities.shape
        side = math.isqrt(vocabulary - 1) + 1
        if self.step % NOISE_STEPS == 0:
            drawn = np.stack([s.standard_exponential((NOISE_STEPS, 2, side), dtype=np.float32) for s in self.streams])
            self.noise = torch.from_numpy(drawn).clamp_(min=1e-30).to(probabilities.device)
        assert self.noise is not None
        noise = self.noise[:, self.step % NOISE_STEPS]
        blocks = torch.nn.functional.pad(probabilities, (0, side * side - vocabulary)).view(rows, side, side)
        block = (blocks.sum(-1) / noise[:, 0]).argmax(-1)
        within = (blocks[torch.arange(rows, device=block.device), block] / noise[:, 1]).argmax(-1)
        return (block * side + within).clamp_(max=vocabulary - 1)
