"""What an agent calls. A call only joins a queue: the thread that runs the sampler does the work."""

import asyncio
import operator
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lean_trainer.errors import UsageError, require_in_range
from lean_trainer.rl.config import GRPOConfig
from lean_trainer.rl.episode import own_copy
from lean_trainer.sampling import Completion

if TYPE_CHECKING:
    from lean_trainer.rl.endpoint import Server

Order = tuple[int, ...]
# The task or thread that is running, where in the episode it was started, and how many calls it has made.
_caller: ContextVar[tuple[object, Order, int]] = ContextVar("caller")


class LimitReached(Exception):
    """A call has no room for a reply, or is past `max_turns`. Left uncaught, it ends the episode, which is kept."""


@dataclass(eq=False, kw_only=True)
class Call:
    """It has `messages` or `token_ids`."""

    messages: list[Any] | None = None
    tools: list[Any] = field(default_factory=list)
    token_ids: list[int] | None = None
    max_new_tokens: int | None = None
    stop: tuple[str, ...] = ()
    over_http: bool = False
    order: Order = ()
    result: Future[Any] = field(default_factory=Future)
    sampled: tuple[list[int], Completion] = field(init=False)  # the prompt's ids and the reply, set before `result`

    def __post_init__(self) -> None:
        self.result.set_running_or_notify_cancel()  # a call is sampled even if the agent stops waiting for it


Submit = Callable[[Call], None]


class Endpoint:
    """The running episodes by their keys, and the HTTP server, which is imported and started on first use."""

    def __init__(self, config: GRPOConfig) -> None:
        self.episodes: dict[str, Submit] = {}
        self._config, self._lock = config, threading.Lock()
        self._server: Server | None = None

    def url(self) -> str:
        from lean_trainer.rl.endpoint import Server

        with self._lock:
            self._server = self._server or Server(self.episodes, self._config)
            return self._server.url

    def close(self) -> None:
        with self._lock:
            if self._server:
                self._server.close()
            self._server = None


class Policy:
    """The model being trained, as one episode sees it. In an async agent, await what these methods return."""

    def __init__(self, submit: Submit, restart_timeout: Callable[[], None], endpoint: Endpoint) -> None:
        self._submit, self._endpoint = submit, endpoint
        self.api_key = f"sk-{secrets.token_hex(24)}"  # good for this episode alone. `masked` knows this form.
        self.restart_timeout = restart_timeout  # gives the agent a whole `step_timeout` from now, as a reply does

    @property
    def base_url(self) -> str:
        """Where an OpenAI client with `api_key` reaches `chat`."""
        return self._endpoint.url()

    def chat(
        self, messages: Any, *, tools: Sequence[Any] = (), max_new_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Any:
        """The assistant's next message, as a dict. With `tools` (functions or schemas) it may have `tool_calls`.

        Messages that continue an earlier call and its reply go on from those very tokens. For a base model the
        conversation may be a string, or a list that starts with one. The reply ends with the token that completes one
        of the `stop` strings, and its content ends before that string.
        """
        messages = [messages] if isinstance(messages, str) else own_copy(list(messages))
        call = Call(messages=messages, tools=list(tools or ()), max_new_tokens=max_new_tokens, stop=stop_strings(stop))
        return self._call(call)

    def generate(self, token_ids: Sequence[int], *, max_new_tokens: int | None = None) -> Any:
        """A `Completion` of these tokens."""
        return self._call(Call(token_ids=[operator.index(token) for token in token_ids], max_new_tokens=max_new_tokens))

    def _call(self, call: Call) -> Any:
        require_in_range("max_new_tokens", call.max_new_tokens, at_least=1)
        call.order = _next_order()
        self._submit(call)
        return asyncio.wrap_future(call.result) if _current_task() else call.result.result()


def stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop or ()
    if not (isinstance(strings, list | tuple) and all(isinstance(each, str) and each for each in strings)):
        raise UsageError(f"stop must be a string or a list of strings, none of them empty, not {stop!r:.100}.")
    return tuple(strings)


def start_counting_calls() -> None:
    """Make this task or thread the episode's main one."""
    _caller.set((_current_task() or threading.current_thread(), (), 0))


def _next_order() -> Order:
    """A key that sorts calls as the agent's code orders them, whichever of its tasks happened to be faster.

    The calls of a task come after those that its parent made before starting it, and before the parent's next.
    """
    if (caller := _caller.get(None)) is None:  # a thread of the agent's own
        return ()
    owner, prefix, count = caller
    if owner is not (current := _current_task() or threading.current_thread()):
        prefix, count = (*prefix, count, 0), 0
    _caller.set((current, prefix, count + 1))
    return (*prefix, count, 1)


def _current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # no event loop runs on this thread
        return None
