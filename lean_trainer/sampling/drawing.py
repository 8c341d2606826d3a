"""Drawing tokens and stopping. Random numbers are a hash of (seed, sample, position), made on the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lean_trainer.errors import TrainingError, UsageError
from lean_trainer.runtime.seeding import derive_seed
from lean_trainer.sampling.protocol import Completion, SamplingSettings, until_stop_string

# SplitMix64's increment and rounds, as signed 64-bit integers. Products wrap around.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def check_prompts(prompts: Sequence[Sequence[int]], vocabulary: int) -> None:
    """On a GPU, a bad id would end in a device-side assert."""
    for number, ids in enumerate(prompts):
        if not len(ids):
            raise UsageError(f"Prompt {number} is empty. Sampling needs at least one token in each.")
        for extreme in (max(ids), min(ids)):
            if not 0 <= extreme < vocabulary:
                raise UsageError(f"Prompt {number}: token id {extreme} is outside the vocabulary of {vocabulary}.")


def stream_of(seed: int, sample: int) -> int:
    """The key of one completion's random numbers. Hashed, so that neighbouring seeds have nothing in common."""
    return derive_seed(int(seed), sample)


def exponential_noise(streams: Tensor, positions: Tensor, count: int) -> Tensor:
    """`count` independent draws from Exp(1) for each stream's position. No generator has a state to advance."""
    counters = positions[:, None] * count + torch.arange(count, device=streams.device)
    bits = counters.mul_(INCREMENT).add_(streams[:, None])
    for shift, factor in ROUNDS:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)  # the mask drops the sign
    # Rare tokens win through tiny noise, so it comes from the end near 0, where a float is finest.
    negative = bits.bitwise_and_(2**63 - 1).float().mul_(-(2.0**-63)).clamp_(2**-24 - 1, -(2.0**-63))
    return negative.log1p_().neg_()


def truncated(logits: Tensor, settings: SamplingSettings) -> Tensor:
    """The logits, with -inf outside top-k and top-p. A token that ties with the last one kept is kept too."""
    if not settings.temperature or not (settings.top_k or settings.top_p < 1):
        return logits
    count = min(settings.top_k or logits.shape[-1], logits.shape[-1])
    ranked = logits.topk(count).values
    least = ranked[:, -1:]
    if settings.top_p < 1:
        total = (logits.masked_fill(logits < least, -math.inf) / settings.temperature).logsumexp(-1, keepdim=True)
        mass = (ranked / settings.temperature - total).exp().cumsum(-1)
        least = ranked.gather(1, (mass < settings.top_p).sum(-1, keepdim=True).clamp_(max=count - 1))
    return logits.masked_fill(logits < least, -math.inf)


def draw(logits: Tensor, temperature: float, streams: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A token and its log-probability for each row of fp32 logits. Temperature 0 is greedy.

    Two-level Gumbel-max: pick a block of the vocabulary, then a token in it. That is exact, is seldom flipped by
    rounding, and takes only 2 * sqrt(vocabulary) random numbers.
    """
    probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    if temperature:
        rows, vocabulary = logits.shape
        side = math.isqrt(vocabulary - 1) + 1
        noise = exponential_noise(streams, positions, 2 * side).view(rows, 2, side)
        blocks = F.pad(probabilities, (0, side * side - vocabulary)).view(rows, side, side)
        block = (blocks.sum(-1) / noise[:, 0]).argmax(-1)
        within = (blocks[torch.arange(rows, device=block.device), block] / noise[:, 1]).argmax(-1)
        tokens = (block * side + within).clamp_(max=vocabulary - 1)
    else:
        tokens = logits.argmax(-1)
    return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log()


class TokenBuffer:
    """The completions being written, in tensors that never move.

    A slot holds up to `capacity` tokens after its prompt. Its current turn lies from its start to its limit.
    Stop strings, which may span several tokens, need the `tokenizer`.
    """

    def __init__(
        self, count: int, capacity: int, settings: SamplingSettings, device: torch.device, tokenizer: Any
    ) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.stop_ids = torch.tensor(settings.stop_token_ids, dtype=torch.int64, device=device)
        self.streams, self.starts, self.limits, self.lengths = (
            torch.zeros(count, dtype=torch.int64, device=device) for _ in range(4)
        )
        self.live = torch.zeros(count, dtype=torch.bool, device=device)
        # A finished row goes on drawing until the host checks. Those tokens land just past its end.
        self.ids = torch.zeros(count, capacity + 1, dtype=torch.int64, device=device)
        self.logprobs = torch.zeros_like(self.ids, dtype=torch.float32)

    def start(self, slots: Tensor, streams: Sequence[int], starts: Sequence[int], limits: Sequence[int]) -> None:
        values = torch.tensor([streams, starts, limits], device=slots.device)
        self.streams[slots], self.starts[slots], self.limits[slots] = values
        self.lengths[slots] = values[1]
        self.live.index_fill_(0, slots, True)

    def append(self, slots: Tensor, logits: Tensor) -> Tensor:
        """Draw each slot's next token from fp32 logits, and test whether it stops there, with no host sync."""
        lengths, live = self.lengths[slots], self.live[slots]
        logits = truncated(logits, self.settings)
        tokens, logprobs = draw(logits, self.settings.temperature, self.streams[slots], lengths - self.starts[slots])
        self.ids[slots, lengths], self.logprobs[slots, lengths] = tokens, logprobs
        self.lengths[slots] = lengths = lengths + live
        stops = (tokens[:, None] == self.stop_ids).any(1) | (lengths == self.limits[slots]) | logprobs.isnan()
        self.live[slots] = live & ~stops
        return tokens

    def stop_at_strings(self, slots: Sequence[int], new_tokens: int) -> list[int]:
        """Stop, and return, those of the slots in which one of the last `new_tokens` completes a stop string."""
        # A token has at least one byte. One more, since a tokenizer may drop the space at the start of a text.
        count = new_tokens + max(len(string.encode()) for string in self.settings.stop_strings) + 1
        columns = self.lengths[:, None] + torch.arange(-count, 0, device=self.ids.device)
        tails = self.ids.gather(1, columns.clamp(min=0)).masked_fill(columns < self.starts[:, None], -1).tolist()
        texts = {slot: self._decode([token for token in tails[slot] if token >= 0]) for slot in slots}
        stopped = [slot for slot in slots if any(string in texts[slot] for string in self.settings.stop_strings)]
        self.live.index_fill_(0, torch.tensor(stopped, dtype=torch.int64, device=self.live.device), False)
        return stopped

    def completions(self, slots: Sequence[int]) -> list[Completion]:
        """The turns in these slots, read by the host."""
        starts, ends = torch.stack([self.starts, self.lengths])[:, list(slots)].tolist()
        tokens, logprobs = (table[list(slots), : max(ends)].tolist() for table in (self.ids, self.logprobs))
        found = []
        for start, end, ids, values in zip(starts, ends, tokens, logprobs, strict=True):
            ids, values = ids[start:end], values[start:end]
            if math.isnan(values[-1]):
                raise TrainingError("The model's logits are not finite, so nothing can be sampled. Try bf16 or fp32.")
            completion = Completion(ids, values, finished=ids[-1] in self.settings.stop_token_ids)
            found.append(until_stop_string(completion, self.settings.stop_strings, self._decode))
        return found

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
