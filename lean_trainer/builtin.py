"""Small models and generated tasks, with which the recipes run offline."""

import random
from collections.abc import Iterable
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lean_trainer.seeding import seeded_torch


def character_tokenizer(characters: Iterable[str]) -> Any:
    """One token for each character, after <pad> (0) and <eos> (1)."""
    vocabulary = {text: index for index, text in enumerate(["<pad>", "<eos>", *characters])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")


def small_qwen3(tokenizer: Any, seed: int) -> Any:
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=2048,
        eos_token_id=tokenizer.eos_token_id,
    )
    with seeded_torch(seed):
        return transformers.Qwen3ForCausalLM(config)


def reversal_task() -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Training and held-out rows such as {"prompt": "3051=", "answer": "1503"}. No prompt is in both."""
    numbers = [f"{number:04d}" for number in random.Random(0).sample(range(10_000), 10_000)]
    rows = [{"prompt": f"{digits}=", "answer": digits[::-1]} for digits in numbers]
    return rows[256:], rows[:256]


def digits_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The share of the answer's digits that stand in their right place."""
    return [
        sum(a == b for a, b in zip(text, right, strict=False)) / len(right)
        for text, right in zip(completions, answer, strict=True)
    ]
