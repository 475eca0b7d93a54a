"""What a stage costs, and a parallel map over large arrays against torchdata's."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from shardloader import pipes

ITEMS = 200_000
REPEATS = 5
WORKERS = 2
IMAGE = (3, 512, 512)  # float32: 3 MiB
WARM_UP, IMAGES = 100, 300

STAGES: dict[str, Callable[[Any], Any]] = {
    "map": lambda pipe: pipe.map(lambda x: x),
    "filter": lambda pipe: pipe.filter(lambda x: True),
    "take": lambda pipe: pipe.take(ITEMS),
    "batch": lambda pipe: pipe.batch(32, list),
    "shuffle": lambda pipe: pipe.shuffle(1000),
}


def measure(work: Path) -> list[tuple[str, str]]:
    return _stage_costs() + _parallel_map()


def _medians(cases: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: case() for name, case in cases.items()} for _ in range(REPEATS)]
    return {name: median(timings[name] for timings in rounds) for name in cases}


def _seconds(items: Iterable[Any]) -> float:
    began = perf_counter()
    deque(items, maxlen=0)
    return perf_counter() - began


def _stage_costs() -> list[tuple[str, str]]:
    """What each stage adds to the bare source, with the call of its function."""
    source = pipes.iterable(range(ITEMS))
    chains = {"source": source} | {name: stage(source) for name, stage in STAGES.items()}
    seconds = _medians({name: functools.partial(_seconds, pipe) for name, pipe in chains.items()})
    return [
        (f"`{name}`, an item", f"{(seconds[name] - seconds['source']) / ITEMS * 1e6:.2f} µs")
        for name in STAGES
    ]


def _parallel_map() -> list[tuple[str, str]]:
    from torchdata.nodes import IterableWrapper, ParallelMapper

    make_image = functools.partial(np.full, IMAGE, dtype=np.float32)
    # The stream goes on past the timed part, so that neither side starts or winds down in it.
    numbers = range(2 * (WARM_UP + IMAGES))

    def ours() -> float:
        with iter(pipes.iterable(numbers).map(make_image, workers=WORKERS)) as cursor:
            return _steady_seconds(cursor)

    def theirs() -> float:
        node = ParallelMapper(IterableWrapper(numbers), make_image, WORKERS, method="process")
        node.reset()
        return _steady_seconds(node)

    seconds = _medians({"ours": ours, "theirs": theirs})
    label = f"3 MiB arrays from {WORKERS} processes"
    return [
        (f"{label}: `map`", f"{IMAGES / seconds['ours']:,.0f} arrays/s"),
        (f"{label}: torchdata's `ParallelMapper`", f"{IMAGES / seconds['theirs']:,.0f} arrays/s"),
        (f"{label}: ratio", f"{seconds['theirs'] / seconds['ours']:.1f}x"),
    ]


def _steady_seconds(images: Any) -> float:
    _seconds(itertools.islice(images, WARM_UP))
    began = perf_counter()
    for number, image in zip(range(WARM_UP, WARM_UP + IMAGES), images, strict=False):
        assert image[-1, -1, -1] == number
    return perf_counter() - began
