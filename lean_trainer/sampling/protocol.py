"""What a trainer asks of a sampler, and how any sampler serves several turns through `sample`."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

from lean_trainer.errors import TrainingError, UsageError, require_in_range
from lean_trainer.learner import Learner

# Answers that come within this time are sampled together, so that quick environments always give the same batches.
GATHERING_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """How many completions to sample, from which distribution, and where they stop."""

    group_size: int = 1
    max_new_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy, with log-probabilities at temperature 1
    stop_token_ids: tuple[int, ...] = ()
    # These are only for a sampler that lists them in its `extra_settings`.
    stop_strings: tuple[str, ...] = ()
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0  # applied after the temperature and top_k

    def __post_init__(self) -> None:
        require_in_range("top_k", self.top_k, at_least=0)
        if not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p}.")


@dataclass
class Completion:
    """The tokens that were sampled after a prompt."""

    token_ids: list[int]  # the stop token included
    logprobs: list[float]  # in the distribution that they were drawn from
    finished: bool  # by a stop token or string, not by the length limit


def until_stop_string(completion: Completion, strings: Sequence[str], decode: Callable[[list[int]], str]) -> Completion:
    """Up to and including the token that completes the first of the strings, if there is one."""
    ids = completion.token_ids

    def has_stop(length: int) -> bool:
        return any(string in decode(ids[:length]) for string in strings)

    if not has_stop(len(ids)):
        return completion
    length = bisect.bisect_left(range(len(ids)), True, key=has_stop)
    return Completion(ids[:length], completion.logprobs[:length], finished=True)


class Sampler(Protocol):
    """What GRPO needs of an inference engine: `load_weights` and `sample`.

    One that also has `sync(learner)` gets that call, on every rank, in place of `load_weights`.
    `sample` is never called from two threads at once. A later turn of an episode comes with a group size of 1.
    """

    def load_weights(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take the policy's current weights, as `Learner.named_weights` gives them."""

    def sample(
        self, prompts: Sequence[Sequence[int]], settings: SamplingSettings, seeds: Sequence[int]
    ) -> list[list[Completion]]:
        """For each prompt, `group_size` completions that depend on its seed, not on the other prompts."""


def send_named_weights(sampler: Sampler, learner: Learner) -> None:
    """Sync through `load_weights`. All ranks call it."""
    weights = learner.named_weights(dtype=learner.dtype)
    sampler.load_weights(weights)
    for _ in weights:  # gathering each tensor is a collective, even if this rank's sampler doesn't want it
        pass


# Several turns. A context is a history that grows with each turn, and becomes one training row.


class Request(NamedTuple):
    """One completion of the prompt for each of the contexts, which are numbered by the caller."""

    prompt: list[int]
    seed: int
    max_new_tokens: int
    contexts: Sequence[int]


class Dialogue(Protocol):
    """Takes the sampler's replies, works on them in the background, and supplies the next prompts."""

    @property
    def unanswered(self) -> int:
        """How many replies `answers` has yet to answer."""

    def reply(self, context: int, completion: Completion) -> None: ...

    def answers(self, *, wait: bool, gather: float, stalled: bool = False) -> dict[int, Request | None]:
        """Contexts' next turns, or None for those that are over. A turn's prompt extends the last one and its reply.

        With `wait`, it waits for the first answer. It then waits up to `gather` seconds for all the others.
        `stalled`: the sampler has only queued requests left, and will evict unanswered contexts to start them.
        """


class SingleTurn:
    """A dialogue in which each context ends with its first reply."""

    def __init__(self) -> None:
        self.completions: dict[int, Completion] = {}
        self._new: dict[int, Request | None] = {}

    @property
    def unanswered(self) -> int:
        return len(self._new)

    def reply(self, context: int, completion: Completion) -> None:
        self.completions[context], self._new[context] = completion, None

    def answers(self, *, wait: bool, gather: float, stalled: bool = False) -> dict[int, Request | None]:
        new, self._new = self._new, {}
        return new


def converse(sampler: Sampler, requests: Sequence[Request], settings: SamplingSettings, dialogue: Dialogue) -> None:
    """Call `sample` on whichever turns are ready, each with its whole history, until all contexts are over."""
    while requests or dialogue.unanswered:
        alike: dict[tuple[int, int], list[Request]] = defaultdict(list)
        for request in requests:
            alike[len(request.contexts), request.max_new_tokens].append(request)
        for (size, limit), batch in alike.items():
            prompts, seeds = [list(request.prompt) for request in batch], [request.seed for request in batch]
            groups = sampler.sample(prompts, replace(settings, group_size=size, max_new_tokens=limit), seeds)
            if [len(group) for group in groups] != [size] * len(batch):
                raise TrainingError(f"The sampler must return {size} completions for each of {len(batch)} prompts.")
            for request, group in zip(batch, groups, strict=True):
                for context, each in zip(request.contexts, group, strict=True):
                    ids, logprobs = [*map(int, each.token_ids)], [*map(float, each.logprobs)]
                    dialogue.reply(context, Completion(ids, logprobs, bool(each.finished)))
        requests = list(filter(None, dialogue.answers(wait=True, gather=GATHERING_SECONDS).values()))
