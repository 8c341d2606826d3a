"""Direct preference optimisation: a step widens the margin between chosen and rejected replies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lean_trainer.data.dataset import row_at, row_name
from lean_trainer.data.loader import Batch
from lean_trainer.data.rows import SIDES
from lean_trainer.data.tokenize import PreferenceEncoder
from lean_trainer.errors import UsageError, require_in_range
from lean_trainer.learner import Learner
from lean_trainer.learner.passes import balanced_share
from lean_trainer.models import is_decoder, is_peft
from lean_trainer.models.loading import text_tokenizer
from lean_trainer.objectives.rows import Tokens
from lean_trainer.rl.losses import Reference
from lean_trainer.strategies import SingleDevice, Strategy
from lean_trainer.strategies.optimizers import OptimizerFactory
from lean_trainer.trainer.algorithm import Algorithm, Record
from lean_trainer.trainer.config import TrainConfig
from lean_trainer.trainer.evaluation import standard_error
from lean_trainer.trainer.loop import Callback, Trainer

CHECKED_PAIRS = 2_000  # before the first step. Later ones are checked when they come up.
METRICS = ("margin", "accuracy", "chosen_reward", "rejected_reward")


@dataclass(kw_only=True)
class DPOConfig(TrainConfig):
    """`TrainConfig`, with the settings of the preference loss."""

    lr: float | None = 1e-6
    """The peak learning rate."""
    beta: float = 0.1
    """How strongly the policy is held to its reference: the scale of the log-ratios in the loss."""
    max_length: int | None = None
    """The most tokens in a prompt and one reply. Longer pairs are cut. Unset: nothing is cut."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_in_range("beta", self.beta, above=0)
        self.require_at_least(2, "max_length")


def pair_metrics(chosen_reward: Tensor, rejected_reward: Tensor) -> dict[str, Tensor]:
    """The loss and `METRICS` of each pair. A reply's reward is beta times its log-ratio of policy to reference."""
    margin = chosen_reward - rejected_reward
    rewards = {"chosen_reward": chosen_reward, "rejected_reward": rejected_reward}
    return {"loss": -torch.nn.functional.logsigmoid(margin), "margin": margin, "accuracy": margin > 0} | rewards


def preference_loss(beta: float, logprobs: Tensor, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss function for `forward_backward`. Rows 2i and 2i + 1 are pair i's chosen and rejected sides."""
    log_ratios = logprobs - tokens["reference_logprobs"]
    rewards = beta * logprobs.new_zeros(tokens.num_rows).index_add(0, tokens.row_index, log_ratios)
    # The learner sums over targets, so each target carries an equal part of its pair's values.
    pair, part = tokens["pair"], 0.5 / tokens.row_length
    values = {name: value[pair] * part for name, value in pair_metrics(rewards[0::2], rewards[1::2]).items()}
    return values.pop("loss"), values


class DPO(Algorithm):
    dropout = False

    def __init__(
        self,
        config: DPOConfig,
        tokenizer: Any,
        reference: Reference | None,
        template_arguments: Mapping[str, Any] | None,
    ) -> None:
        self.config, self.tokenizer, self.reference = config, tokenizer, reference
        self.template_arguments = template_arguments

    @property
    def learners(self) -> Mapping[str, Learner]:
        return {"": self.run.learner, **(self.reference.learners if self.reference else {})}

    def check(self, data: Any, title: str) -> None:
        if hasattr(data, "__len__"):
            for number in range(min(len(data), CHECKED_PAIRS)):
                self._sides(row_at(data, number), number, title)

    def learning_settings(self) -> Record:
        return {"template_arguments": dict(self.template_arguments or {})}

    def learn(self, batches: Iterator[Batch]) -> Record:
        batch = next(batches)
        rows, pairs = self._own_rows(batch, "train_data"), len(batch.rows)
        loss = partial(preference_loss, self.config.beta)
        result = self.run.learner.forward_backward(rows, loss, normalize=pairs, together="pair")
        return result | {name: result[name] * result["weight"] / pairs for name in METRICS}  # from means over targets

    def evaluate(self, rows: Any) -> dict[str, float]:
        """The mean loss and metrics over the pairs. `eval_only` adds the standard errors, and `likelihood_accuracy`."""
        sums: list[tuple[float, float]] = []  # each reply's log-probability, and its log-ratio to the reference
        for batch in self.run.batches(rows):
            own = self._own_rows(batch, "the evaluation data")
            scored = zip(self.run.learner.logprobs(own, together="pair"), own, strict=True)
            own_sums = [(each.sum().item(), (each - row["reference_logprobs"]).sum().item()) for each, row in scored]
            sums += self.run.strategy.gather(own_sums)
        if not sums:
            raise UsageError("The evaluation data has no rows.")
        logprobs, log_ratios = torch.tensor(sums, dtype=torch.float64).T
        rewards, metrics = (self.config.beta * log_ratios).float(), {}
        if self.reference or is_peft(self.run.learner.model):
            metrics = pair_metrics(rewards[0::2], rewards[1::2])
        errors = {}
        if self.config.eval_only:
            metrics["likelihood_accuracy"] = logprobs[0::2] > logprobs[1::2]
            errors = {f"{name}_stderr": standard_error(values.tolist()) for name, values in metrics.items()}
        return {name: values.double().mean().item() for name, values in metrics.items()} | errors

    def _own_rows(self, batch: Batch, title: str) -> list[Record]:
        """Two rows for each of this rank's pairs, with the reference's log-probabilities."""
        pairs = [self._sides(row, number, title) for row, number in zip(batch.rows, batch.numbers, strict=True)]
        own = balanced_share(self.run.strategy, [sum(len(side["input_ids"]) for side in pair) for pair in pairs])
        rows = [side | {"pair": place} for place, index in enumerate(own) for side in pairs[index]]
        return [
            row | {"reference_logprobs": each} for row, each in zip(rows, self._reference_logprobs(rows), strict=True)
        ]

    def _reference_logprobs(self, rows: list[Record]) -> Sequence[Tensor | float]:
        """Packed as the policy's pass is, so that both round alike. Only `eval_only` may have no reference."""
        policy = self.run.learner
        if self.reference:
            with self.reference.scorer(policy) as scorer:
                return scorer.logprobs(rows, together="pair")
        if not is_peft(policy.model):
            return [math.nan] * len(rows)
        with policy.adapter_off():
            return policy.logprobs(rows, together="pair")

    def _sides(self, row: Any, number: int, title: str) -> list[Record]:
        try:
            columns = row if isinstance(row, Mapping) and "chosen_input_ids" in row else self._tokenized(row)
            if columns.get("margin") is not None:
                raise UsageError("it has a `margin`, which the loss would ignore. Remove that column.")
            return [self._side(columns, side) for side in SIDES]
        except UsageError as error:
            raise UsageError(f"{row_name(row, number, title)}: {error}") from None

    def _tokenized(self, row: Any) -> Mapping[str, Any]:
        encoder = self._encoder
        try:
            return encoder.encode(row)[0]
        except UsageError as error:
            way_out = "To leave such rows out, pass the data through lean_trainer.data.tokenize_preferences"
            raise UsageError(f"{str(error).rstrip('.')}. {way_out}.") from None

    def _side(self, row: Mapping[str, Any], side: str) -> Record:
        columns = {name: row.get(f"{side}_{name}") for name in ("input_ids", "labels")}
        if missing := [name for name, value in columns.items() if value is None]:
            raise UsageError(f"it is tokenised, and has no `{side}_{missing[0]}`.")
        if not self.run.learner.objective.check(columns):
            raise UsageError(f"its {side} side has no target.")
        if (limit := self.config.max_length) and len(row[f"{side}_input_ids"]) > limit:
            raise UsageError(f"it is tokenised, and longer than max_length={limit}. Tokenise it to that, or unset it.")
        return columns

    @cached_property
    def _encoder(self) -> PreferenceEncoder:
        if self.tokenizer is None:
            raise UsageError("it isn't tokenised, and DPOTrainer was given no tokenizer.")
        return PreferenceEncoder(
            self.tokenizer, max_length=self.config.max_length, template_arguments=self.template_arguments
        )


class DPOTrainer(Trainer):
    """A `Trainer` for direct preference optimisation.

    Rows are preference pairs, or what `lean_trainer.data.tokenize_preferences` makes of them.

    The reference is `model` as it is passed in. Checkpoints keep it. With `eval_only` the model is trained already, so
    its reference is `reference`, or else an adapter's base. With neither, only `likelihood_accuracy` can be given.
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
        reference: nn.Module | None = None,
    ) -> None:
        for each in (model, reference or model):
            if not is_decoder(each):
                raise UsageError(f"DPO needs a transformers decoder, and {type(each).__name__} is not one.")
        strategy = strategy or SingleDevice()
        config = config.filled(strategy)
        if reference is not None and not config.eval_only:
            raise UsageError(
                "--reference-model (reference=) is for --eval-only. Training's is the model it starts from."
            )
        start = reference if config.eval_only else model
        frozen = None if start is None else Reference(start, config, strategy)
        dpo = DPO(config, text_tokenizer(tokenizer), frozen, template_arguments)
        super().__init__(
            model,
            config,
            algorithm=dpo,
            train_data=train_data,
            eval_data=eval_data,
            strategy=strategy,
            tokenizer=tokenizer,
            optimizer=optimizer,
            callbacks=callbacks,
        )
        self.reference = frozen.frozen if frozen else None
        if frozen is None:
            found = "The adapter's base is taken as that" if is_peft(model) else "Without it they are left out"
            dpo.run.say(f"DPO's loss and margin need the model that training began from (--reference-model). {found}.")
