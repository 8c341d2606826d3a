"""GRPO: a step takes a rollout of scored episodes, and learns from their advantages."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from lean_trainer.data.dataset import hash_rows
from lean_trainer.data.loader import Batch, read_batch
from lean_trainer.errors import TrainingError, UsageError
from lean_trainer.learner import Learner
from lean_trainer.models.source import model_identity
from lean_trainer.rl.config import GRPOConfig
from lean_trainer.rl.episode import Advantages, Group, has_advantage, to_rows
from lean_trainer.rl.lag import QueuedRollout, RolloutQueue, upgraded
from lean_trainer.rl.losses import Loss, Reference, default_importance_cap, divisor, total_loss
from lean_trainer.rl.monitor import Monitor, evaluation_lines, evaluation_metrics, summarize, training_lines
from lean_trainer.rl.parts import Curriculum, Parts
from lean_trainer.rl.rewards import Reward, RewardModel, name_of
from lean_trainer.rl.rollouts import Rollouts, seeded_rows
from lean_trainer.runtime.seeding import waiting_for_generators
from lean_trainer.sampling import Sampler, VLLMSampler
from lean_trainer.strategies import SingleDevice, Strategy
from lean_trainer.strategies.optimizers import OptimizerFactory
from lean_trainer.trainer.algorithm import Algorithm, Record, Run
from lean_trainer.trainer.loop import Callback, Trainer
from lean_trainer.trainer.optim import needs_total

CHECKED_ROWS = 20_000  # before the first step. Later ones are checked when they come up.


class GRPO(Algorithm):
    dropout = False
    no_targets_message = "Every completion was cut off and masked, so nothing was learned. Raise max_new_tokens."

    def __init__(
        self, rollouts: Rollouts, parts: Parts, reference: Reference | None, is_eval_data: Callable[[Any], bool]
    ) -> None:
        self.config, self.rollouts, self.parts, self.reference = rollouts.config, rollouts, parts, reference
        self.steps_per_batch = self.config.updates_per_rollout
        self._is_eval_data = is_eval_data  # only the run's own held-out completions are logged
        self._pending: Record = {}  # a rollout that has updates left, as of the last finished step
        self._parts_before_step: Record = {}  # while a step is under way
        self._corrects = True  # for the sampler's mismatch, by default. A run of an earlier release goes on without.

    def bind(self, run: Run) -> None:
        super().bind(run)
        config, self.learner, self.strategy = self.config, run.learner, run.strategy
        self.rollouts.bind(self.learner)
        sampler = self.rollouts.sampler
        if ignored := config.eval_truncation.keys() - getattr(sampler, "extra_settings", ()):
            raise UsageError(
                f"{type(sampler).__name__} doesn't list {min(ignored)} in its `extra_settings`, so it might ignore "
                f"eval_{min(ignored)}."
            )
        self._default_cap = default_importance_cap(sampler, self.learner)
        self._queue = RolloutQueue(run, self.rollouts, self.parts)
        in_fp32, needs_scores = self.learner.dtype == torch.float32, not self.parts.has_own_loss
        self._monitor = Monitor(run.say, in_fp32=in_fp32, lags=config.max_lag > 0, needs_scores=needs_scores)
        if (ranks := self.strategy.data_parallel_size) > (prompts := config.batch_size):
            run.say(
                f"warning: Each rank samples whole groups, so with {prompts} prompts in a step only {prompts} of "
                f"{ranks} ranks sample. Use a batch_size (--batch-size) of {ranks}, or a multiple of it."
            )

    def learn(self, batches: Iterator[Batch]) -> Record:
        config, queue, started = self.config, self._queue, time.perf_counter()
        self._parts_before_step = self.parts.state_dict(own_only=config.max_lag > 0)
        queue.waits = dict.fromkeys(queue.waits, 0.0)
        with waiting_for_generators(self.run.stop_request.interruptible):
            self._update = update = self._pending or self._prepare_update(queue.take(batches))
            sampling_seconds = time.perf_counter() - started
            result = self.learner.forward_backward(
                self.strategy.shard(update["rows"]),
                partial(total_loss, config, self.parts.loss, cap=self._importance_cap),
                normalize=update["divisor"],
                temperature=config.temperature,
                entropy=self.parts.has_own_loss,  # it can't be told beforehand whether the loss will ask
            )
            queue.refill_ahead(batches)
        if taken := (result.keys() & update["measures"].keys()) - {"tokens"}:
            raise UsageError(f"The loss's metric can't be named '{min(taken)}', which GRPO logs itself.")
        if "clipped_share" in result:  # the rows that were left out have no clipped token
            result["clipped_share"] *= result["weight"] / update["targets"]
        self._monitor.after_step(result.get("sampler_gap"))
        if config.max_lag:
            result |= {"lag": self.run.step - update.get("weights_step", self.run.step)} | queue.waits
        return result | update["measures"] | {"sampling_seconds": sampling_seconds}

    def after_step(self, record: Record) -> Record:
        left = self._update["updates_left"] - 1
        self._pending = self._update | {"updates_left": left} if left else {}
        self._queue.commit()
        self._parts_before_step = {}
        return record | {"update_seconds": record["seconds"] - record["sampling_seconds"]}

    def _prepare_update(self, rollout: QueuedRollout) -> Record:
        """The rows to learn from, as JSON values that a checkpoint can keep."""
        config, groups = self.config, rollout.groups or []
        measures = self._report(groups) | ({"refills": rollout.refills} if config.max_refills else {})
        if config.max_refills:
            kept = [group for group, is_kept in zip(groups, rollout.kept, strict=True) if is_kept]
            groups = (kept or groups)[: rollout.size]
        episodes = [episode for group in groups for episode in group if not episode.error]
        learned = [episode for episode in episodes if not (episode.cut_off and config.mask_cut_off)]
        rows, targets = to_rows([learned]), sum(len(episode.token_ids) for episode in learned)
        if sum(len(episode.logprobs) for episode in learned) != targets:
            if config.max_lag or config.importance_cap:
                raise TrainingError("max_lag and importance_cap need the sampler's log-probability of every token.")
            for row in rows:
                del row["sampler_logprobs"]
        if not (self.parts.has_own_loss or config.kl_coefficient):
            # Rows with no advantage have no gradient. If all are such, the optimizer still steps, on the shortest.
            shortest = sorted(rows, key=lambda row: len(row["input_ids"]))[:1]
            rows = [row for row in rows if np.any(row["advantage"])] or shortest
        # A lag's ratio is against the sampler, unless the weights correct for it: that would correct twice.
        if self._importance_cap or not config.max_lag:
            for row in rows:
                del row["old_logprobs"]
            if config.updates_per_rollout > 1:
                self._add_logprobs(rows, "old_logprobs", self.learner)
        if self.reference:
            with self.reference.scorer(self.learner) as scorer:
                self._add_logprobs(rows, "reference_logprobs", scorer)
        return {
            "rows": rows,
            "measures": measures,
            "updates_left": config.updates_per_rollout,
            "targets": targets,
            "divisor": divisor(config, len(episodes), targets),
            "weights_step": rollout.weights_step,
        }

    @property
    def _importance_cap(self) -> float:
        cap = self.config.importance_cap
        return self._default_cap * self._corrects if cap is None else cap

    def _add_logprobs(self, rows: list[Record], column: str, learner: Learner) -> None:
        own = learner.logprobs(self.strategy.shard(rows), temperature=self.config.temperature)
        for row, logprobs in zip(rows, self.strategy.gather([values.tolist() for values in own]), strict=True):
            row[column] = logprobs

    def _report(self, groups: list[Group]) -> Record:
        """Log a rollout's episodes, give any warning that is due, and return its metrics."""
        self.run.log_completions(training_lines(groups), step=self.run.step + 1)
        self._monitor.after_rollout(groups)
        episodes = [episode for group in groups for episode in group]
        if all(episode.error for episode in episodes):
            self.no_targets_message = f"Every episode was lost, so nothing was learned: {episodes[0].error}."
        return summarize(groups, with_turns=self.rollouts.has_turns) | {
            "no_signal_share": sum(not has_advantage(group) for group in groups) / len(groups),
            # The sampled tokens' mean negative log-probability estimates the entropy without another forward pass.
            "entropy": -fmean([logprob for episode in episodes for logprob in episode.logprobs] or [0.0]),
            "tokens": sum(len(sequence["input_ids"]) for episode in episodes for sequence in episode.sequences),
        }

    def evaluate(self, rows: Any) -> dict[str, float]:
        """The mean rewards of `eval_samples` episodes of each row. By default that is one greedy episode."""
        config, size, groups = self.config, self.config.eval_samples, []
        with waiting_for_generators(self.run.stop_request.interruptible):
            batches = self.run.batches(rows, size=max(1, config.batch_size * config.group_size // size))
            self._queue.send_weights()
            for batch in batches:
                seeded = seeded_rows(batch.numbers, batch.rows, key=(config.seed,))
                groups += self._queue.sample_now(
                    seeded, size, config.temperature_in_evaluation, **config.eval_truncation
                )
        if not groups:
            raise UsageError("The evaluation data has no rows.")
        if self._is_eval_data(rows):
            self.run.log_completions(evaluation_lines(groups, keep_all=config.eval_only), step=self.run.step)
        metrics = evaluation_metrics(groups, config, self.rollouts.rewards.weights, with_turns=self.rollouts.has_turns)
        if config.eval_only and "reward" not in metrics:
            cause = groups[0][0].error or "no reward function gave a number"
            raise TrainingError(f"No episode was scored. In the first, {cause}.")
        return metrics

    def check(self, data: Any, title: str) -> None:
        rollouts, is_sized = self.rollouts, hasattr(data, "__len__") and hasattr(data, "__getitem__")
        if title == "train_data":
            self._queue.train_data = data
            if self.parts.curriculum is not None and not is_sized:
                raise UsageError("A curriculum picks rows by number, so train_data can't be a stream.")
        longest = 1
        for number in range(min(len(data), CHECKED_ROWS) if is_sized else 0):
            (row,) = read_batch(data, [number], seed=self.config.seed)
            longest = max(longest, rollouts.check(row, number, title))
            if number == 0:
                rollouts.rewards.check(row)
        if isinstance(rollouts.sampler, VLLMSampler):
            longest += rollouts.prompts.next_turn_tokens(longest)
            if rollouts.max_turns > 1:
                longest = rollouts.prompts.longest_episode or longest
            # `fit` replaces the stop request, so it is looked up each time.
            rollouts.sampler.prepare(self.learner, longest, lambda: self.run.stop_request.interruptible())

    @property
    def learners(self) -> Mapping[str, Learner]:
        return {"": self.learner, **(self.reference.learners if self.reference else {})}

    def learning_settings(self) -> Record:
        rollouts, response_template = self.rollouts, self.rollouts.chat_format.response_template
        judges = [each for each in rollouts.rewards.functions.values() if isinstance(each, RewardModel)]
        return self.parts.settings() | {
            "reward_model_files": [model_identity(judge.model) for judge in judges],
            "reward_labels": [judge.label for judge in judges],
            "response_template_hash": response_template and hash_rows([response_template]),
            "rewards": list(rollouts.rewards.functions),
            "chat_template_hash": hash_rows([rollouts.tokenizer.chat_template]),
            "template_arguments": rollouts.prompts.template_arguments,
            "environment_name": getattr(rollouts.environment, "__name__", None),
            "tool_schemas": rollouts.prompts.tools,
        }

    @property
    def has_pending(self) -> bool:
        return bool(self._pending or self._queue.ahead)

    def state_dict(self) -> Record:
        ahead = self._queue.state()  # first, since it waits for the agent and the rewards
        others = {"ahead": ahead, "corrects": self._corrects}
        others |= {"parts": self.parts.state_dict() | self._parts_before_step}
        return self._pending | {name: value for name, value in others.items() if value}

    def load_state_dict(self, state: Record) -> None:
        self._pending = upgraded(state, self.config)
        self.parts.load_state_dict(self._pending.pop("parts", {}))
        self._queue.load(self._pending.pop("ahead"))
        self._corrects = self._pending.pop("corrects", False)
        if self._default_cap and not self._corrects and self.config.importance_cap is None:
            self.run.say(
                "This run began with no correction for the sampler's mismatch, and goes on so. To turn it on, pass "
                f"--importance-cap {self._default_cap:g} --accept-changes."
            )

    def finish(self) -> None:
        self._monitor.at_end()

    def close(self) -> None:
        self._queue.close()
        self.rollouts.close()


class GRPOTrainer(Trainer):
    """A `Trainer` for GRPO: it samples a group of episodes for each row, and learns from their rewards.

    Rows have a `prompt`, as text or messages. Their other columns reach the rewards as keywords.

    An episode is one reply, unless there is an `agent(policy, row)`, an `environment` whose `step(reply)` returns a
    `Turn`, or `tools`, which are plain functions. `advantages(group)`, `loss(logprobs, tokens)`, `keep(group)` and a
    `curriculum` replace the built-in parts. A part that has a `state_dict` is checkpointed.
    """

    config: GRPOConfig

    def __init__(
        self,
        model: nn.Module,
        config: GRPOConfig,
        *,
        tokenizer: Any,
        train_data: Any = None,
        eval_data: Any = None,
        rewards: Reward | Sequence[Reward] = (),
        agent: Callable[..., Any] | None = None,
        environment: Callable[[Any], Any] | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        advantages: Advantages | None = None,
        loss: Loss | None = None,
        keep: Callable[[Group], bool] | None = None,
        curriculum: Curriculum | None = None,
        response_template: Mapping[str, Any] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        strategy: Strategy | None = None,
        sampler: Sampler | None = None,
        optimizer: OptimizerFactory | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        strategy = strategy or SingleDevice()
        config = config.filled(strategy)
        if config.max_refills and needs_total(config) and not config.max_steps:
            raise UsageError("Refills make the number of steps unknown, which this schedule needs. Set max_steps.")
        self.rollouts = rollouts = Rollouts(
            model,
            config,
            tokenizer=tokenizer,
            rewards=rewards,
            agent=agent,
            environment=environment,
            tools=tools,
            response_template=response_template,
            template_arguments=template_arguments,
            sampler=sampler,
        )
        if not (rollouts.rewards.functions or rollouts.own_reward):
            raise UsageError("`rewards` must be one or more functions, unless an `environment` or `agent` gives them.")
        others: Record = {f"reward {name}": function for name, function in rollouts.rewards.functions.items()}
        others |= {f"tool {name_of(tool)}": tool for tool in tools or ()} | {"agent": agent, "environment": environment}
        parts = Parts(config, others, advantages=advantages, loss=loss, keep=keep, curriculum=curriculum)
        reference = Reference(model, config, strategy) if config.kl_coefficient and not config.eval_only else None
        super().__init__(
            model,
            config,
            algorithm=GRPO(rollouts, parts, reference, is_eval_data=lambda rows: rows is self.eval_data),
            train_data=train_data,
            eval_data=eval_data,
            strategy=strategy,
            tokenizer=tokenizer,
            optimizer=optimizer,
            callbacks=callbacks,
        )
        self.sampler, self.reference = rollouts.sampler, reference.frozen if reference else None
