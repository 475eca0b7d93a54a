"""`Steps`: how many batches make a step, and how many steps a run."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import groupby
from typing import NamedTuple

from shardloader.arguments import LARGEST, MOST_PARTS, whole_number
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


@dataclass(frozen=True)
class Steps:
    """Groups batches into optimizer steps that are the same on every world size.

    Rank r gets the r-th equal part of each step, one batch after another.

    Args:
        batches_per_step: The batches of one step, over all ranks. The world size must divide it.
            With `total` it may be a schedule `{from_step: batches}` that begins at step 0.
        total: Makes the loader one stream of this many steps, in which passes over the data
            follow each other. Without it a loop is an epoch. `seek`, `trace`, schedules
            and changes at a resume need it.
        lanes: Cuts the data into this many parts, each of which fills an equal part of every
            step. A rank opens only the lanes of its own batches.
        balance: Whether a shuffled step has batches of like padded size, so that no rank waits.

    Raises:
        ConfigError: A number is not whole and positive, `lanes` does not divide
            `batches_per_step`, or a schedule lacks step 0 or a `total`.

    Example:
        >>> steps = sl.Steps(64, total=100_000)
        >>> loader = sl.load("shards", sl.Buckets(32), shuffle=True, steps=steps)
        >>> warm_up = sl.Steps({0: 16, 1000: 64}, total=100_000)
    """

    batches_per_step: int | Mapping[int, int]
    _: KW_ONLY
    total: int | None = None
    lanes: int = 1
    balance: bool = True

    def __post_init__(self) -> None:
        for name in ("lanes", *(["total"] if self.total is not None else [])):
            object.__setattr__(self, name, whole_number(getattr(self, name), name, most=LARGEST))
        pairs = _checked_sizes(self.batches_per_step).pairs
        object.__setattr__(self, "batches_per_step", dict(pairs) if pairs[1:] else pairs[0][1])
        if pairs[1:] and self.total is None:
            raise ConfigError(
                "a schedule of batches_per_step needs one stream of numbered steps; pass total=... "
                "to sl.Steps"
            )
        if self.balance not in (True, False):
            raise ConfigError(f"balance must be True or False, not {self.balance!r}")
        object.__setattr__(self, "balance", bool(self.balance))
        for _, batches in pairs:
            _share(batches, self.lanes, "lane count")

    def __hash__(self) -> int:
        return hash((self._sizes, self.total, self.lanes, self.balance))

    @property
    def _sizes(self) -> StepSizes:
        sizes = self.batches_per_step
        return StepSizes(((0, sizes),) if isinstance(sizes, int) else tuple(sizes.items()))

    @property
    def _last_size(self) -> int:
        return self._sizes.at((self.total or 1) - 1)

    def _slots(self, rank: int, world_size: int) -> range:
        """The places of this rank's batches in the last step. A run that is resumed on this world
        size need not meet the sizes before that."""
        return slots_of(self._last_size, rank, world_size)


def slots_of(batches: int, rank: int, world_size: int) -> range:
    """The places of this rank's batches in a step of this size."""
    count = _share(batches, world_size, "world size")
    return range(rank * count, (rank + 1) * count)


def _share(batches: int, parts: int, what: str) -> int:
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


def _checked_sizes(given: int | Mapping[int, int]) -> StepSizes:
    pairs = sorted(
        (
            whole_number(step, "a step in the schedule of batches_per_step", 0),
            whole_number(batches, "batches_per_step", most=MOST_PARTS),
        )
        for step, batches in (given if isinstance(given, Mapping) else {0: given}).items()
    )
    if not pairs or pairs[0][0]:
        raise ConfigError(
            f"a schedule of batches_per_step must begin at step 0, as in {{0: 16, 1000: 64}}, not "
            f"{given!r:.80}"
        )
    return StepSizes.of(pairs)
