"""Telling a model's reply from the reasoning before it."""

import re

# What opens the reasoning, and what the reply follows.
TAGS = {
    r"<(?:seed:)?(?:think|thinking|reasoning)>": r"</(?:seed:)?(?:think|thinking|reasoning)>",  # Qwen, DeepSeek, GLM
    r"\[THINK\]": r"\[/THINK\]",  # Mistral
    r"<\|channel>(?:thought)?": r"<channel\|>",  # Gemma 4
    r"<\|channel\|>": r"<\|channel\|>final[^\n]{0,30}?<\|message\|>",  # gpt-oss, whose other channels are no reply
    r"to=self<\|message\|>": r"to=user<\|message\|>",  # Muse
    r"<\|content_thinking\|>": r"<\|content_text\|>",  # Inkling
}
OPENING, CLOSING = re.compile("|".join(TAGS)), re.compile("|".join(TAGS.values()))
# A tag that ends the prompt, or that starts the model's turn. One inside a sentence is only an instruction.
OPENED_BY_PROMPT = re.compile(rf"(?:{OPENING.pattern})\s*\Z|(?<=[\n>])(?:{OPENING.pattern})[^<>]*\Z")


def reply_after_reasoning(text: str) -> str:
    """What follows the reasoning. It is empty if the reasoning never closes.

    A sampled text has a `prefix`, the end of its prompt, which tells whether the chat template opened the reasoning.
    """
    opened = OPENED_BY_PROMPT.search(getattr(text, "prefix", ""))
    *reasoning, reply = CLOSING.split(opened[0] + text if opened else text)
    if OPENING.search(reply):
        return ""
    return reply.lstrip() if reasoning else reply
