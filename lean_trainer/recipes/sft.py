"""Chat fine-tuning, with loss on the assistant's turns only. With no flags, a small Qwen3 learns spelling, offline."""

from dataclasses import dataclass
from functools import partial

from lean_trainer import Strategy, Trainer, builtin
from lean_trainer.data import show_row, tokenize_rows
from lean_trainer.models import is_peft
from lean_trainer.recipes import helpers
from lean_trainer.recipes.flags import DecoderFlags

# Defaults that take the place of Config's. `main` applies them, and --help shows them.
PRESETS: dict = {"without --model": {"lr": 3e-3, "eval_every": 50}, "with LoRA on a --model": {"lr": 2e-4}}


@dataclass(kw_only=True)
class Config(DecoderFlags):
    lr: float = 2e-5
    """The peak learning rate."""
    eval_every: int | None = 100
    max_length: int | None = None
    """Cut rows to this many tokens. Unset: nothing is cut, and a row too long for the model is left out."""
    lora_dropout: float = 0.0
    """Dropout on the adapter's input."""

    FREE = DecoderFlags.FREE | {"max_length"}  # a resumed run compares the rows themselves


def main(config: Config, strategy: Strategy) -> None:
    if not config.model:
        config = helpers.use_toy_model(config, strategy, PRESETS["without --model"])
    tokenizer, template_arguments = helpers.load_chat_tokenizer(config, strategy, built_in=builtin.byte_tokenizer)

    # Each row becomes `input_ids` in the model's chat template, and `labels` for the assistant's turns.
    model_length = helpers.model_length(config, strategy)
    tokenize = partial(
        tokenize_rows,
        tokenizer=tokenizer,
        max_length=config.max_length,
        model_length=model_length,
        template_arguments=template_arguments,
    )
    longest = min(filter(None, [config.max_length, model_length]), default=None)  # a long .txt is read in such pieces
    train, held_out = helpers.load_data(config, strategy, tokenize, built_in=builtin.spelling_chats, max_length=longest)
    if config.dry_run:
        helpers.say(strategy, show_row(train[0], tokenizer))
        return

    model = helpers.load_decoder(config, strategy, built_in=partial(builtin.small_qwen3, tokenizer))
    if config.model and is_peft(model):
        config = config.with_defaults(**PRESETS["with LoRA on a --model"])

    trainer = Trainer(model, config, tokenizer=tokenizer, train_data=train, eval_data=held_out, strategy=strategy)
    trainer.fit()
    helpers.show_outputs(trainer)
