"""Pretraining from random weights on streamed text. With no flags, a small GPT-2 learns simple sentences, offline."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM

from lean_trainer import Strategy, Trainer, UsageError, builtin, load_tokenizer
from lean_trainer.data import read_rows, show_row, text_blocks
from lean_trainer.loading import load_config
from lean_trainer.recipe_parts import RecipeConfig, show_outputs
from lean_trainer.seeding import seeded_torch

COUNTED_BLOCKS = 1000  # a stream may be far too long to count


@dataclass(kw_only=True)
class Config(RecipeConfig):
    model: str | None = None
    """A Hub id or a folder, such as openai-community/gpt2, for its config and tokenizer only. Unset: a small GPT-2."""
    max_length: int = 1024
    """Tokens in a block, or the model's positions if those are fewer."""


class PerplexityTrainer(Trainer):
    def evaluate(self, rows: Any = None) -> dict[str, float]:
        results = super().evaluate(rows)
        return results | {"perplexity": math.inf if results["loss"] > 700 else math.exp(results["loss"])}


def split_texts(config: Config) -> tuple[Any, list[Any]]:
    """The training stream, and the held-out texts: those of --eval-data, or else the stream's first."""
    if config.data:
        texts = read_rows(config.data, columns=config.columns, streaming=True)
    else:
        texts = Dataset.from_list(builtin.sentences())
    if config.eval_data:
        return texts, config.eval_file_rows()
    head = list(islice(texts, 10 * config.eval_rows))
    return texts.skip(len(head) // 10), head[: len(head) // 10]


def main(config: Config, strategy: Strategy) -> None:
    options: dict[str, Any] = {"strategy": strategy, "trust_remote_code": config.trust_remote_code}
    tokenizer = load_tokenizer(config.model, **options) if config.model else builtin.byte_tokenizer()
    shape = load_config(config.model, **options) if config.model else builtin.small_gpt2_config(tokenizer)
    length = min(config.max_length, getattr(shape, "max_position_embeddings", config.max_length))
    train, held_out = (text_blocks(texts, tokenizer, length=length) for texts in split_texts(config))
    held_out_blocks, head = list(held_out), list(islice(train, COUNTED_BLOCKS))
    if not head:
        raise UsageError(f"{config.data} has no text to train on.")
    if strategy.is_main:
        tokens, more = sum(len(block["input_ids"]) for block in head), "at least " * (len(head) == COUNTED_BLOCKS)
        print(f"Data: a stream of {more}{len(head):,} rows, {tokens:,} tokens, {tokens - len(head):,} targets")
        print(f"  Texts are joined and cut into rows of {length} tokens. A last, shorter piece is left out.")
        print(f"Held out: {len(held_out_blocks):,} rows", *[show_row(head[0], tokenizer)] * config.dry_run, sep="\n")
    if config.dry_run:
        return
    with seeded_torch(config.seed):
        model = AutoModelForCausalLM.from_config(shape, dtype="float32", trust_remote_code=config.trust_remote_code)
    defaults = {"lr": 6e-4, "eval_every": 100} if config.model else {"lr": 3e-3, "eval_every": 50, "batch_size": 16}
    trainer = PerplexityTrainer(
        model,
        config.filled(strategy, **defaults).with_output_dir("pretrain_gpt2"),
        train_data=train,
        eval_data=held_out_blocks or None,
        tokenizer=tokenizer,
        strategy=strategy,
    )
    trainer.fit()
    show_outputs(trainer)
