"""`Steps`: how many batches make a step, and how many steps a run."""

import math
from dataclasses import KW_ONLY, dataclass

from shardloader.arguments import LARGEST, MOST_PARTS, whole_number
from shardloader.errors import ConfigError


@dataclass(frozen=True)
class Steps:
    """Groups batches into optimizer steps that are the same on every world size.

    Rank r gets the r-th equal part of each step, one batch after another.

    Args:
        batches_per_step: The batches of one step, over all ranks. The world size must divide it.
        total: Makes the loader one stream of this many steps, in which passes over the data
            follow each other. Without it a loop is an epoch. `seek`, `trace`, schedules of
            weights and changes to a mix need it.
        lanes: Cuts the data into this many parts, each of which fills an equal part of every
            step. A rank opens only the lanes of its own batches.
        balance: Whether a shuffled step has batches of like padded size, so that no rank waits.

    Raises:
        ConfigError: A number is not whole and positive, or `lanes` does not divide
            `batches_per_step`.

    Example:
        >>> steps = sl.Steps(64, total=100_000)
        >>> loader = sl.load("shards", sl.Buckets(32), shuffle=True, steps=steps)
    """

    batches_per_step: int
    _: KW_ONLY
    total: int | None = None
    lanes: int = 1
    balance: bool = True

    def __post_init__(self) -> None:
        for name in ("batches_per_step", "lanes", *(["total"] if self.total is not None else [])):
            most = MOST_PARTS if name == "batches_per_step" else LARGEST
            object.__setattr__(self, name, whole_number(getattr(self, name), name, most=most))
        if self.balance not in (True, False):
            raise ConfigError(f"balance must be True or False, not {self.balance!r}")
        object.__setattr__(self, "balance", bool(self.balance))
        self._share(self.lanes, "lane count")

    @property
    def _per_lane(self) -> int:
        return self.batches_per_step // self.lanes

    def _slots(self, rank: int, world_size: int) -> range:
        """The places of this rank's batches in a step."""
        count = self._share(world_size, "world size")
        return range(rank * count, (rank + 1) * count)

    def _share(self, parts: int, what: str) -> int:
        batches = self.batches_per_step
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
