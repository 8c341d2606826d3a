"""Supervised learning, the default algorithm: each step minimises the objective's own loss on one batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lean_trainer.data.dataset import row_name
from lean_trainer.data.loader import Batch
from lean_trainer.errors import UsageError
from lean_trainer.learner.learner import Output
from lean_trainer.learner.passes import balanced_share
from lean_trainer.objectives.base import row_length
from lean_trainer.objectives.rows import OTHER_INPUTS, OTHER_TARGETS, first_present
from lean_trainer.trainer.algorithm import Algorithm, Record, Run
from lean_trainer.trainer.evaluation import standard_error

Metrics = Callable[[list[Tensor], list[Any]], Mapping[str, float]]
MAX_LOGITS_BYTES = 2 * 2**30


class Supervised(Algorithm):
    def __init__(self, metrics: Metrics | None = None) -> None:
        self.metrics = metrics

    def bind(self, run: Run) -> None:
        super().bind(run)
        self.learner, self.strategy, self.objective = run.learner, run.strategy, run.learner.objective
        self.reads_whole_batch = self.objective.balances_by_length

    def check(self, data: Any, title: str) -> None:
        """Only data that is in memory is checked ahead. Other rows are checked when they come up."""
        if isinstance(data, list | tuple) and not self._check_rows(data, range(len(data)), title):
            raise UsageError(f"No row of {title} has a target: all labels are -100, or all rows have one token.")

    def learn(self, batches: Iterator[Batch]) -> Record:
        with self._own_rows(next(batches), "train_data") as rows:
            return self.learner.forward_backward(rows)

    def evaluate(self, rows: Any) -> dict[str, float]:
        """The exact weighted mean `loss`, and what `metrics` returns. With `eval_only`, also `loss_stderr`."""
        losses: list[tuple[float, float]] = []  # summed, with their weights
        by_row: list[tuple[float, float]] = []
        predictions: list[Tensor] = []
        seen: list[Any] = []
        for batch in self._batches(rows):
            with self._own_rows(batch, "the evaluation data") as share:
                if self.run.config.eval_only and self._is_loss_of_logprobs(batch):
                    own = [(-each.double().sum().item(), len(each)) for each in self.learner.logprobs(share)]
                    in_order = self._in_data_order(batch, own)
                    losses += in_order
                    by_row += in_order
                else:
                    losses.append(self._summed_loss(share))
                    # The objective gives only a batch's loss, so the standard error takes a pass for each row.
                    for row in self._in_data_order(batch, share) if self.run.config.eval_only else ():
                        by_row.append(self._summed_loss(self.strategy.shard([row])))
            if self.metrics:
                predictions += self._predict_batch(batch, None)
                seen += self._in_data_order(batch, share)
        if not (weight := sum(weight for _, weight in losses)):
            raise UsageError("No row of the evaluation data has a target. Are all labels -100?")
        results = {"loss": sum(total for total, _ in losses) / weight}
        if by_row:
            results["loss_stderr"] = standard_error(*zip(*by_row, strict=True))
        metrics = self.metrics(predictions, seen) if self.metrics else {}
        return results | {name: float(value) for name, value in metrics.items()}

    def _is_loss_of_logprobs(self, batch: Batch) -> bool:
        """Not so if a row has an image, say. Every rank has read such an objective's whole batch, so they agree."""
        columns = (*OTHER_INPUTS, *OTHER_TARGETS)
        is_plain = not any(isinstance(row, Mapping) and first_present(row, columns) for row in batch.rows)
        return self.objective.gives_logprobs and is_plain

    def _summed_loss(self, rows: Sequence[Any]) -> tuple[float, float]:
        result = self.learner.evaluate(rows)
        return result["loss"] * result["weight"], result["weight"]

    def predict(self, rows: Any, output: Output) -> list[Tensor]:
        predictions: list[Tensor] = []
        for batch in self._batches(rows):
            if output == "logits":
                self._require_room_for_logits(batch, held=sum(entry.nbytes for entry in predictions))
            predictions += self._predict_batch(batch, output)
        return predictions

    def _predict_batch(self, batch: Batch, output: Output) -> list[Tensor]:
        with self._own_rows(batch, "the data") as rows:
            return self._in_data_order(batch, self.learner.predict(rows, output=output))

    def _require_room_for_logits(self, batch: Batch, held: int) -> None:
        tokens = sum(row_length(batch.rows[place]) for place in self._own_places(batch))
        if held + self.strategy.reduce([4 * self.objective.logits_per_token * tokens])[0] > MAX_LOGITS_BYTES:
            raise UsageError(
                f"These logits come to more than {MAX_LOGITS_BYTES / 2**30:g} GiB. Ask for output='tokens' or "
                "'logprobs', or pass a function that reduces them, such as lambda logits: logits.topk(5).indices."
            )

    def _batches(self, rows: Any) -> Iterator[Batch]:
        return self.run.batches(rows, whole=self.reads_whole_batch)

    def _own_places(self, batch: Batch) -> Sequence[int]:
        """Which of the batch's rows this rank works on."""
        if not self.reads_whole_batch:  # the loader has read only this rank's share
            return range(len(batch.rows))
        return balanced_share(self.strategy, [row_length(row) for row in batch.rows])

    @contextmanager
    def _own_rows(self, batch: Batch, title: str) -> Iterator[list[Any]]:
        """This rank's rows. If one of them turns out to be bad, the error gives its number in the data."""
        try:
            yield [batch.rows[place] for place in self._own_places(batch)]
        except (UsageError, IndexError):
            self._check_rows(batch.rows, batch.numbers, title)
            raise

    def _in_data_order(self, batch: Batch, own_values: Sequence[Any]) -> list[Any]:
        """Gather one value for each row of the global batch."""
        numbers = [batch.numbers[place] for place in self._own_places(batch)]
        numbered = self.strategy.gather(list(zip(numbers, own_values, strict=True)))
        return [value for _, value in sorted(numbered, key=lambda pair: pair[0])]

    def _check_rows(self, rows: Sequence[Any], numbers: Sequence[int], title: str) -> bool:
        """Raise for the first bad row. Return whether any row may have a target."""
        has_target = False
        for number, row in zip(numbers, rows, strict=True):
            try:
                has_target |= self.objective.check(row)
            except UsageError as error:
                raise UsageError(f"{row_name(row, number, title)}: {error}") from None
        return has_target
