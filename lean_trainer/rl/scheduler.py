"""Runs one rank's episodes at the same time, each as a coroutine, and passes their calls to the sampler."""

import asyncio
import itertools
import math
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Literal

from lean_trainer.errors import TrainingError, masked
from lean_trainer.rl.policy import Call, Endpoint, LimitReached, Order, Policy, start_counting_calls
from lean_trainer.rl.transcript import BadCall, Exchange, Transcript
from lean_trainer.runtime.threads import EventLoop, place_in
from lean_trainer.sampling import Completion
from lean_trainer.sampling.protocol import GATHERING_SECONDS, Request, until_stop_string

Agent = Callable[[Policy, Any], Awaitable[Any]]
Event = Call | Literal["at work", "returned"]
CLOSING_SECONDS = 5.0  # how long agents get to clean up after an error
BLOCKED_SECONDS = 3.0  # after a timeout, an event loop that doesn't answer for this long is blocked
# In lockstep, the longest silence before the ready calls go ahead. Episodes may wait for each other, as at a pool.
LOCKSTEP_SECONDS = 30.0


@dataclass(eq=False)
class RunningEpisode:
    row: Any
    transcript: Transcript
    task: asyncio.Task[None] | None = None
    sampling: int = 0  # its calls that the sampler has yet to answer
    is_done: bool = False  # its agent has returned
    timed_out: bool = False
    reached_limit: bool = False  # and its agent didn't catch that
    limits_sent: list[str] = field(default_factory=list)  # over HTTP, where the client raises an error of its own
    last_answered: Order = ()
    result: Any = None
    error: str | None = None
    fatal: BaseException | None = None
    paused: dict[Exchange, int] = field(default_factory=dict)  # the contexts whose cache the sampler keeps for it


class EpisodeScheduler:
    """The sampler's `Dialogue`. Agents run on the event loop, and all else here on the sampler's thread.

    In `lockstep` the episodes take each turn together, so that the sampler's batches, and with them its rounding, don't
    depend on timing. Otherwise a slow episode holds up no other.
    """

    def __init__(
        self,
        agent: Agent,
        episodes: Sequence[RunningEpisode],
        loop: EventLoop,
        endpoint: Endpoint,
        decode: Callable[[list[int]], str],
        *,
        timeout: float,
        lockstep: bool,
    ) -> None:
        self._endpoint, self._decode = endpoint, decode
        self._agent, self._loop, self._timeout, self._lockstep = agent, loop, timeout, lockstep
        self._episodes, self._indices = episodes, {episode: index for index, episode in enumerate(episodes)}
        self._events: SimpleQueue[tuple[RunningEpisode, Event]] = SimpleQueue()
        self._deadlines: dict[RunningEpisode, float] = {}  # of those that are running their own code
        self._ready: list[tuple[RunningEpisode, Exchange]] = []
        self._sampling: dict[int, tuple[RunningEpisode, Exchange]] = {}  # by context
        self._released: list[int] = []
        self._contexts = itertools.count()
        self._is_closed = False

    def start(self, group_seeds: Sequence[int] | None) -> list[Request]:
        """The first calls. Given its seed, a group that starts alike shares one request, and so its prompt's work."""
        self._deadlines = dict.fromkeys(self._episodes, time.monotonic() + self._timeout)
        self._loop.call_soon(self._start_tasks)
        if group_seeds is None:
            return list(filter(None, self.answers(wait=True, gather=GATHERING_SECONDS).values()))
        self._receive(math.inf)
        requests: list[Request] = []
        size = len(self._episodes) // len(group_seeds)
        groups = itertools.groupby(
            self._requests().items(), key=lambda item: self._indices[self._sampling[item[0]][0]] // size
        )
        for group, members in groups:
            contexts, own = zip(*members, strict=True)
            is_alike = len(own) == size and all(request.prompt == own[0].prompt for request in own)
            requests += [own[0]._replace(seed=group_seeds[group], contexts=contexts)] if is_alike else own
        return requests

    def _start_tasks(self) -> None:
        for episode in self._episodes:
            episode.task = asyncio.create_task(self._run(episode))
            episode.task.add_done_callback(partial(self._report_end, episode))

    async def _run(self, episode: RunningEpisode) -> None:
        start_counting_calls()
        submit = partial(self._submit, episode)
        policy = Policy(submit, partial(self._events.put, (episode, "at work")), self._endpoint)
        self._endpoint.episodes[policy.api_key] = submit
        try:
            episode.result = await self._agent(policy, episode.row)
        except* LimitReached:
            episode.reached_limit = True
        except* TrainingError as errors:
            episode.fatal = _first_of(errors)
        except* BaseException as errors:  # sys.exit() too
            error = _first_of(errors)
            if any(limit in f"{error} {error.__cause__}" for limit in episode.limits_sent):
                episode.reached_limit = True
            else:
                place = place_in(traceback.extract_tb(error.__traceback__))
                episode.error = episode.error or f"it raised {masked(repr(error)):.300} at {place}"
        finally:
            del self._endpoint.episodes[policy.api_key]

    def _submit(self, episode: RunningEpisode, call: Call) -> None:
        if call.over_http:  # It follows the replies that its agent may have seen. Calls that tie are sorted by seed.
            call.order = (*episode.last_answered, -1)
        self._events.put((episode, call))
        if self._is_closed:  # looked at second, so that either `close` finds the call or this line finds it closed
            raise BadCall("This episode is over.")

    def _report_end(self, episode: RunningEpisode, _: object) -> None:
        self._events.put((episode, "returned"))

    @property
    def unanswered(self) -> int:
        return len(self._deadlines) + len(self._ready) + len(self._released)

    def reply(self, context: int, completion: Completion) -> None:
        episode, exchange = self._sampling[context]
        # A call's own stop strings are applied after sampling, which gives the same tokens, with any sampler.
        call, completion = exchange.call, until_stop_string(completion, exchange.call.stop, self._decode)
        reply = episode.transcript.complete(exchange, completion)
        del self._sampling[context]  # only now, so that `close` finds the call if that raised
        episode.paused[exchange] = context
        episode.sampling -= 1
        episode.last_answered = max(episode.last_answered, call.order)
        call.sampled = exchange.ids, completion
        call.result.set_result(reply)
        if episode.is_done:
            self._release(episode)
        elif not episode.sampling:
            self._deadlines[episode] = time.monotonic() + self._timeout

    def answers(self, *, wait: bool, gather: float, stalled: bool = False) -> dict[int, Request | None]:
        if self._lockstep and not (wait or stalled):
            return {}
        if self._lockstep:
            self._receive_in_lockstep(stalled)
        while wait and self._deadlines and not (self._ready or self._released):
            self._receive(math.inf, first_only=True)
        self._receive(gather)
        if wait and not (self._ready or self._released):  # all wait for the sampler, which needs their slots
            for episode in self._episodes:
                self._release(episode)
        requests, released, self._released = self._requests(), self._released, []
        return {**dict.fromkeys(sorted(released)), **requests}

    def _receive_in_lockstep(self, stalled: bool) -> None:
        while self._deadlines and self._lockstep:
            self._lockstep = self._receive(LOCKSTEP_SECONDS, first_only=True) or not (self._ready or stalled)
        self._loop.blocked_at(BLOCKED_SECONDS)  # lets an agent that makes several calls at once make them all
        while any(exchange.call.over_http for _, exchange in self._ready):  # and requests get time to arrive
            time.sleep(GATHERING_SECONDS)
            if not self._receive(0):
                break

    def _requests(self) -> dict[int, Request]:
        """A call goes on in its parent's context, unless another has."""
        requests, ready, self._ready = {}, self._ready, []
        for episode, exchange in sorted(ready, key=lambda pair: (self._indices[pair[0]], pair[1].seed)):
            context = episode.paused.pop(exchange.parent) if exchange.parent in episode.paused else next(self._contexts)
            self._sampling[context] = episode, exchange
            limit = episode.transcript.max_new_tokens(exchange)
            requests[context] = Request(list(exchange.ids), exchange.seed, limit, [context])
        return requests

    def _receive(self, seconds: float, *, first_only: bool = False) -> bool:
        """Take in calls and ends, waiting up to `seconds` for agents that are at work. Returns whether any came."""
        end, has_come = time.monotonic() + seconds, False
        while True:
            may_wait = self._deadlines and not (first_only and has_come)
            # Deadlines are added in their order, so the first is the earliest.
            until = min(end, next(iter(self._deadlines.values()))) if may_wait else 0.0
            try:
                self._handle(*self._events.get(timeout=max(0.0, until - time.monotonic())))
                has_come = True
            except Empty:
                if not self._time_out() and (not may_wait or time.monotonic() >= end):
                    return has_come

    def _handle(self, episode: RunningEpisode, event: Event) -> None:
        if isinstance(event, Call):
            self._accept(episode, event)
        elif event == "returned":
            self._end(episode)
        elif self._deadlines.pop(episode, None):
            self._deadlines[episode] = time.monotonic() + self._timeout
        if episode.fatal:  # only now, or `close` would wait for an agent that has returned
            raise episode.fatal

    def _accept(self, episode: RunningEpisode, call: Call) -> None:
        try:
            if episode.is_done or episode.timed_out:
                raise BadCall("This episode is over.")
            self._ready.append((episode, episode.transcript.add(call)))
        except BaseException as error:
            # Whatever is wrong with a request is its own episode's trouble.
            if not isinstance(error, Exception if call.over_http else (BadCall, LimitReached)):
                call.result.set_exception(BadCall("The run has failed."))
                raise
            if call.over_http and isinstance(error, LimitReached):
                episode.limits_sent.append(str(error))
            call.result.set_exception(error)
        else:
            episode.sampling += 1
            self._deadlines.pop(episode, None)

    def _end(self, episode: RunningEpisode) -> None:
        episode.is_done = True
        self._deadlines.pop(episode, None)
        self._release(episode)

    def _release(self, episode: RunningEpisode) -> None:
        self._released += episode.paused.values()
        episode.paused.clear()

    def _time_out(self) -> bool:
        """Cancel the agents that are past their deadline, and give up on those that are past it again."""
        now = time.monotonic()
        late = list(itertools.takewhile(lambda episode: self._deadlines[episode] <= now, self._deadlines))
        if late and (place := self._loop.blocked_at(BLOCKED_SECONDS)):
            raise TrainingError(
                f"Async code blocks the event loop at {place}, so no episode can go on (step_timeout). Make that "
                "function a plain one, which gets a thread, or await the call."
            )
        if not late or not self._events.empty():  # they may only have been held up by another
            return bool(late)
        for episode in late:
            del self._deadlines[episode]
            if episode.timed_out:
                self._end(episode)
            else:
                episode.timed_out, episode.error = True, episode.error or "it took too long (step_timeout)"
                self._deadlines[episode] = time.monotonic() + self._timeout
                self._loop.call_soon(partial(_cancel, episode))
        return True

    def close(self) -> None:
        """Cancel the agents that an error has left running, and give them a moment to clean up."""
        self._is_closed = True
        running = {episode for episode in self._episodes if not episode.is_done}
        for episode in running:
            self._loop.call_soon(partial(_cancel, episode))
        calls = [exchange.call for _, exchange in (*self._ready, *self._sampling.values())]
        end = time.monotonic() + CLOSING_SECONDS
        with suppress(Empty):
            while running or not self._events.empty():
                episode, event = self._events.get(timeout=max(0.0, end - time.monotonic()))
                if isinstance(event, Call):
                    calls.append(event)
                elif event == "returned":
                    running.discard(episode)
        for call in calls:  # a plain function can't be cancelled, and would wait for ever
            call.result.set_exception(BadCall("This episode is over."))


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _cancel(episode: RunningEpisode) -> None:
    if episode.task:
        episode.task.cancel()
