"""DPO on preference pairs. With no flags, a small Qwen3 learns to prefer the right spelling, offline."""

from dataclasses import dataclass
from functools import partial

from lean_trainer import Strategy, builtin, load_model
from lean_trainer.data import show_row, tokenize_preferences
from lean_trainer.models import is_peft
from lean_trainer.recipes import helpers
from lean_trainer.recipes.flags import DecoderFlags
from lean_trainer.rl import DPOConfig, DPOTrainer

# Defaults that take the place of Config's. `main` applies them, and --help shows them.
PRESETS: dict = {"without --model": {"lr": 2e-3, "eval_every": 25}, "with LoRA on a --model": {"lr": 1e-5}}


@dataclass(kw_only=True)
class Config(DPOConfig, DecoderFlags):
    lr: float = 1e-6
    eval_every: int | None = 100
    reference_model: str | None = None
    """With --eval-only: the model that training began from, for the loss and the margin. An adapter's is its base."""

    # max_length is free, since a resumed run compares the rows themselves.
    FREE = DPOConfig.FREE | DecoderFlags.FREE | {"max_length", "reference_model"}


def main(config: Config, strategy: Strategy) -> None:
    if not config.model:
        config = helpers.use_toy_model(config, strategy, PRESETS["without --model"])
    tokenizer, template_arguments = helpers.load_chat_tokenizer(config, strategy, built_in=builtin.byte_tokenizer)

    # Each row is a prompt, with a chosen reply and a rejected one.
    tokenize = partial(
        tokenize_preferences,
        tokenizer=tokenizer,
        max_length=config.max_length,
        model_length=helpers.model_length(config, strategy),
        template_arguments=template_arguments,
    )
    train, held_out = helpers.load_data(config, strategy, tokenize, built_in=builtin.spelling_preferences)
    if config.dry_run:
        helpers.say(strategy, show_row(train[0], tokenizer))
        return

    model = helpers.load_decoder(config, strategy, built_in=partial(builtin.small_qwen3, tokenizer))
    if config.model and is_peft(model):
        config = config.with_defaults(**PRESETS["with LoRA on a --model"])

    reference = None
    if config.reference_model is not None:
        reference = load_model(config.reference_model, strategy=strategy, trust_remote_code=config.trust_remote_code)

    trainer = DPOTrainer(
        model,
        config,
        tokenizer=tokenizer,
        train_data=train,
        eval_data=held_out,
        reference=reference,
        template_arguments=template_arguments,
        strategy=strategy,
    )
    trainer.fit()
    helpers.show_outputs(trainer)
