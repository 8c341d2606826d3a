"""An encoder-decoder on source and target pairs. With no flags, a small BERT-to-BERT corrects typos, offline."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import GenerationConfig

from lean_trainer import Strategy, Trainer, UsageError, builtin, load_model, load_tokenizer
from lean_trainer.data import show_row, tokenize_pairs
from lean_trainer.models import FrozenCopy
from lean_trainer.recipes import helpers
from lean_trainer.recipes.flags import RecipeFlags
from lean_trainer.trainer.evaluation import standard_error

TOKEN_IDS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
# Defaults that take the place of Config's. `main` applies them, and --help shows them.
PRESETS: dict = {"without --model": {"lr": 3e-3, "eval_every": 50}}


@dataclass(kw_only=True)
class Config(RecipeFlags):
    lr: float = 1e-4
    """The peak learning rate."""
    eval_every: int | None = 100
    max_length: int | None = None
    """Cut sources and targets to this many tokens. Unset: nothing is cut, and a row too long is left out."""

    FREE = RecipeFlags.FREE | {"max_length"}  # a resumed run compares the rows themselves


class ExactMatchTrainer(Trainer):
    def evaluate(self, rows: Any = None) -> dict[str, float]:
        results = super().evaluate(rows)
        # Generate with an unsharded copy: a sharded model would hang when ranks finish at different times.
        whole = FrozenCopy(self.model, self.strategy.device, self.learner.dtype)
        whole.load(self.learner.named_weights())
        # Plain greedy decoding: the model's own config may hold beams, penalties or a minimum length.
        own = whole.model.generation_config
        whole.model.generation_config = GenerationConfig(**{name: getattr(own, name) for name in TOKEN_IDS})
        mine = self.strategy.shard(self.eval_data if rows is None else rows)
        size = self.config.micro_batch_size or 32
        own_pairs = [pair for at in range(0, len(mine), size) for pair in self.decoded(whole, mine[at : at + size])]
        pairs = self.strategy.gather(own_pairs)
        matches = [pair["completion"] == pair["target"] for pair in pairs]
        results["exact_match"] = sum(matches) / len(matches)
        if self.config.eval_only:
            results["exact_match_stderr"] = standard_error(matches)
            lines = [{"split": "eval", "row": number} | pair for number, pair in enumerate(pairs)]
            self.algorithm.run.log_completions(lines, step=0)
        return results

    def decoded(self, whole: FrozenCopy, rows: list[Any]) -> list[dict[str, str]]:
        """For each row, the model's output and the target, as texts."""
        tokenizer = self.tokenizer
        sources = tokenizer.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        # Labels end with EOS, so an output that doesn't stop there has one token too many, and isn't a match.
        longest = max(len(row["labels"]) for row in rows)
        outputs = whole.model.generate(**sources.to(whole.device), max_new_tokens=longest).tolist()
        # Leave out only the special tokens that surround every target. Others, such as <unk>, are part of the text.
        around = {*tokenizer(text_target="")["input_ids"], tokenizer.eos_token_id, tokenizer.pad_token_id}

        def text(ids: list[int]) -> str:
            return tokenizer.decode([token for token in ids if token >= 0 and token not in around]).strip()

        def target(row: dict[str, Any]) -> str:  # a row that came tokenised has no text
            return row.get("target", "").strip().removesuffix(tokenizer.eos_token or "").strip() or text(row["labels"])

        return [
            {"completion": text(ids[1:][: len(row["labels"])]), "target": target(row)}
            for ids, row in zip(outputs, rows, strict=True)
        ]


def main(config: Config, strategy: Strategy) -> None:
    warnings.filterwarnings("ignore", "Version v4.12.0")  # EncoderDecoderModel's notice about an old change
    options = helpers.load_options(config, strategy)
    if config.model:
        tokenizer = load_tokenizer(config.model, **options)
    else:
        config = helpers.use_toy_model(config, strategy, PRESETS["without --model"])
        tokenizer = builtin.byte_tokenizer()

    limits = {"max_length": config.max_length, "model_length": helpers.model_length(config, strategy)}
    tokenize = partial(tokenize_pairs, tokenizer=tokenizer, keep_text=True, **limits)
    train, held_out = helpers.load_data(config, strategy, tokenize, built_in=builtin.spelling_pairs)
    train = train.remove_columns("target")  # only exact match reads the text
    if config.dry_run:
        helpers.say(strategy, show_row(train[0], tokenizer))
        return

    model = load_model(config.model, **options) if config.model else builtin.small_bert_to_bert(tokenizer, config.seed)
    if not model.config.is_encoder_decoder:
        raise UsageError(f"{config.model} is not an encoder-decoder. For a decoder, use the sft recipe.")

    trainer = ExactMatchTrainer(
        model, config, tokenizer=tokenizer, train_data=train, eval_data=held_out, strategy=strategy
    )
    trainer.fit()
    helpers.show_outputs(trainer)
