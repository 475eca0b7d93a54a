"""Timing in turns."""

from collections.abc import Callable, Mapping

from benchmarks.settings import rounds


def interleaved(trials: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Each trial's samples, taken in turn, so that a slow minute is slow for all."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds()):
        for name, trial in trials.items():
            samples[name].append(trial())
    return samples
