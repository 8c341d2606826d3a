"""GRPO with a calculator. With no flags, a small Qwen3 learns to call it and to report its result, offline."""

from dataclasses import dataclass, replace
from pathlib import Path

from lean_trainer import Strategy, UsageError, load_tokenizer
from lean_trainer.builtin.calculator import calculator_tokenizer, right_answer, right_call, sum_task, warmed_up_model
from lean_trainer.grpo_flags import GRPOFlags
from lean_trainer.loading import load_config
from lean_trainer.models import is_peft
from lean_trainer.recipe_parts import show_outputs
from lean_trainer.rl import GRPOTrainer, calculator
from lean_trainer.rl.answers import answer_reward, format_reward

REAL_JOB = "lean-train grpo_tools --model Qwen/Qwen2.5-0.5B-Instruct --data openai/gsm8k"
INSTRUCTION = "Use the tools for any arithmetic, then end with a line of the form '#### <answer>'."


@dataclass(kw_only=True)
class Config(GRPOFlags):
    kl_coefficient: float | None = None  # type: ignore[assignment]
    """The weight of a KL penalty toward the starting policy. Unset: 0.05 on the built-in task, and otherwise 0."""


def main(config: Config, strategy: Strategy) -> None:
    if bool(config.model) != bool(config.data):
        raise UsageError(f"--model and --data go together, as in: {REAL_JOB}")
    name = Path(config.model).name if config.model else f"built-in-seed-{config.seed}"
    config = replace(config, output_dir=config.output_dir or f"runs/grpo_tools/{name}")
    trainer = (real_job if config.model else built_in_job)(config, strategy)
    if trainer is None:
        return
    trainer.fit()
    show_outputs(trainer)
    if strategy.is_main:
        print(f"To see its episodes: lean-train --show {config.output_dir}")


def real_job(config: Config, strategy: Strategy) -> GRPOTrainer | None:
    name, options = str(config.model), config.load_options(strategy)
    model_config = load_config(name, **options)
    tokenizer = config.with_chat_template(load_tokenizer(name, **options), strategy)
    train, held_out = config.prompt_splits(
        strategy, tokenizer, model_config, instruction=INSTRUCTION, tools=[calculator]
    )
    if config.dry_run:
        return None
    model = config.decoder(strategy)
    lr = 2e-5 if is_peft(model) else 2e-6
    config = config.filled(strategy, lr=lr, batch_size=8, eval_every=50, kl_coefficient=0.0)
    return config.trainer(
        model,
        strategy,
        tokenizer=tokenizer,
        train_data=train,
        eval_data=held_out,
        rewards=[answer_reward, format_reward],
        weights=(1.0, 0.2),
        tools=[calculator],
    )


def built_in_job(config: Config, strategy: Strategy) -> GRPOTrainer | None:
    train, held_out = config.built_in_splits(strategy, *sum_task(), real_job=REAL_JOB)
    if config.dry_run:
        return None
    if strategy.is_main:
        print("The built-in task: a small Qwen3 is shown only how a call looks, and learns by GRPO to add with it.")
    tokenizer = calculator_tokenizer()
    model = config.decoder(strategy, built_in=lambda: warmed_up_model(tokenizer, config.seed))
    steps = None if config.epochs else 300
    config = config.filled(strategy, lr=1e-3, batch_size=16, eval_every=50, max_steps=steps, max_turns=2)
    if config.max_new_tokens == Config.max_new_tokens:
        config = replace(config, max_new_tokens=6)
        if strategy.is_main:
            print(f"On this task the default --max-new-tokens {Config.max_new_tokens} is lowered to 6.")
    # The warmed-up model draws every digit equally often, so a pull toward it keeps the policy exploring.
    config = config.filled(strategy, kl_coefficient=0.05)
    return config.trainer(
        model,
        strategy,
        tokenizer=tokenizer,
        train_data=train,
        eval_data=held_out,
        rewards=(right_answer, right_call),
        weights=(0.3, 0.7),
        tools=[calculator],
    )
