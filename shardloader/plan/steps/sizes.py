"""The number of batches in each step of a run."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from shardloader.errors import ConfigError


class StepSizes(NamedTuple):
    """(from step, batches) pairs, by rising step from 0. Batches are counted over all ranks."""

    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, pairs: Iterable[tuple[int, int]]) -> "StepSizes":
        """Without the pairs that only repeat a size."""
        return cls(tuple(next(same) for _, same in groupby(pairs, lambda pair: pair[1])))

    def at(self, step: int) -> int:
        return next(size for start, size in reversed(self.pairs) if start <= step)

    def between(self, first: int, stop: int | None) -> list[int]:
        """The size of step `first`, and each new one before step `stop`."""
        later = (size for start, size in self.pairs if first < start < (stop or math.inf))
        return [self.at(first), *later]

    def stretches(self, step: int) -> tuple[tuple[int, int], ...]:
        """The steps before this one, as (size, number of steps) pairs."""
        begun = [pair for pair in self.pairs if pair[0] < step]
        stops = [*(start for start, _ in begun[1:]), step]
        return tuple(
            (size, stop - start) for (start, size), stop in zip(begun, stops, strict=False)
        )

    def before(self, step: int) -> int:
        """The batches of all steps before this one."""
        return sum(size * count for size, count in self.stretches(step))

    def locate(self, batch: int) -> tuple[int, int]:
        """The step that has the run's batch of this number, and its place in that step."""
        start, size = self.pairs[0]
        for following, other in self.pairs[1:]:
            if batch < (following - start) * size:
                break
            batch, start, size = batch - (following - start) * size, following, other
        return start + batch // size, batch % size


def slots_of(batches: int, rank: int, world_size: int) -> range:
    """The places of this rank's batches in a step of this size."""
    count = share_of(batches, world_size, "world size")
    return range(rank * count, (rank + 1) * count)


def share_of(batches: int, parts: int, what: str) -> int:
    if batches % parts == 0:
        return batches // parts
    small = [n for n in range(1, math.isqrt(batches) + 1) if batches % n == 0]
    divisors = sorted({*small, *(batches // n for n in small)})
    near = [n for n in divisors if n < parts][-1:] + [n for n in divisors if n > parts][:1]
    below = batches // parts * parts
    multiples = [n for n in (below, below + parts) if n]
    raise ConfigError(
        f"a {what} of {parts} does not divide batches_per_step={batches}; the nearest that "
        f"would: a {what} of {' or '.join(map(str, near))}, or batches_per_step="
        f"{' or '.join(map(str, multiples))}"
    )
