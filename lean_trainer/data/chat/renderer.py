"""The one way from a prompt to its text and ids, which supervised learning, DPO and RL all take."""

import functools
import json
import re
import string
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lean_trainer.data.chat.messages import Chat, Message, with_text_content
from lean_trainer.data.chat.template import ChatTemplate
from lean_trainer.data.rows import BadRow, check_size, check_turns
from lean_trainer.errors import UsageError

Offsets = list[tuple[int, int]]
RARE_LETTERS = 0x2A000  # printable, so that neither `tojson` nor `repr` in a template escapes them


def encode_prompt(
    tokenizer: Any,
    prompt: str | list[Message],
    *,
    tools: list[Any] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> list[int]:
    """Tokens to sample from.

    Messages go through the chat template, and control tokens' text inside them stays text. A string is taken as
    already rendered, so its control tokens count.
    """
    return renderer_of(tokenizer).encode_prompt(prompt, tools, template_arguments)[0]


def encode_chat(tokenizer: Any, messages: list[Message]) -> list[int]:
    """A whole chat's ids, as a reward model reads them."""
    renderer = renderer_of(tokenizer)
    return renderer.chat_ids(renderer.read_prompt(messages), as_prompt=False)


def renderer_of(tokenizer: Any) -> "Renderer":
    """A renderer's trial renderings are slow, so it is kept for as long as the tokenizer stays the same."""
    return _kept_renderer(tokenizer, str(tokenizer.chat_template), len(tokenizer), *added_tokens(tokenizer)[0])


@functools.lru_cache(maxsize=4)
def _kept_renderer(tokenizer: Any, *what_may_change: Any) -> "Renderer":
    return Renderer(tokenizer)


class Renderer:
    """A prompt goes through the chat template, unless it already has, or the tokenizer has none."""

    def __init__(self, tokenizer: Any, template_arguments: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, template_arguments)
        self.opening = added_tokens(tokenizer)[0]  # what the tokenizer puts before a text. A chat gets only its BOS
        self.bos = self.opening[:1] if self.opening[:1] == [tokenizer.bos_token_id] else []
        self._joins_next_word = functools.lru_cache(maxsize=256)(self._find_joins_next_word)

    @cached_property
    def control(self) -> "ControlText":
        return ControlText(self.tokenizer, self.template)

    def encode_prompt(
        self, prompt: Any, tools: list[Any] | None, arguments: Mapping[str, Any] | None, *, from_row: bool = False
    ) -> tuple[list[int], Chat | None]:
        """The ids, and the chat if the prompt is messages. Only a row's own prompt may be already rendered."""
        check_size([prompt, tools])
        if isinstance(prompt, str):
            if arguments:
                raise UsageError("Template arguments have no effect on a prompt that is a string. Give it as messages.")
            return with_opening(self.opening, self.ids(prompt)), None
        chat = self.read_prompt(prompt, tools, arguments)
        if from_row and self.is_rendered(chat.messages):
            return with_opening(self.bos, self.ids(chat.messages[0]["content"])), chat
        return self.chat_ids(chat, as_prompt=True), chat

    def read_prompt(
        self, messages: Any, tools: list[Any] | None = None, arguments: Mapping[str, Any] | None = None
    ) -> Chat:
        if not (isinstance(messages, list | tuple) and all(isinstance(turn, dict) for turn in messages)):
            raise BadRow("a prompt must be a string, or a list of messages that are dicts")
        check_turns(len(messages))
        messages = [with_text_content(turn) if isinstance(turn.get("content"), list) else turn for turn in messages]
        chat = self.template.adapted(Chat(messages, tools, arguments=dict(arguments or {})))
        self.template.check_arguments(chat.arguments)
        return chat

    def chat_ids(self, chat: Chat, *, as_prompt: bool) -> list[int]:
        hidden = self.control.hide(chat)
        text = self.prompt_text(hidden or chat) if as_prompt else self.template.render(hidden or chat)
        return with_opening(self.bos, self.control.encode(text)[0] if hidden else self.ids(text))

    def prompt_text(self, chat: Chat) -> str:
        """The chat, and the template's opening of the next reply."""
        text = self.template.render(chat, as_prompt=True)
        for role, is_dropped in self.template.missing_texts(chat, text, as_prompt=True).items():
            if is_dropped:
                raise BadRow(f"the chat template drops a turn whose role is {role} (pass another --chat-template)")
        return text

    @cached_property
    def reply_header(self) -> str:
        """What every rendered prompt has after its last message."""
        return self.template.after_prompt.partition("<think>")[0].rstrip()

    def is_rendered(self, prompt: Any) -> bool:
        """Whether a prompt is one text that has been through the template: it starts a turn, and a reply comes next."""
        if not (isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], dict) and self.template.exists):
            return False
        text = prompt[0].get("content")
        if not (isinstance(text, str) and (turn_tokens := self.control.turn_tokens).match(text)):
            return False
        header = self.reply_header
        if not (turn_tokens.search(header) and header in text):
            return False
        return not turn_tokens.search(text.rpartition(header)[2])

    def plain_prompt(self, prompt: list[Message], reply: str) -> tuple[str, str]:
        """A prompt's and its reply's texts for a model with no template: a line for each turn."""
        if any(message.get("tool_calls") for message in prompt):
            raise BadRow("tool calls need a chat template")
        text = "\n".join(message["content"] for message in prompt)
        if not (text[-1:].isspace() or reply[:1].isspace()):
            return text + "\n", reply
        # Most tokenizers make one token of a space and the next word. A model has never seen that space alone.
        if text[-1:].isspace() and self._joins_next_word(text[len(text.rstrip()) :]):
            return text[:-1], text[-1] + reply
        return text, reply

    def _find_joins_next_word(self, white_space: str) -> bool:
        alone = self.ids(f"a{white_space}")
        starts = string.ascii_letters + string.digits
        return any(self.ids(f"a{white_space}{start}")[: len(alone)] != alone for start in starts)

    def ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def ids_and_offsets(self, text: str, *, is_hidden: bool = False) -> tuple[list[int], Offsets]:
        """Needs a fast tokenizer. `is_hidden` says that the text is a rendering of what `control.hide` returned."""
        if is_hidden:
            return self.control.encode(text)
        # Calling the tokenizer itself takes twice as long. Each such call leaves its settings on the backend.
        backend, splits_special = self.tokenizer.backend_tokenizer, self.tokenizer.split_special_tokens
        if backend.truncation or backend.padding or backend.encode_special_tokens != splits_special:
            self.ids("a")  # which puts the default settings back
        encoding = backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets


def added_tokens(tokenizer: Any, *, target: bool = False) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text, or an encoder-decoder's target."""
    encoding = tokenizer(**{"text_target" if target else "text": "a"}, return_special_tokens_mask=True)
    ids, is_added = encoding["input_ids"], encoding["special_tokens_mask"]
    if all(is_added):  # "a" has no token, so nothing separates before from after
        split = int(ids[:1] == [tokenizer.bos_token_id])
        return ids[:split], ids[split:]
    return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]


def with_opening(opening: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(opening)] == opening else opening + ids


def end_token(tokenizer: Any) -> int:
    token = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if token is None:
        raise UsageError("The tokenizer has no end-of-text token. Set tokenizer.eos_token.")
    return token


def text_ending(tokenizer: Any, *, target: bool = False) -> list[int]:
    """All that the tokenizer puts after a text, and EOS if that lacks it."""
    after, eos = added_tokens(tokenizer, target=target)[1], end_token(tokenizer)
    return after if eos in after else [*after, eos]


class ControlText:
    """Keeps the text of a control token, such as `<|im_end|>`, as ordinary text when a message holds it.

    Before rendering, such text is replaced by an alias of the same length. After rendering, aliases and control tokens
    are swapped: the message has its text back, and the template's own tokens are aliases. A copy of the tokenizer that
    knows only the aliases as control tokens then encodes the result.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        special = {token.content for token in self._added.values() if token.special and token.content.strip()}
        tags = {token.content for token in self._added.values() if token.content.startswith(("<", "["))}
        # Some tokenizers don't mark their turn tokens as special, so also take those between a chat's turns.
        frame = template.after_prompt + template.after_earlier_reply + template.after_last_reply
        turn_tokens = {text for text in special | tags if text in frame and "think" not in text.lower()}
        turn_tokens |= special & {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
        # Other tags, such as <think> and <tool_response>, may be meant in a prompt, but never in a tool's output.
        controls = special | turn_tokens | {text for text in tags if template.contains(text)}
        initials = sorted({text[0] for text in controls})
        self._aliases = {text: chr(RARE_LETTERS + initials.index(text[0])) + text[1:] for text in controls}
        self._swaps = self._aliases | {alias: text for text, alias in self._aliases.items()}
        self._in_input, self._either = _any_of(special | turn_tokens), _any_of(self._swaps)
        self.turn_tokens = _any_of(turn_tokens)
        # An assistant's other special tokens, such as reasoning and tool tags, are the model's own to write.
        self._by_role = {"assistant": self.turn_tokens, "tool": _any_of(controls)}

    def is_in(self, text: str) -> bool:
        return bool(self._by_role["tool"].search(text))

    def hide(self, chat: Chat) -> Chat | None:
        """The chat with aliases for its control text, or None if it has none."""
        messages = [
            self._hide(turn, self._by_role.get(str(turn.get("role")), self._in_input)) for turn in chat.messages
        ]
        tools, arguments = self._hide([chat.tools, chat.arguments], self._in_input)
        if (messages, tools, arguments) == (chat.messages, chat.tools, chat.arguments):
            return None
        return replace(chat, messages=messages, tools=tools, arguments=arguments)

    def encode(self, text: str) -> tuple[list[int], Offsets]:
        """The tokens of a rendering of what `hide` returned."""
        backend, real_ids = self._alias_tokenizer
        encoding = backend.encode(self._either.sub(self._swap, text), add_special_tokens=False)
        return [real_ids.get(number, number) for number in encoding.ids], encoding.offsets

    def _swap(self, match: re.Match[str]) -> str:
        return self._swaps[match[0]]

    def _hide(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return pattern.sub(self._swap, value)
        if isinstance(value, dict):
            return {self._hide(key, pattern): self._hide(item, pattern) for key, item in value.items()}
        return [self._hide(item, pattern) for item in value] if isinstance(value, list) else value

    @cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """The copy, and the real id of each of its added tokens."""
        if not self._tokenizer.is_fast:
            raise BadRow("a message holds a control token's text, which only a fast tokenizer can keep as text")
        state = json.loads(self._tokenizer.backend_tokenizer.to_str())
        state |= {"added_tokens": [], "truncation": None, "padding": None}
        # Unlike BPE, these models would also find a control token in their own vocabulary.
        model, renamed = state["model"], self._aliases | {self._tokenizer.unk_token: self._tokenizer.unk_token}
        if model["type"] == "Unigram":
            model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
        elif model["type"] != "BPE":
            model["vocab"] = {renamed.get(piece, piece): number for piece, number in model["vocab"].items()}
        backend = Tokenizer.from_str(json.dumps(state))
        tokens = {
            number: AddedToken(
                self._aliases.get(token.content, token.content),
                **{flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")},
            )
            for number, token in self._added.items()
        }
        backend.add_tokens(list(tokens.values()))
        alias_ids = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        return backend, {alias_ids[token.content]: number for number, token in tokens.items()}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # with no texts, it never matches
