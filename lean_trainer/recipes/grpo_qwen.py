"""GRPO on questions with a checkable answer. With no flags, a small Qwen3 learns to reverse digits, offline."""

from dataclasses import dataclass
from functools import partial

from lean_trainer import Strategy, UsageError, builtin
from lean_trainer.models import is_peft
from lean_trainer.recipes import helpers
from lean_trainer.recipes.flags import GRPOFlags
from lean_trainer.rl import GRPOTrainer
from lean_trainer.rl.answers import answer_reward, format_reward

REAL_JOB = "lean-train grpo_qwen --model Qwen/Qwen2.5-0.5B-Instruct --data openai/gsm8k"
# Defaults that take the place of Config's. `main` applies them, and --help shows them.
PRESETS: dict = {
    "without --model": {"lr": 1e-3, "batch_size": 32, "max_new_tokens": 4, "reward_weights": (), "max_steps": 300},
    "with your own rewards": {"instruction": "", "reward_weights": ()},
    "with LoRA on a --model": {"lr": 2e-5},
}


@dataclass(kw_only=True)
class Config(GRPOFlags):
    instruction: str = "Reason step by step, then end with a line of the form '#### <answer>'."
    reward_weights: tuple[float, ...] = (1.0, 0.2)
    """One for each reward: here, the right answer and its format. With none, each reward weighs 1."""
    lr: float = 2e-6
    eval_every: int | None = 50


def main(config: Config, strategy: Strategy) -> None:
    if bool(config.model) != config.has_data and not (config.eval_only and config.model):
        raise UsageError(f"--model and --data go together, as in: {REAL_JOB}")

    # A reward gets the completions, and the row's columns by name, and returns a score for each completion.
    rewards: list = [answer_reward, format_reward]
    if not config.has_data:
        config = helpers.use_toy_model(config, strategy, PRESETS["without --model"])
        rewards = [builtin.digits_right]
    if config.has_user_rewards:
        config = config.with_defaults(**PRESETS["with your own rewards"])
        rewards = helpers.user_rewards(config, strategy)
    tools = helpers.user_tools(config)

    # A row is {"prompt": the question and the instruction, "answer": ...}.
    tokenizer, template_arguments = helpers.load_chat_tokenizer(config, strategy, built_in=builtin.digit_tokenizer)
    train, held_out = helpers.load_prompts(
        config, strategy, tokenizer, rewards=rewards, tools=tools, built_in=builtin.reversal_task
    )
    episode_options = helpers.episode_options(config)
    if config.dry_run:
        return

    model = helpers.load_decoder(config, strategy, built_in=partial(builtin.small_qwen3, tokenizer))
    if config.model and is_peft(model):
        config = config.with_defaults(**PRESETS["with LoRA on a --model"])

    # Each step samples group_size replies to each prompt, scores them, and moves toward the better ones of each group.
    trainer = GRPOTrainer(
        model,
        config,
        tokenizer=tokenizer,
        train_data=train,
        eval_data=held_out,
        rewards=rewards,
        tools=tools,
        template_arguments=template_arguments,
        strategy=strategy,
        **episode_options,
    )
    trainer.fit()
    helpers.show_before_and_after(trainer)
    helpers.show_outputs(trainer)
    if not config.model:
        helpers.say(strategy, f"That was the built-in task. For a real model:\n  {REAL_JOB}")
