"""Continuous batching: which sequence has which slot of the cache. It runs on the host, and holds no tensor."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from statistics import median_high

from lean_trainer.kernels.kv_cache import CacheShape
from lean_trainer.sampling.protocol import Request

# A prompt stays until the longest of its group has ended, so more prompts are open than full groups would be.
PROMPTS_PER_GROUP = 4
MIN_PROMPTS_PER_GROUP = 2


@dataclass(eq=False)
class Prompt:
    """Tokens in the prompts' cache, which the sequences of one group share."""

    token_ids: list[int]
    users: int  # how many sequences still need it
    slot: int = -1


@dataclass(eq=False)
class Sequence:
    """One context. What follows its prompt is in its own slot. `cached`, `start` and `limit` count from there."""

    context: int
    prompt: Prompt
    request: Request  # for the current turn
    sample: int  # its number among the request's completions
    slot: int = -1
    cached: int = 0
    history: list[int] = field(default_factory=list)  # between turns: all its tokens, of which the last isn't cached

    @property
    def start(self) -> int:
        return len(self.request.prompt) - len(self.prompt.token_ids)

    @property
    def limit(self) -> int:
        return self.start + self.request.max_new_tokens


def group_by_prompt(requests: Iterable[Request]) -> list[list[Request]]:
    """The requests that will share a cached prompt. A user's agent makes an equal one in each episode of a group."""
    alike: dict[Hashable, list[Request]] = defaultdict(list)
    for number, request in enumerate(requests):
        alike[tuple(request.prompt) if len(request.contexts) == 1 else number].append(request)
    # Every prompt costs a decoding step as much as the largest group does, so a group above the usual size is split.
    size = median_high(sum(len(request.contexts) for request in group) for group in alike.values())
    return [group[start : start + size] for group in alike.values() for start in range(0, len(group), size)]


def plan_cache(most: CacheShape, group_size: int, tokens: float) -> CacheShape:
    """The shape with the most rows, up to `most`, that holds at most `tokens`. If none does, the smallest."""
    for rows in range(min(most.rows, most.prompts * group_size), 0, -1):
        wanted, needed = (
            min(most.prompts, rows, math.ceil(each * rows / group_size))
            for each in (PROMPTS_PER_GROUP, MIN_PROMPTS_PER_GROUP)
        )
        room = (tokens - rows * most.new_tokens) // most.prompt_tokens
        if room >= needed:
            return most._replace(rows=rows, prompts=int(min(wanted, room)))
    return most._replace(rows=1, prompts=1)


class Scheduler:
    """Sequences start in order. A prompt enters the cache once, and leaves with the last of its group."""

    def __init__(self, shape: CacheShape, rows_per_prompt: int) -> None:
        self.shape, self.rows_per_prompt = shape, rows_per_prompt
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # by slot
        self.paused: dict[int, Sequence] = {}  # by context, oldest first. Between two turns they keep their slots.
        self.waiting_prompts: deque[Prompt] = deque()
        self.free_slots, self.free_prompt_slots = set(range(shape.rows)), set(range(shape.prompts))

    def add(self, *group: Request) -> None:
        """They have one prompt. If it is too long for the prompts' cache, the rest goes into each one's own slot."""
        prompt = Prompt(group[0].prompt[: self.shape.prompt_tokens], users=sum(len(each.contexts) for each in group))
        self.waiting_prompts.append(prompt)
        for request in group:
            self.waiting += (Sequence(context, prompt, request, n) for n, context in enumerate(request.contexts))

    def can_start(self, requests: list[Request]) -> bool:
        """Whether all these requests, of one context each, could run at once without evicting any sequence."""
        own_tokens = (max(0, len(each.prompt) - self.shape.prompt_tokens) + each.max_new_tokens for each in requests)
        return self._has_room(len(requests)) and all(tokens <= self.shape.new_tokens for tokens in own_tokens)

    def _has_room(self, more: int = 0) -> bool:
        slots, prompt_slots = len(self.waiting) + more, len(self.waiting_prompts) + more
        return slots <= len(self.free_slots) and prompt_slots <= len(self.free_prompt_slots)

    def refill(self) -> tuple[list[Prompt], list[Sequence]]:
        """Fill the free slots. Returns the prompts that must be computed now, and the sequences that start."""
        # A paused sequence's answer may depend on one that is waiting. So the engine never idles: it evicts.
        while not self.running and self.paused and not self._has_room():
            self.release(next(iter(self.paused)))
        free = sorted(self.free_slots)[: len(self.waiting)]
        new_prompts, started = [], []
        # Once any prompt has to be computed, as many are as have room, since that is cheaper together.
        if free and self.waiting[len(free) - 1].prompt.slot < 0:
            for slot in sorted(self.free_prompt_slots)[: len(self.waiting_prompts)]:
                prompt = self.waiting_prompts.popleft()
                prompt.slot = slot
                self.free_prompt_slots.remove(slot)
                new_prompts.append(prompt)
        for slot in free:
            if self.waiting[0].prompt.slot >= 0:
                sequence = self.running[slot] = self.waiting.popleft()
                sequence.slot = slot
                self.free_slots.remove(slot)
                started.append(sequence)
        return new_prompts, started

    def pause(self, sequence: Sequence, reply: list[int]) -> None:
        sequence.history = [*sequence.request.prompt, *reply]
        sequence.cached = sequence.start + len(reply) - 1
        self.paused[sequence.context] = self.running.pop(sequence.slot)

    def resume(self, context: int, request: Request) -> Sequence | None:
        """Run the context's next turn in its slot. None if it has no slot, or if the turn doesn't fit what is there."""
        sequence = self.paused.get(context)
        if sequence is None or request.prompt[: len(sequence.history)] != sequence.history:
            return None
        if len(request.prompt) - len(sequence.prompt.token_ids) + request.max_new_tokens > self.shape.new_tokens:
            return None
        sequence.request, sequence.sample = request, 0
        self.running[sequence.slot] = self.paused.pop(context)
        return sequence

    def release(self, context: int) -> None:
        """Free the slot of a paused context, if it still has one."""
        if sequence := self.paused.pop(context, None):
            self.free_slots.add(sequence.slot)
            sequence.prompt.users -= 1
            if not sequence.prompt.users:
                self.free_prompt_slots.add(sequence.prompt.slot)

    def layout(self, size: int) -> tuple[list[int], list[int], list[int]]:
        """`DecodeBatch`'s slots, cells and rows. Idle slots fill it up to `size`: they take cell 0, and are ignored."""
        idle = [slot for slot in range(self.shape.rows) if slot not in self.running]
        slots = sorted([*self.running, *idle[: size - len(self.running)]])
        cell_of_row, row_of_cell = [0] * size, [0] * (self.shape.prompts * self.rows_per_prompt)
        taken = [0] * self.shape.prompts
        for row, slot in enumerate(slots):
            if slot in self.running:
                prompt = self.running[slot].prompt.slot
                cell_of_row[row] = prompt * self.rows_per_prompt + taken[prompt]
                row_of_cell[cell_of_row[row]] = row
                taken[prompt] += 1
        return slots, cell_of_row, row_of_cell
