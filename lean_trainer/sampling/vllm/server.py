"""A vLLM server's HTTP interface, and whether it was started as a run needs it."""

import asyncio
import logging
import math
import random
import re
import shlex
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import formatdate, parsedate_to_datetime
from functools import cached_property
from ipaddress import ip_address
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from transformers import PreTrainedConfig

from lean_trainer.errors import TrainingError, UsageError, masked, masked_settings, printable
from lean_trainer.models.structure import is_peft, without_peft
from lean_trainer.sampling.vllm import answers

T = TypeVar("T")
Json = dict[str, Any]
logger = logging.getLogger("lean_trainer")
MOST_REQUESTS = 256  # at a time, from one rank
MOST_ERRORS = 8  # 500s to one control request. A proxy's are over sooner.
LOOKS_PER_PROCESS = 32  # a connection reaches any one of the API processes, so a known one may take a while to come up
FIRST_PAUSE, LONGEST_PAUSE, CONNECT_SECONDS, POLL_SECONDS, SECONDS_BETWEEN_WARNINGS = 0.25, 5.0, 10.0, 10.0, 60.0
JITTER = random.SystemRandom()  # not the global generator, which rewards may draw from
TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total.*", re.MULTILINE)
SHAPE = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts


class Failed(Exception):
    """One try of a request. Its text follows the route's name."""

    def __init__(self, problem: str, status: int = 0, retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.status, self.retry_after = status, retry_after


class Refused(TrainingError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, url: str, *, api_key: str | None, timeout: float, retry_seconds: float) -> None:
        parts = _parse(url)
        # The password leaves the URL here, so that no message and no library's log can show it.
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/").removesuffix("/v1")
        self._login = (unquote(parts.username or ""), unquote(parts.password or "")) if "@" in parts.netloc else None
        if self._login and api_key:
            logger.warning("The vLLM server gets the login in its URL and not the API key: a request has room for one.")
        masked_settings({"api_key": api_key, "password": unquote(parts.password or "")})  # an answer may quote them
        self._timeout, self._retry_seconds, self._poll_seconds = timeout, retry_seconds, min(POLL_SECONDS, timeout / 4)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._slots, self._polling = asyncio.Semaphore(MOST_REQUESTS), asyncio.Lock()
        self._answered_at = self._polled_at = self._counted_at = self._warned_at = -math.inf
        self._counters: set[str] = set()
        self._processes: set[str] = set()  # the ids that are known to be of one start of the server
        self._replaced: set[str] = set()  # those of earlier starts

    @cached_property
    def is_local(self) -> bool:
        """Whether it is reached over loopback. vLLM prints its address as 0.0.0.0, which also leads there."""
        try:
            addresses = [ip_address(found[4][0]) for found in socket.getaddrinfo(urlsplit(self.url).hostname, None)]
        except (OSError, UnicodeError):  # a name that only a proxy knows
            return False
        return all(address.is_loopback or address.is_unspecified for address in addresses)

    @cached_property
    def _client(self) -> Any:
        import httpx2

        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        # No connection is kept: the server closes idle ones during an update, which would look like an outage.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        # With a transport of its own, the client ignores HTTP_PROXY and the like.
        direct = httpx2.AsyncHTTPTransport(limits=limits) if self.is_local else None
        return httpx2.AsyncClient(
            base_url=self.url, auth=self._login, headers=self._headers, timeout=timeout, limits=limits, transport=direct
        )

    async def request(self, route: str, body: Json | None = None, *, read: Callable[[str], T]) -> T:
        """POST the body, or with none, GET. `read` gets the answer's text, and fails on one that is garbled.

        A request that fails is sent again, until the server has answered no other either for `retry_seconds`.
        """
        failing_since, pause, errors = math.inf, FIRST_PAUSE, 0
        while True:
            try:
                async with self._slots:
                    answer = _read(await self._send(route, body), read)
                self._answered_at = time.monotonic()
                return answer
            except Failed as error:
                failure, problem = error, printable(masked(f"{route} {error}"))
            # vLLM answers 500 to a load that it can't do. To a completion it means a dead engine, which may restart.
            errors += failure.status == 500 and route != "/v1/completions"
            if errors == MOST_ERRORS or (300 <= failure.status < 500 and failure.status not in (408, 429)):
                raise Refused(f"The vLLM server at {self.url} refused a request: {problem}", failure.status)
            # With 429 other ranks may be filling its queue. Otherwise the tokens that it wrote may be this request's.
            progress = await self._last_progress() if failure.status == 429 else self._answered_at
            failing_since = min(failing_since, now := time.monotonic())
            if now - max(failing_since, progress) >= self._retry_seconds or failure.retry_after > self._retry_seconds:
                raise TrainingError(
                    f"The vLLM server at {self.url} is unavailable for {self._retry_seconds:g} s or more: {problem}"
                )
            if now - self._warned_at > SECONDS_BETWEEN_WARNINGS:
                self._warned_at = now
                logger.warning("Waiting up to %g s for the vLLM server: %s", self._retry_seconds, problem)
            await asyncio.sleep(failure.retry_after + pause * JITTER.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _send(self, route: str, body: Json | None) -> Any:
        """However long the answer takes, as long as the server makes progress."""
        import httpx2

        sent_at = time.monotonic()
        response = asyncio.create_task(self._client.request("GET" if body is None else "POST", route, json=body))
        try:
            while not (await asyncio.wait([response], timeout=self._poll_seconds))[0]:
                progress = await self._last_progress()
                if time.monotonic() - max(sent_at, progress) >= self._timeout and not response.done():
                    raise Failed(f"got no answer, and the server made no progress for {self._timeout:g} s")
            return response.result()
        except httpx2.RequestError as error:
            raise Failed(f"failed with {type(error).__name__}: {error}".removesuffix(": ")) from None
        finally:
            response.cancel()  # closes the connection, and vLLM then drops the request

    async def _last_progress(self) -> float:
        """When it last answered, or its token counters last moved. With --disable-log-stats it has none."""
        import httpx2

        async with self._polling:  # one look serves all the requests that are waiting
            if time.monotonic() - self._polled_at >= self._poll_seconds:
                with suppress(httpx2.RequestError):
                    metrics = await self._client.get("/metrics", timeout=CONNECT_SECONDS)
                    if (counters := set(TOKEN_COUNTERS.findall(metrics.text))) and counters != self._counters:
                        self._counters, self._counted_at = counters, time.monotonic()
                self._polled_at = time.monotonic()
        return max(self._answered_at, self._counted_at)

    async def config(self) -> Json:
        """The `vllm_config` of whichever API process answers. --data-parallel-size N starts N, each with its own id."""
        config = await self.request("/server_info?config_format=json", read=answers.config)
        if config["instance_id"] in self._replaced:
            raise TrainingError(
                f"Several vLLM servers answer at {self.url}, and new weights would reach only one. Use one server's "
                "own address. For more GPUs, start it with --data-parallel-size."
            )
        return config

    async def still_runs(self, process: str) -> bool:
        """Whether it hasn't restarted since `process` answered. Its API processes share the engines, and end together.

        So an id that is new proves nothing until a known one answers after it, or there are more ids than processes.
        """
        known = self._processes = self._processes if process in self._processes else {process}
        seen, looks, count = set(), 0, 1
        while looks < LOOKS_PER_PROCESS * count:
            config, looks = await self.config(), looks + 1
            count = (config.get("parallel_config") or {}).get("_api_process_count", 1)
            seen.add(config["instance_id"])
            if len(known | seen) > count:
                self._replaced |= known
                break
            if config["instance_id"] in known:
                known |= seen
                return True
        return False


def _read(response: Any, read: Callable[[str], T]) -> T:
    if not response.is_success:
        wait = _retry_after(response.headers)
        status = f"{response.status_code} (Retry-After: {wait:.0f} s)" if wait else response.status_code
        raise Failed(f"answered {status}: {masked(response.text):.400}", response.status_code, wait)
    try:
        return read(response.text)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Failed(f"gave a bad answer ({type(error).__name__}: {error}): {masked(response.text):.200}") from None


def _retry_after(headers: Mapping[str, str]) -> float:
    """In seconds. A date is read by the answer's own clock, since this machine's may differ."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, TypeError):
        now = parsedate_to_datetime(headers.get("date") or formatdate(usegmt=True))
        return max(0.0, (parsedate_to_datetime(value) - now).total_seconds())
    return 0.0


def _parse(url: str) -> SplitResult:
    with suppress(ValueError):  # its text may quote a part of the password
        parts = urlsplit(url)
        is_plain = "@" not in parts.path and not parts.query and not parts.fragment
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return parts
    shown = url.rpartition("@")[2]
    hint = " In a password, write /, ? and # as %2F, %3F and %23." if "@" in url else ""
    raise UsageError(f"The vLLM server's URL must be like http://127.0.0.1:8000, not {shown!r}.{hint}")


# How it must be started


def serve_command(server: Server, model: Any, longest: int) -> str:
    variables, flags = "VLLM_SERVER_DEV_MODE=1", "--logprobs-mode processed_logprobs --generation-config vllm"
    if server.is_local:  # or vLLM would offer its control routes, which have no authentication, on every interface
        flags += f" --host 127.0.0.1 --port {urlsplit(server.url).port or 80}"
    if longest:
        flags += f" --max-model-len {longest}"
    if rank := _lora_rank(model):
        variables += " VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        flags += f" --enable-lora --max-lora-rank {next((each for each in LORA_RANKS if each >= rank), rank)}"
    if revision := getattr(without_peft(model), "hub_revision", None):
        flags += f" --revision {shlex.quote(revision)}"
    return f"{variables} vllm serve {shlex.quote(without_peft(model).name_or_path or 'MODEL')} {flags}"


def misfits(server: Json, model: Any, longest: int) -> list[str]:
    """`server` is its `vllm_config`."""
    served, found = server["model_config"], []
    if (mode := served.get("logprobs_mode")) != "processed_logprobs":
        found.append(f"its log-probabilities are {mode}, which ignore the temperature")
    if served["max_model_len"] < longest:
        found.append(
            f"it cuts rows at {served['max_model_len']} tokens, and this run's may have {longest} (to lower that, set "
            "max_new_tokens or max_episode_tokens)"
        )
    if any((server.get("parallel_config") or {}).get(f"data_parallel_{mode}_lb") for mode in ("external", "hybrid")):
        found.append("its data-parallel ranks are separate servers, and new weights would reach only one")
    own, theirs = without_peft(model).config.get_text_config(), _text_config(served["model"])
    for name in SHAPE:
        if name in theirs and hasattr(own, name) and theirs[name] != getattr(own, name):
            found.append(f"it serves {served['model']}, whose {name} is {theirs[name]}, not {getattr(own, name)}")
            break
    if (rank := _lora_rank(model)) > (server.get("lora_config") or {}).get("max_lora_rank", 0):
        found.append(f"it can't take an adapter of rank {rank}")
    return found


def _lora_rank(model: Any) -> int:
    if not is_peft(model):
        return 0
    config = model.active_peft_config
    return max([getattr(config, "r", 1), *getattr(config, "rank_pattern", {}).values()])


def _text_config(name: str) -> Json:
    """The server tells only its model's name. If this machine lacks that config, the check after a sync has to do."""
    try:
        config, _ = PreTrainedConfig.get_config_dict(name, local_files_only=True)
    except (OSError, ValueError):
        return {}
    return config.get("text_config") or config
