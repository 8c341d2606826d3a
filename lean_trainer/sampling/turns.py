"""Sampling several turns: what the episodes ask for, and how any sampler serves that through `sample`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from lean_trainer.errors import TrainingError
from lean_trainer.sampling.protocol import Completion, Sampler, SamplingSettings

# Steps that end within this time are sampled together, so that quick environments always give the same batches.
GATHERING_SECONDS = 0.1


class Request(NamedTuple):
    """One completion of the prompt for each of the episodes, which are numbered by the caller."""

    prompt: list[int]
    seed: int
    max_new_tokens: int
    episodes: Sequence[int]


class Dialogue(Protocol):
    """The other side of the episodes. It works on their replies in the background."""

    @property
    def unanswered(self) -> int:
        """How many replies `answers` has yet to answer."""

    def reply(self, episode: int, completion: Completion) -> None: ...

    def answers(self, *, wait: bool, gather: float, stalled: bool = False) -> dict[int, Request | None]:
        """Episodes' next turns, or None for those that are over. A turn's prompt extends the last one and its reply.

        With `wait`, it waits for the first answer. It then waits up to `gather` seconds for all the others.
        `stalled`: the sampler has only queued requests left, and will evict unanswered contexts to start them.
        """


class SingleTurn:
    """A dialogue in which each episode ends with its first reply."""

    def __init__(self) -> None:
        self.completions: dict[int, Completion] = {}
        self._new: dict[int, Request | None] = {}

    @property
    def unanswered(self) -> int:
        return len(self._new)

    def reply(self, episode: int, completion: Completion) -> None:
        self.completions[episode], self._new[episode] = completion, None

    def answers(self, *, wait: bool, gather: float, stalled: bool = False) -> dict[int, Request | None]:
        new, self._new = self._new, {}
        return new


def converse(sampler: Sampler, requests: Sequence[Request], settings: SamplingSettings, dialogue: Dialogue) -> None:
    """Call `sample` on whichever turns are ready, each with its whole history, until all episodes are over."""
    while requests or dialogue.unanswered:
        alike: dict[tuple[int, int], list[Request]] = defaultdict(list)
        for request in requests:
            alike[len(request.episodes), request.max_new_tokens].append(request)
        for (size, limit), batch in alike.items():
            prompts, seeds = [list(request.prompt) for request in batch], [request.seed for request in batch]
            groups = sampler.sample(prompts, replace(settings, group_size=size, max_new_tokens=limit), seeds)
            if [len(group) for group in groups] != [size] * len(batch):
                raise TrainingError(f"The sampler must return {size} completions for each of {len(batch)} prompts.")
            for request, group in zip(batch, groups, strict=True):
                for episode, each in zip(request.episodes, group, strict=True):
                    ids, logprobs = [*map(int, each.token_ids)], [*map(float, each.logprobs)]
                    dialogue.reply(episode, Completion(ids, logprobs, bool(each.finished)))
        requests = list(filter(None, dialogue.answers(wait=True, gather=GATHERING_SECONDS).values()))
