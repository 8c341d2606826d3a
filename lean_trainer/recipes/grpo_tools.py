"""GRPO with a calculator. With no flags, a small Qwen3 learns to call it and to report its result, offline."""

from dataclasses import dataclass
from functools import partial

from lean_trainer import Strategy, UsageError
from lean_trainer.builtin.calculator import calculator_tokenizer, right_answer, right_call, sum_task, warmed_up_model
from lean_trainer.models import is_peft
from lean_trainer.recipes import helpers
from lean_trainer.recipes.flags import GRPOFlags
from lean_trainer.rl import GRPOTrainer, calculator
from lean_trainer.rl.answers import answer_reward, format_reward

REAL_JOB = "lean-train grpo_tools --model Qwen/Qwen2.5-0.5B-Instruct --data openai/gsm8k"
# Defaults that take the place of Config's. `main` applies them, and --help shows them.
PRESETS: dict = {
    "without --model": {
        "lr": 1e-3,
        "batch_size": 16,
        "max_new_tokens": 6,
        "reward_weights": (0.3, 0.7),
        "max_steps": 300,
    },
    # The starting model draws every digit equally often, so KL keeps it exploring.
    "in the built-in episodes": {"max_turns": 2, "kl_coefficient": 0.05},
    "with your own rewards": {"instruction": "", "reward_weights": ()},
    "with LoRA on a --model": {"lr": 2e-5},
}


@dataclass(kw_only=True)
class Config(GRPOFlags):
    instruction: str = "Use the tools for any arithmetic, then end with a line of the form '#### <answer>'."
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
        if not (config.agent or config.environment):
            config = config.with_defaults(**PRESETS["in the built-in episodes"])
        rewards = [right_answer, right_call]
    if config.has_user_rewards:
        config = config.with_defaults(**PRESETS["with your own rewards"])
        rewards = helpers.user_rewards(config, strategy)
    tools = helpers.user_tools(config, default=[calculator])

    # A row is {"prompt": the question and the instruction, "answer": ...}. The chat template adds the tools' schemas.
    tokenizer, template_arguments = helpers.load_chat_tokenizer(config, strategy, built_in=calculator_tokenizer)
    train, held_out = helpers.load_prompts(config, strategy, tokenizer, rewards=rewards, tools=tools, built_in=sum_task)
    episode_options = helpers.episode_options(config)
    if config.dry_run:
        return

    model = helpers.load_decoder(config, strategy, built_in=partial(warmed_up_model, tokenizer))
    if config.model and is_peft(model):
        config = config.with_defaults(**PRESETS["with LoRA on a --model"])

    # In an episode the model replies, its calls are run, and it reads their results, until a reply has no call.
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
    helpers.show_outputs(trainer)
    if not config.eval_only:
        helpers.say(strategy, f"To see its episodes: lean-train --show {config.output_dir}")
