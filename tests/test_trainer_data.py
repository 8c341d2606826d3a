"""Every kind of data, and bad data, through the Trainer."""

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from helpers import (
    assert_close,
    batches_of,
    decoder,
    plain_loss,
    plain_train,
    sgd,
    token_rows,
    tokenizer,
    weights,
)
from ranks import run_ranks

from lean_trainer import DDP, TrainConfig, Trainer, UsageError
from lean_trainer.data import text_blocks, tokenize_rows
from lean_trainer.errors import OtherRankFailed
from lean_trainer.trainer.supervised import Supervised


class Indexed(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {key: torch.tensor(value) for key, value in self.rows[index].items()}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


CONTAINERS = {
    "list": list,
    "torch": Indexed,
    "torch stream": Stream,
    "datasets": datasets.Dataset.from_list,
    "datasets as tensors": lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
    "datasets stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(min(3, len(rows))),
}


def train(data, strategy=None, **options):
    model, records = decoder(), []
    config = TrainConfig(**{"batch_size": 4, "shuffle": False, "max_grad_norm": 0} | options)
    callbacks = [lambda _, record: records.append(record)]
    trainer = Trainer(model, config, train_data=data, optimizer=sgd, strategy=strategy, callbacks=callbacks)
    trainer.fit()
    return trainer, [record["loss"] for record in records], weights(model)


def plain(batches):
    model = decoder()
    return plain_train(model, batches, sgd, 0.5)[0], weights(model)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_trains_on_each_row_once_an_epoch(container, workers):
    rows = token_rows(6)
    trainer, *actual = train(CONTAINERS[container](rows), epochs=2, workers=workers, max_grad_norm=0.5)
    assert_close(actual, plain(batches_of(rows, 4) * 2))
    assert_close(trainer.evaluate(CONTAINERS[container](rows))["loss"], plain_loss(trainer.model, rows).item())


SHORT = [("torch stream", 5, 0), ("torch stream", 1, 0), ("datasets stream", 5, 2), ("datasets stream", 1, 2)]


def short_streams():
    results = []
    for container, count, workers in SHORT:
        data = CONTAINERS[container](token_rows(count))
        trainer, *result = train(data, DDP(device="cpu"), workers=workers, max_grad_norm=0.5)
        results.append((result, [len(entry) for entry in trainer.predict(data)]))
    return results


@pytest.mark.slow
def test_short_streams_on_two_ranks_end_with_each_row_once():
    for results in run_ranks(2, short_streams):
        for (_, count, _), (result, lengths) in zip(SHORT, results, strict=True):
            assert_close(result, plain(batches_of(token_rows(count), 4)))
            assert lengths == [len(row["input_ids"]) for row in token_rows(count)]


def uneven_data(folder):
    rank, rows = torch.distributed.get_rank(), token_rows(16)
    split = split_dataset_by_node(CONTAINERS["datasets stream"](rows), rank, 2)

    class FailsOnOneRank(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from rows * 2 + rows[:4]
            yield 1 / 0 if rank else rows[0]

    class FailsAfterAStep(Supervised):
        def after_step(self, record):
            return 1 / 0 if rank and record["step"] == 2 else record

    cases = {
        "split": {"train_data": split},
        "evaluation": {"train_data": rows, "eval_data": split},
        "late": {"train_data": Stream(rows * 2 + rows[:4] + rows[rank : rank + 1])},
        "unreadable": {"train_data": FailsOnOneRank()},
        "elsewhere": {"train_data": Stream(rows), "algorithm": FailsAfterAStep()},
    }
    outcomes = {}
    for name, options in cases.items():
        config = TrainConfig(batch_size=8, output_dir=str(folder / name), save_buffer_gib=0)
        with pytest.raises((UsageError, OtherRankFailed, ZeroDivisionError)) as caught:
            Trainer(decoder(), config, strategy=DDP(device="cpu", timeout=60), **options).fit()
        outcomes[name] = str(caught.value)
    return outcomes


@pytest.mark.slow
def test_ranks_whose_data_differ_are_refused_and_finished_steps_are_saved(tmp_path):
    for outcomes in run_ranks(2, uneven_data, tmp_path):
        for name in ("split", "evaluation"):
            assert outcomes[name].startswith("The data on rank 1 differs from rank 0's. ")
        assert "differs from rank 0's in batch 5" in outcomes["late"]
        assert "division by zero" in outcomes["unreadable"] and "division by zero" in outcomes["elsewhere"]
    saved = {path.parts[-3]: path.name for path in tmp_path.glob("*/checkpoints/step-*")}
    assert saved == {"late": "step-000004", "unreadable": "step-000004"}


@pytest.mark.parametrize(("kind", "stop"), [("shuffled", 2), ("shuffled", 3), ("shuffled", 4), ("blocks", 2)])
def test_a_resumed_stream_gives_the_unbroken_run(kind, stop, tmp_path):
    def run(folder, steps, workers):
        if kind == "blocks":
            data = text_blocks([{"text": f"Line {n} of the text."} for n in range(6)], tokenizer(), length=7)
        else:
            data = CONTAINERS["datasets stream"](token_rows(10)).shuffle(seed=0, buffer_size=4)
        options = {"max_steps": steps, "workers": workers, "shuffle": True, "max_grad_norm": 0.5}
        return train(data, output_dir=str(tmp_path / folder), **options)[1:]

    losses, final = run("whole", 6, 0)
    assert run("broken", stop, 1)[0] == losses[:stop]
    assert_close(run("broken", 6, 0), (losses[stop:], final), 0)


def test_a_decaying_schedule_on_a_stream_asks_for_max_steps():
    with pytest.raises(UsageError, match="Set max_steps"):
        train(Stream(token_rows(4)), schedule="linear")


@pytest.mark.parametrize("container", ["list", "datasets", "torch stream"])
class TestBadData:
    def test_no_rows(self, container):
        with pytest.raises(UsageError, match="has no rows"):
            train(CONTAINERS[container]([]))

    @pytest.mark.parametrize(
        ("ids", "message"), [([5, 6, 999], "token id 999 .* vocabulary"), ([5] * 4201, "4201 tokens .* 4200 positions")]
    )
    def test_a_bad_row_is_named_by_its_place_in_the_data(self, container, ids, message):
        rows = token_rows(7)
        rows[5] = {"input_ids": ids, "labels": ids}
        with pytest.raises(UsageError, match=f"Row 5 of train_data: .*{message}"):
            train(CONTAINERS[container](rows), shuffle=True)

    def test_no_targets_at_all(self, container, tmp_path):
        rows = [{"input_ids": [5, 6, 7], "labels": [-100] * 3}] * 5
        with pytest.raises(UsageError, match=r"No row of train_data ha[sd] a target"):
            train(CONTAINERS[container](rows), output_dir=str(tmp_path))
        assert not (tmp_path / "final").exists()

    def test_a_step_with_no_targets_moves_nothing(self, container):
        good, empty = token_rows(4), [{"input_ids": [5, 6, 7], "labels": [-100] * 3}] * 4
        trainer, _, final = train(CONTAINERS[container](good + empty), max_grad_norm=0.5)
        assert (trainer.progress.step, trainer.progress.skipped) == (2, 1)
        assert_close(final, plain([good])[1])


def test_rows_that_lose_every_target_are_counted_and_the_rest_train():
    rows = [{"prompt": "x" * 40, "completion": "no"}] * 12 + [{"prompt": "hi", "completion": "yes"}] * 2
    data = tokenize_rows(rows, tokenizer(), max_length=16)
    assert "12 left out" in str(data.summary)
    trainer, *_ = train(data.rows)
    assert trainer.learner.evaluate(list(data.rows))["weight"] == data.summary.targets == 8
