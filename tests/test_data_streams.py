"""Streams behind wrappers, mixes of sources, and data that differs between ranks."""

import itertools
import random
import traceback

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from helpers import tokenizer
from ranks import run_ranks

from lean_trainer import DDP, TrainingError, UsageError
from lean_trainer.data import prompt_rows, text_blocks
from lean_trainer.data.dataset import map_stream
from lean_trainer.data.loader import Cursor, Loader
from lean_trainer.runtime.private import stream_of

TEXTS = [{"text": f"{n:03d}"} for n in range(150)]


class Stream:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def batches(data, start=None, epochs=2, **options):
    return Loader(data, **{"batch_size": 50, "seed": 0, "shuffle": True} | options).batches(start or Cursor(), epochs)


def served(data, **options):
    return [row for batch in batches(data, **options) for row in batch.rows]


def shuffled():
    return datasets.Dataset.from_list(TEXTS).to_iterable_dataset(3).shuffle(seed=0, buffer_size=20)


def test_stream_of_gives_an_iterable_dataset_that_can_be_read_again():
    stream = stream_of(lambda: iter(TEXTS))
    assert isinstance(stream, datasets.IterableDataset)
    assert list(stream) == TEXTS
    stream.set_epoch(1)
    assert list(stream.skip(1).take(2)) == TEXTS[1:3]


def test_a_mapped_stream_keeps_each_epochs_order_and_drops_old_columns():
    mapped = map_stream(shuffled(), lambda row, number: {"new": row["text"], "number": number})
    expected = [{"new": row["text"], "number": n % 150} for n, row in enumerate(served(shuffled()))]
    assert expected[:150] != expected[150:]
    assert served(mapped) == served(mapped.map(lambda row: row)) == expected


@pytest.mark.parametrize("make", [shuffled, lambda: Stream(lambda: (random.choice(TEXTS) for _ in TEXTS))])
def test_blocks_get_a_new_order_each_epoch_and_resume_in_it(make):
    blocks = text_blocks(make(), tokenizer(), length=4)
    whole = list(batches(blocks))
    assert len(whole) == 6
    assert whole[0].rows != whole[3].rows
    for done, batch in enumerate(whole, 1):
        assert list(batches(blocks, batch.cursor, workers=done % 2)) == whole[done:]


WRAPPERS = {
    "prompts": prompt_rows,
    "prompts and a map": lambda rows: prompt_rows(rows).map(dict),
    "blocks": lambda rows: text_blocks(rows, tokenizer(), length=4),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_shuffled_stream_gets_a_new_order_each_epoch_behind_a_wrapper(wrapper):
    rows = list(map(str, served(WRAPPERS[wrapper](shuffled()))))
    assert rows[:150] != rows[150:]
    assert sorted(rows[:150]) == sorted(rows[150:])


def test_blocks_resume_from_the_first_releases_state():
    blocks = text_blocks(TEXTS, tokenizer(), length=4)
    assert served(blocks, start=Cursor(0, 50, [49, 4]), epochs=1) == list(blocks)[50:]


def failing():
    yield from TEXTS[:70]
    raise KeyError("the user's own")


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: text_blocks(rows, tokenizer(), length=2)])
def test_a_streams_exception_keeps_its_traceback_and_names_the_row(wrap):
    stream, rows = wrap(Stream(failing)), []
    with pytest.raises(KeyError) as caught:
        for batch in batches(stream, batch_size=1):
            rows += batch.rows
    assert len(rows) in (69, 139)  # all but the row that was read ahead
    assert caught.value.__notes__ in ([f"This happened while reading row 70 of the {x}."] for x in ("stream", "texts"))
    assert "failing" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    with pytest.raises(TrainingError, match=r"(?s)in failing.*row 70 of the"):
        served(stream, workers=1)


@pytest.mark.parametrize("text", ["a" * 10_000_001, "a\ud83d", {"a": 1}], ids=["long", "surrogate", "dict"])
def test_a_text_that_cannot_be_tokenised_is_named(text):
    with pytest.raises(UsageError, match="Row 1 of the texts can't be used"):
        list(text_blocks([{"text": "a"}, {"text": text}], tokenizer(), length=4))


class Augmented(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.generator = random.Random(rank)

    def __len__(self):
        return 100

    def __getitem__(self, number):
        return self.generator.random()


def outcomes_on_ranks():
    strategy = DDP(device="cpu")
    rank = strategy.data_parallel_rank
    cases = {
        "same": shuffled(),
        "same iterator": iter(TEXTS),
        "augmented": Augmented(rank),
        "split by node": split_dataset_by_node(shuffled(), rank, 2),
        "list": [*TEXTS[:77], {"text": rank}, *TEXTS[78:]],
        "empty on one": TEXTS[: 5 * rank],
        "late row": Stream(lambda: [*TEXTS[:77], {"text": rank}, *TEXTS[78:]]),
        "shorter": Stream(lambda: TEXTS[: 100 + rank]),
        "fails on one": Stream(failing if rank else lambda: itertools.cycle(TEXTS)),
    }
    outcomes = {}
    for name, data in cases.items():
        try:
            outcomes[name] = len(served(data, epochs=1, select=strategy.shard, collect=strategy.ranks.collect))
        except (UsageError, TrainingError, KeyError) as error:
            outcomes[name] = str(error)
    return outcomes


@pytest.mark.slow
def test_data_that_differs_between_ranks_is_refused_on_all_of_them():
    for outcomes in run_ranks(2, outcomes_on_ranks):
        assert [outcomes[name] for name in ("same", "same iterator", "augmented")] == [75, 75, 50]
        for name in ("split by node", "list", "empty on one"):
            assert outcomes[name].startswith("The data on rank 1 differs from rank 0's. ")
        for name in ("late row", "shorter"):
            assert "differs from rank 0's in batch 2" in outcomes[name]
        assert "the user's own" in outcomes["fails on one"]
