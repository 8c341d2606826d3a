"""Constructors that put an RL algorithm and its defaults into a `Trainer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from lean_trainer.errors import UsageError
from lean_trainer.models import is_decoder
from lean_trainer.models.structure import without_peft
from lean_trainer.rl.config import DPOConfig, GRPOConfig
from lean_trainer.rl.dpo import DPO
from lean_trainer.rl.environments import MakeEnvironment, require_environment
from lean_trainer.rl.grpo import GRPO
from lean_trainer.rl.prompts import Prompts
from lean_trainer.rl.reference import Reference
from lean_trainer.rl.rewards import Reward, Rewards
from lean_trainer.rl.rollouts import Rollouts
from lean_trainer.rl.tools import Tools
from lean_trainer.sampling import Sampler
from lean_trainer.strategies import SingleDevice, Strategy
from lean_trainer.strategies.base import OptimizerFactory
from lean_trainer.trainer.loop import Callback, Trainer
from lean_trainer.trainer.optim import needs_total

DEFAULT_STEP_TIMEOUT = 300.0


class GRPOTrainer(Trainer):
    """Rows have a `prompt`, as text or messages. Their other columns reach the rewards as keywords.

    An episode is one reply, unless there is an `environment`, which is called with the row and has a `step(reply)`
    that returns a `Turn`, or there are `tools`, which are plain functions.
    """

    config: GRPOConfig

    def __init__(
        self,
        model: nn.Module,
        config: GRPOConfig,
        *,
        tokenizer: Any,
        rewards: Reward | Sequence[Reward] = (),
        environment: MakeEnvironment | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        response_template: Mapping[str, Any] | None = None,
        train_data: Any = None,
        eval_data: Any = None,
        strategy: Strategy | None = None,
        sampler: Sampler | None = None,
        optimizer: OptimizerFactory | None = None,
        callbacks: Sequence[Callback] = (),
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        _require_decoder(model, "GRPO")
        if sampler is not None and config.sampler_cache_gib is not None:
            raise UsageError("sampler_cache_gib is for the built-in sampler, and another was passed. Unset it.")
        strategy = strategy or SingleDevice()
        config = config.filled(strategy)
        if config.max_refills and needs_total(config) and not config.max_steps:
            raise UsageError("Refills make the number of steps unknown, which this schedule needs. Set max_steps.")
        # Just under the ranks' own timeout, so that they can still save together.
        timeout = config.reward_timeout or 0.9 * strategy.timeout.total_seconds()
        scoring = Rewards(rewards, config.reward_weights, timeout)
        step_timeout = config.step_timeout or DEFAULT_STEP_TIMEOUT
        _check_episodes(config, scoring, environment, tools, response_template)
        toolbox = Tools(tools, tokenizer, response_template, scoring.loop, step_timeout) if tools else None
        plain = without_peft(model)
        rollouts = Rollouts(
            config,
            Prompts(tokenizer, plain.config, config, template_arguments, toolbox.schemas if toolbox else None),
            scoring,
            model_stop_ids=plain.generation_config.eos_token_id,
            environment=(lambda row: toolbox) if toolbox else environment,
            rewards_turns=environment is not None,
            step_timeout=step_timeout,
        )
        grpo = GRPO(
            config,
            rollouts,
            reference=Reference(model, config, strategy) if config.kl_coefficient else None,
            sampler=sampler,
            is_eval_data=lambda rows: rows is self.eval_data,
        )
        super().__init__(
            model,
            config,
            algorithm=grpo,
            train_data=train_data,
            eval_data=eval_data,
            strategy=strategy,
            tokenizer=tokenizer,
            optimizer=optimizer,
            callbacks=callbacks,
        )
        self.rollouts, self.sampler = grpo.rollouts, grpo.rollouts.sampler
        self.reference = grpo.reference.frozen if grpo.reference else None


class DPOTrainer(Trainer):
    """Rows are preference pairs, or what `lean_trainer.data.tokenize_preferences` makes of them.

    The reference is `model` as it is passed in. Checkpoints keep it.
    """

    config: DPOConfig

    def __init__(
        self,
        model: nn.Module,
        config: DPOConfig,
        *,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        strategy: Strategy | None = None,
        optimizer: OptimizerFactory | None = None,
        callbacks: Sequence[Callback] = (),
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        _require_decoder(model, "DPO")
        strategy = strategy or SingleDevice()
        config = config.filled(strategy)
        reference = Reference(model, config, strategy)
        super().__init__(
            model,
            config,
            algorithm=DPO(config, tokenizer=tokenizer, reference=reference, template_arguments=template_arguments),
            train_data=train_data,
            eval_data=eval_data,
            strategy=strategy,
            tokenizer=tokenizer,
            optimizer=optimizer,
            callbacks=callbacks,
        )
        self.reference = reference.frozen


def _check_episodes(config: GRPOConfig, rewards: Rewards, environment: Any, tools: Any, response_template: Any) -> None:
    if not isinstance(tools, Sequence | None):
        raise UsageError("`tools` must be a list of functions.")
    if environment is not None:
        require_environment(environment)
        if tools:
            raise UsageError("`tools` is itself an environment. Pass it or `environment`, not both.")
        if "environment" in rewards.functions:
            raise UsageError("A reward can't be named 'environment', which the turns' rewards are logged as.")
    elif not rewards.functions:
        raise UsageError("`rewards` must be one or more functions, unless an `environment` gives rewards.")
    if response_template and not tools:
        raise UsageError("response_template is for reading tool calls, and there are no `tools`.")
    if environment is None and not tools and ((config.max_turns or 1) > 1 or config.step_timeout):
        raise UsageError("max_turns and step_timeout need an environment or tools.")


def _require_decoder(model: nn.Module, algorithm: str) -> None:
    if not is_decoder(model):
        raise UsageError(f"{algorithm} needs a transformers decoder, and {type(model).__name__} is not one.")
