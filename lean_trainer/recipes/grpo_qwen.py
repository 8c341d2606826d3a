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
BUILT_IN = {"lr": 1e-3, "batch_size": 32, "max_new_tokens": 4, "reward_weights": ()}


@dataclass(kw_only=True)
class Config(GRPOFlags):
    instruction: str = "Reason step by step, then end with a line of the form '#### <answer>'."
    """Text to add to each prompt's last message. With your own rewards the default is none."""
    reward_weights: tuple[float, ...] = (1.0, 0.2)
    """The weights of the right answer and of its format. With your own rewards: one for each, by default 1."""
    batch_size: int = 8
    """Prompts in a step, over all ranks."""
    lr: float = 2e-6
    """The peak learning rate. With LoRA the default is 2e-5."""
    eval_every: int | None = 50
    """Evaluate before the first step and every so many steps. The last step is always evaluated."""


def main(config: Config, strategy: Strategy) -> None:
    if bool(config.model) != bool(config.data):
        raise UsageError(f"--model and --data go together, as in: {REAL_JOB}")

    # A reward gets the completions, and the row's columns by name, and returns a score for each completion.
    rewards: list = [answer_reward, format_reward]
    if not config.model:
        helpers.say(strategy, "The built-in task: a small Qwen3, from random weights, learns to reverse four digits.")
        config = config.with_defaults(**BUILT_IN, max_steps=None if config.epochs else 300)
        rewards = [builtin.digits_right]
    if config.has_user_rewards:
        config = config.with_defaults(instruction="", reward_weights=())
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
        config = config.with_defaults(lr=2e-5)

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
