"""What the GRPO recipes share: their flags, their prompts, and the trainer that the flags ask for."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lean_trainer.data import Tokenized, prompt_rows
from lean_trainer.errors import UsageError, printable
from lean_trainer.recipe_parts import DecoderFlags, prepared_splits
from lean_trainer.rl import GRPOConfig, GRPOTrainer, RewardModel, VLLMSampler
from lean_trainer.rl.prompts import Prompts, fitting_prompts
from lean_trainer.rl.tools import schema_of
from lean_trainer.runtime.user_code import find_in_file
from lean_trainer.strategies import Strategy

__all__ = ["GRPOFlags"]

Function = Callable[..., Any]


@dataclass(kw_only=True)
class GRPOFlags(DecoderFlags, GRPOConfig):
    reward: tuple[str, ...] = ()
    """Reward functions, as file.py:function, in place of the recipe's own. Repeat the flag for several."""
    reward_model: str | None = None
    """A sequence-classification model, whose score is a reward after any of --reward, in place of the recipe's own."""
    environment: str | None = None
    """A class, as file.py:Class, that answers each reply. Its rewards are in place of the recipe's own."""
    tool: tuple[str, ...] = ()
    """Functions that the model may call, as file.py:function, in place of the recipe's own."""
    response_template: str | None = None
    """A JSON file with transformers' response template, for reading tool calls."""
    instruction: str | None = None
    """Text to add to each prompt's last message. Unset: the form of answer that the recipe's own rewards read."""
    max_prompt_tokens: int | None = None
    """Leave out longer prompts. Those that leave no room for a reply are always left out."""
    sampler_url: str | None = None
    """A vLLM server to sample from, as in http://127.0.0.1:8000. Its key, if it has one, is read from VLLM_API_KEY."""
    sampler_dir: str | None = None
    """A folder that the server sees under the same path, for the weights. Unset: sampler/ in the output folder."""

    FREE = DecoderFlags.FREE | GRPOConfig.FREE | {"sampler_url", "sampler_dir"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "max_prompt_tokens")
        if self.sampler_dir and not self.sampler_url:
            raise UsageError("--sampler-dir is for the server of --sampler-url, which isn't given.")
        for name in ("reward_model", "environment", "response_template", "sampler_url"):
            if getattr(self, name) == "":
                raise UsageError(f"--{name.replace('_', '-')} is empty.")

    @property
    def has_own_rewards(self) -> bool:
        return bool(self.reward or self.reward_model or self.environment)

    def user_functions(self) -> tuple[list[Function], Function | None, list[Function]]:
        """What --reward, --environment and --tool name."""
        environment = find_in_file("--environment", self.environment) if self.environment else None
        return (
            [find_in_file("--reward", each) for each in self.reward],
            environment,
            [find_in_file("--tool", each) for each in self.tool],
        )

    def prompt_splits(
        self, strategy: Strategy, tokenizer: Any, model_config: Any, *, instruction: str, tools: Sequence[Function] = ()
    ) -> tuple[Any, Any]:
        """The rows of --data and the held-out ones. `instruction` goes with the recipe's own rewards and `tools`."""
        if self.instruction is not None or self.has_own_rewards:
            instruction = self.instruction or ""
        schemas = [schema_of(tool) for tool in self._tools(tools)]
        prompts = Prompts(tokenizer, model_config, self, self.template_values(), schemas or None)
        is_base_model = not tokenizer.chat_template

        def finished(row: dict[str, Any]) -> dict[str, Any]:
            *earlier, last = row["prompt"]
            turns = [*earlier, last | {"content": f"{last['content']}\n{instruction}"} if instruction else last]
            return {"prompt": "".join(f"{turn['content']}\n" for turn in turns) if is_base_model else turns}

        def prepare(rows: Any) -> Tokenized:
            return fitting_prompts(
                prompt_rows(rows).map(finished, keep_in_memory=True), prompts, self.max_prompt_tokens
            )

        train, held_out = prepared_splits(self, strategy, prepare)
        if self.dry_run and strategy.is_main:
            row = train[0]
            print(printable(tokenizer.decode(prompts.of(row).ids)))
            others = {name: value for name, value in row.items() if name != "prompt"}
            print(printable(f"Other columns: {others!r:.2000}"))
        return train, held_out

    def _tools(self, own: Sequence[Function]) -> list[Function]:
        return self.user_functions()[2] or ([] if self.environment else list(own))

    def trainer(
        self,
        model: Any,
        strategy: Strategy,
        *,
        tokenizer: Any,
        train_data: Any,
        eval_data: Any,
        rewards: Sequence[Function],
        weights: tuple[float, ...] = (),
        tools: Sequence[Function] = (),
    ) -> GRPOTrainer:
        """`rewards`, their `weights` and `tools` are the recipe's own, which the flags may replace."""
        config, (own_rewards, environment, _) = self, self.user_functions()
        if self.reward_model:
            own_rewards.append(
                RewardModel(self.reward_model, strategy=strategy, trust_remote_code=self.trust_remote_code)
            )
        if not self.has_own_rewards:
            config = replace(self, reward_weights=self.reward_weights or weights)
        sampler = None
        if self.sampler_url:
            folder = self.sampler_dir or Path(str(self.output_dir), "sampler")
            sampler = VLLMSampler(self.sampler_url, folder=folder, api_key=os.environ.get("VLLM_API_KEY"))
        return GRPOTrainer(
            model,
            config,
            tokenizer=tokenizer,
            rewards=own_rewards if self.has_own_rewards else rewards,
            environment=environment,
            tools=self._tools(tools),
            response_template=self._response_template(),
            train_data=train_data,
            eval_data=eval_data,
            template_arguments=self.template_values(),
            sampler=sampler,
            strategy=strategy,
        )

    def _response_template(self) -> Any:
        try:
            return json.loads(Path(self.response_template).read_bytes()) if self.response_template else None
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"--response-template {self.response_template} can't be read as JSON: {error}") from None

    def built_in_splits(
        self, strategy: Strategy, train: list[Any], held_out: list[Any], *, real_job: str
    ) -> tuple[Any, Any]:
        """A built-in task's rows, once the flags that it would ignore are refused."""
        for flag in (
            "eval_data",
            "columns",
            "revision",
            "chat_template",
            "template_arguments",
            "instruction",
            "max_prompt_tokens",
            "sampler_url",
        ):
            if getattr(self, flag):
                raise UsageError(f"--{flag.replace('_', '-')} needs --model and --data, as in: {real_job}")
        self.user_functions()
        if self.eval_rows != GRPOFlags.eval_rows:
            held_out = held_out[: self.eval_rows]
        elif len(held_out) > self.eval_rows and strategy.is_main:
            print(f"On this task the default --eval-rows {self.eval_rows} is raised to {len(held_out)}.")
        if strategy.is_main:
            print(f"Data: {len(train):,} rows" + (f"\n{train[0]}" if self.dry_run else ""))
        return train, held_out or None
