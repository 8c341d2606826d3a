"""DPO on preference pairs. With no flags, a small Qwen3 learns to prefer the right spelling, offline."""

from dataclasses import dataclass
from functools import partial

from lean_trainer import Strategy, builtin
from lean_trainer.data import show_row, tokenize_preferences
from lean_trainer.models import is_peft
from lean_trainer.recipes import helpers
from lean_trainer.recipes.flags import DecoderFlags
from lean_trainer.rl import DPOConfig, DPOTrainer


@dataclass(kw_only=True)
class Config(DPOConfig, DecoderFlags):
    lr: float = 1e-6
    """The peak learning rate. With LoRA the default is 1e-5."""
    eval_every: int | None = 100
    """Evaluate before the first step and every so many steps. The last step is always evaluated."""

    FREE = DPOConfig.FREE | DecoderFlags.FREE | {"max_length"}  # a resumed run compares the rows themselves


def main(config: Config, strategy: Strategy) -> None:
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
    if not config.model:
        config = config.with_defaults(lr=2e-3, eval_every=25)
    elif is_peft(model):
        config = config.with_defaults(lr=1e-5)

    trainer = DPOTrainer(model, config, tokenizer=tokenizer, train_data=train, eval_data=held_out, strategy=strategy)
    trainer.fit()
    helpers.show_outputs(trainer)
