"""From rows to scored episodes."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from lean_trainer.data.dataset import row_name
from lean_trainer.errors import TrainingError, UsageError
from lean_trainer.learner import Learner
from lean_trainer.models.loading import text_tokenizer
from lean_trainer.models.structure import is_decoder, without_peft
from lean_trainer.rl import agents
from lean_trainer.rl.config import GRPOConfig
from lean_trainer.rl.episode import Group, own_copy
from lean_trainer.rl.policy import Endpoint
from lean_trainer.rl.prompts import Prompt, Prompts
from lean_trainer.rl.rewards import Reward, Rewards
from lean_trainer.rl.scheduler import Agent, EpisodeScheduler, RunningEpisode
from lean_trainer.rl.tools import Toolbox
from lean_trainer.rl.transcript import ChatFormat, SeededRow, Transcript
from lean_trainer.runtime.seeding import derive_seed, seeded_host
from lean_trainer.sampling import LocalSampler, Sampler, SamplingSettings
from lean_trainer.sampling.protocol import converse, send_named_weights

DEFAULT_MAX_TURNS = 8
DEFAULT_STEP_TIMEOUT = 300.0
ANSWER_TOKENS = 256  # the cache's room for each of an environment's answers, unless the episode has a budget


class Rollouts:
    """Plays and scores episodes. An episode is one reply, unless there is an `agent`, an `environment` or `tools`.

    Only `sample` and `sync` are collectives, so `play` and `score` may run on other threads.
    """

    def __init__(
        self,
        model: nn.Module,
        config: GRPOConfig,
        *,
        tokenizer: Any,
        rewards: Reward | Sequence[Reward] = (),
        agent: Callable[..., Any] | None = None,
        environment: Callable[[Any], Any] | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        response_template: Mapping[str, Any] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        if not is_decoder(model):
            raise UsageError(f"GRPO needs a transformers decoder, and {type(model).__name__} is not one.")
        _check_episodes(config, agent, environment, tools, response_template)
        _check_sampler(config, sampler)
        self.config, self.tokenizer = config, text_tokenizer(tokenizer)
        self.sampler: Any = sampler
        self.environment, self._endpoint = environment, Endpoint(config)
        self.rewards = Rewards(rewards, config.reward_weights)
        toolbox, plain = Toolbox(tools) if tools else None, without_peft(model)
        schemas = toolbox.schemas if toolbox else None
        self.prompts = Prompts(self.tokenizer, plain.config, config, template_arguments, schemas)
        self.chat_format = ChatFormat(self.prompts, plain, response_template)
        self.has_turns = bool(agent or environment or tools)
        self.max_turns = (config.max_turns or DEFAULT_MAX_TURNS) if self.has_turns else 1
        self._agent: Agent = agents.reply_once
        self.own_reward: str | None = None  # what the agent or the environment returns is logged as this reward
        if agent:
            self._agent, self.own_reward = partial(agents.run_own_agent, agent), "agent"
        elif environment:
            self._agent, self.own_reward = partial(agents.play_environment, environment, self.max_turns), "environment"
        elif toolbox:
            self._agent = partial(agents.use_tools, toolbox, self.max_turns)
        if self.own_reward in self.rewards.functions:
            raise UsageError(f"A reward can't be named '{self.own_reward}', which another is logged as.")
        if toolbox or response_template:
            self.chat_format.tool_calls  # noqa: B018 - refuses now a template whose calls can't be read

    def sample(
        self, learner: Learner, rows: Sequence[Any], *, step: int, numbers: Sequence[int] | None = None
    ) -> list[Group]:
        """For a loop by hand: send the weights, then play and score a group for each row. All ranks pass the same rows.

        Each gets the groups of its own share, ready for `to_rows`. The random numbers come from the config's seed,
        `step` and the rows' `numbers` in the data, which by default count on from `step * batch_size`.
        """
        config, first = self.config, step * self.config.batch_size
        numbers = range(first, first + len(rows)) if numbers is None else numbers
        own = learner.strategy.shard(seeded_rows(numbers, rows, key=(config.seed, step)))
        self.bind(learner)
        self.sync(learner)
        groups = learner.strategy.broadcast(lambda: self.score(own, self.play(own)))
        return with_rows(groups, own)

    def bind(self, learner: Learner) -> None:
        """Make the built-in sampler, unless there is one, on the learner's device and in its precision."""
        config, strategy = self.config, learner.strategy
        self.sampler = self.sampler or LocalSampler(
            learner.model,
            device=strategy.device,
            dtype=learner.dtype,
            cache_gib=config.sampler_cache_gib,
            compile=config.compile,
            tokenizer=self.tokenizer,
        )
        # Just under the ranks' own timeout, so that they can still save together.
        timeout = config.reward_timeout or 0.9 * strategy.timeout.total_seconds()
        must_end = bool(config.reward_timeout) or strategy.ranks.size > 1
        self._call_rewards = partial(self.rewards.score, timeout=timeout, interrupt_plain=must_end)

    def sync(self, learner: Learner) -> None:
        if hasattr(self.sampler, "sync"):
            self.sampler.sync(learner)
        else:
            send_named_weights(self.sampler, learner)

    def close(self) -> None:
        """Stop the server behind `policy.base_url`, if an agent has started it. The next use starts it again."""
        self._endpoint.close()

    def check(self, row: Any, number: int, title: str) -> int:
        """Refuse a row that can't be played or scored. Returns its prompt's length, or 0 if that isn't known yet."""
        try:
            opens_later = isinstance(row, Mapping) and self.own_reward and not row.get("prompt")
            length = 0 if opens_later or self.own_reward == "agent" else len(self.prompts.of(row).ids)
            if not isinstance(row, Mapping):
                raise UsageError(f"a row must be a dict, and this is a {type(row).__name__}.")
            self.rewards.check_row(row)
        except UsageError as error:
            raise UsageError(f"{row_name(row, number, title)}: {error}") from None
        return length

    def play(
        self, rows: Sequence[SeededRow], size: int = 0, temperature: float | None = None, **truncation: Any
    ) -> list[Group]:
        """`size` episodes of each row at `temperature`, by default the config's. `truncation` is top_k and top_p."""
        if not rows:
            return []
        config, size, is_own_agent = self.config, size or self.config.group_size, self.own_reward == "agent"
        episodes = []
        for row in rows:
            if not (isinstance(row.row, Mapping) and row.row.get("prompt")):
                self.check(row.row, row.number, "the data")
            openings: dict[str, Prompt] = {}
            for sample in range(size):
                transcript = Transcript(self.chat_format, row, sample, openings, is_own_agent=is_own_agent)
                episodes.append(RunningEpisode(row.row, transcript))
        self.rewards.check(rows[0].row)
        settings = SamplingSettings(
            group_size=size,
            max_new_tokens=config.max_new_tokens,
            temperature=config.temperature if temperature is None else temperature,
            stop_token_ids=self.chat_format.stop_ids,
            stop_strings=config.stop_strings,
            **truncation,
        )
        # With these two the sampler's log-probabilities are part of the loss, so even their rounding must repeat.
        lockstep = config.max_lag > 0 or bool(config.importance_cap)
        timeout = config.step_timeout or DEFAULT_STEP_TIMEOUT
        loop, decode = self.rewards.loop, self.tokenizer.decode
        scheduler = EpisodeScheduler(
            self._agent, episodes, loop, self._endpoint, decode, timeout=timeout, lockstep=lockstep
        )
        try:
            requests = scheduler.start(None if is_own_agent else [row.seed for row in rows])
            if self.max_turns > 1 and isinstance(self.sampler, LocalSampler):
                shortest = min((len(request.prompt) for request in requests), default=0)
                self.sampler.converse(requests, settings, scheduler, self._cache_room(shortest))
            else:
                converse(self.sampler, requests, settings, scheduler)
        finally:
            scheduler.close()
        return [self._finished(episodes[first : first + size]) for first in range(0, len(episodes), size)]

    def _cache_room(self, shortest_prompt: int) -> int:
        config, longest = self.config, self.prompts.longest_episode
        likely = self.max_turns * (config.max_new_tokens + ANSWER_TOKENS) - ANSWER_TOKENS
        if config.max_episode_tokens:
            return config.max_episode_tokens - shortest_prompt
        return min(likely, longest - shortest_prompt) if longest else likely

    def _finished(self, group: Sequence[RunningEpisode]) -> Group:
        results = [_as_reward(running.result) for running in group]
        # An agent that ran into a limit has returned nothing. That is no success, and the policy should learn so.
        known = [result for result in results if result is not None and math.isfinite(result)]
        floor = min(0.0, *known) if known else None
        episodes = []
        for running, result in zip(group, results, strict=True):
            episodes.append(episode := running.transcript.episode())
            episode.error = running.error or (None if episode.replies else "it made no call of the policy")
            if self.own_reward and not episode.error:
                episode.rewards[self.own_reward] = floor if running.reached_limit else result
        return episodes

    def score(
        self,
        rows: Sequence[SeededRow],
        groups: list[Group],
        seeded: Callable[[int], AbstractContextManager[None]] = seeded_host,
    ) -> list[Group]:
        """Call the rewards once, on all episodes that weren't lost. `seeded(seed)` seeds the global generators."""
        kept = [(each, row) for row, group in zip(rows, groups, strict=True) for each in group if not each.error]
        with seeded(derive_seed("reward", rows[0].seed if rows else 0)):
            self._call_rewards([episode for episode, _ in kept], [row.row for _, row in kept])
        for group in groups:
            self.rewards.add_up(group)
        return groups


def seeded_rows(numbers: Sequence[int], rows: Sequence[Any], *, key: tuple[int, ...]) -> list[SeededRow]:
    """A group's random numbers come from `key` and its row's number. A row that comes again gets others."""
    seeded, seen = [], Counter[int]()
    for number, row in zip(numbers, rows, strict=True):
        repeat = ("again", seen[number]) if seen[number] else ()
        seeded.append(SeededRow(number, row, derive_seed("sample", *key, number, *repeat)))
        seen[number] += 1
    return seeded


def with_rows(groups: list[Group], rows: Sequence[SeededRow]) -> list[Group]:
    """Episodes get their rows last, since a row may hold what can't be sent between ranks."""
    for group, row in zip(groups, rows, strict=True):
        copy = own_copy(dict(row.row))
        for episode in group:
            episode.row = copy
    return groups


def _as_reward(result: Any) -> float | None:
    if result is not None and (not hasattr(result, "__float__") or getattr(result, "ndim", None)):
        raise TrainingError(f"The agent must return its reward as a number, or None, not {result!r:.80}.")
    return None if result is None else float(result)


def _check_episodes(config: GRPOConfig, agent: Any, environment: Any, tools: Any, response_template: Any) -> None:
    given = [name for name, part in (("agent", agent), ("environment", environment), ("tools", tools)) if part]
    if len(given) > 1:
        raise UsageError(f"`{given[0]}` and `{given[1]}` each say how an episode goes. Pass one, not both.")
    if agent is not None and (not callable(agent) or isinstance(agent, type)):
        raise UsageError(f"`agent` must be a function such as `async def agent(policy, row)`, not {agent!r:.100}.")
    is_class_without_step = isinstance(environment, type) and not callable(getattr(environment, "step", None))
    if environment is not None and (not callable(environment) or is_class_without_step):
        raise UsageError(
            "`environment` must be a class that takes a row and has a `step(reply)` method, or a function that makes "
            f"such an object, not {environment!r:.100}."
        )
    if response_template and not (tools or agent):
        raise UsageError("response_template is for reading tool calls, and there are no `tools`.")
    if not given and ((config.max_turns or 1) > 1 or config.step_timeout):
        raise UsageError("max_turns and step_timeout need an environment, tools or an agent.")


def _check_sampler(config: GRPOConfig, sampler: Sampler | None) -> None:
    if sampler is not None and config.sampler_cache_gib is not None:
        raise UsageError("sampler_cache_gib is for the built-in sampler, and another was passed. Unset it.")
    if sampler is not None and config.stop_strings and "stop_strings" not in getattr(sampler, "extra_settings", ()):
        raise UsageError(
            f"{type(sampler).__name__} doesn't list stop_strings in its `extra_settings`, so it might ignore them. "
            "LocalSampler does if it is given the tokenizer."
        )
