"""Chats and texts as tokens, and which of those tokens are targets."""

import bisect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lean_trainer.data.chat.messages import PLAIN_KEYS, Chat, Message, reasoning_of, with_inline_reasoning
from lean_trainer.data.chat.renderer import Offsets, Renderer, end_token, text_ending, with_opening
from lean_trainer.data.chat.replies import ReplyFinder, Span
from lean_trainer.data.chat.shapes import Text
from lean_trainer.data.rows import REASONING_KEYS, BadRow, RowReader
from lean_trainer.errors import UsageError
from lean_trainer.models.structure import IGNORE

Labelled = tuple[list[int], list[int]]  # ids, and labels that line up with them
MOST_EXAMPLES = 100  # from one chat. Each repeats the turns before it, so their tokens grow quadratically


class TargetEncoder:
    """Turns a chat or a text into `input_ids` and `labels`."""

    def __init__(self, tokenizer: Any, template_arguments: Mapping[str, Any] | None = None) -> None:
        if not tokenizer.is_fast:
            raise UsageError(f"Finding targets needs a fast tokenizer, which {type(tokenizer).__name__} is not.")
        self._renderer = Renderer(tokenizer, template_arguments)
        self._template = self._renderer.template
        self._eos, self._eos_text, self._ending = end_token(tokenizer), tokenizer.eos_token, text_ending(tokenizer)
        added = {number: token for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._markup = set(added)
        if self._template.exists:
            special = tuple(token.content for token in added.values() if token.special)
            self._finder = ReplyFinder(self._template, tuple(token.content for token in added.values()), special)

    def encode(self, chat: Chat | Text, row: RowReader) -> list[Labelled]:
        """One example, or several if no one rendering shows every reply whole. `row` collects the summary's notes."""
        if isinstance(chat, Text):
            return [self._encode_text(*chat)]
        turns = [index for index, message in enumerate(chat.messages) if _is_learned(message)]
        if not turns:
            raise BadRow("there is no assistant's reply to learn")
        if chat.messages[0]["role"] == "assistant" and all(turn["role"] == "assistant" for turn in chat.messages):
            raise BadRow("the reply has no prompt")
        if any(message["role"] == "assistant" and not _has_reply(message) for message in chat.messages):
            row.notes.add("an assistant's turn is empty, and is not learned")
        if not (is_plain := chat.is_plain):
            chat = self._without_unused(chat, row)
        if chat.is_pair and not self._template.exists:
            return [self._encode_pair(chat, row)]
        self._template.require()
        control, hidden = self._renderer.control, None
        if not is_plain or any(control.is_in(message["content"]) for message in chat.messages):
            if chat.is_pair and self._renderer.is_rendered(chat.messages[:-1]):
                return [self._encode_pair(chat, row)]
            chat = self._template.adapted(chat)
            hidden = control.hide(chat)
        if hidden:
            row.notes.add("a message holds a control token's text, which is kept as ordinary text")
            chat = hidden
        # The quick rendering is trusted only where it fits the layout, which comes from `apply_chat_template` itself.
        text = self._template.render_plain(chat.messages) if is_plain else None
        if text and (spans := self._finder.find_in_layout(chat, text, turns)):
            examples = [(text, spans)]
        else:
            examples = self._render_replies(chat, turns, row)
        return [self._label(text, spans, self._renderer.bos, is_hidden=bool(hidden)) for text, spans in examples]

    def encode_piece(self, text: str) -> Labelled:
        """A piece of a document that goes on in the next row, and so gets no EOS."""
        ids = with_opening(self._renderer.opening, self._renderer.ids(text))
        return ids, [IGNORE, *ids[1:]]

    def _render_replies(self, chat: Chat, turns: list[int], row: RowReader) -> list[tuple[str, list[Span]]]:
        """Texts in which each of the `turns` is a target once, as the model would be asked for it.

        A template may drop the reasoning of earlier replies. Such a reply is learned from the chat that ends with it.
        """
        examples: list[tuple[str, list[Span]]] = []
        while turns:
            if len(examples) == MOST_EXAMPLES:
                raise BadRow(f"with this chat template a row may have {MOST_EXAMPLES} replies, and it has more")
            text = self._template.render(chat)
            spans = dict(zip(turns, self._finder.find(chat, text, turns), strict=True))
            missing = self._template.missing_texts(chat, text)
            row.notes |= {_changed(role) for role, is_dropped in missing.items() if not is_dropped}
            # Mistral's templates show the system text in a prompt, and drop it once the reply follows.
            shown = [] if any(missing.values()) else turns
            whole = [turn for turn in shown if self._is_whole(chat, turn, text[slice(*spans[turn][:2])], row)]
            if whole:
                examples.append((text, [spans[turn] for turn in whole]))
            elif turns[-1] == len(chat.messages) - 1:
                examples.append(self._after_own_prompt(chat, text, spans[turns[-1]], row))
                whole = turns[-1:]
            if turns := sorted({*turns} - {*whole}):
                chat = replace(chat, messages=chat.messages[: turns[-1] + 1])
        if len(examples) > 1:
            row.notes.add("the chat template rewrites earlier turns, so replies are learned in rows of their own")
        return examples[::-1]

    def _is_whole(self, chat: Chat, turn: int, reply: str, row: RowReader) -> bool:
        """Whether the rendered `reply` has the turn's reasoning, and as much of its text as the template ever shows."""
        message = chat.messages[turn]
        if reasoning_of(message) not in reply:
            return False
        answer = message["content"].rpartition("</think>")[2].strip().removeprefix("<think>").lstrip()
        if answer not in reply:
            if message.get("tool_calls") and turn < len(chat.messages) - 1:  # gpt-oss takes such text for reasoning
                as_last = self._template.render(chat, chat.messages[: turn + 1])
                if answer in as_last:
                    return False
            row.notes.add(_changed("assistant"))
        return True

    def _after_own_prompt(self, chat: Chat, text: str, span: Span, row: RowReader) -> tuple[str, list[Span]]:
        """The last reply of `text`, put after the prompt that asks for it, with any reasoning that it lost."""
        *context, message = chat.messages
        prompt, reply = self._renderer.prompt_text(replace(chat, messages=context)), text[span.start :]
        if reasoning_of(message) not in text[span.start : span.end]:
            reply = self._reasoning_between(prompt, message, reply, row) + reply
        shift = len(prompt + reply) - len(text)
        return prompt + reply, [Span(len(prompt), span.end + shift, span.stop + shift)]

    def _reasoning_between(self, prompt: str, message: Message, reply: str, row: RowReader) -> str:
        if prompt.rstrip().endswith("</think>"):
            row.notes.add("thinking is off in the chat template, so a reply is learned without its reasoning")
            return ""
        if self._template.mentions("reasoning_content") and not self._template.contains("</think>"):
            raise BadRow("the chat template drops a reply's reasoning (pass a --chat-template that keeps it)")
        row.notes.add("the chat template drops a reply's reasoning, which is learned in <think> tags")
        reasoning, closing, answer = _after_opened_reasoning(prompt, message).rpartition("</think>")
        return reasoning + closing + ("" if reply[:1].isspace() else answer.removesuffix(answer.lstrip()))

    def _encode_pair(self, chat: Chat, row: RowReader) -> Labelled:
        """A prompt that isn't put through the template: it already has been, or there is none."""
        *context, message = chat.messages
        if message.get("tool_calls") or (chat.tools and not self._template.exists):
            raise BadRow("tools and tool calls need a chat template, and a prompt that isn't rendered yet")
        reply = _after_opened_reasoning(context[-1]["content"], message)
        if not self._template.exists:
            prompt, reply = self._renderer.plain_prompt(context, reply)
            note_inner_eos(row, self._eos_text, prompt + reply)
            return self._encode_text(prompt, reply)
        row.notes.add("the prompt is already in the chat template's form, and is taken as it is")
        prompt, ending = context[0]["content"], self._template.after_last_reply
        body = reply.rstrip().removesuffix(ending) if reply.rstrip().endswith(ending) else reply
        text = prompt + body + ending
        return self._label(text, [self._finder.span(text, len(prompt), len(prompt + body))], self._renderer.bos)

    def _encode_text(self, prompt: str, reply: str) -> Labelled:
        if not reply.strip():
            raise BadRow("the text is empty")
        text = prompt + reply
        return self._label(text, [Span(len(prompt), len(text), len(text))], self._renderer.opening)

    def _without_unused(self, chat: Chat, row: RowReader) -> Chat:
        """Names what the template doesn't read, and takes out such arguments, which transformers might act on."""
        keys = {key for message in chat.messages for key in message} - {*PLAIN_KEYS, *REASONING_KEYS, "tool_calls"}
        row.unused_inside |= {f"{key} (in a turn)" for key in keys if not self._template.mentions(key)}
        arguments = {name: value for name, value in chat.arguments.items() if self._template.takes(name)}
        row.unused_inside |= {f"{name} (in chat_template_kwargs)" for name in chat.arguments if name not in arguments}
        return replace(chat, arguments=arguments)

    def _label(self, text: str, spans: list[Span], opening: list[int], *, is_hidden: bool = False) -> Labelled:
        ids, offsets = self._renderer.ids_and_offsets(text, is_hidden=is_hidden)
        labels = [IGNORE] * len(ids)
        for span in spans:
            first = bisect.bisect_right(offsets, span.start, key=lambda offset: offset[1])
            # Comparing whole offsets keeps a space's token at the very end, which may have no width.
            after = bisect.bisect_right(offsets, (span.end, span.end))
            if first >= after:
                raise BadRow("the text to learn has no tokens")
            stop = self._end_of_turn(text, ids, offsets, span, after)
            if stop is None and span is spans[-1] and not text[span.end :].strip():
                ids = ids + self._ending  # nothing closes the row, so the model would never learn to stop
                stop = len(ids)
            labels[first : stop or after] = ids[first : stop or after]
        ids = with_opening(opening, ids)
        labels = [IGNORE] * (len(ids) - len(labels)) + labels
        return ids, [IGNORE, *labels[1:]]  # nothing predicts the first token

    def _end_of_turn(self, text: str, ids: list[int], offsets: Offsets, span: Span, after: int) -> int | None:
        """The index past the tokens that end a reply, whose own tokens stop before `after`. None if nothing ends it."""
        if ids[after - 1] == self._eos:
            return after
        if span.stop > span.end:
            stop = max(bisect.bisect_left(offsets, (span.stop,)), after)
            # Nothing is sampled after EOS.
            return ids.index(self._eos, after, stop) + 1 if self._eos in ids[after:stop] else stop
        # The template has no fixed ending, so the next control token ends the turn.
        first = after
        while first < len(ids) and ids[first] not in self._markup and text[slice(*offsets[first])].strip() == "":
            first += 1
        last = first
        while last < len(ids) and ids[last] in self._markup:
            last += 1
            if ids[last - 1] == self._eos:  # some templates close the reply, then the turn
                return last
        return first + 1 if last > first else None


def note_inner_eos(row: RowReader, eos_text: str | None, *texts: str) -> None:
    """With no template, nothing separates a text from its markup, so control tokens in it count."""
    if eos_text and any(eos_text in text.strip().removeprefix(eos_text).removesuffix(eos_text) for text in texts):
        row.notes.add(f"a text has {eos_text} inside it, which is read as the end-of-text token")


def _after_opened_reasoning(prompt: str, message: Message) -> str:
    """The reply's text with its reasoning. A <think> tag that the prompt ends with isn't written twice."""
    reply = with_inline_reasoning(message)
    if prompt.rstrip().endswith("<think>") and reply.lstrip().startswith("<think>"):
        reply = reply.lstrip().removeprefix("<think>")
        return reply.lstrip("\n") if prompt.endswith("\n") else reply
    return reply


def _changed(role: str) -> str:
    return f"the chat template changes the text of a turn whose role is {role}"


def _has_reply(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def _is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and _has_reply(message) and message.get("weight") != 0
