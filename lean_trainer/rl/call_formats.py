"""How the common chat templates write tool calls, as response templates for transformers' `parse_response`."""

from dataclasses import dataclass
from typing import Any

THINK = r"<(?:seed:)?(?:think|thinking|reasoning)>|\[THINK\]|<\|channel>thought"
END_THINK = r"</(?:seed:)?(?:think|thinking|reasoning)>|\[/THINK\]|<channel\|>"
# Of the prompt, the parser needs only a tag that opens the reasoning at its very end.
START_ANCHOR = rf"\A(?>.*?(?=(?:{THINK})\s*\Z|\Z))"
TEXT = {"repeats": True, "join": "", "content_args": {"strip": False}}
# Text that isn't JSON is passed on as a string, so that one malformed call doesn't spoil the others.
JSON = {"content": "json", "content_args": {"allow_non_json": True}}
FUNCTION = {"name": "{name}", "arguments": "{content}"}
NAME = r"(?P<name>[^\s<>\[\]{}]*+)"
VALUE = r"(?P<value>(?:(?!</tool_call>|<parameter=|<arg_key>).)*?)"  # if it is left open, it takes in no other


@dataclass(frozen=True)
class CallFormat:
    response_template: dict[str, Any]
    advice: str  # what the model is told after a malformed call
    has_bare_values: bool = False  # strings have no quotes, so only a tool's schema tells 7 from "7"


def _template(calls: dict[str, Any], **other_fields: Any) -> dict[str, Any]:
    reasoning = TEXT | {"open_pattern": THINK, "close_pattern": END_THINK}
    fields = {"reasoning_content": reasoning, "content": TEXT, "tool_calls": {"repeats": True} | calls}
    return {"start_anchor_pattern": START_ANCHOR, "fields": fields | other_fields}


def _tagged(opening: str, body: str, closing: str, content: dict[str, Any], function: Any = FUNCTION) -> dict[str, Any]:
    """The parser takes a call that is never closed, and skips stray text in XML. Such a call's `end` is empty."""
    field = {"open_pattern": f"{opening}(?=(?P<end>{body}{closing}|))", "close_pattern": closing}
    return _template(field | content | {"transform": {"function": function, "end": "{end}"}})


def _xml(opening: str, argument: str, ending: str) -> dict[str, Any]:
    content = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return _tagged(opening, rf"(?>\s*{argument})*+\s*{ending}", "</tool_call>", content)


QWEN_JSON = CallFormat(
    _tagged("<tool_call>", ".*?", "</tool_call>", JSON, function="{content}"),
    'a call must be JSON such as {"name": ..., "arguments": {...}}, between its two tags',
)
QWEN_XML = CallFormat(
    _xml(
        rf"<tool_call>\s*(?:<function=)?{NAME}>?",
        rf"<parameter=(?P<key>[^>\n]+)>\n?{VALUE}\n?</parameter>",
        r"</function>\s*",
    ),
    "a call must be one function tag that holds only parameter tags, and every tag must be closed",
    has_bare_values=True,
)
GLM = CallFormat(
    _xml(rf"<tool_call>\s*{NAME}", rf"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>{VALUE}</arg_value>", ""),
    "a call must be a name, then a key and a value for each argument, and every tag must be closed",
    has_bare_values=True,
)
GEMMA = CallFormat(
    _tagged(
        rf"<\|tool_call>(?:call:)?{NAME}",
        ".*?",
        r"<tool_call\|>",
        JSON | {"content_args": {"allow_non_json": True, "unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}},
    ),
    "a call must have the form call:name{key:value,...}, between its two tags",
)
# A call is the whole reply, and no tag need mark it. Other JSON is an ordinary answer.
LLAMA = CallFormat(
    _template(
        {
            "open_pattern": rf"<\|python_tag\|>|(?<=(?:\A|{END_THINK})\s*)"
            r'(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")',
            "content": "json",
            "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
        }
    ),
    'a reply must be one call and nothing else, as JSON such as {"name": ..., "parameters": {...}}',
)
MISTRAL_LIST = CallFormat(
    _template(JSON | {"open": "[TOOL_CALLS]", "repeats": False}),
    'calls must be a JSON list such as [{"name": ..., "arguments": {...}}]',
)
MISTRAL = CallFormat(
    _template(
        JSON
        | {
            "open_pattern": rf"\[TOOL_CALLS\]\s*{NAME}(?:\[CALL_ID\])?(?P<id>\w*)(?P<end>\[ARGS\]|)",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "transform": {"id": "{id}", "function": FUNCTION, "end": "{end}"},
        }
    ),
    "a call must be a name, then its arguments as a JSON object",
)
# The chat template names the recipient before the channel, and the model usually after it.
GPT_OSS = CallFormat(
    _template(
        JSON
        | {
            "open_pattern": rf" to=(?:functions\.)?{NAME}.*?(?:<\|message\|>|\Z)",
            "close": "<|end|>",
            "transform": {"function": FUNCTION},
        },
        reasoning_content=TEXT | {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        content=TEXT
        | {"open_pattern": r"<\|channel\|>(?:final[^\n]{0,30}?|commentary)<\|message\|>", "close": "<|end|>"},
    ),
    "a call's message must be its arguments, as a JSON object",
)
CALL_FORMATS = (QWEN_JSON, QWEN_XML, GLM, GEMMA, LLAMA, MISTRAL_LIST, MISTRAL, GPT_OSS)
