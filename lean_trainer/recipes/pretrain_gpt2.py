"""Pretraining from random weights on streamed text. With no flags, a small GPT-2 learns simple sentences, offline."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from transformers import AutoModelForCausalLM
from tyro.conf import Suppress

from lean_trainer import Strategy, Trainer, UsageError, builtin, load_model, load_tokenizer
from lean_trainer.data import show_row, text_blocks
from lean_trainer.models import load_config, max_positions
from lean_trainer.recipes import helpers
from lean_trainer.recipes.flags import RecipeFlags
from lean_trainer.runtime.seeding import seeded_torch

COUNTED_BLOCKS = 1000  # a stream may be far too long to count
# Defaults that take the place of Config's. `main` applies them, and --help shows them.
PRESETS: dict = {"without --model": {"lr": 3e-3, "batch_size": 16, "eval_every": 50}}


@dataclass(kw_only=True)
class Config(RecipeFlags):
    model: str | None = None
    """A Hub id or a folder, such as openai-community/gpt2, for its config and tokenizer only. Unset: a toy GPT-2."""
    lr: float = 6e-4
    """The peak learning rate."""
    eval_every: int | None = 100
    max_length: int = 1024
    """Tokens in a block, or the model's positions if those are fewer."""

    # Not flags here: there is no adapter, and no text is left out.
    merge_lora: Suppress[bool] = False
    allow_left_out: Suppress[bool] = False


class PerplexityTrainer(Trainer):
    def evaluate(self, rows: Any = None) -> dict[str, float]:
        results = super().evaluate(rows)
        results["perplexity"] = math.inf if results["loss"] > 700 else math.exp(results["loss"])
        if "loss_stderr" in results:
            results["perplexity_stderr"] = results["perplexity"] * results["loss_stderr"]
        return results


def main(config: Config, strategy: Strategy) -> None:
    if config.model:
        tokenizer = load_tokenizer(config.model, **helpers.load_options(config, strategy))
        shape = load_config(config.model, **helpers.load_options(config, strategy))
    else:
        config = helpers.use_toy_model(config, strategy, PRESETS["without --model"])
        tokenizer = builtin.byte_tokenizer()
        shape = builtin.small_gpt2_config(tokenizer)

    length = min(config.max_length, max_positions(shape.get_text_config()) or config.max_length)
    to_blocks = partial(text_blocks, tokenizer=tokenizer, length=length)
    train, held_out = helpers.load_data(config, strategy, to_blocks, built_in=builtin.sentences, streaming=True)
    if not (head := list(islice(train, COUNTED_BLOCKS))):
        raise UsageError(f"There is no text to train on in {config.data}.")
    helpers.say(strategy, summary(head, held_out or [], length, getattr(train, "unused_columns", set())))
    if config.dry_run:
        helpers.say(strategy, show_row(head[0], tokenizer))
        return

    if config.eval_only and config.model:
        model = load_model(config.model, **helpers.load_options(config, strategy))
    else:
        with seeded_torch(config.seed):  # every rank builds the whole model in host memory, at 4 bytes a parameter
            model = AutoModelForCausalLM.from_config(shape, dtype="float32", trust_remote_code=config.trust_remote_code)

    trainer = PerplexityTrainer(
        model, config, tokenizer=tokenizer, train_data=train, eval_data=held_out, strategy=strategy
    )
    trainer.fit()
    helpers.show_outputs(trainer)


def summary(head: list[Any], held_out: list[Any], length: int, unused_columns: set[str]) -> str:
    tokens = sum(len(block["input_ids"]) for block in head)
    rows = f"at least {len(head):,}" if len(head) == COUNTED_BLOCKS else f"{len(head):,}"
    lines = [f"Data: a stream of {rows} rows, {tokens:,} tokens, {tokens - len(head):,} targets"]
    lines.append(f"  Texts are joined and cut into rows of {length} tokens.")
    if unused_columns:
        lines.append(f"  Not used: {', '.join(sorted(unused_columns)):.300}")
    return "\n".join([*lines, f"Held out: {len(held_out):,} rows"])
