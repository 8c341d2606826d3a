"""Decoding for a model that can't be packed: its own `generate` keeps the cache, and each token is drawn here."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from lean_trainer.errors import UsageError
from lean_trainer.sampling.drawing import TokenBuffer, stream_of
from lean_trainer.sampling.protocol import Completion, SamplingSettings

logger = logging.getLogger("lean_trainer")


class PaddedDecoder:
    """Prompts are padded on the left.

    If that changes the model's results, only prompts of one length go together. If even that does, rows go one by one.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        model.generation_config = GenerationConfig()  # the model's own top_k and penalties don't apply
        vocabulary = model.get_input_embeddings().weight.shape[0]
        short, long = ([token % vocabulary for token in tokens] for tokens in (range(5, 7), range(3, 12)))
        options: dict[str, Any] = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
        options |= {"logits_processor": [lambda _, logits: torch.zeros_like(logits)]}  # the same token for every row
        alone, longer = (self._generate([prompt], **options) for prompt in (short, long))
        self._require_same_as_forward(longer)

        def is_unchanged_beside(neighbour: list[int]) -> bool:
            outputs = alone, self._generate([neighbour, short], **options)
            expected, actual = (torch.stack(output.logits)[:, -1].log_softmax(-1) for output in outputs)
            return bool((actual - expected).abs().mean() < (1e-4 if model.dtype == torch.float32 else 0.1))

        self.takes_padding, self.takes_batches = is_unchanged_beside(long), is_unchanged_beside(long[: len(short)])
        if not self.takes_padding:
            logger.warning(
                "%s's results change in a padded batch, so it decodes in smaller ones.", type(model).__name__
            )
        first, second = (_cache_bytes(output) for output in (alone, longer))
        self.token_bytes = max(0, second - first) / (len(long) - len(short))
        self.state_bytes = max(1, first - self.token_bytes * (len(short) + 1))

    def _require_same_as_forward(self, generated: Any) -> None:
        logits = self.model(input_ids=generated.sequences[:, :-1], use_cache=False).logits
        expected = logits[0, -len(generated.logits) :]
        gap = (torch.cat(generated.logits).log_softmax(-1) - expected.float().log_softmax(-1)).abs().mean()
        if gap > (1e-3 if self.model.dtype == torch.float32 else 0.3):
            raise UsageError(
                f"{type(self.model).__name__}'s own `generate` gives other probabilities than its forward pass, so its "
                "samples wouldn't be the policy's. Pass another `sampler`."
            )

    def row_bytes(self, tokens: int) -> float:
        """The cache of one row: a recurrent state, and keys and values that grow."""
        return self.state_bytes + self.token_bytes * tokens

    def run(
        self, prompts: list[list[int]], settings: SamplingSettings, seeds: Sequence[int], max_rows: int
    ) -> list[list[Completion]]:
        size, max_rows = settings.group_size, max_rows if self.takes_batches else 1
        by_length = sorted(range(len(prompts)), key=lambda p: len(prompts[p]))
        jobs = [(p, sample) for p in by_length for sample in range(size)]
        done: dict[tuple[int, int], Completion] = {}
        for _, alike in groupby(jobs, key=lambda job: self.takes_padding or len(prompts[job[0]])):
            waiting = list(alike)
            for batch in (waiting[start : start + max_rows] for start in range(0, len(waiting), max_rows)):
                streams = [stream_of(seeds[p], sample) for p, sample in batch]
                done |= zip(batch, self._decode([prompts[p] for p, _ in batch], streams, settings), strict=True)
        return [[done[p, sample] for sample in range(size)] for p in range(len(prompts))]

    def _decode(self, prompts: list[list[int]], streams: list[int], settings: SamplingSettings) -> list[Completion]:
        count, limit, device = len(prompts), settings.max_new_tokens, self.model.device
        tokens, slots = TokenBuffer(count, limit, settings, device, self.tokenizer), torch.arange(count, device=device)
        tokens.start(slots, streams, [0] * count, [limit] * count)

        def force(_: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens.append(slots, logits.float())[:, None], 0)

        stop_ids = list(settings.stop_token_ids) or None
        self._generate(prompts, logits_processor=[force], max_new_tokens=limit, eos_token_id=stop_ids)
        return tokens.completions(range(count))

    def _generate(self, prompts: list[list[int]], **options: Any) -> Any:
        tensors = [torch.tensor(prompt) for prompt in prompts]
        ids, real = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(self.model.device)
            for rows in (tensors, [torch.ones_like(row) for row in tensors])
        )
        return self.model.generate(ids, attention_mask=real, pad_token_id=0, **options)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """torch prefers it on an H100. It builds a plan for each new length, which in decoding is every step."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def _cache_bytes(output: Mapping[str, Any]) -> int:
    """Models differ in how their cache is named and built, so every tensor inside it is counted."""
    waiting = [value for name, value in output.items() if name not in ("sequences", "logits")]
    seen: dict[int, int] = {}
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value.nbytes if isinstance(value, Tensor) else 0
            if isinstance(value, list | tuple | dict):
                waiting += value.values() if isinstance(value, dict) else value
            elif hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | type):
                waiting += vars(value).values()
    return sum(seen.values())
