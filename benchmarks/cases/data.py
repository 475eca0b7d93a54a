"""The data that several cases use, and the user's code that several are compared with."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

import shardloader as sl
from benchmarks.contest.jobs import make_job
from benchmarks.entrants.table import Table
from benchmarks.settings import scaled
from benchmarks.storage import kept, scratch
from benchmarks.workloads import NOVELS

ROWS, FEW_ROWS = scaled(200_000, 600), scaled(10_000, 200)
load = partial(sl.load, shuffle=True)
generator = np.random.default_rng(0)


@cache
def dense(rows: int = ROWS, width: int = 64) -> dict[str, np.ndarray]:
    """`x`, which is float32, and a label `y`."""
    random = np.random.default_rng(rows)
    return {"x": random.random((rows, width), np.float32), "y": random.integers(10, size=rows)}


def dense_shards(shards: int = 8, rows: int = ROWS, save: Callable = np.savez) -> Path:
    """The rows of `dense` as plain .npz files, with no manifest."""

    def build(folder: Path) -> None:
        for number, part in enumerate(np.array_split(np.arange(rows), shards)):
            save(folder / f"{number}.npz", **{n: a[part] for n, a in dense(rows).items()})

    return kept(f"dense-{rows}-in-{shards}-{save.__name__}", build)


@cache
def sentences(small: bool = False) -> Table:
    """The workload of `peers`. Its shards are `.job.shards`, and `.take(rows)` pads a batch."""
    return Table.mapped(make_job("sentences", small))


def lines(count: int) -> list[str]:
    text = NOVELS.read_text("utf-8").splitlines()
    return [text[number % len(text)][:200] for number in range(count)]


def shuffled(rows: int | np.ndarray, size: int) -> Iterator[np.ndarray]:
    order = generator.permutation(rows)
    return (order[start : start + size] for start in range(0, len(order), size))


def take(columns: Mapping[str, np.ndarray], rows: np.ndarray) -> dict:
    return {name: column.take(rows, 0) for name, column in columns.items()}


def numpy_loop(columns: Mapping[str, np.ndarray], size: int = 256) -> Iterator[dict]:
    count = len(next(iter(columns.values())))
    return map(partial(take, columns), shuffled(count, size))


def first_epoch(*arguments, **options) -> Callable[[], Iterator]:
    """A side that makes its loader anew for each loop."""

    def loop() -> Iterator:
        with load(*arguments, **options) as loader:
            yield from loader

    return loop


def empty_folder(name: str) -> Path:
    folder = scratch() / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder
