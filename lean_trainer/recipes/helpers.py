"""What recipes do with their shared flags, and what they print. Where a flag is unset, `built_in` takes its place."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from lean_trainer.data import load_splits
from lean_trainer.data.chat.template import ChatTemplate, read_template_arguments, set_chat_template
from lean_trainer.data.dataset import iter_rows, row_at, row_name
from lean_trainer.errors import UsageError, printable
from lean_trainer.models import add_lora, freeze_towers, is_decoder, is_peft, max_positions
from lean_trainer.models.loading import load_config, load_model, load_tokenizer
from lean_trainer.recipes.flags import DecoderFlags, GRPOFlags, RecipeFlags
from lean_trainer.rl import RewardModel, VLLMSampler
from lean_trainer.rl.grpo import CHECKED_ROWS
from lean_trainer.rl.prompts import Prompts, prepare_prompts
from lean_trainer.rl.rewards import Rewards
from lean_trainer.rl.tools import schema_of
from lean_trainer.runtime.records import read_records
from lean_trainer.runtime.user_code import find_in_file
from lean_trainer.strategies import Strategy
from lean_trainer.trainer import Trainer

__all__ = [
    "episode_options",
    "load_chat_tokenizer",
    "load_data",
    "load_decoder",
    "load_options",
    "load_prompts",
    "model_length",
    "say",
    "show_before_and_after",
    "show_outputs",
    "use_toy_model",
    "user_rewards",
    "user_tools",
    "with_lora",
]

Function = Callable[..., Any]
Flags = TypeVar("Flags", bound=RecipeFlags)
BUILT_IN_LENGTH = 2048  # the positions of builtin.small_qwen3 and small_bert_to_bert


def load_options(config: RecipeFlags, strategy: Strategy) -> dict[str, Any]:
    """The keywords for `load_model`, `load_config` and `load_tokenizer`."""
    return {"strategy": strategy, "trust_remote_code": config.trust_remote_code, "revision": config.revision}


def use_toy_model(config: Flags, strategy: Strategy, preset: Mapping[str, Any]) -> Flags:
    """For a run with no --model: says so, and returns the config with the preset's defaults."""
    if strategy.is_main and not config.model:  # GRPO also scores a --model on its built-in task, with that preset
        data = "your data" if config.has_data else "a built-in task"
        print(f"No --model: this run uses a built-in toy model, from random weights, on {data}.", file=sys.stderr)
    config = config.with_defaults(**preset)
    return config.with_defaults(max_steps=None) if config.epochs else config


def model_length(config: RecipeFlags, strategy: Strategy) -> int | None:
    """The most tokens that the model takes in a row, or None if it has no limit. No weights are read."""
    if not config.model:
        return BUILT_IN_LENGTH
    try:
        model_config = load_config(config.model, **load_options(config, strategy))
    except UsageError:
        if config.dry_run:  # the rows can still be counted, and the memory plan will name this error
            return None
        raise
    # Of an encoder-decoder made of two models, this is the encoder's limit.
    return max_positions(getattr(model_config, "encoder", model_config).get_text_config())


def load_chat_tokenizer(config: DecoderFlags, strategy: Strategy, *, built_in: Function) -> tuple[Any, dict[str, Any]]:
    """The tokenizer of --model, with --chat-template, and the `template_arguments` to use it with."""
    tokenizer = load_tokenizer(config.model, **load_options(config, strategy)) if config.model else built_in()
    if config.chat_template is not None:
        load = partial(load_tokenizer, strategy=strategy, trust_remote_code=config.trust_remote_code)
        set_chat_template(tokenizer, config.chat_template, load)
    arguments = read_template_arguments(config.template_arguments)
    ChatTemplate(tokenizer, arguments)  # refuses an argument that the template never reads
    return tokenizer, arguments


def load_decoder(config: DecoderFlags, strategy: Strategy, *, built_in: Function) -> Any:
    """--model, or `built_in(seed)`, with the adapter that the flags ask for."""
    if not config.model:
        return with_lora(config, built_in(config.seed))
    model = load_model(config.model, quantize=config.quantize, **load_options(config, strategy))
    if not is_decoder(model):
        hint = " For an encoder-decoder, use the seq2seq recipe." if model.config.is_encoder_decoder else ""
        raise UsageError(f"{config.model} is not a decoder that continues text.{hint}")
    return with_lora(config, model)


def with_lora(config: DecoderFlags, model: Any) -> Any:
    """The model with the adapter that the flags ask for, if any. Its vision and audio encoders are frozen."""
    return add_lora(
        freeze_towers(model),
        config.lora_rank,
        seed=config.seed,
        targets=config.lora_targets,
        alpha=config.lora_alpha,
        dropout=getattr(config, "lora_dropout", 0.0),  # DPO and GRPO train without dropout, so they lack the flag
        train_whole=config.lora_train_whole,
    )


def load_data(config: RecipeFlags, strategy: Strategy, prepare: Function, **options: Any) -> tuple[Any, Any]:
    """`load_splits` with the data flags: the training rows, and the held-out ones or None."""
    if config.has_data:
        options.pop("built_in", None)
    elif config.model and options.get("built_in") and strategy.is_main:
        print("No --data: this run uses a built-in toy task.", file=sys.stderr)
    return load_splits(
        config.data,
        prepare=prepare,
        eval_data=config.eval_data,
        eval_rows=config.eval_rows,
        weights=config.data_weights,
        columns=config.columns,
        allow_left_out=config.allow_left_out,
        quiet=not strategy.is_main,
        **options,
    )


def load_prompts(
    config: GRPOFlags,
    strategy: Strategy,
    tokenizer: Any,
    *,
    rewards: Sequence[Function],
    tools: Sequence[Function],
    built_in: Function,
) -> tuple[Any, Any]:
    """GRPO's training and held-out rows. Those of --data get the instruction, and must leave room for a reply."""
    if not config.has_data:
        flags = ("chat_template", "template_arguments", "instruction", "max_prompt_tokens", "sampler_url")
        _refuse(config, flags, "needs --model and --data")
    if config.agent:
        _refuse(config, ("instruction", "max_prompt_tokens"), "can't go with --agent, which writes its own prompts")
    if config.agent or not config.has_data:
        train, held_out = load_data(config, strategy, lambda rows: rows, built_in=built_in, by_line=True)
        if config.dry_run:
            say(strategy, f"{row_at(train, 0)!r:.2000}")
            _check_parts(config, rewards, train)
        return train, held_out

    assert config.model  # the recipes refuse --data without it
    model_config = load_config(config.model, **load_options(config, strategy))
    arguments, schemas = read_template_arguments(config.template_arguments), [schema_of(t) for t in tools] or None
    prepare = partial(
        prepare_prompts,
        tokenizer=tokenizer,
        model_config=model_config,
        config=config,
        instruction=config.instruction,
        max_prompt_tokens=config.max_prompt_tokens,
        template_arguments=arguments,
        tools=schemas,
    )
    train, held_out = load_data(config, strategy, prepare, by_line=True)
    if config.dry_run:
        row = row_at(train, 0)
        say(strategy, tokenizer.decode(Prompts(tokenizer, model_config, config, arguments, schemas).of(row).ids))
        others = {name: value for name, value in row.items() if name != "prompt"}
        say(strategy, f"Other columns: {others!r:.2000}")
        _check_parts(config, rewards, train)
    return train, held_out


def _check_parts(config: GRPOFlags, functions: Sequence[Function], rows: Any) -> None:
    """What the trainer will check, so that a dry run fails where the run would."""
    for flag, value in (("--loss", config.loss), ("--advantages", config.advantages)):
        if ":" in value:
            find_in_file(flag, value)
    rewards = Rewards(functions, () if config.reward_model else config.reward_weights)  # a dry run loads no model
    rewards.check(row_at(rows, 0))
    for number, row in enumerate(islice(iter_rows(rows), CHECKED_ROWS)):
        try:
            rewards.check_row(row)
        except UsageError as error:
            raise UsageError(f"{row_name(row, number, 'the data')}: {error}") from None


def _refuse(config: GRPOFlags, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(config, name) and getattr(config, name) != getattr(type(config), name, None):
            raise UsageError(f"--{name.replace('_', '-')} {reason}.")


def user_rewards(config: GRPOFlags, strategy: Strategy) -> list[Function]:
    """The functions of --reward, and then --reward-model."""
    rewards = [find_in_file("--reward", each) for each in config.reward]
    if config.reward_model and not config.dry_run:
        options: dict[str, Any] = {"label": config.reward_label, "trust_remote_code": config.trust_remote_code}
        rewards.append(RewardModel(config.reward_model, strategy=strategy, **options))
    return rewards


def user_tools(config: GRPOFlags, *, default: Sequence[Function] = ()) -> list[Function]:
    """The functions of --tool. `default` is for a run with no --tool, --environment or --agent."""
    if config.tool or config.environment or config.agent:
        return [find_in_file("--tool", each) for each in config.tool]
    return list(default)


def episode_options(config: GRPOFlags) -> dict[str, Any]:
    """The keywords of `GRPOTrainer` that --environment, --agent, --response-template and --sampler-url stand for."""
    named = {"environment": config.environment, "agent": config.agent}
    options = {name: find_in_file(f"--{name}", reference) for name, reference in named.items() if reference}
    if config.response_template:
        try:
            options["response_template"] = json.loads(Path(config.response_template).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"--response-template {config.response_template} can't be read as JSON: {error}") from None
    if config.sampler_url and not config.dry_run:
        folder = config.sampler_dir or Path(
            str(config.output_dir), "evaluations" if config.eval_only else "", "sampler"
        )
        options["sampler"] = VLLMSampler(config.sampler_url, folder=folder, api_key=os.environ.get("VLLM_API_KEY"))
    return options


def say(strategy: Strategy, text: str) -> None:
    """Print once, on the main rank, with any terminal escapes in the text made harmless."""
    if strategy.is_main:
        print(printable(text))


def show_outputs(trainer: Trainer) -> None:
    """Say where the trained model and its curves are."""
    if trainer.config.eval_only:
        return
    folder = Path(str(trainer.config.output_dir))
    result = "adapter" if is_peft(trainer.model) and not trainer.config.merge_lora else "model"
    say(trainer.strategy, f"The {result} is in {folder / 'final'}, and its curves are in {folder / 'curves.png'}.")
    if trainer.config.merge_lora and not is_peft(trainer.model):
        say(trainer.strategy, "It has no adapter (--lora-rank), so --merge-lora had nothing to merge.")


def show_before_and_after(trainer: Trainer) -> None:
    """Three held-out prompts, each with its completions from the first evaluation and from the last."""
    if trainer.config.eval_only or not trainer.strategy.is_main:
        return
    records = read_records(Path(str(trainer.config.output_dir), "completions.jsonl"))
    samples = [each for each in records if each["split"] == "eval" and each["prompt"] and not each.get("sample")]
    before = [each for each in samples if each["step"] == samples[0]["step"]]
    after = [each for each in samples if each["step"] == samples[-1]["step"] != samples[0]["step"]]
    for old in before[:3]:
        for new in [each for each in after if (each.get("row"), each["prompt"]) == (old.get("row"), old["prompt"])][:1]:
            print(printable(old["prompt"] if isinstance(old["prompt"], str) else str(old["prompt"][-1]["content"])))
            print(f"  before (reward {old['reward']}): {old['completion']!r}")
            print(f"  after  (reward {new['reward']}): {new['completion']!r}\n")
