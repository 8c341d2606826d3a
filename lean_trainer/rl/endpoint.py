"""`policy.chat` behind OpenAI's chat completions. Each rank serves its own episodes, on loopback."""

import asyncio
import hashlib
import json
import logging
import os
import resource
import secrets
import socket
import threading
import time
import urllib.request
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from lean_trainer.data.chat.messages import Message, with_arguments
from lean_trainer.errors import masked
from lean_trainer.rl.config import GRPOConfig
from lean_trainer.rl.policy import Call, LimitReached, Submit, stop_strings
from lean_trainer.rl.prompts import PromptTooLong

logger = logging.getLogger("lean_trainer")
Json = dict[str, Any]

HOST, MODEL = "127.0.0.1", "policy"
MAX_BODY_MIB = 4  # about a million tokens
OPEN_FILES = 65536  # a waiting request takes two, and the usual soft limit is 1024

# A request's fields. One that is null is unset, and one that is in none of these tables is refused.
HONOURED = {"model", "messages", "tools", "stop", "max_tokens", "max_completion_tokens", "stream", "stream_options"}
HONOURED |= {"return_token_ids"}  # vLLM's name
NO_EFFECT_ON_REPLY = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
NO_EFFECT_ON_REPLY |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# The agent relies on these, so any other value is refused.
ONLY_VALUES: dict[str, list[Any]] = {
    "n": [1],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
    "modalities": [["text"]],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
}
# These only steer the sampling, which must be what the loss assumes. Any other value is overruled, with a warning.
SAMPLED_WITH: Json = {
    "top_p": 1,
    "top_k": None,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "seed": None,
    "parallel_tool_calls": True,
    "reasoning_effort": None,
    "verbosity": None,
}
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class Server:
    """It has its own thread and event loop, so an agent that blocks its loop on a request still gets the reply."""

    def __init__(self, episodes: Mapping[str, Submit], config: GRPOConfig) -> None:
        _bypass_proxies()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
        listener = socket.create_server((HOST, 0), backlog=OPEN_FILES)
        self.url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        stopped: Future[None] = Future()
        serving = _serve(Api(episodes, config), listener, stopped)
        self._thread = threading.Thread(target=asyncio.run, args=(serving,), daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, stopped.set_result, None)

    def close(self) -> None:
        self._stop()
        self._thread.join()


async def _serve(api: "Api", listener: socket.socket, stopped: Future[None]) -> None:
    app = web.Application(client_max_size=MAX_BODY_MIB * 2**20)
    app.router.add_route("*", "/{path:.*}", api.handle)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=OPEN_FILES).start()
    await asyncio.wrap_future(stopped)
    await runner.cleanup()


def _bypass_proxies() -> None:
    """Clients would send even a loopback request, with its key and prompt, to a proxy that the environment names."""
    proxies = urllib.request.getproxies()
    if proxies.keys() & {"http", "all"} and not {HOST, "*"} & set(proxies.get("no", "").split(",")):
        for name in ("no_proxy", "NO_PROXY"):
            os.environ[name] = ",".join(filter(None, [os.environ.get(name) or proxies.get("no"), HOST]))


class Refusal(Exception):
    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        self.error = {"message": masked(message), "type": "invalid_request_error", "param": param, "code": code}


@dataclass
class Received:
    """A call that came over HTTP, kept until its episode is over in case it is retried."""

    digest: bytes
    call: Call
    is_awaited: bool = True
    was_dropped: bool = False  # its client hung up before the reply


class Api:
    def __init__(self, episodes: Mapping[str, Submit], config: GRPOConfig) -> None:
        self._episodes, self._config = episodes, config
        self._sampled_with = SAMPLED_WITH | {"temperature": config.temperature}
        self._received: weakref.WeakKeyDictionary[Submit, list[Received]] = weakref.WeakKeyDictionary()
        self._warned: set[str] = set()

    async def handle(self, request: web.Request) -> web.Response:
        try:
            response = await self._route(request)
        except Refusal as refusal:
            response = web.json_response({"error": refusal.error}, status=refusal.status)
        response.force_close()  # agents seldom close their clients, whose idle connections would pile up
        return response

    async def _route(self, request: web.Request) -> web.Response:
        submit = self._episodes.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if submit is None:
            raise Refusal("The key isn't the policy.api_key of a running episode.", status=401, code="invalid_api_key")
        if (request.method, request.path) == ("POST", "/v1/chat/completions"):
            return await self._chat(request, submit)
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "lean_trainer"}
            return web.json_response({"object": "list", "data": [model]})
        problem = f"There is no {request.method} {request.path:.100}. Have the agent use POST /v1/chat/completions."
        raise Refusal(problem, status=404, code="unknown_url")

    async def _chat(self, request: web.Request, submit: Submit) -> web.Response:
        try:
            raw = await request.read()
            body = _fields(json.loads(raw), "The body")
            call = self._call_of(body)
            wants_usage = _fields(body.get("stream_options", {}), "stream_options").get("include_usage")
        except web.HTTPRequestEntityTooLarge:
            raise Refusal(f"The body is over {MAX_BODY_MIB} MiB.", status=413, code="request_too_large") from None
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The request can't be read: {error}") from None
        try:
            call = await self._sample_once(call, submit, request, hashlib.sha256(raw).digest())
        except Exception as error:
            is_too_long = isinstance(error, LimitReached) or isinstance(error.__context__, PromptTooLong)
            raise Refusal(str(error), code="context_length_exceeded" if is_too_long else None) from None
        completion = _completion(call, body)
        if not body.get("stream"):
            return web.json_response(completion)
        events = [*map(json.dumps, _chunks(completion, with_usage=bool(wants_usage))), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")

    async def _sample_once(self, call: Call, submit: Submit, request: web.Request, digest: bytes) -> Call:
        """The answered call. Equal requests are separate calls, unless the first was dropped or the client says so."""
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's clients send this
        earlier = self._received.setdefault(submit, [])
        equal = [each for each in reversed(earlier) if each.digest == digest and not each.is_awaited]
        repeated = [each for each in equal if each.was_dropped] or (equal if is_retry else [])
        received = repeated[0] if repeated else Received(digest, call)
        if not repeated:
            submit(call)
            earlier.append(received)
        received.is_awaited = True
        try:
            await asyncio.wrap_future(received.call.result)  # aiohttp cancels this if the client hangs up
        finally:
            received.is_awaited = False
            received.was_dropped = request.transport is None or request.transport.is_closing()
        return received.call

    def _call_of(self, body: Json) -> Call:
        for name, value in body.items():
            self._check_field(name, value)
        limit, most = body.get("max_completion_tokens", body.get("max_tokens")), self._config.max_new_tokens
        if limit is not None and (type(limit) is not int or limit < 1):
            raise Refusal(f"max_tokens must be a whole number above 0, not {limit!r:.100}.", param="max_tokens")
        if (limit or 0) > most:
            self._overrule("max_tokens", limit, f"A reply has at most the run's max_new_tokens={most}.")
        tools = _items(body.get("tools", []), "tools")
        for tool in tools:
            if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
                raise Refusal("Only function tools, each with a name, are supported.", param="tools")
            if tool["function"].get("strict"):
                self._overrule("strict", True, "Nothing holds a tool call's arguments to their schema.")
        return Call(
            messages=[_message(each) for each in _items(body.get("messages"), "messages")],
            tools=[] if body.get("tool_choice") == "none" else tools,
            max_new_tokens=limit,
            stop=stop_strings(body.get("stop")),
            over_http=True,
        )

    def _check_field(self, name: str, value: Any) -> None:
        if name in self._sampled_with:
            if value != self._sampled_with[name]:
                settings = f"the run's own settings, at temperature {self._config.temperature}"
                self._overrule(name, value, f"Replies are sampled, and trained on, with {settings}.")
        elif name in ONLY_VALUES:
            if value not in ONLY_VALUES[name]:
                allowed = " or ".join(map(json.dumps, ONLY_VALUES[name]))
                raise Refusal(f"{name} can only be {allowed} here.", code="unsupported_value", param=name)
        elif name not in HONOURED | NO_EFFECT_ON_REPLY:
            raise Refusal(f"{name:.100} is not supported here.", code="unsupported_parameter", param=name)

    def _overrule(self, name: str, value: Any, reason: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            logger.warning("The agent asks for %s=%.100r, and doesn't get it. %s", name, value, reason)


# From OpenAI's messages to transformers', and back


def _fields(value: Any, title: str) -> Json:
    if not isinstance(value, dict):
        raise Refusal(f"{title} must be a JSON object.")
    return {name: each for name, each in value.items() if each is not None}


def _items(value: Any, name: str) -> list[Json]:
    if not isinstance(value, list):
        raise Refusal(f"{name} must be a list.", param=name)
    return [_fields(item, f"Each item of {name}") for item in value]


def _message(given: Json) -> Message:
    """Clients add keys of their own to a reply that they pass back, and none of those is shown to the model."""
    role, content = ROLES.get(str(given.get("role"))), given.get("content", "")
    if role is None:
        raise Refusal(f"A message's role must be one of: {', '.join(ROLES)}.", param="messages")
    if not isinstance(content, str):
        parts = _items(content, "content")
        if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts):
            raise Refusal("A message may hold only text: no image, audio or file.", param="messages")
        content = "".join(part["text"] for part in parts)
    message: Message = {"role": role, "content": content} | _only(given, "name", "reasoning_content", "tool_call_id")
    for call in _items(given.get("tool_calls", []), "tool_calls"):
        function = _only(_fields(call.get("function"), "A tool call's function"), "name", "arguments")
        message.setdefault("tool_calls", []).append(_only(call, "id", "type") | {"function": function})
    return message


def _only(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}


def _completion(call: Call, body: Json) -> Json:
    message, (prompt_ids, sampled) = with_arguments(call.result.result(), as_json=True), call.sampled
    reason = "stop" if sampled.finished else "length"
    if "tool_calls" in message:
        message, reason = message | {"content": message["content"] or None}, "tool_calls"
    choice = {"index": 0, "message": message, "finish_reason": reason}
    usage = {"prompt_tokens": len(prompt_ids), "completion_tokens": len(sampled.token_ids)}
    completion = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.get("model", MODEL),
        "choices": [choice],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }
    if body.get("return_token_ids"):
        completion["prompt_token_ids"], choice["token_ids"] = prompt_ids, sampled.token_ids
    return completion


def _chunks(completion: Json, *, with_usage: bool) -> Iterator[Json]:
    """The sampler gives whole replies, so a stream is the reply in one piece, and then why it ended."""
    head = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    choice = dict(completion["choices"][0])
    delta = dict(choice.pop("message"))
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    yield completion | head | {"choices": [choice | {"delta": delta, "finish_reason": None}], "usage": None}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": completion["usage"]}
