"""Pipes."""

import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context

import numpy as np

from benchmarks.cases.case import Case
from benchmarks.cases.data import FEW_ROWS, ROWS, dense, load, numpy_loop
from shardloader import RandomSampler, pipes

NUMBERS = range(ROWS // 2)


def as_batch(elements: Iterable) -> list[np.ndarray]:
    return [np.array(list(elements))]


def double(number: int) -> int:
    return 2 * number


def slow(number: int) -> int:
    return sum(range(number, number + 10_000))


@Case("`loader.pipe.prefetch()`", "a plain loader")
def prefetch():
    return load(dense(), 256).pipe.prefetch(), load(dense(), 256)


@Case("`loader.pipe.map`", "a plain loader")
def after_loader():
    return load(dense(), 256).pipe.map(dict), partial(map, dict, load(dense(), 256))


@Case("a pipe's `map` and `filter`", "Python's own", as_batch)
def stages():
    ours = pipes.iterable(NUMBERS).map(double).filter(lambda number: number % 3)
    return ours, lambda: filter(lambda number: number % 3, map(double, NUMBERS))


@Case("a pipe's `shuffle`", "a generator", as_batch)
def shuffle():
    def by_hand() -> Iterator[int]:
        numbers = iter(NUMBERS)
        buffer = list(islice(numbers, 1000))
        for number in numbers:
            place = int(random.random() * 1000)
            yield buffer[place]
            buffer[place] = number
        yield from random.sample(buffer, len(buffer))

    return pipes.iterable(NUMBERS).shuffle(1000), by_hand


@Case("a pipe's `batch` of dicts", "a generator")
def batch():
    rows = [{"x": x, "y": y} for x, y in zip(*dense(4 * FEW_ROWS).values(), strict=True)]
    return pipes.iterable(rows).batch(64), lambda: (
        {name: np.array([row[name] for row in rows[start : start + 64]]) for name in "xy"}
        for start in range(0, len(rows), 64)
    )


@Case("`pipes.chunks`", "NumPy")
def chunks():
    parts = [{name: a[n::8].copy() for name, a in dense().items()} for n in range(8)]

    class Reader:
        def chunk_count(self) -> int:
            return len(parts)

        def read_chunk(self, number: int) -> dict:
            return parts[number]

    ours = pipes.chunks(Reader(), RandomSampler, RandomSampler, 256, batchify_fn=None, preloaders=0)
    return ours, lambda: (batch for part in parts for batch in numpy_loop(part))


def in_pool(function, numbers: range, chunk: int) -> Iterator:
    """Like a pipe's, its workers last for one pass."""
    with get_context("fork").Pool(2) as pool:
        yield from pool.imap(function, numbers, chunk)


@Case("a slow `map` in processes", "`Pool.imap`", as_batch, fresh=True)
def processes():
    numbers = range(FEW_ROWS // 2)
    return pipes.iterable(numbers).map(slow, workers=2), partial(in_pool, slow, numbers, 32)


@Case("large arrays from `map`", "`Pool.imap`", lambda arrays: (a[:1] for a in arrays), fresh=True)
def large_arrays():
    numbers, make = range(FEW_ROWS // 50), partial(np.full, (512, 1024), dtype=np.float32)
    return pipes.iterable(numbers).map(make, workers=2), partial(in_pool, make, numbers, 1)


@Case("`map` on threads", "`Executor.map`", as_batch, fresh=True)
def threads():
    def by_hand() -> Iterator[int]:
        with ThreadPoolExecutor(2) as pool:
            yield from pool.map(double, range(FEW_ROWS))

    return pipes.iterable(range(FEW_ROWS)).map(double, workers=2, threads=True), by_hand
