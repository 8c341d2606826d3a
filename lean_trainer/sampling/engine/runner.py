"""Prefill and decode on the device. All tensors are made once, so a decoding step can be recorded and replayed."""

import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lean_trainer.kernels.attention import Segments
from lean_trainer.kernels.kv_cache import CacheShape, DecodeBatch
from lean_trainer.kernels.portable import Kernels, Recorder, Step
from lean_trainer.objectives.causal_lm.packing import REUSED_PER_TOKEN, build_pack, plan_packs
from lean_trainer.sampling.drawing import TokenBuffer, stream_of
from lean_trainer.sampling.engine.network import Network
from lean_trainer.sampling.engine.scheduler import Prompt, Scheduler, Sequence
from lean_trainer.sampling.protocol import SamplingSettings

PREFILL_TOKENS = 4096


class Runner:
    def __init__(
        self,
        network: Network,
        kernels: Kernels,
        shape: CacheShape,
        settings: SamplingSettings,
        *,
        tokenizer: Any = None,
        record: Recorder | None = None,
        compiled: bool = False,
    ) -> None:
        self.network, self.kernels, self.shape, self.settings = network, kernels, shape, settings
        self.record, self.compiled = record or (lambda step: step), compiled
        self.steps: dict[tuple[int, int, bool], Step] = {}  # by the arguments of `decode_step`
        self.caches = [kernels.layer_cache(shape, layer) for layer in network.layers]
        self.shortest_ring = min(cache.ring for cache in self.caches)
        self.tokens = TokenBuffer(shape.rows, shape.new_tokens, settings, kernels.device, tokenizer)
        self.rows_per_prompt = min(settings.group_size, shape.rows)
        zeros = partial(torch.zeros, dtype=torch.int64, device=kernels.device)
        self.slots, self.cell_of_row = zeros(shape.rows), zeros(shape.rows)
        self.row_of_cell = zeros(shape.prompts * self.rows_per_prompt)
        self.prompt_lengths = zeros(shape.prompts) + 1  # attention over no keys at all would be NaN
        self.prompt_states = zeros(shape.prompts, network.width, dtype=kernels.dtype)  # at each one's last token

    def serves(self, shape: CacheShape, settings: SamplingSettings) -> bool:
        """Whether it can stand in for a runner of that shape. Its prompts may be shorter."""
        wider = shape._replace(prompt_tokens=max(shape.prompt_tokens, self.shape.prompt_tokens))
        return (wider, settings) == (self.shape, self.settings)

    def prefill(self, prompts: list[Prompt]) -> None:
        """Run each prompt once, and a prefix that several share once too."""
        arrays = [np.asarray(prompt.token_ids, dtype=np.int64) for prompt in prompts]
        for group in plan_packs(arrays, share=True, max_tokens=max(PREFILL_TOKENS, 2 * self.shape.prompt_tokens)):
            self._prefill_pack([arrays[index] for index in group], [prompts[index].slot for index in group])

    def _prefill_pack(self, prompts: list[np.ndarray], slots: list[int]) -> None:
        pack, indices = build_pack(prompts, share=True)  # for each prompt, where its tokens are in the pack
        pack, lengths, caches = pack.to(self.kernels.device), [len(prompt) for prompt in prompts], iter(self.caches)
        sources, owners = self._send(np.concatenate(indices)), self._send(np.repeat(slots, lengths))
        from_end = self._send(_following(np.array(lengths)))

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # each [tokens, heads, dim]
            cache = next(caches)
            cache.store_prompts(owners, from_end, key[sources], value[sources])
            return self.kernels.attention(pack.segments, query, key, value, cache.layer.options)

        hidden = self.network.hidden_states(pack.input_ids, pack.position_ids, attend)  # [tokens, width]
        last = self._send([index[-1] for index in indices])
        self.prompt_states[self._send(slots)] = hidden[last].to(self.kernels.dtype)
        self.prompt_lengths[self._send(slots)] = self._send(lengths)

    def start(self, sequences: list[Sequence]) -> None:
        """Begin the sequences' turns, and draw the first token of each."""
        if at_prompt := [sequence for sequence in sequences if not sequence.start]:
            self._draw_first(at_prompt, self.prompt_states[self._send([each.prompt.slot for each in at_prompt])])
        further_on = [sequence for sequence in sequences if sequence.start]
        pack: list[Sequence] = []
        cost = 0
        for sequence in further_on:
            pack.append(sequence)
            cost += sequence.start - sequence.cached + len(sequence.request.prompt) // REUSED_PER_TOKEN
            if cost >= PREFILL_TOKENS or sequence is further_on[-1]:
                self._draw_first(pack, self._extend(pack))
                pack, cost = [], 0

    def _draw_first(self, sequences: list[Sequence], hidden: Tensor) -> None:
        slots = self._send([each.slot for each in sequences])
        streams = [stream_of(each.request.seed, each.sample) for each in sequences]
        self.tokens.start(slots, streams, [each.start for each in sequences], [each.limit for each in sequences])
        self.tokens.append(slots, self.network.logits(hidden))

    def _extend(self, sequences: list[Sequence]) -> Tensor:
        """Run only the tokens that the cache lacks. Returns the last hidden states, [sequences, width]."""
        slots, prompt_slots, cached, own_lengths, prompt_lengths = np.array(
            [(each.slot, each.prompt.slot, each.cached, each.start, len(each.prompt.token_ids)) for each in sequences]
        ).T
        new, lengths = own_lengths - cached, prompt_lengths + own_lengths
        tokens = np.concatenate([each.request.prompt[-count:] for each, count in zip(sequences, new, strict=True)])
        new_slots, new_positions = self._cache_index(slots, new, first=cached)
        old_slots, old_positions = self._cache_index(slots, cached)
        prompt_index = self._send(np.repeat(prompt_slots, prompt_lengths)), self._send(_following(prompt_lengths))
        following, rows = self._send(_following(new)), self._send(np.arange(len(tokens)))
        # All the prompts' keys come first, then the cached ones, then the new. This order groups them by sequence.
        owners = np.repeat(np.tile(np.arange(len(sequences)), 3), np.concatenate([prompt_lengths, cached, new]))
        order, caches = self._send(np.argsort(owners, kind="stable")), iter(self.caches)
        offsets = torch.from_numpy(np.cumsum([[0, *new], [0, *lengths]], axis=1, dtype=np.int32))
        segments = Segments(offsets, offsets, torch.arange(len(owners)), int(new.max()), int(lengths.max()))
        segments = segments.to(self.kernels.device)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # each [new tokens, heads, dim]
            cache = next(caches)
            # Where the ring has gone round, a later token is read in place of an earlier one, which the window hides.
            old = cache.read_rows(old_slots, old_positions % cache.ring)
            parts = zip(cache.read_prompts(*prompt_index), old, (key, value), strict=True)
            keys, values = (torch.cat(each).to(query.dtype).index_select(0, order) for each in parts)
            last = rows + following // cache.ring * cache.ring  # of the new tokens with one place, the last is kept
            cache.store_rows(new_slots, new_positions % cache.ring, key[last], value[last])
            return self.kernels.attention(segments, query, keys, values, cache.layer.options)

        positions = new_positions + self._send(np.repeat(prompt_lengths, new))
        hidden = self.network.hidden_states(self._send(tokens), positions, attend)
        return hidden[self._send(np.cumsum(new) - 1)].to(self.kernels.dtype)

    def _cache_index(self, slots: np.ndarray, counts: np.ndarray, first: np.ndarray | int = 0) -> tuple[Tensor, Tensor]:
        """The slot and the position of `counts` consecutive tokens in each of the `slots`."""
        positions = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        return self._send(np.repeat(slots, counts)), self._send(positions)

    def decode(self, scheduler: Scheduler, lengths: list[int]) -> None:
        """Take a few steps, in the smallest batch that holds the running sequences. `lengths` is by slot."""
        size, kernels, running = self.shape.rows, self.kernels, scheduler.running
        longest, limit = max(lengths[slot] for slot in running), max(each.limit for each in running.values())
        most_left = max(each.limit - lengths[slot] for slot, each in running.items())
        while (smaller := int(size * kernels.batch_size_ratio)) >= max(len(running), kernels.smallest_batch):
            size = smaller
        slots, cell_of_row, row_of_cell = scheduler.layout(size)
        in_order = cell_of_row == list(range(len(row_of_cell)))
        self.slots[:size], self.cell_of_row[:size] = self._send(slots), self._send(cell_of_row)
        self.row_of_cell[:] = self._send(row_of_cell)
        for taken in range(min(kernels.steps_between_checks, most_left)):
            key = size, kernels.span(min(longest + taken, limit), self.shape.new_tokens), in_order
            if key not in self.steps:
                # With a strong reference there would be a cycle, and the cache would wait for the garbage collector.
                self.steps[key] = self.record(partial(Runner.decode_step, weakref.proxy(self), *key))
            self.steps[key]()

    def decode_step(self, size: int, span: int, in_order: bool) -> None:
        """Backbone, head, draw and stop test. Nothing here may wait for the host, or replace one of the tensors."""
        slots, cells, caches = self.slots[:size], self.cell_of_row[:size], iter(self.caches)  # each [rows]
        # An idle row runs its first token again, and stores the result past the history that a later turn will need.
        ends = (self.tokens.lengths[slots] - 1).clamp(min=0)
        positions = ends * self.tokens.live[slots]
        prompts = cells // self.rows_per_prompt
        batch = DecodeBatch(slots, positions, cells, self.row_of_cell, self.prompt_lengths, prompts, span, in_order)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # each [rows, heads, dim]
            cache = next(caches)
            cache.store_rows(slots, batch.once(("places", cache.ring), lambda: ends % cache.ring), key, value)
            return cache.attend(batch, query)

        ids, in_sequence = self.tokens.ids[slots, positions], self.prompt_lengths[prompts] + positions
        hidden = self.network.hidden_states(ids, in_sequence, attend, compiled=self.compiled)
        self.tokens.append(slots, self.network.logits(hidden))  # from [rows, vocabulary]

    def _send(self, values: list[int] | np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(self.kernels.device)


def _following(counts: np.ndarray) -> np.ndarray:
    """For runs of these lengths, laid end to end: how many tokens of its own run follow each token."""
    return np.repeat(np.cumsum(counts) - 1, counts) - np.arange(counts.sum())
