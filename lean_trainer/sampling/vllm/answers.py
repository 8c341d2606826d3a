"""Each function reads the text of one route's answer. It fails on anything else, such as a proxy's page with a 200."""

import json
import math
from operator import itemgetter
from typing import Any

from lean_trainer.errors import TrainingError
from lean_trainer.sampling.protocol import Completion, SamplingSettings


def config(text: str) -> dict[str, Any]:
    found = json.loads(text)["vllm_config"]
    if not ("instance_id" in found and {"model", "max_model_len"} <= found["model_config"].keys()):
        raise ValueError("a part of the config is missing")
    return found


def base_model(text: str) -> str:
    base, *_ = (each["id"] for each in json.loads(text)["data"] if not each.get("parent"))
    return base


def results(text: str) -> list[Any]:
    return json.loads(text)["results"]


def success(text: str) -> None:
    if not text.startswith("Success"):
        raise ValueError("it reports no success")


def cache_emptied(text: str) -> None:
    if text and not json.loads(text)["success"]:  # older versions answer with no text
        raise ValueError("another client's requests keep it from emptying its prefix cache")


def group(settings: SamplingSettings, count: int, vocabulary: int, text: str) -> list[Completion]:
    """`count` completions were asked for: a whole group, or one that stands for a greedy group."""
    choices = sorted(json.loads(text)["choices"], key=itemgetter("index"))
    if [choice["index"] for choice in choices] != list(range(count)):
        raise ValueError(f"it has {len(choices)} completions, and {count} were asked for")
    return [_completion(choice, settings, vocabulary) for choice in choices] * (settings.group_size // count)


def _completion(choice: dict[str, Any], settings: SamplingSettings, vocabulary: int) -> Completion:
    if (reason := choice["finish_reason"]) not in ("stop", "length"):
        raise ValueError(f"a completion ended with {reason!r:.40}")
    ids, logprobs = choice["token_ids"] or [], choice["logprobs"]["token_logprobs"]
    if not 0 < len(ids) == len(logprobs) <= settings.max_new_tokens:
        raise ValueError(f"it has {len(ids)} token ids and {len(logprobs)} log-probabilities")
    if not all(type(token) is int and 0 <= token < vocabulary for token in ids):
        raise ValueError(f"a token id is not one of the model's {vocabulary}")
    if not all(map(math.isfinite, logprobs)):
        raise ValueError("a log-probability is not finite")
    if reason == "length" and len(ids) < settings.max_new_tokens:  # asking again wouldn't help
        raise TrainingError(
            f"The vLLM server cut a reply at {len(ids)} of {settings.max_new_tokens} tokens. Start it with "
            "--generation-config vllm, and a larger --max-model-len."
        )
    return Completion(ids, logprobs, finished=reason == "stop" or ids[-1] in settings.stop_token_ids)
