"""The tokens that end a reply. Training teaches them, sampling stops on them, and an export names them."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

REPLY = "\ue000reply\ue001"  # private-use characters, which no template holds
# Where gpt-oss, Llama 3, GLM and Gemma 4 stop to wait for a tool's result.
END_OF_CALLS = ("<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>")


def stop_token_ids(tokenizer: Any, model_eos: int | Sequence[int] | None = None) -> list[int]:
    """The `eos_token_id` of a model's generation config, then the tokenizer's EOS and the template's turn endings."""
    own = [] if model_eos is None else [model_eos] if isinstance(model_eos, int) else list(model_eos)
    eos = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    ending = _end_of_turn(tokenizer)
    # Some templates close the reply, and then the turn with a stop token. Training teaches both, so that one is enough.
    taught = [eos, *ending[:1]] if {eos, *own}.isdisjoint(ending) else [eos]
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    taught += [added.get(text) for text in END_OF_CALLS if text in str(tokenizer.chat_template)]
    return own + [token for token in dict.fromkeys(taught) if token is not None and token not in own]


def generation_config(model: Any, tokenizer: Any) -> Any:
    """A copy of the model's own, which stops on all of `stop_token_ids`."""
    config = copy.deepcopy(model.generation_config)
    stops = [] if tokenizer is None else stop_token_ids(tokenizer, config.eos_token_id)
    if stops and stops != [config.eos_token_id]:
        config.eos_token_id = stops
    return config


def _end_of_turn(tokenizer: Any) -> list[int]:
    """The special tokens that the chat template puts right after a reply. Ordinary text can't be a stop token."""
    if not tokenizer.chat_template:
        return []
    text = _text_after_reply(tokenizer, ["user", "assistant"])
    if not text:  # as in GLM's template, where the next turn's role ends a reply
        text = _text_after_reply(tokenizer, ["user", "assistant", "user"])
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    return list(takewhile(special.__contains__, tokenizer(text, add_special_tokens=False)["input_ids"]))


def _text_after_reply(tokenizer: Any, roles: list[str]) -> str:
    from jinja2 import TemplateError

    texts = [REPLY if role == "assistant" else "Hello" for role in roles]
    as_parts = [[{"type": "text", "text": text}] for text in texts]  # which the templates of vision models need
    for contents in (texts, as_parts):
        chat = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        with suppress(TemplateError, TypeError, ValueError):  # the template needs more than a plain chat
            if REPLY in (text := tokenizer.apply_chat_template(chat, tokenize=False)):
                return text.partition(REPLY)[2].strip()
    return ""
