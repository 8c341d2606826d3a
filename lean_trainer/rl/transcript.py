"""One episode's calls as tokens. Tokens go in and come out, and sampled text is never tokenised again."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from lean_trainer.data.chat.messages import Message, with_arguments, with_text_content
from lean_trainer.data.chat.replies import ChatContinuation, plain_continuation
from lean_trainer.data.dataset import row_name
from lean_trainer.data.rows import BadRow, check_size
from lean_trainer.errors import UsageError
from lean_trainer.models.stop_tokens import stop_token_ids
from lean_trainer.models.structure import IGNORE
from lean_trainer.rl.call_parser import ToolCallParser
from lean_trainer.rl.episode import Episode, own_copy
from lean_trainer.rl.policy import Call, LimitReached
from lean_trainer.rl.prompts import Prompt, Prompts, PromptTooLong
from lean_trainer.rl.tools import schema_of
from lean_trainer.runtime.seeding import derive_seed
from lean_trainer.sampling import Completion

PREFIX_TOKENS = 32
CUT_MARK = " [cut]"


class SeededRow(NamedTuple):
    number: int  # in the data
    row: Any
    seed: int  # of its group


class ReplyText(str):
    """A reply's text, with what a reward can't tell from the text alone."""

    prefix = ""  # the end of its prompt, where a template may have opened the reasoning
    cut_off = False

    def part(self, text: str, *, prefix: str = "") -> "ReplyText":
        part = ReplyText(text)
        part.prefix, part.cut_off = prefix, self.cut_off
        return part


class BadCall(ValueError):
    """Raised in the agent, so it loses one episode at most."""


@dataclass(eq=False, kw_only=True)
class Exchange:
    """A call, and once it is sampled its reply. An episode's exchanges form a tree."""

    call: Call
    parent: "Exchange | None"  # the one that it continues
    opening: Prompt  # of its conversation
    shown: list[Message]  # the messages since the parent's reply
    ids: list[int]  # all that comes before the reply
    seed: int = 0
    turn: int = 1
    completion: Completion = field(default_factory=lambda: Completion([], [], False))
    text: ReplyText | None = None  # None until it is sampled
    history: list[Any] = field(default_factory=list)  # what a call's messages start with if they continue this one
    details: Any = None  # of its reply's message

    @property
    def all_ids(self) -> list[int]:
        return self.ids + self.completion.token_ids


class ChatFormat:
    """What all of a run's episodes share to turn messages into tokens, and tokens into messages."""

    def __init__(self, prompts: Prompts, model: Any, response_template: Any) -> None:
        self.prompts, self.tokenizer, self.response_template = prompts, prompts.tokenizer, response_template
        self.stop_ids = tuple(stop_token_ids(self.tokenizer, model.generation_config.eos_token_id))

    @cached_property
    def tool_calls(self) -> ToolCallParser:
        return ToolCallParser(self.tokenizer, self.stop_ids, self.response_template)

    def continuation(self, parent: Exchange, messages: list[Message]) -> list[int]:
        try:
            check_size(messages)
        except UsageError as error:
            raise BadRow(str(error)) from None
        if parent.opening.chat is None:
            return plain_continuation(self.tokenizer, messages)
        return self._chat_continuation.after(parent.opening.chat, parent.completion.token_ids, messages)

    @cached_property
    def _chat_continuation(self) -> ChatContinuation:
        return ChatContinuation(self.tokenizer, self.stop_ids, self.prompts.config.stop_strings)

    def reply_text(self, context: list[int], completion: Completion) -> ReplyText:
        """With its special tokens, but for the one that ended it."""
        ids = completion.token_ids
        text = ReplyText(self.tokenizer.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids))
        text.prefix, text.cut_off = self.tokenizer.decode(context[-PREFIX_TOKENS:]), not completion.finished
        return text

    def reply_message(self, exchange: Exchange, text: ReplyText) -> Message:
        """What the agent gets: the text before any stop string. With tools, its reasoning and calls are set apart."""
        call, completion = exchange.call, exchange.completion
        before_stop = min((text.partition(stop)[0] for stop in call.stop), key=len, default=str(text))
        message: Message = {"role": "assistant", "content": text.part(before_stop, prefix=text.prefix)}
        if not call.tools:
            return message
        reply = completion.token_ids if before_stop == text else before_stop
        parsed = self.tool_calls.parse(reply, exchange.ids, call.tools, finished=completion.finished)
        calls = parsed.get("tool_calls", [])
        if call.over_http and any("error" in each for each in calls):  # OpenAI's protocol has no form for such a call
            return message
        if "content" in parsed:
            parsed["content"] = text.part(parsed["content"])
        taken = set(_call_names(call.messages or []))
        for number, each in enumerate(calls):
            if "id" not in each or each["id"] in taken:  # Mistral's templates want nine letters and digits
                each["id"] = f"{derive_seed(exchange.seed, number):09x}"[-9:]
            taken.add(each["id"])
        return message | parsed


class Transcript:
    """`openings` is shared by a group, so that a prompt is rendered once."""

    def __init__(
        self, chat_format: ChatFormat, row: SeededRow, sample: int, openings: dict[str, Prompt], *, is_own_agent: bool
    ) -> None:
        self._format, self._prompts, self._row, self._sample = chat_format, chat_format.prompts, row, sample
        self._openings, self._is_own_agent = openings, is_own_agent
        self._exchanges: list[Exchange] = []
        self._seeds: Counter[int] = Counter()
        self._cut_off = False

    def add(self, call: Call) -> Exchange:
        """Raises `BadCall` or `LimitReached` for the agent. Any other error is the run's."""
        call.tools = [schema_of(tool) if callable(tool) else tool for tool in call.tools]
        exchange = self._from_tokens(call) if call.messages is None else self._from_messages(call, call.messages)
        exchange.turn = exchange.parent.turn + 1 if exchange.parent else 1
        if exchange.turn > (self._prompts.config.max_turns or exchange.turn):
            raise LimitReached(f"This conversation has had max_turns={self._prompts.config.max_turns} replies.")
        if self._prompts.next_turn_tokens(len(exchange.ids)) < 1:
            raise self._no_room()
        # A user's agent may make calls at once, so their seeds come from what they ask, not from when.
        key = derive_seed(*exchange.ids) if self._is_own_agent else len(self._exchanges)
        repeats = [self._seeds[key]] if self._seeds[key] else []
        exchange.seed = derive_seed(self._row.seed, self._sample, key, *repeats)
        self._seeds[key] += 1
        self._exchanges.append(exchange)
        return exchange

    def max_new_tokens(self, exchange: Exchange) -> int:
        room = self._prompts.next_turn_tokens(len(exchange.ids))
        return min(room, exchange.call.max_new_tokens or room)

    def complete(self, exchange: Exchange, completion: Completion) -> Any:
        """Note the sampled reply, and return what the agent gets."""
        call = exchange.call
        exchange.completion, exchange.text = completion, self._format.reply_text(exchange.ids, completion)
        self._cut_off |= not completion.finished
        if call.messages is None:
            return replace(completion, token_ids=list(completion.token_ids), logprobs=list(completion.logprobs))
        message = self._format.reply_message(exchange, exchange.text)
        exchange.history = [_identity(each) for each in (*call.messages, message)]
        exchange.details = _details(message)
        return message

    def _from_tokens(self, call: Call) -> Exchange:
        ids, decode = call.token_ids or [], self._format.tokenizer.decode
        if not ids or min(ids) < 0 or max(ids) >= self._prompts.vocabulary:
            raise BadCall(f"generate() needs one or more token ids, each below {self._prompts.vocabulary}.")
        if parent := self._longest(lambda each: ids[: len(each.all_ids)] == each.all_ids):
            shown = [{"role": "user", "content": decode(ids[len(parent.all_ids) :])}]
            return Exchange(call=call, parent=parent, opening=parent.opening, shown=shown, ids=ids)
        return Exchange(call=call, parent=None, opening=Prompt(decode(ids), ids, None), shown=[], ids=ids)

    def _from_messages(self, call: Call, given: list[Any]) -> Exchange:
        is_rows_own = given == self._row.row.get("prompt")  # which is checked when it is rendered
        call.messages = messages = _from_wire_format(given)
        if not (messages and (is_rows_own or all(map(_is_message, messages[isinstance(messages[0], str) :])))):
            raise BadCall(f"Messages must be a list of dicts with a role and a content, not {messages!r:.100}.")
        history = [_identity(message) for message in messages]

        def is_continued(each: Exchange) -> bool:
            return bool(each.history) and each.call.tools == call.tools and history[: len(each.history)] == each.history

        if (parent := self._longest(is_continued)) is None:
            opening = self._opening(given if is_rows_own else messages, call.tools)
            return Exchange(call=call, parent=None, opening=opening, shown=[], ids=opening.ids)
        # Replies may differ only in what an agent is free to leave out. If it hasn't, that tells them apart.
        passed_back = parent.history, _details(messages[len(parent.history) - 1])
        parent = (
            self._longest(lambda each: is_continued(each) and (each.history, each.details) == passed_back) or parent
        )
        try:
            shown, ids = self._fitted(parent, messages[len(parent.history) :])
        except BadRow as error:
            raise BadCall(f"These messages can't be used: {error}") from None
        return Exchange(call=call, parent=parent, opening=parent.opening, shown=shown, ids=parent.all_ids + ids)

    def _longest(self, is_continued: Callable[[Exchange], bool]) -> Exchange | None:
        candidates = [each for each in self._exchanges if each.text is not None and is_continued(each)]
        return max(candidates, key=lambda each: (len(each.all_ids), each.seed), default=None)

    def _opening(self, messages: list[Any], tools: list[Any]) -> Prompt:
        number, row, _ = self._row
        if isinstance(messages[0], str) and len(messages) > 1:
            raise BadCall("A conversation that opens with a string must continue an earlier call and its reply.")
        given = messages[0] if isinstance(messages[0], str) else messages
        if (key := repr((given, tools))) not in self._openings:
            try:  # a user's agent shows the tools that it passes, and the built-in ones the run's or the row's
                self._openings[key] = self._prompts.of(row, given, tools=tools if self._is_own_agent else None)
            except UsageError as error:
                if given == row.get("prompt"):
                    raise UsageError(f"{row_name(row, number, 'the data')}: {error}") from None
                if isinstance(error, PromptTooLong) and self._exchanges:
                    raise self._no_room() from None
                raise BadCall(f"This prompt can't be used: {error}") from None
        return self._openings[key]

    def _fitted(self, parent: Exchange, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """The messages and their tokens. Tools' results are cut if they would leave no room for a reply."""
        if (longest := self._prompts.longest_episode) is None:
            return messages, self._format.continuation(parent, messages)
        room = longest - len(parent.all_ids)
        # Tokenising takes hundreds of bytes for each character, so a long text is read only until it overflows.
        characters = 8 * max(room, 1)
        while True:
            shown = [_cut(message, characters) for message in messages]
            ids = self._format.continuation(parent, shown)
            if len(ids) >= room or shown == messages:
                break
            characters *= 2
        if len(ids) < room:
            return shown, ids
        wanted = room - min(self._prompts.config.max_new_tokens, (room + 1) // 2)
        characters = max((len(each["content"]) for each in shown if each["role"] == "tool"), default=0)
        is_rest_whole = all(each["role"] == "tool" or each in messages for each in shown)
        while len(ids) > wanted > 0 and characters and is_rest_whole:
            characters = int(characters * min(0.9, wanted / len(ids)))
            shown = [_cut(each, characters) if each["role"] == "tool" else each for each in messages]
            ids = self._format.continuation(parent, shown)
        self._cut_off = True
        return shown, ids

    def _no_room(self) -> LimitReached:
        self._cut_off = True
        return LimitReached(f"This conversation leaves no room for a reply in {self._prompts.longest_episode} tokens.")

    def episode(self) -> Episode:
        """A sequence for each exchange that nothing continues. A reply is a target in the first one that holds it."""
        episode = Episode(row_number=self._row.number, cut_off=self._cut_off)
        sampled = sorted(self._exchanges, key=lambda each: (each.call.order, each.seed))
        for exchange in sampled:
            _add_messages(exchange, episode)
        parents = {each.parent for each in sampled}
        seen: set[Exchange] = set()
        for last in (each for each in sampled if each not in parents):
            path = [last]
            while path[0].parent and path[0].parent not in seen:
                path.insert(0, path[0].parent)
            seen.update(path)
            labels = [IGNORE] * len(last.all_ids)
            for exchange in path:
                labels[len(exchange.ids) : len(exchange.all_ids)] = exchange.completion.token_ids
                episode.logprobs += exchange.completion.logprobs
            episode.sequences.append({"input_ids": last.all_ids, "labels": labels})
        return episode


def _add_messages(exchange: Exchange, episode: Episode) -> None:
    opening = own_copy(exchange.opening.given)
    if not episode.replies:
        episode.prompt = opening
    elif exchange.parent is None:
        episode.messages += [{"role": "user", "content": opening}] if isinstance(opening, str) else opening
    episode.messages += [*exchange.shown, {"role": "assistant", "content": exchange.text}]
    episode.replies += 1


def _from_wire_format(messages: list[Any]) -> list[Any]:
    """OpenAI's messages have nulls, arguments as JSON text, and results that name their call only by its id."""
    names, converted = _call_names(messages), []
    for message in messages:
        if isinstance(message, dict):
            message = {key: value for key, value in message.items() if value is not None}
            if not message.get("tool_calls"):  # templates test whether the key is there
                message.pop("tool_calls", None)
            if message.get("role") == "tool" and (call_id := str(message.get("tool_call_id"))) in names:
                message = {"name": names[call_id] or "error"} | message
            elif message.get("role") == "assistant":
                with suppress(UsageError):  # which is raised again if the message has to be rendered
                    message = with_arguments(with_text_content(message), as_json=False)
        converted.append(message)
    return converted


def _call_names(messages: list[Any]) -> dict[str, str]:
    """The name of the tool that was called, for each id."""
    names: dict[str, str] = {}
    for calls in (each.get("tool_calls") or [] for each in messages if isinstance(each, dict)):
        if not (isinstance(calls, list) and all(map(_is_call, calls))):
            raise BadCall(f"tool_calls must be a list of dicts that each have a `function`, not {calls!r:.100}.")
        names |= {str(call["id"]): call.get("function", call).get("name") for call in calls if call.get("id")}
    return names


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("function", value), dict)


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    return isinstance(value.get("content"), str | list) or bool(value.get("tool_calls"))


def _identity(message: Any) -> Any:
    """What must be unchanged in a message that an agent passes back."""
    if not isinstance(message, dict):
        return message
    content, calls = message.get("content") or "", message.get("tool_calls") or []
    functions = [own_copy(call.get("function")) for call in calls]
    return message.get("role"), content.strip() if isinstance(content, str) else content, functions


def _details(reply: Message) -> Any:
    return reply.get("reasoning_content"), list(_call_names([reply]))


def _cut(message: Message, characters: int) -> Message:
    content = message.get("content")
    is_long = isinstance(content, str) and len(content) > characters
    return message | {"content": message["content"][:characters] + CUT_MARK} if is_long else message
