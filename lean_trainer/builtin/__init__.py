"""Small models and generated tasks, with which the recipes run offline."""

import random
import re
from collections.abc import Iterable
from string import ascii_lowercase
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lean_trainer.runtime.seeding import seeded_torch

__all__ = [
    "byte_tokenizer",
    "character_tokenizer",
    "digit_tokenizer",
    "digits_right",
    "reversal_task",
    "sentences",
    "small_bert_to_bert",
    "small_gpt2_config",
    "small_qwen3",
    "spelling_chats",
    "spelling_pairs",
    "spelling_preferences",
]

ANIMALS = ("badger", "donkey", "falcon", "ferret", "jaguar", "lizard", "monkey", "parrot", "rabbit", "salmon")
COLOURS = ("amber", "black", "brown", "green", "ivory", "lilac", "mauve", "white")


def character_tokenizer(characters: Iterable[str]) -> Any:
    """One token for each character, after <pad> (0) and <eos> (1)."""
    vocabulary = {text: index for index, text in enumerate(["<pad>", "<eos>", *characters])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")


def digit_tokenizer() -> Any:
    """One token for each digit, and one for `=`."""
    return character_tokenizer("0123456789=")


def byte_tokenizer() -> Any:
    """One token for each byte, so any text has tokens. It has a chat template."""
    tokenizer = character_tokenizer(sorted(pre_tokenizers.ByteLevel.alphabet()))
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<eos>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return tokenizer


def small_qwen3(tokenizer: Any, seed: int, *, initializer_range: float = 0.02) -> Any:
    """A Qwen3 of two layers, with random weights."""
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=2048,
        initializer_range=initializer_range,
        eos_token_id=tokenizer.eos_token_id,
    )
    with seeded_torch(seed):
        return transformers.Qwen3ForCausalLM(config)


def small_bert_to_bert(tokenizer: Any, seed: int) -> Any:
    """An encoder-decoder of one layer each, with random weights."""
    half = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    half |= {"num_attention_heads": 4, "max_position_embeddings": 2048}
    half |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    pad, eos = tokenizer.pad_token_id, tokenizer.eos_token_id
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.BertConfig(**half),
        transformers.BertConfig(**half),
        pad_token_id=pad,
        eos_token_id=eos,
        decoder_start_token_id=eos,
    )
    with seeded_torch(seed):
        return transformers.EncoderDecoderModel(config)


def small_gpt2_config(tokenizer: Any) -> Any:
    """The config of a GPT-2 of two layers and 64 positions."""
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=64, **ids, **no_dropout)


def spelling_pairs(count: int = 6400) -> list[dict[str, str]]:
    """Rows such as {"source": "green pqrrot", "target": "green parrot"}. No source comes twice."""
    typos = [
        {"source": text[:place] + letter + text[place + 1 :], "target": text}
        for text in (f"{colour} {animal}" for colour in COLOURS for animal in ANIMALS)
        for place in range(len(text))
        for letter in ascii_lowercase.replace(text[place], "")
    ]
    return random.Random(0).sample(typos, count)


def spelling_chats() -> list[dict[str, str]]:
    """Rows whose prompt has a typo, and whose completion corrects it."""
    return [{"prompt": pair["source"], "completion": pair["target"]} for pair in spelling_pairs(4800)]


def spelling_preferences() -> list[dict[str, str]]:
    """Given a typo, the corrected text is preferred to the typo repeated."""
    return [{"prompt": p["source"], "chosen": p["target"], "rejected": p["source"]} for p in spelling_pairs(3264)]


def sentences() -> list[dict[str, str]]:
    """Rows such as {"text": "The green parrot saw a badger."}."""
    choose = random.Random(0).choice
    return [{"text": f"The {choose(COLOURS)} {choose(ANIMALS)} saw a {choose(ANIMALS)}."} for _ in range(5000)]


def reversal_task() -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Training and held-out rows such as {"prompt": "3051=", "answer": "1503"}. No prompt is in both."""
    numbers = [f"{number:04d}" for number in random.Random(0).sample(range(10_000), 10_000)]
    rows = [{"prompt": f"{digits}=", "answer": digits[::-1]} for digits in numbers]
    return rows[256:], rows[:256]


def digits_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The share of the answer's digits that stand in their right place."""
    texts = [re.sub("<pad>|<eos>", "", text) for text in completions]  # a model with random weights samples these too
    return [
        sum(a == b for a, b in zip(text, right, strict=False)) / len(right)
        for text, right in zip(texts, answer, strict=True)
    ]
