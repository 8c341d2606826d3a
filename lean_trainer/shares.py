"""Which rows of a global batch a rank works on, and putting their results back in order."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lean_trainer.data.loader import Batch
from lean_trainer.errors import UsageError
from lean_trainer.learner import Learner, Output
from lean_trainer.objectives import CausalLM
from lean_trainer.objectives.base import Objective

MAX_LOGITS_BYTES = 2 * 2**30


def check_rows(objective: Objective, rows: Sequence[Any], numbers: Sequence[int], title: str) -> bool:
    """Raise for the first bad row, by its number in the data. Return whether any row may have a target."""
    has_target = False
    for number, row in zip(numbers, rows, strict=True):
        try:
            has_target |= objective.check(row)
        except UsageError as error:
            raise UsageError(f"Row {number} of {title}: {error}") from None
    return has_target


def _length(row: Any) -> int:
    return len(row["input_ids"]) if isinstance(row, Mapping) and "input_ids" in row else 0


def _own_places(batch: Batch, learner: Learner) -> Sequence[int]:
    """A decoder's rows are dealt out back and forth, longest first, so that ranks get about equally many tokens."""
    ranks = learner.strategy.data_parallel_size
    if ranks == 1 or not isinstance(learner.objective, CausalLM):  # then the loader has read only this rank's share
        return range(len(batch.rows))
    by_length = sorted(range(len(batch.rows)), key=lambda place: -_length(batch.rows[place]))
    turns = [*range(ranks), *reversed(range(ranks))]
    (rank,) = learner.strategy.shard(range(ranks))
    return sorted(place for turn, place in enumerate(by_length) if turns[turn % len(turns)] == rank)


@contextmanager
def own_rows(batch: Batch, learner: Learner, title: str) -> Iterator[list[Any]]:
    """This rank's rows. If one of them proves bad, the error gives its number in the data."""
    try:
        yield [batch.rows[place] for place in _own_places(batch, learner)]
    except (UsageError, IndexError):
        check_rows(learner.objective, batch.rows, batch.numbers, title)
        raise


def gather_predictions(
    batch: Batch, learner: Learner, output: Output, *, held: int = 0, with_rows: bool = False
) -> tuple[list[Any], list[Tensor]]:
    """The global batch's rows (if asked for) and predictions, in the data's order. `held` is bytes already kept."""
    strategy = learner.strategy
    with own_rows(batch, learner, "the data") as rows:
        if output == "logits":
            width = getattr(learner.objective, "vocabulary", None) if isinstance(learner.objective, CausalLM) else 0
            if held + strategy.reduce([4 * (width or 0) * sum(map(_length, rows))])[0] > MAX_LOGITS_BYTES:
                raise UsageError(
                    f"These logits come to more than {MAX_LOGITS_BYTES / 2**30:g} GiB. Ask for output='tokens' or "
                    "'logprobs', or pass a function that reduces them, such as lambda logits: logits.topk(5).indices."
                )
        predictions = learner.predict(rows, output=output)
    numbers = [batch.numbers[place] for place in _own_places(batch, learner)]
    results = strategy.gather(
        [(n, row if with_rows else None, p) for n, row, p in zip(numbers, rows, predictions, strict=True)]
    )
    results.sort(key=lambda result: result[0])
    return [row for _, row, _ in results], [prediction for _, _, prediction in results]
