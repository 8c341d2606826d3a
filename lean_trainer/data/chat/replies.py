"""Where the assistant's turns lie in a rendered chat.

They are found by rendering variations of the chat and comparing, so a template needs no generation tags. Rendering a
growing chat isn't enough, because templates rewrite earlier turns.
"""

import bisect
import functools
import re
from dataclasses import replace
from typing import NamedTuple

from lean_trainer.data.chat.messages import Chat, Message
from lean_trainer.data.chat.template import MARKED_REPLY, MARKER, ChatTemplate
from lean_trainer.data.rows import BadRow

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
