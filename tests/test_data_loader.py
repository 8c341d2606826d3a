import dataclasses
import itertools
import json
import multiprocessing
import os
import random
import select
import signal
import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lean_trainer.data.loader import Cursor, Loader
from lean_trainer.errors import TrainingError, UsageError

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 7

    def __getitem__(self, number):
        self.read.append(number)
        return number, random.random(), np.random.rand(), torch.rand(()).item()


class NoisyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        order = random.sample(range(7), 7)
        return (Noisy()[number] for number in order)


def loader(data, *, batch_size=2, seed=0, shuffle=True, **options):
    return Loader(data, batch_size=batch_size, seed=seed, shuffle=shuffle, **options)


def served(data, *, start=None, epochs=2, **options):
    return [row for batch in loader(data, **options).batches(start or Cursor(), epochs) for row in batch.rows]


@quick
@given(kind=st.sampled_from([list, Stream]), rows=st.integers(1, 19), size=st.integers(1, 8), ranks=st.integers(1, 4))
def test_ranks_together_serve_each_row_once_an_epoch(kind, rows, size, ranks):
    data = kind(range(rows))
    whole = list(loader(data, batch_size=size).batches(Cursor(), 1))
    assert sorted(row for batch in whole for row in batch.rows) == list(range(rows))
    assert [len(batch.rows) for batch in whole] == [min(size, rows - first) for first in range(0, rows, size)]
    assert whole[-1].cursor == Cursor(epoch=1)
    for rank in range(ranks):
        mine = loader(data, batch_size=size, select=lambda items, rank=rank: items[rank::ranks]).batches(Cursor(), 1)
        assert [(batch.rows, batch.numbers, batch.cursor) for batch in mine] == [
            (batch.rows[rank::ranks], batch.rows[rank::ranks], batch.cursor) for batch in whole
        ]


@quick
@given(
    kind=st.sampled_from([list, Stream]),
    rows=st.integers(1, 12),
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    steps=st.integers(1, 15),
)
def test_resuming_at_any_step_and_batch_size_continues_the_same_rows(kind, rows, sizes, steps):
    data = kind(range(rows))
    before = list(itertools.islice(loader(data, batch_size=sizes[0]).batches(Cursor(), 3), steps))
    cursor = Cursor(**json.loads(json.dumps(dataclasses.asdict(before[-1].cursor))))
    after = served(data, start=cursor, epochs=3, batch_size=sizes[1])
    assert [row for batch in before for row in batch.rows] + after == served(data, epochs=3)


def test_order_follows_the_seed_and_the_epoch():
    data = list(range(20))
    order = served(data)
    assert order[:20] != order[20:]
    assert order != served(data, seed=1)
    assert served(data, shuffle=False) == data + data


def test_without_a_number_of_epochs_the_data_repeats():
    batches = itertools.islice(loader([7]).batches(Cursor(), None), 5)
    assert [batch.cursor.epoch for batch in batches] == [1, 2, 3, 4, 5]


def test_only_selected_rows_are_read():
    data = Noisy()
    served(data, epochs=1, shuffle=False, select=lambda items: items[1:])
    assert data.read == [1, 3, 5]


@pytest.mark.parametrize("kind", [Noisy, NoisyStream])
def test_augmentation_is_repeatable_and_leaves_global_generators_alone(kind):
    def generator_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    states = generator_states()
    rows = served(kind())
    assert served(kind(), workers=2) == rows
    assert served(kind(), start=Cursor(1, 2), batch_size=3) == rows[9:]
    assert served(kind(), batch_size=7, select=lambda items: items[4:]) == rows[4:7] + rows[11:]
    assert loader(kind()).fingerprint() == loader(kind()).fingerprint()
    assert len({row[1:] for row in rows}) == 14
    assert generator_states() == states


@pytest.mark.parametrize("streaming", [False, True])
def test_workers_serve_the_same_batches_of_arrow_data(streaming):
    data = datasets.Dataset.from_dict({"n": range(11)})
    data = data.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=3) if streaming else data
    alone = list(loader(data).batches(Cursor(), 2))
    assert sorted(row["n"] for batch in alone for row in batch.rows) == sorted(2 * list(range(11)))
    assert list(loader(data, workers=3).batches(alone[1].cursor, 2)) == alone[2:]


def test_workers_end_when_the_reader_stops_early():
    others = set(multiprocessing.active_children())
    batches = loader(list(range(9)), workers=2).batches(Cursor(), None)
    next(batches)
    assert len(set(multiprocessing.active_children()) - others) == 2
    batches.close()
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize(("fail", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(1), "died")])
def test_a_failing_worker_is_reported(fail, message):
    class Failing(Noisy):
        def __getitem__(self, number):
            return fail()

    with pytest.raises(TrainingError, match=message):
        served(Failing(), workers=1)


TRAINER = """
import os, signal, sys
from lean_trainer.data.loader import Cursor, Loader

assert "datasets" not in sys.modules
batches = Loader(["x" * 100_000] * 9, batch_size=2, seed=0, shuffle=True, workers=2).batches(Cursor(), None)
next(batches), next(batches)
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
    os.killpg(0, number)
print(len([next(batches) for _ in range(20)]), flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("exits", 0), ("killed", -signal.SIGKILL)])
def test_workers_survive_signals_to_the_group_but_not_the_trainer(ending, status):
    command = [sys.executable, "-c", TRAINER, ending]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as trainer:
        assert trainer.stdout.readline() == b"20\n"
        assert trainer.wait(timeout=30) == status
        # The workers share this pipe, so it closes only when the last of them is gone.
        assert select.select([trainer.stdout], [], [], 10)[0]
        assert trainer.stdout.read() == b""


@pytest.mark.parametrize("data", [[], Stream([]), iter([])])
def test_empty_data_is_refused(data):
    with pytest.raises(UsageError, match="no rows"):
        served(data, epochs=None)


@pytest.mark.parametrize("data", ["train.jsonl", {"train": [1]}, 3])
def test_what_is_not_rows_is_refused(data):
    with pytest.raises(UsageError, match="Pass rows"):
        loader(data)


def test_an_iterator_gives_one_whole_epoch_and_no_second():
    once = loader(iter(range(50)), batch_size=50, workers=1)
    once.fingerprint()
    batches = once.batches(Cursor(), None)
    assert next(batches).rows == list(range(50))
    with pytest.raises(UsageError, match="only once"):
        next(batches)
    with pytest.raises(UsageError, match="only once"):
        served(iter(range(5)), epochs=2)


def test_a_stream_that_does_not_start_afresh_is_refused():
    with pytest.raises(UsageError, match="started again"):
        loader(Stream(iter(range(100)))).fingerprint()


@pytest.mark.parametrize(
    "make",
    [
        lambda values: [{"n": value} for value in values],
        lambda values: [{"n": torch.tensor([value], dtype=torch.bfloat16)} for value in values],
        lambda values: [np.array([value]) for value in values],
        lambda values: torch.utils.data.TensorDataset(torch.tensor(values)),
        lambda values: datasets.Dataset.from_dict({"n": values}),
        Stream,
    ],
)
def test_fingerprint_follows_the_contents(make):
    first, again, *others = (loader(make(values)).fingerprint() for values in ([1, 2], [1, 2], [1, 3], [2, 1], [1]))
    assert first == again
    assert first not in others


def test_fingerprint_ignores_where_and_how_arrow_data_is_stored(tmp_path):
    whole = datasets.Dataset.from_dict({"ids": [[n] * (n % 4) for n in range(1500)], "text": ["a", None, "bc"] * 500})
    whole.save_to_disk(tmp_path, num_shards=7)
    assert loader(datasets.load_from_disk(tmp_path)).fingerprint() == loader(whole).fingerprint()
