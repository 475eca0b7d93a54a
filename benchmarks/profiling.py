"""What a profile costs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import quantiles
from time import perf_counter
from typing import Any

import shardloader as sl
from benchmarks.settings import scaled
from benchmarks.workloads import sentences
from shardloader import debug

PAIRS = scaled(21, 3)
# Workers run most of an epoch ahead, so one epoch alone says little.
EPOCHS = scaled(6, 1)


def measure(work: Path) -> list[tuple[str, str]]:
    source = sentences(work)
    return [*_costs(source, "auto"), *_costs(source, 0)]


def _costs(source: Path, workers: Any) -> Iterator[tuple[str, str]]:
    """The loop does nothing with its batches, which makes any cost look its largest."""
    with sl.load(source, sl.Buckets(64), shuffle=True, workers=workers) as loader:
        plain = partial(_epochs, lambda: loader)
        profiled = partial(_epochs, partial(debug.profile, loader, live=True))
        plain()
        name = f"sentences, `workers={workers!r}`"
        yield f"{name}: extra time under a live profile", _extra(profiled, plain)
        yield f"{name}: noise, between two runs without one", _extra(plain, plain)


def _epochs(batches: Callable[[], Iterable[Any]]) -> float:
    began = perf_counter()
    for _ in range(EPOCHS):
        deque(batches(), maxlen=0)
    return perf_counter() - began


def _extra(case: Callable[[], float], base: Callable[[], float]) -> str:
    """How much longer `case` takes. The two go first in turn."""
    extras = []
    for pair in range(PAIRS):
        if pair % 2:
            seconds, base_seconds = case(), base()
        else:
            base_seconds, seconds = base(), case()
        extras.append(seconds / base_seconds - 1)
    low, middle, high = quantiles(extras)
    return f"{middle:+.1%} (quartiles {low:+.1%} to {high:+.1%})"
