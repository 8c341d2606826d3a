"""The offline task of `grpo_tools`: the last digit of a sum, which a calculator can give."""

import itertools
import random
import re
from typing import Any

import torch

from lean_trainer.builtin import character_tokenizer, small_qwen3
from lean_trainer.data import tokenize_rows

__all__ = ["calculator_tokenizer", "right_answer", "right_call", "sum_task", "warmed_up_model"]

# A call's fixed parts are one token each, so that an episode is short.
OPENING, CLOSING = '<tool_call>{"name": "calculator", "arguments": {"expression": "(', ')%10"}}</tool_call>'
ROLES = ("<tools>", "<user>", "<assistant>", "<tool>")
TEMPLATE = (
    "{{ '<tools>' if tools }}{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}"
    "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '<eos>' if turn.role == 'assistant' }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def calculator_tokenizer() -> Any:
    """A token for each digit, and for a call's fixed parts.

    Other characters, such as those of an error message, have no token and are dropped.
    """
    tokenizer = character_tokenizer("0123456789+")
    tokenizer.add_tokens([OPENING, CLOSING])
    tokenizer.add_tokens(list(ROLES), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def sum_task() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Training and held-out rows, such as the prompt 7+8 with the answer 5. No two digits are in both, in any order.

    Every answer is equally common, so no constant guess is rewarded.
    """
    held_out = random.Random(0).sample([{a, b} for a, b in itertools.combinations(range(10), 2)], 10)
    splits: tuple[list[dict[str, Any]], list[dict[str, Any]]] = [], []
    for a, b in itertools.product(range(10), repeat=2):
        row = {"prompt": [{"role": "user", "content": f"{a}+{b}"}], "answer": str((a + b) % 10)}
        splits[{a, b} in held_out].append(row)
    return splits


def warmed_up_model(tokenizer: Any, seed: int) -> Any:
    """A small model that makes a call and then writes a digit. Each rank trains the same one, in a second or two."""
    model = small_qwen3(tokenizer, seed, initializer_range=0.06)  # with the usual 0.02, copying is learned far later
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.0)
    for batch in _call_examples(tokenizer, 640).iter(batch_size=16):  # all rows have the same length
        model(**{name: torch.tensor(values) for name, values in batch.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def _call_examples(tokenizer: Any, count: int) -> Any:
    """Tokenised chats in which the question, the call, its result and the answer have nothing to do with each other."""
    generator = random.Random(0)

    def chat() -> dict[str, Any]:
        a, b, c, d, result, answer = generator.choices("0123456789", k=6)
        turns = [f"{a}+{b}", f"{OPENING}{c}+{d}{CLOSING}", result, answer]
        roles = ("user", "assistant", "tool", "assistant")
        messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
        return {"messages": messages, "tools": [{"type": "function", "function": {"name": "calculator"}}]}

    return tokenize_rows([chat() for _ in range(count)], tokenizer, max_length=64).rows


def _text(reply: dict[str, Any]) -> str:
    """The reply without special tokens, which a barely trained model samples too."""
    return re.sub("|".join(["<pad>", "<eos>", *ROLES]), "", reply["content"])


def right_answer(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """1 if the last reply is the right digit and nothing else."""
    return [float(_text(turns[-1]) == right) for turns, right in zip(completions, answer, strict=True)]


def right_call(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    """Half for each of the question's digits that the first call has. It gives a signal before any answer is right."""
    scores = []
    for prompt, turns in zip(prompts, completions, strict=True):
        call = re.fullmatch(rf"{re.escape(OPENING)}(\d)\+(\d){re.escape(CLOSING)}", _text(turns[0]))
        digits = zip(call.groups() if call else (), prompt[-1]["content"].split("+"), strict=False)
        scores.append(sum(asked == right for asked, right in digits) / 2)
    return scores
