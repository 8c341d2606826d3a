"""Where the assistant's turns lie in a rendered chat, and what stands between a sampled one and the next.

They are found by rendering variations of the chat and comparing, so a template needs no generation tags. Rendering a
growing chat isn't enough, because templates rewrite earlier turns.
"""

import bisect
import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lean_trainer.data.chat.messages import Chat, Message, tool_call, with_arguments, with_text_content
from lean_trainer.data.chat.renderer import renderer_of
from lean_trainer.data.chat.template import MARKED_REPLY, MARKER, QUESTION, ChatTemplate
from lean_trainer.data.rows import BadRow
from lean_trainer.errors import UsageError

WINDOW = 4  # replies found at a time in a long chat
MOST_COMPARED = 100  # replies that are found one by one, which takes quadratic time


class Span(NamedTuple):
    """Positions in the text. The reply is [start, end), and the template's ending for it is [end, stop)."""

    start: int
    end: int
    stop: int


class ReplyFinder:
    def __init__(self, template: ChatTemplate, added_tokens: tuple[str, ...], special_tokens: tuple[str, ...]) -> None:
        self._template, self._special = template, special_tokens
        self._ending = template.after_last_reply
        # Some templates close the whole chat after the last turn's end token. The turn's ending is then that token.
        if self._ending.lstrip().startswith(added_tokens) and not template.after_earlier_reply.startswith(self._ending):
            self._ending = ""
        self._layout = functools.lru_cache(maxsize=256)(self._find_layout)

    def find(self, chat: Chat, text: str, turns: list[int]) -> list[Span]:
        """The span of each of the `turns`, which are indexes of the assistant's messages, in the chat's `text`."""
        spans = self.find_in_layout(chat, text, turns)
        if spans is None and len(turns) > 3 * WINDOW:
            spans = self._find_in_windows(chat, text, turns)
        if spans is None and len(turns) > MOST_COMPARED:
            raise BadRow(f"with this chat template a row may have {MOST_COMPARED} replies, and it has more")
        return spans or self._compare(chat, text, turns)

    def span(self, text: str, start: int, end: int) -> Span:
        """A reply's span, with as much of the template's ending as follows it."""
        following = text[end : end + len(self._ending)]
        return Span(start, end, end + len(following[: shared_length(following, self._ending)].rstrip()))

    def find_in_layout(self, chat: Chat, text: str, turns: list[int]) -> list[Span] | None:
        """The fast way, or None. Most chats are their contents between pieces of text that the roles decide."""
        if chat.tools or chat.arguments or any(message.get("tool_calls") for message in chat.messages):
            return None
        layout = self._layout(tuple(message["role"] for message in chat.messages), tuple(turns))
        if layout is None:
            return None
        pieces, leads = layout
        for trim in (str, str.strip):
            filled, places = pieces[0], []
            for message, piece in zip(chat.messages, pieces[1:], strict=True):
                content = trim(message["content"])
                places.append((len(filled), len(filled) + len(content)))
                filled += content + piece
            if filled == text:
                return [self.span(text, places[turn][0] - leads[turn], places[turn][1]) for turn in turns]
        return None

    def _find_layout(self, roles: tuple[str, ...], turns: tuple[int, ...]) -> tuple[list[str], dict[int, int]] | None:
        """The text around the contents, and how much of it lies between each turn's generation prompt and content."""
        messages = [{"role": role, "content": f"{MARKER}{index}x"} for index, role in enumerate(roles)]
        text = self._template.try_render(messages)
        pieces = re.split(rf"{MARKER}(\d+)x", text)
        if pieces[1::2] != [str(index) for index in range(len(roles))]:
            return None
        pieces, leads = pieces[::2], {}
        by_header: dict[str, int] = {}  # so that a long chat needs few renderings
        for turn in turns:
            header = re.sub(r"\d+", "0", pieces[turn])  # some templates number their turns
            if header not in by_header:
                prompt = self._template.try_render(messages[:turn], as_prompt=True)
                if not prompt or not text.startswith(prompt):
                    return None
                by_header[header] = text.index(messages[turn]["content"]) - len(prompt)
            leads[turn] = by_header[header]
        return pieces, leads

    def _find_in_windows(self, chat: Chat, text: str, turns: list[int]) -> list[Span] | None:
        """Linear time for a long chat: find a few replies in a short excerpt, and check it against the whole text.

        None if an excerpt is rendered differently from the whole, as by a template that numbers its turns.
        """
        bounds = [*turns, len(chat.messages)]  # an exchange is a reply and all that follows it, up to the next reply
        last_user = max((at for at, message in enumerate(chat.messages) if message["role"] == "user"), default=0)
        # Templates render a turn according to whether the last user's turn, or any reply, comes after it.
        always = {0, max(bisect.bisect(turns, last_user) - 1, 0), len(turns) - 1}
        spans: list[Span] = []
        while len(spans) < len(turns):
            # Each window begins with the last reply already found, which ties it to the whole text.
            wanted = range(max(len(spans) - 1, 0), min(len(spans) + WINDOW, len(turns)))
            messages, own_turns = chat.messages[: turns[0]], []
            for exchange in sorted({*always, *wanted, min(wanted.stop, len(turns) - 1), max(wanted.start - 1, 0)}):
                if exchange in wanted:
                    own_turns.append(len(messages))
                messages += chat.messages[bounds[exchange] : bounds[exchange + 1]]
            excerpt = replace(chat, messages=messages)
            try:
                part = self._template.render(excerpt)
                found = self.find_in_layout(excerpt, part, own_turns) or self._compare(excerpt, part, own_turns)
            except BadRow:
                return None
            there, here = (spans[-1].end, found.pop(0).end) if spans else (0, 0)
            if not text.startswith(part[here : found[-1].stop], there):
                return None
            spans += [Span(*(position + there - here for position in span)) for span in found]
        return spans

    def _compare(self, chat: Chat, text: str, turns: list[int]) -> list[Span]:
        return [self._find_turn(chat, text, turn) for turn in turns]

    def _find_turn(self, chat: Chat, text: str, turn: int) -> Span:
        start, follows_prompt = self._end_of_prompt(chat, text, turn)
        calls = chat.messages[turn].get("tool_calls")
        if calls and start is not None:  # their results need the calls, so a marker can't stand in for this turn
            span = self._find_calls(chat, text, turn, start)
        else:
            before, found, after = self._render_with(chat, turn, MARKED_REPLY).partition(MARKER)
            if not found:
                raise BadRow("the chat template leaves out an assistant's turn")
            if start is None or not follows_prompt:
                start = shared_length(text, before)
            span = self.span(text, start, len(text) - shared_length(text[start:][::-1], after[::-1]))
        names = [call["function"]["name"] for call in calls or ()]
        if any(text.count(name, span.start, span.end) < names.count(name) for name in set(names)):
            raise BadRow("the model's chat template doesn't render tool calls, or not all of a turn's")
        return span

    def _end_of_prompt(self, chat: Chat, text: str, turn: int) -> tuple[int | None, bool]:
        """Where the text stops agreeing with the turn's generation prompt, and whether it holds all of that prompt.

        What follows the prompt is the model's to write, such as an empty <think> block.
        """
        if turn == 0:
            return None, False
        prompt = self._template.render(chat, chat.messages[:turn], as_prompt=True)
        if prompt and text.startswith(prompt):
            return len(prompt), True
        # Earlier turns may have been rewritten, so compare only what follows the previous turn's text.
        previous = chat.messages[turn - 1]
        if previous["role"] == "assistant":
            return None, False
        content = previous["content"].rstrip()
        marked = {**previous, "content": content + MARKER + previous["content"][len(content) :]}
        prompt = self._template.render(chat, [*chat.messages[: turn - 1], marked], as_prompt=True)
        before, found, _ = self._render_with(chat, turn - 1, marked).partition(MARKER)
        if not found or MARKER not in prompt:
            return None, False
        at, tail = shared_length(text, before), prompt.partition(MARKER)[2]
        return at + shared_length(text[at:], tail), text.startswith(tail, at)

    def _find_calls(self, chat: Chat, text: str, turn: int, start: int) -> Span:
        """A turn with tool calls ends as it would if it were the chat's last."""
        message, ending = chat.messages[turn], self._template.after_last_reply
        at, own = 0, self._template.render(chat, chat.messages[: turn + 1]).rstrip()
        if not text.startswith(own.removesuffix(ending)):  # then compare only what follows the last call's name
            *calls, last = message["tool_calls"]
            renamed = {**last, "function": {**last["function"], "name": last["function"]["name"] + MARKER}}
            marked = {**message, "tool_calls": [*calls, renamed]}
            at = shared_length(text, self._render_with(chat, turn, marked).partition(MARKER)[0])
            own = self._template.render(chat, [*chat.messages[:turn], marked]).partition(MARKER)[2].rstrip()
            own = own.replace(MARKER, "")
        body = own.removesuffix(ending)
        end = at + shared_length(text[at:], body)
        if body == own and text.endswith(self._special, 0, end):  # calls have an end token of their own
            return Span(start, end - 1, end)
        return self.span(text, start, end)

    def _render_with(self, chat: Chat, index: int, message: Message) -> str:
        return self._template.render(chat, [*chat.messages[:index], message, *chat.messages[index + 1 :]])


def shared_length(first: str, second: str) -> int:
    """The length of the common prefix."""
    if first.startswith(second):
        return len(second)
    return next((index for index, character in enumerate(first) if character != second[index]), len(first))


def plain_continuation(tokenizer: Any, messages: Sequence[Message]) -> list[int]:
    """For a prompt that is a string: the messages' text as it is, with no control token in it."""
    text = "".join(message["content"] for message in map(with_text_content, messages))
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


class ChatContinuation:
    """Renders the new messages after a stand-in for the reply, and keeps what follows the stand-in.

    So the sampled reply is never tokenised again, a template that rewrites earlier turns changes nothing, and a turn
    costs the same however many came before.
    """

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], stop_strings: Collection[str]) -> None:
        if not tokenizer.is_fast:
            raise UsageError(f"Several turns need a fast tokenizer, which {type(tokenizer).__name__} is not.")
        self._tokenizer, self._stop_ids, self._stop_strings = tokenizer, set(stop_ids), stop_strings
        self._renderer, self._markup = renderer_of(tokenizer), {*tokenizer.added_tokens_decoder, *stop_ids}
        self._template = self._renderer.template
        self._template.require()
        self._needs_call = functools.cache(self._is_shown_only_after_a_call)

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
                calls.append({"id": message["tool_call_id"]} | tool_call(message["name"], {"key": MARKER}))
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
