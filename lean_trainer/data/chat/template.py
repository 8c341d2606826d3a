"""A tokenizer's chat template: choosing it, rendering with it, and what a few trial renderings show about it."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2.runtime import Context

from lean_trainer.data.chat.messages import Chat, Message, tool_call, with_arguments
from lean_trainer.data.rows import BadRow
from lean_trainer.errors import UsageError
from lean_trainer.runtime.private import compiled_chat_template

MARKER = "TextMarker5c1e9a"  # stands in for a turn's text. ASCII, so that a template's escaping leaves it alone
QUESTION: Message = {"role": "user", "content": "Question"}
MARKED_REPLY: Message = {"role": "assistant", "content": MARKER}
# What every template is given by the row itself, or by transformers.
NOT_ARGUMENTS = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now", "chat_template"}
TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError)
FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
CONSTANTS = {"true": True, "false": False, "none": None}


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any] | None = None) -> None:
        self._tokenizer, self._arguments = tokenizer, dict(arguments or {})
        given = tokenizer.chat_template or ""
        self._sources = list(given.values()) if isinstance(given, dict) else [given]
        self.exists = bool(given)
        self.check_arguments(self._arguments)
        # The templates of vision models read only lists of content parts.
        self._wants_parts = False
        if self.exists and MARKER not in self.try_render([QUESTION, MARKED_REPLY]):
            self._wants_parts = MARKER in self.try_render([_as_parts(QUESTION), _as_parts(MARKED_REPLY)])

    def require(self) -> None:
        if not self.exists:
            raise UsageError(
                "The rows are chats, but the tokenizer has no chat template. Use an instruct model, "
                "pass --chat-template, or set tokenizer.chat_template."
            )

    def render(self, chat: Chat, messages: list[Message] | None = None, *, as_prompt: bool = False) -> str:
        """The chat as text, or other `messages` with its tools and arguments."""
        messages = chat.messages if messages is None else messages
        try:
            return self._tokenizer.apply_chat_template(
                [_as_parts(message) for message in messages] if self._wants_parts else messages,
                tools=chat.tools,
                add_generation_prompt=as_prompt,
                tokenize=False,
                **self._arguments | chat.arguments,
            )
        except jinja2.TemplateSyntaxError as error:
            raise _not_jinja(error) from None
        except TEMPLATE_ERRORS as error:
            raise BadRow(f"the chat template refuses the messages ({error!s:.200})") from None

    def render_plain(self, messages: list[Message]) -> str | None:
        """A plain chat's text, in a third of the time that `render` takes. None if the template refuses it."""
        template, variables = self._compiled
        messages = [_as_parts(message) for message in messages] if self._wants_parts else messages
        context = Context(template.environment, variables | {"messages": messages}, template.name, template.blocks)
        try:
            return "".join(template.root_render_func(context))
        except TEMPLATE_ERRORS:
            return None

    @cached_property
    def _compiled(self) -> tuple[jinja2.Template, dict[str, Any]]:
        """The template, and all that `apply_chat_template` gives it besides the messages."""
        template = compiled_chat_template(self._tokenizer.get_chat_template())
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        return template, {**template.globals, **defaults, **self._tokenizer.special_tokens_map, **self._arguments}

    def try_render(self, messages: list[Message], *, as_prompt: bool = False) -> str:
        """Empty if the template refuses the messages."""
        try:
            return self.render(Chat(messages), as_prompt=as_prompt)
        except BadRow:
            return ""

    def adapted(self, chat: Chat) -> Chat:
        """The chat with its calls' arguments in the form that this template takes. Refuses tools that it would drop."""
        self.require()
        if chat.tools and "tools" not in self.variables and not _system_text_names_tools(chat):
            raise BadRow("it has tools, and the chat template doesn't show them (pass a --chat-template that does)")
        if not any(message.get("tool_calls") for message in chat.messages):
            return chat
        messages = [with_arguments(message, as_json=self.wants_json_arguments) for message in chat.messages]
        return replace(chat, messages=messages)

    def missing_texts(self, chat: Chat, text: str, *, as_prompt: bool = False) -> dict[str, bool]:
        """The roles whose text isn't found in the chat's rendering, each with whether it is dropped or only changed."""
        missing: dict[str, bool] = {}
        searched = 0
        for index, message in enumerate(chat.messages):
            role, content = str(message.get("role")), message.get("content")
            if role == "assistant" or role in missing or not isinstance(content, str):
                continue
            # A template may also quote a turn as JSON, or move it.
            forms = (content.strip(), json.dumps(content.strip(), ensure_ascii=False)[1:-1])
            if (found := next((at for form in forms if (at := text.find(form, searched)) >= 0), None)) is not None:
                searched = found
            elif not any(form in text for form in forms):
                marked = [*chat.messages[:index], {**message, "content": MARKER}, *chat.messages[index + 1 :]]
                missing[role] = MARKER not in self.render(chat, marked, as_prompt=as_prompt)
        return missing

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Jinja ignores an argument that the template doesn't use, so a misspelt name would do nothing."""
        for name in arguments:
            if not self.takes(name):
                known = sorted(self.variables - NOT_ARGUMENTS - self._tokenizer.special_tokens_map.keys())
                raise UsageError(
                    f"The chat template never reads the argument {name!r}. It reads: {', '.join(known) or 'none'}. "
                    "Remove the argument, or use another template."
                )

    def takes(self, argument: str) -> bool:
        return argument in self.variables and argument not in NOT_ARGUMENTS

    def contains(self, text: str) -> bool:
        return any(text in source for source in self._sources)

    def mentions(self, key: str) -> bool:
        return key in self._words

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", " ".join(self._sources)))

    @cached_property
    def variables(self) -> set[str]:
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])  # only parses: nothing is run
        sources = [re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source) for source in self._sources]
        try:
            return set().union(*(jinja2.meta.find_undeclared_variables(environment.parse(text)) for text in sources))
        except jinja2.TemplateSyntaxError as error:
            raise _not_jinja(error) from None

    @cached_property
    def after_last_reply(self) -> str:
        """What the template writes after a reply that ends the chat, without trailing white space."""
        return self.try_render([QUESTION, MARKED_REPLY]).partition(MARKER)[2].rstrip()

    @cached_property
    def after_earlier_reply(self) -> str:
        return self.try_render([QUESTION, MARKED_REPLY, QUESTION]).partition(MARKER)[2]

    @cached_property
    def after_prompt(self) -> str:
        """What the template writes between a user's text and the first sampled token."""
        return self.try_render([{"role": "user", "content": MARKER}], as_prompt=True).partition(MARKER)[2]

    @cached_property
    def wants_json_arguments(self) -> bool:
        """Most templates take a call's arguments as an object. Some fail on one, or print it as Python does."""

        def is_rendered(arguments: Any) -> bool:
            call = {"id": "call12345"} | tool_call("tool", arguments)
            text = self.try_render([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])
            return MARKER in text and str({"key": MARKER}) not in text

        return not is_rendered({"key": MARKER}) and is_rendered(f'{{"key": "{MARKER}"}}')


def _system_text_names_tools(chat: Chat) -> bool:
    """Some datasets describe their tools in the system turn, and list them in a column as well."""
    system = str([message.get("content") for message in chat.messages if message.get("role") == "system"])
    functions = (tool.get("function", tool) if isinstance(tool, dict) else None for tool in chat.tools or ())
    return all(isinstance(each, dict) and str(each.get("name")) in system for each in functions)


def _as_parts(message: Message) -> Message:
    is_text = isinstance(message.get("content"), str)
    return {**message, "content": [{"type": "text", "text": message["content"]}]} if is_text else message


def _not_jinja(error: jinja2.TemplateSyntaxError) -> UsageError:
    return UsageError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}")


def set_chat_template(tokenizer: Any, source: str, load_tokenizer: Callable[[str], Any]) -> None:
    """Give the tokenizer the template in a file, or that of another model."""
    source = os.path.expanduser(source)
    is_file = os.path.isfile(source) or (source.lower().endswith(FILE_SUFFIXES) and not os.path.isdir(source))
    tokenizer.chat_template = _read_template(Path(source)) if is_file else load_tokenizer(source).chat_template
    if not re.search(r"\bmessages\b", str(tokenizer.chat_template)):
        raise UsageError(f"--chat-template: {source} has no chat template, which is Jinja text that uses `messages`.")
    try:
        tokenizer.apply_chat_template([QUESTION], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"--chat-template: {source}, line {error.lineno}: {error.message}") from None
    except (jinja2.TemplateError, TypeError):
        pass  # it may need another kind of chat. If it refuses the real rows too, that is reported for them.


def read_template_arguments(words: Sequence[str]) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is true, false, none or JSON if it can be, and otherwise text."""
    arguments: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or not name.isidentifier():
            raise UsageError(f"--template-arguments takes pairs such as enable_thinking=false, not {word!r}.")
        if name in arguments:
            raise UsageError(f"--template-arguments sets {name} twice.")
        try:
            arguments[name] = CONSTANTS[text.lower()] if text.lower() in CONSTANTS else json.loads(text)
        except ValueError:
            arguments[name] = text
    return arguments


def _read_template(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() != ".json":
            return text
        template = json.loads(text)["chat_template"]
        # tokenizer_config.json may list several, such as "default" and "tool_use".
        return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
    except (KeyError, TypeError):
        return None
    except (OSError, ValueError) as error:
        raise UsageError(f"--chat-template: can't read {path}: {error}") from None
