"""The built-in agents: one reply, an environment, and tools. An agent is `async def agent(policy, row)`."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lean_trainer.data.chat.messages import Message
from lean_trainer.errors import UsageError
from lean_trainer.rl.episode import own_copy
from lean_trainer.rl.policy import LimitReached, Policy, start_counting_calls
from lean_trainer.rl.tools import Toolbox
from lean_trainer.runtime.threads import Worker


@dataclass(frozen=True)
class Turn:
    """What an environment's `step` returns. Unless `done`, the model is shown `messages` and replies again."""

    messages: Sequence[Message] = ()
    reward: float = 0.0
    done: bool = False


async def reply_once(policy: Policy, row: Any) -> None:
    await policy.chat(row["prompt"])


async def play_environment(make: Callable[[Any], Any], max_turns: int, policy: Policy, row: Any) -> float:
    thread = EpisodeThread()
    making = asyncio.ensure_future(thread.call(make, deepcopy(row)))
    try:
        environment = await asyncio.shield(making)  # even one that is made too late must be closed
        opening = await thread.call(environment.reset) if hasattr(environment, "reset") else None
        if not (opening := opening or row.get("prompt")):
            raise UsageError("The row has no `prompt`, and reset() gave none.")
        messages, reward = [opening] if isinstance(opening, str) else own_copy(list(opening)), 0.0
        with suppress(LimitReached):
            for _ in range(max_turns):
                reply = await policy.chat(messages)
                turn = await thread.call(environment.step, reply["content"])
                if not isinstance(turn, Turn) or not math.isfinite(turn.reward):
                    raise TypeError(f"step() must return a Turn with a finite reward, not {turn!r:.100}")
                reward += float(turn.reward)
                if turn.done:
                    break
                messages += [reply, *own_copy(list(turn.messages))]  # the environment may use its dicts again
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            await _close(await making, thread, policy)
        raise
    await _close(environment, thread, policy)
    return reward


async def _close(environment: Any, thread: "EpisodeThread", policy: Policy) -> None:
    if hasattr(environment, "close"):
        policy.restart_timeout()
        # If the episode's own thread is stuck, closing may be what frees it.
        await asyncio.shield((EpisodeThread() if thread.is_busy else thread).call(environment.close))


async def use_tools(tools: Toolbox, max_turns: int, policy: Policy, row: Any) -> None:
    """The model calls tools, until it replies with no call."""
    thread, messages = EpisodeThread(), [row["prompt"]] if isinstance(row["prompt"], str) else list(row["prompt"])
    for _ in range(max_turns):
        reply = await policy.chat(messages, tools=tools.schemas)
        if "tool_calls" not in reply:
            return
        messages += [reply, *[await tools.answer(call, thread.call) for call in reply["tool_calls"]]]


async def run_own_agent(agent: Callable[..., Any], policy: Policy, row: Any) -> Any:
    """It gets its own copy of the row, and a thread if it is a plain function."""
    if inspect.iscoroutinefunction(agent):
        return await agent(policy, deepcopy(row))

    def run() -> Any:
        start_counting_calls()
        return agent(policy, deepcopy(row))

    return await EpisodeThread().call(run)


class EpisodeThread:
    """An episode's plain functions share one thread, since a connection may be bound to its thread."""

    is_busy = False

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """The function's result, awaited on the event loop if it is an awaitable."""

        def run() -> Any:
            self.is_busy = True
            try:
                return function(*arguments, **keywords)
            except StopIteration as error:  # which asyncio can't pass on
                raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from None
            finally:
                self.is_busy = False

        result = await asyncio.wrap_future(self._worker.submit(run))
        return await result if inspect.isawaitable(result) else result

    @cached_property
    def _worker(self) -> Worker:
        return Worker()
