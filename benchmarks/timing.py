"""Timing that the topics about shardloader alone have in common."""

from collections.abc import Callable, Mapping
from time import perf_counter

from benchmarks.contest.consumer import consume
from benchmarks.settings import rounds, scaled


def interleaved(trials: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Each trial's samples, taken in turn, so that a slow minute is slow for all."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds()):
        for name, trial in trials.items():
            samples[name].append(trial())
    return samples


def epochs_a_second(make_loader: Callable, field: str) -> float:
    """Of whole epochs after the first."""
    with make_loader() as loader:
        consume(loader, field)
        start, epochs = perf_counter(), 0
        while perf_counter() - start < scaled(1, 0.02):
            consume(loader, field)
            epochs += 1
        return epochs / (perf_counter() - start)
