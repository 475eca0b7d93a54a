"""`Steps`: how many batches make a step, and how many steps a run."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from shardloader.arguments import LARGEST, MOST_PARTS, whole_number
from shardloader.errors import ConfigError
from shardloader.plan.steps.sizes import StepSizes, share_of, slots_of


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
            share_of(batches, self.lanes, "lane count")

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
