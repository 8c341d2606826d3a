"""A vLLM server's HTTP interface, and whether it was started as a run needs it."""

import asyncio
import logging
import shlex
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from ipaddress import ip_address
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from transformers import PreTrainedConfig

from lean_trainer.errors import TrainingError, UsageError, masked, masked_settings, printable
from lean_trainer.models.structure import is_peft, without_peft

T = TypeVar("T")
logger = logging.getLogger("lean_trainer")
MOST_REQUESTS = 256  # at a time, from one rank
FIRST_PAUSE, LONGEST_PAUSE, CONNECT_SECONDS = 0.25, 5.0, 10.0
SHAPE = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts


class Unavailable(Exception):
    """The server may answer later."""


class ConnectionLost(Unavailable):
    pass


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
        self._timeout, self._retry_seconds = timeout, retry_seconds
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._slots = asyncio.Semaphore(MOST_REQUESTS)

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

        timeout = httpx2.Timeout(self._timeout, connect=min(self._timeout, CONNECT_SECONDS))
        # No connection is kept: the server closes idle ones during an update, which would look like an outage.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        # With a transport of its own, the client ignores HTTP_PROXY and the like.
        direct = httpx2.AsyncHTTPTransport(limits=limits) if self.is_local else None
        return httpx2.AsyncClient(
            base_url=self.url, auth=self._login, headers=self._headers, timeout=timeout, limits=limits, transport=direct
        )

    async def request(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST the body, or with none, GET. Returns the answer's JSON, or None if it has none."""
        import httpx2

        try:
            async with self._slots:
                response = await self._client.request("GET" if body is None else "POST", route, json=body)
        except httpx2.TransportError as error:
            raise ConnectionLost(f"{route} failed with {type(error).__name__}: {error}".removesuffix(": ")) from None
        if not response.is_success:
            problem = printable(f"{route} answered {response.status_code}: {masked(response.text):.400}")
            # vLLM answers 503 while it is paused, and 500 once its engine has died. A proxy answers 502 or 504.
            if response.status_code in (502, 503, 504) or (response.status_code == 500 and route == "/v1/completions"):
                raise Unavailable(problem)
            raise Refused(f"The vLLM server at {self.url} refused a request: {problem}", response.status_code)
        return response.json() if response.headers.get("content-type", "").startswith("application/json") else None

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Start the attempt again while the server is unavailable, for up to `retry_seconds`."""
        since, pause = None, FIRST_PAUSE
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                if since is None:
                    since = time.monotonic()
                    logger.warning(
                        "Waiting up to %g s for the vLLM server: %s", self._retry_seconds, masked(str(error))
                    )
                if time.monotonic() - since >= self._retry_seconds:
                    raise TrainingError(
                        f"The vLLM server at {self.url} has been unavailable for {self._retry_seconds:g} s: {error}"
                    ) from None
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def config(self) -> dict[str, Any]:
        return (await self.request("/server_info?config_format=json"))["vllm_config"]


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


def misfits(server: dict[str, Any], model: Any, longest: int) -> list[str]:
    """`server` is its `vllm_config`."""
    served, found = server["model_config"], []
    if (mode := served.get("logprobs_mode")) != "processed_logprobs":
        found.append(f"its log-probabilities are {mode}, which ignore the temperature")
    if served["max_model_len"] < longest:
        found.append(
            f"it cuts rows at {served['max_model_len']} tokens, and this run's may have {longest} (to lower that, set "
            "max_new_tokens or max_episode_tokens)"
        )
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


def _text_config(name: str) -> dict[str, Any]:
    """The server tells only its model's name. If this machine lacks that config, the check after a sync has to do."""
    try:
        config, _ = PreTrainedConfig.get_config_dict(name, local_files_only=True)
    except (OSError, ValueError):
        return {}
    return config.get("text_config") or config
