"""The tokens that stand between a sampled reply and the next one. The reply itself is never tokenised again."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from lean_trainer.data.chat.messages import Chat, Message, with_arguments, with_text_content
from lean_trainer.data.chat.renderer import renderer_of
from lean_trainer.data.chat.template import MARKED_REPLY, MARKER, QUESTION
from lean_trainer.data.rows import BadRow
from lean_trainer.errors import UsageError


def plain_continuation(tokenizer: Any, messages: Sequence[Message]) -> list[int]:
    """For a prompt that is a string: the messages' text as it is, with no control token in it."""
    text = "".join(message["content"] for message in map(with_text_content, messages))
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


class ChatContinuation:
    """Renders the new messages after a stand-in for the reply, and keeps what follows the stand-in.

    So a template that rewrites earlier turns changes nothing, and a turn costs the same however many came before.
    """

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], stop_strings: Collection[str]) -> None:
        if not tokenizer.is_fast:
            raise UsageError(f"Several turns need a fast tokenizer, which {type(tokenizer).__name__} is not.")
        self._tokenizer, self._stop_ids, self._stop_strings = tokenizer, set(stop_ids), stop_strings
        self._renderer, self._markup = renderer_of(tokenizer), {*tokenizer.added_tokens_decoder, *stop_ids}
        self._template = self._renderer.template
        self._template.require()
        self._needs_call = cache(self._is_shown_only_after_a_call)

    def after(self, chat: Chat, reply: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """`chat` is the episode's opening. The result closes the reply, holds the messages, and opens the next one."""
        messages = [with_text_content(message) for message in messages]
        if any(self._needs_call(message["role"]) for message in messages):
            ids = self._after_calls(chat, messages)
        else:
            ids = self._after_marker(chat, [MARKED_REPLY, *messages])
        if reply and reply[-1] in self._stop_ids:
            return ids[self._ending_length(ids, reply[-1]) :]
        return ids[self._already_written(reply, ids) :]

    def _ending_length(self, ids: list[int], sampled: int) -> int:
        """How many of the ids end the reply. The sampled stop token takes their place, even if it is another one."""
        ending = self._template.after_last_reply.strip()
        stop = next((index + 1 for index, token in enumerate(ids) if token in self._stop_ids), 0)
        if stop and ending.startswith(self._tokenizer.decode(ids[:stop]).strip()):
            return stop
        visible = (token for token in ids if self._tokenizer.decode([token]).strip())
        first, second = next(visible, -1), next(visible, -1)
        if first not in self._markup:
            return 0
        # gpt-oss ends an earlier reply with another token than the last, and a role's token follows that. GLM has no
        # ending: its stop tokens are the roles' own, and must stay unless the model has just sampled that very one.
        is_ending = ending and (second in self._markup or ending.startswith(self._tokenizer.decode([first])))
        return ids.index(first) + 1 if is_ending or first == sampled else 0

    def _already_written(self, reply: Sequence[int], ids: list[int]) -> int:
        """How many of the ids spell a stop string that the reply ends with, as when a template ends turns in text."""
        for string in self._stop_strings:
            most = len(string.encode()) + 1
            if self._tokenizer.decode(reply[-most:]).endswith(string):
                for count in range(1, most + 1):
                    if self._tokenizer.decode(ids[:count]) == string:
                        return count
        return 0

    def _after_calls(self, chat: Chat, messages: list[Message]) -> list[int]:
        """For a template that shows a result only after its call. The ids start with the token that ends the calls."""
        turns = self._with_calls(messages)
        calls_alone = self._template.render(chat, [QUESTION, turns[0]])
        ids = self._after_marker(chat, turns, markers=calls_alone.count(MARKER))
        rest_of_call = self._ids_after_text(calls_alone.rpartition(MARKER)[2].rstrip())
        stops = [index for index, token in enumerate(ids[: len(rest_of_call) + 1]) if token in self._stop_ids]
        return ids[stops[0] if stops else max(len(rest_of_call) - 1, 0) :]

    def _with_calls(self, messages: list[Message]) -> list[Message]:
        """A stand-in reply with a call for each of the messages that it must have made, then the messages."""
        calls, results = [], []
        for number, message in enumerate(messages, 1):
            if message["role"] == "tool":
                # Mistral's templates want an id of nine letters and digits.
                message = {"name": "tool", **message, "tool_call_id": message.get("tool_call_id") or f"call{number:05}"}
                function = {"name": message["name"], "arguments": {"key": MARKER}}
                calls.append({"id": message["tool_call_id"], "type": "function", "function": function})
            results.append(message)
        stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
        return [with_arguments(stand_in, as_json=self._template.wants_json_arguments), *results]

    def _after_marker(self, chat: Chat, turns: list[Message], *, markers: int = 1) -> list[int]:
        """The ids after the last of the `markers` that the stand-in, the first of the `turns`, is rendered with."""
        chat = replace(chat, messages=[*chat.messages, *turns])
        hidden = self._renderer.control.hide(chat)
        *before, text = self._template.render(hidden or chat, as_prompt=True).split(MARKER, markers)
        if not before:
            raise BadRow("the chat template drops an assistant's reply, so no turn can follow it")
        return self._ids_after_text(text, is_hidden=bool(hidden))

    def _ids_after_text(self, text: str, *, is_hidden: bool = False) -> list[int]:
        """Some tokenizers add a space at the start of a text, so it is tokenised as what follows another."""
        ids, offsets = self._renderer.ids_and_offsets(MARKER + text, is_hidden=is_hidden)
        return [token for token, (_, end) in zip(ids, offsets, strict=True) if end > len(MARKER)]

    def _is_shown_only_after_a_call(self, role: str) -> bool:
        """Some templates take a tool's output only after a call. Raises if the role is never shown."""
        text = "Shown7d2b4f"
        message = {"role": role, "name": "tool", "content": text}
        for with_call, turns in ((False, [MARKED_REPLY, message]), (True, self._with_calls([message]))):
            if text in self._template.try_render([QUESTION, *turns], as_prompt=True).partition(MARKER)[2]:
                return with_call
        raise UsageError(
            f"The chat template doesn't show a message of the role {role!r} after a reply. Have the environment "
            "answer as 'user', or pass another --chat-template."
        )
