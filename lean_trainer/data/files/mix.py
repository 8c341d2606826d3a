"""Several files as one dataset or one stream, with optional weights. The loader does any shuffling."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lean_trainer.data.dataset import ORIGIN, Row, hash_contents, iter_rows
from lean_trainer.data.files.parse import CONTINUES
from lean_trainer.errors import UsageError
from lean_trainer.runtime.private import stream_of

Say = Callable[[str], None]
MAX_REPEATS = 1000


@dataclass(frozen=True)
class Part:
    """The rows of one file or dataset."""

    name: str
    rows: Any  # a Dataset or a stream
    source: int = 0  # which of the user's sources it is from. The files of a glob share a source, and so a weight.
    numbers: Sequence[int] = ()  # once the rows are prepared: for each, the number of its row in the file


def by_source(parts: Sequence[Part]) -> list[list[Part]]:
    return [list(group) for _, group in itertools.groupby(parts, key=lambda part: part.source)]


def join(tables: Sequence[Any]) -> Any:
    """Datasets one after another."""
    import datasets

    from lean_trainer.data.files.cache import cached_rows, use_exact_json

    if len(tables) == 1:
        return tables[0]
    if any(table.features != tables[0].features for table in tables):  # Arrow would convert or refuse the values
        return cached_rows(["joined", *map(hash_contents, tables)], lambda: itertools.chain(*map(iter_rows, tables)))
    rows = datasets.concatenate_datasets(list(tables))
    use_exact_json(rows.info.features)
    return rows


def join_with_origins(parts: Sequence[Part]) -> Any:
    """The parts as one Dataset, with a column that says where each row is from."""
    import datasets
    import pyarrow as pa

    from lean_trainer.data.files.cache import use_exact_json

    table = join([part.rows for part in parts])
    if len(table) != len(table.data):  # a selection, which `add_column` would copy to a file that all ranks write
        table = datasets.Dataset(table.with_format("arrow")[:].combine_chunks(), info=table.info)
    table = table.add_column(ORIGIN, pa.array(f"Row {n} of {part.name}" for part in parts for n in part.numbers))
    use_exact_json(table.info.features)
    return table


def check_weights(weights: Sequence[float], sources: int) -> None:
    if weights and len(weights) != sources:
        raise UsageError(
            f"--data-weights has {len(weights)} values, and --data has {sources} sources. "
            "A glob counts as one source if it is in quotes."
        )
    if not all(0 < weight < math.inf for weight in weights):
        raise UsageError(f"--data-weights must be numbers above 0, not {' '.join(map(str, weights))}.")


def weighted_order(names: Sequence[str], sizes: Sequence[int], weights: Sequence[float], say: Say) -> np.ndarray:
    """An epoch's indices into the joined rows: the fewest that keep the shares and leave no row out.

    Sources are interleaved, so that the shares hold without shuffling too.
    """
    if 0 in sizes:
        name = names[sizes.index(0)]
        raise UsageError(f"Every row of {name} is held out, so it can't have a share of --data-weights.")
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    if any(scale * weight > MAX_REPEATS * size for size, weight in zip(sizes, weights, strict=True)):
        raise UsageError(
            f"--data-weights would repeat a source more than {MAX_REPEATS:,} times in an epoch. The sources have "
            f"{', '.join(map(str, sizes))} rows: bring the weights closer to those proportions."
        )
    counts = [round(scale * weight) for weight in weights]
    picks, times, start = [], [], 0
    for name, size, count in zip(names, sizes, counts, strict=True):
        say(f"Mixed: {name} is {count / sum(counts):.1%} of an epoch: {size:,} rows x {count / size:.3g}")
        passes, extra = divmod(count, size)
        spread = np.arange(extra) * size // max(extra, 1)  # the last, partial pass samples the whole source
        picks.append(start + np.concatenate([np.tile(np.arange(size), passes), spread]))
        times.append((np.arange(count) + 0.5) / count)
        start += size
    return np.concatenate(picks)[np.argsort(np.concatenate(times), kind="stable")]


def mix_streams(
    parts: Sequence[Part], weights: Sequence[float] = (), read: Callable[[Part], Iterable[Row]] | None = None
) -> Any:
    """An IterableDataset in which the sources take turns. `read` gives a part's rows, in place of all of them."""
    sources = by_source(parts)

    def start(source: int) -> Iterator[Row]:
        for part in sources[source]:
            for row in read(part) if read else iter_rows(part.rows):
                # Another source's row may come next, so a text can't go on in it.
                yield row | {CONTINUES: False} if len(sources) > 1 and row.get(CONTINUES) else row

    stream = stream_of(lambda: _take_turns(start, weights or [1] * len(sources), restart=bool(weights)))
    stream.info.download_checksums = checksums(parts)
    return stream


def checksums(parts: Sequence[Part]) -> dict[str, Any]:
    """The hash of each file behind streams."""
    noted = (getattr(part.rows, "download_checksums", None) or {} for part in parts)
    return {file: checksum for files in noted for file, checksum in files.items()}


def _take_turns(start: Callable[[int], Iterator[Row]], weights: Sequence[float], *, restart: bool) -> Iterator[Row]:
    """Rows in proportion to `weights`, until each source has ended. With `restart`, one that ends starts again."""
    streams = [start(source) for source in range(len(weights))]
    unfinished = set(range(len(streams)))
    # A source's row n is due at time (n + 0.5) / weight, which spreads every source evenly.
    due = sorted((0.5 / weight, source, 0) for source, weight in enumerate(weights))
    while due:
        _, source, served = heapq.heappop(due)
        row = next(streams[source], None)
        if row is None:
            unfinished.discard(source)
            if not unfinished:
                return
            if restart:
                streams[source] = start(source)
                row = next(streams[source], None)
        if row is not None:
            yield row
            heapq.heappush(due, ((served + 1.5) / weights[source], source, served + 1))
