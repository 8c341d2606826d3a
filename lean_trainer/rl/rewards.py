"""Scoring episodes: calling reward functions, which have TRL's signature, and a model as one of them."""

import inspect
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from lean_trainer.data.chat.renderer import encode_chat
from lean_trainer.data.dataset import short_row_name
from lean_trainer.errors import Interrupted, TrainingError, UsageError
from lean_trainer.models.loading import Name, load_model, load_tokenizer
from lean_trainer.models.structure import max_positions
from lean_trainer.rl.answers import reply_after_reasoning
from lean_trainer.rl.episode import Episode, Group, own_copy, text_of
from lean_trainer.runtime.threads import EventLoop, TimedOut, call_within, finishes, place_in
from lean_trainer.strategies import Strategy

Reward = Callable[..., Any]
Inputs = Mapping[str, list[int]]
STANDARD = ("prompts", "completions", "completion_ids")
SLOW_SECONDS = 60.0
BATCH_TOKENS, MOST_PADDING = 4096, 0.2  # of a reward model's forward pass, and the share of a row that may be padding
logger = logging.getLogger("lean_trainer")


class Rewards:
    def __init__(self, functions: Reward | Sequence[Reward], weights: Sequence[float]) -> None:
        functions = [functions] if callable(functions) else list(functions)
        if not all(map(callable, functions)):
            raise UsageError("`rewards` must be a function, or a list of them.")
        if weights and len(weights) != len(functions):
            raise UsageError(f"reward_weights has {len(weights)} values for {len(functions)} reward functions.")
        self.functions: dict[str, Reward] = {}
        for index, function in enumerate(functions):
            name = name_of(function)
            self.functions[f"{name}_{index}" if name in self.functions else name] = function
        self.weights, self.loop = dict(zip(self.functions, weights, strict=False)), EventLoop()

    def check(self, row: Mapping[str, Any]) -> None:
        """Refuse a function that requires something it won't be given."""
        offered = [*STANDARD, *(column for column in row if column != "prompt")]
        for name, function in self.functions.items():
            for parameter in inspect.signature(function).parameters.values():
                named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
                if named and parameter.default is parameter.empty and parameter.name not in offered:
                    raise UsageError(
                        f"The reward {name} requires '{parameter.name}', which is no column of the data. "
                        f"A reward can take: {', '.join(offered)}."
                    )

    def check_row(self, row: Mapping[str, Any]) -> None:
        """A reward's optional `check_row` raises `UsageError` for a row that it couldn't score."""
        for function in self.functions.values():
            if check := getattr(getattr(function, "func", function), "check_row", None):
                check(row)

    def score(self, episodes: Sequence[Episode], rows: Sequence[Any], *, timeout: float, interrupt_plain: bool) -> None:
        """Fill in the `rewards` of episodes[i], which is of rows[i]. Async functions run at the same time."""
        if not episodes:
            return
        columns = {name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}}
        columns.pop("prompt", None)
        columns["prompts"] = [episode.prompt for episode in episodes]
        columns["completions"] = [_completion_of(episode) for episode in episodes]
        columns["completion_ids"] = [episode.token_ids for episode in episodes]
        arguments = {name: _arguments_for(function, columns) for name, function in self.functions.items()}
        deadline, results, futures = time.monotonic() + timeout, {}, {}
        try:
            for name, function in self.functions.items():
                with _watching(name, timeout, partial(_where, episodes, rows, arguments[name])):
                    call = partial(function, **arguments[name])
                    results[name] = call_within(deadline - time.monotonic(), call) if interrupt_plain else call()
            futures = {name: self.loop.submit(each) for name, each in results.items() if inspect.isawaitable(each)}
            deadline = deadline if interrupt_plain else time.monotonic() + timeout
            for name, future in futures.items():
                with _watching(name, timeout, partial(_where, episodes, rows, arguments[name])):
                    if not finishes(future, deadline - time.monotonic()):
                        raise TimedOut
                    results[name] = future.result()
        finally:
            for future in futures.values():
                future.cancel()
        for name, result in results.items():
            for episode, value in zip(episodes, _numbers(name, result, len(episodes)), strict=True):
                episode.rewards[name] = value

    def add_up(self, group: Group) -> None:
        """Set each episode's `reward`. One that lacks a score is unscored, since no number could stand in for it.

        A function that gives None for the whole group doesn't apply to that row, and is left out.
        """
        kept = [episode for episode in group if not episode.error]
        names = {name: None for episode in kept for name, value in episode.rewards.items() if value is not None}
        for episode in kept:
            values = episode.rewards
            not_finite = [name for name, value in values.items() if value is not None and not math.isfinite(value)]
            episode.rewards, episode.rewards_not_finite = values | dict.fromkeys(not_finite), len(not_finite)
            scores = {name: value for name in names if (value := episode.rewards[name]) is not None}
            if names and len(scores) == len(names):
                weighted = [self.weights.get(name, 1.0) * scores.pop(name) for name in self.functions if name in names]
                episode.reward = math.fsum(weighted) + sum(scores.values())  # what is left is the agent's own


def name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _completion_of(episode: Episode) -> Any:
    """Messages for a chat, and otherwise text."""
    if not isinstance(episode.prompt, str):
        return episode.messages
    # One reply is passed as it is, since it knows how its prompt ended.
    return episode.messages[0]["content"] if len(episode.messages) == 1 else text_of(episode)


def _arguments_for(function: Reward, columns: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: own_copy(values) for name, values in columns.items() if takes_all or name in parameters}


@contextmanager
def _watching(name: str, timeout: float, where: Callable[[BaseException], str]) -> Iterator[None]:
    """Name the reward if it is slow, or if it raises or exits."""
    warning = threading.Timer(SLOW_SECONDS, logger.warning, ["Still waiting for the reward %s.", name])
    warning.daemon = True
    warning.start()
    try:
        yield
    except Interrupted:
        raise
    except TimedOut:
        raise TrainingError(f"The reward {name} took over {timeout:g} s (reward_timeout).") from None
    except (Exception, SystemExit) as error:
        place = place_in(traceback.extract_tb(error.__traceback__))
        raise TrainingError(f"The reward {name} raised {error!r} at {place}. {where(error)}") from error
    finally:
        warning.cancel()


def _where(episodes: Sequence[Episode], rows: Sequence[Any], arguments: dict[str, Any], error: BaseException) -> str:
    names = [short_row_name(row, episode.row_number) for episode, row in zip(episodes, rows, strict=True)]
    if (index := _completion_in_use(error, arguments)) is None:
        return f"It was given the completions of {', '.join(dict.fromkeys(names)):.400}."
    return f"It was scoring {text_of(episodes[index])!r:.300}, a completion of {names[index]}."


def _completion_in_use(error: BaseException, arguments: dict[str, Any]) -> int | None:
    """Which completion a failed reward was working on, going by its variables. Calling it again could have effects."""
    indices = {id(ids): index for index, ids in enumerate(arguments.get("completion_ids", ()))}
    for index, completion in enumerate(arguments.get("completions", ())):
        last = completion[-1] if isinstance(completion, list) and completion else None
        parts = [completion, last, last.get("content")] if isinstance(last, dict) else [completion]
        indices |= dict.fromkeys(map(id, parts), index)
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if len(found := {indices[id(value)] for value in frame.f_locals.values() if id(value) in indices}) == 1:
            return found.pop()
    return None


def _numbers(name: str, result: Any, count: int) -> list[float | None]:
    try:
        if isinstance(result, Mapping | set | frozenset | str | bytes):  # these give numbers too, but not the scores
            raise TypeError
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise TrainingError(f"The reward {name} must return a list of numbers or None, not {result!r:.80}.") from None
    if len(values) != count:
        raise TrainingError(f"The reward {name} returned {len(values)} values for {count} completions.")
    return values


class RewardModel:
    """A sequence classifier as a reward: its one logit, or the probability of `label`. Each rank holds a whole copy.

    It reads the whole chat in its own template, and the replies without their reasoning. With no template, it reads
    the prompt and the reply as a pair. With a `label`, a plain prompt and its continuation are one text instead.
    """

    __name__ = "reward_model"

    def __init__(self, name: Name, *, strategy: Strategy, label: str | None = None, **load_options: Any) -> None:
        model = load_model(name, strategy=strategy, **load_options)
        if not type(model).__name__.endswith("ForSequenceClassification"):
            raise UsageError(f"A reward model must be a sequence classifier, and {name} is a {type(model).__name__}.")
        labels = {text: index for index, text in sorted(model.config.id2label.items())}
        if label not in labels and (label is not None or model.config.num_labels != 1):
            problem = "has several labels" if label is None else f"has no label {label!r}"
            raise UsageError(
                f"The reward model {name} {problem}. Name the one to reward with --reward-label (label=): "
                f"{', '.join(labels):.1000}."
            )
        self.label, self._column = label, labels.get(label, 0)
        self.tokenizer, self.device = load_tokenizer(name, strategy=strategy, **load_options), strategy.device
        self.model = model.to(self.device, torch.float32 if self.device.type == "cpu" else model.dtype).eval()
        config = model.config.get_text_config()
        self._longest = min(max_positions(config) or self.tokenizer.model_max_length, self.tokenizer.model_max_length)
        self._has_warned = False
        if config.pad_token_id is None:  # a decoder then refuses batches. With an id that never occurs, it takes them.
            config.pad_token_id = -1
        self._padding = {"input_ids": config.pad_token_id}
        self._may_pad = config.pad_token_id >= 0 and self._ignores_padding()

    def check_row(self, row: Mapping[str, Any]) -> None:
        prompt = row.get("prompt")
        if prompt and (length := len(self._inputs(prompt, "")["input_ids"])) >= self._longest:
            raise UsageError(
                f"The reward model reads {self._longest} tokens, and this prompt takes {length}, so no reply could be "
                "scored. Leave such rows out, as with --max-prompt-tokens."
            )

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float | None]:
        inputs = [self._inputs(prompt, reply) for prompt, reply in zip(prompts, completions, strict=True)]
        # Equal texts are scored once. A difference in rounding between them would be scaled up to an advantage.
        distinct = {tuple(each["input_ids"]): each for each in inputs}
        fitting = [each for ids, each in distinct.items() if len(ids) <= self._longest]
        if len(fitting) < len(distinct) and not self._has_warned:
            self._has_warned = True
            logger.warning("Chats of more than the reward model's %d tokens aren't learned from.", self._longest)
        by_ids: dict[tuple[int, ...], float] = {}
        for batch in self._batches(fitting):
            by_ids.update(zip((tuple(each["input_ids"]) for each in batch), self._scores(batch), strict=True))
        pairs = [(prompt, by_ids.get(tuple(each["input_ids"]))) for prompt, each in zip(prompts, inputs, strict=True)]
        # None for a whole group would mean "doesn't apply", and the group would learn from the other rewards alone.
        scored = [prompt for prompt, score in pairs if score is not None]
        return [score if prompt in scored else math.nan for prompt, score in pairs]

    def _batches(self, inputs: list[Inputs]) -> list[list[Inputs]]:
        """Texts of about the same length, or of exactly the same for a model that padding would disturb."""
        batches: list[list[Inputs]] = []
        width = 0
        for each in sorted(inputs, key=lambda each: -len(each["input_ids"])):
            length, shortest = len(each["input_ids"]), width * (1 - MOST_PADDING) if self._may_pad else width
            if not batches or length < shortest or (len(batches[-1]) + 1) * width > BATCH_TOKENS:
                batches.append([])
                width = length
            batches[-1].append(each)
        return batches

    def _ignores_padding(self) -> bool:
        """Some don't: FNet has no attention mask, and XLNet reads the last position."""
        short, long = self._inputs("One", " two."), self._inputs("One", " two, three.")
        tolerance = torch.finfo(self.model.dtype).eps ** 0.5
        return torch.allclose(self._logits([short]), self._logits([short, long])[:1], atol=tolerance)

    def _scores(self, batch: list[Inputs]) -> list[float]:
        scores, kind = self._logits(batch), self.model.config.problem_type
        if self.label is not None and kind != "regression":
            are_exclusive = scores.shape[1] > 1 and kind != "multi_label_classification"
            scores = scores.softmax(-1) if are_exclusive else scores.sigmoid()
        return scores[:, self._column].tolist()

    @torch.inference_mode()
    def _logits(self, batch: list[Inputs]) -> torch.Tensor:
        """Padding goes on the right, where it moves no token's position."""
        columns = {name: [torch.tensor(each[name]) for each in batch] for name in batch[0]}
        padded = {
            name: pad_sequence(rows, batch_first=True, padding_value=self._padding.get(name, 0)).to(self.device)
            for name, rows in columns.items()
        }
        return self.model(**padded).logits.float()

    def _inputs(self, prompt: Any, completion: Any) -> Inputs:
        encode = partial(self.tokenizer, split_special_tokens=True, return_attention_mask=True, verbose=False)
        if self.label is not None and isinstance(prompt, str) and not self.tokenizer.chat_template:
            return encode(prompt + reply_after_reasoning(completion))
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        completion = [
            turn | {"content": reply_after_reasoning(turn["content"] or "")} if turn["role"] == "assistant" else turn
            for turn in completion
        ]
        if self.tokenizer.chat_template:
            ids = encode_chat(self.tokenizer, [*prompt, *completion])
            return {"input_ids": ids, "attention_mask": [1] * len(ids)}
        return encode(*("\n".join(str(turn["content"]) for turn in turns) for turns in (prompt, completion)))
