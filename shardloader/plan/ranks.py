"""Which rank this is, and which batches of an epoch are its own."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

from shardloader.arguments import copy_with, place_among
from shardloader.errors import ConfigError
from shardloader.memory import host
from shardloader.plan.recipes.base import one_of

Tail = Literal["split", "repeat", "drop", "uneven"]
Interval = tuple[int, int]


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    tail: Tail
    #: With "split", whether to repeat batches where none can be divided, instead of refusing.
    may_repeat: bool = False


@dataclass(frozen=True)
class Ranks:
    """This process's place in distributed training, for the `ranks` of a loader.

    What is left out is found from `torch.distributed` or `jax.distributed`, or else from the
    variables `RANK` and `WORLD_SIZE`, or from Lightning's launch.

    Args:
        rank: This process's number, from 0.
        world_size: The number of processes.
        tail: What happens when the batches do not divide evenly. `"split"` divides the last ones,
            so that no row is repeated; with `"repeat"`, a rank with too few repeats one; `"drop"`
            leaves out the surplus; and with `"uneven"`, some ranks take one step fewer. The
            default is `"repeat"` for a loader with `shuffle` or `steps`, and else `"split"`.

    Raises:
        ConfigError: `rank` is not below `world_size`, or `tail` is unknown.

    Example:
        >>> for rank in range(2):
        ...     loader = sl.load({"x": np.arange(6)}, 2, ranks=sl.Ranks(rank, 2))
        ...     print([batch["x"].tolist() for batch in loader])
        [[0, 1], [2, 3]]
        [[4], [5]]
    """

    rank: int | None = None
    world_size: int | None = None
    tail: Tail | None = None
    #: Whether it is a lone rank only because the user has left `ranks` out.
    _assumed: bool = field(default=False, init=False, repr=False, compare=False)
    _tail_left_out: bool = field(default=False, init=False, repr=False, compare=False)
    _may_repeat: bool = field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.tail is not None:
            one_of(self.tail, "tail", get_args(Tail))
        if self.rank is not None and self.world_size is not None:
            place_among(self.rank, self.world_size, "rank", "world_size")

    @property
    def _automatic(self) -> bool:
        return self.rank is None or self.world_size is None

    _with = copy_with

    def _by_default(self, tail: Tail) -> "Ranks":
        return self if self.tail else self._with(tail=tail, _tail_left_out=True)

    def _resumed(self, saved: object) -> "Ranks":
        """The ranks that go on from a state with the tail `saved`. Up to release 0.2.0 the default
        was "repeat". And whoever finds on a new world size that nothing can be divided may ask for
        "repeat", though earlier steps of the epoch had divided batches."""
        if saved == "repeat" != self.tail and self._tail_left_out:
            return self._with(tail="repeat")
        if (saved, self.tail) == ("split", "repeat"):
            return self._with(tail="split", _may_repeat=True)
        return self


def checked_ranks(ranks: object) -> Ranks:
    if ranks is None or ranks is ...:
        return Ranks(0, 1)._with(_assumed=ranks is ...)
    if isinstance(ranks, Ranks):
        return ranks
    if ranks != "auto":
        raise ConfigError(f'ranks must be None, "auto" or sl.Ranks(...), not {ranks!r}')
    return Ranks()


def find_rank(ranks: Ranks, counting: bool = False) -> RankInfo:
    """For `counting` steps, a guess will do for a rank that the launcher leaves open."""
    rank, world_size = ranks.rank, ranks.world_size
    if ranks._automatic:
        found_rank, found_size = host.process_group() or _from_launcher(counting)
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    if rank is None and (world_size or 1) > 1:
        raise ConfigError(
            f"the world size is {world_size}, but this process has no rank; make the process "
            "group first, set RANK, or pass ranks=sl.Ranks(rank, world_size)"
        )
    if world_size is None and not counting:
        _refuse_whole_tasks()
    world_size = 1 if world_size is None else world_size
    place = place_among(rank or 0, world_size, "rank", "world_size")
    return RankInfo(*place, ranks.tail or "repeat", ranks._may_repeat)


def _refuse_whole_tasks() -> None:
    """The tasks of `srun` or `mpirun` may be ranks, or the separate runs of a sweep."""
    if names := host.task_variables():
        rank, size = (f'int(os.environ["{name}"])' for name in names)
        host.refuse_copies(
            "the loader",
            "to divide it, make the process group before the first batch, or pass "
            f"ranks=sl.Ranks({rank}, {size}); if they are separate runs, pass ranks=None",
        )


def _from_launcher(counting: bool) -> tuple[int | None, int | None]:
    rank, node = _from_environment("RANK"), host.count("NODE_RANK")
    possible = {node * size + host.count("LOCAL_RANK") for size in host.lightning_host_sizes()}
    if len(possible) == 1 or (possible and counting):
        rank = min(possible)
    return rank, _from_environment("WORLD_SIZE")


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"the environment variable {name} must be an integer: {text!r}") from None


@dataclass(frozen=True)
class Split:
    """Intervals of an epoch's batches, shared out in contiguous parts."""

    intervals: Sequence[Interval]
    world_size: int
    tail: Tail

    @classmethod
    def after(
        cls,
        total: int,
        history: Sequence[tuple[int, int]],
        place: RankInfo,
        divide: Callable[["Split"], "Split"] = lambda split: split,
    ) -> "Split":
        """What is left of `total` batches once each (world size, steps) of `history` has run.
        `divide` is applied to what each of those began with."""
        split = cls([(0, total)], place.world_size, place.tail)
        for world_size, steps in history:
            split = replace(
                split, intervals=divide(replace(split, world_size=world_size))._left(steps)
            )
        return split

    @property
    def total(self) -> int:
        return sum(stop - start for start, stop in self.intervals)

    @property
    def dropped(self) -> int:
        return self.total % self.world_size if self.tail == "drop" else 0

    @property
    def missing(self) -> int:
        """How many more batches the ranks need, to take equal steps."""
        return -self.total % self.world_size if self.tail in ("split", "repeat") else 0

    def steps(self, rank: int) -> int:
        if self.missing:
            return -(-self.total // self.world_size)
        start, stop = self._part(rank, self.total)
        return stop - start

    def own(self, rank: int, done: int = 0) -> list[Interval]:
        """The rank's batches after its first `done`."""
        start, stop = self._part(rank, self.total)
        return self._between([(min(start + done, stop), stop)])

    def repeat(self, rank: int) -> int | None:
        """The batch that a short rank takes again as its last step: one whose window is open."""
        start, stop = self._part(rank, self.total)
        if stop - start == self.steps(rank):
            return None
        place = stop - 1 if stop > start else rank % self.total
        return self._between([(place, place + 1)])[0][0]

    def _part(self, rank: int, total: int) -> Interval:
        shortest, longer = divmod(total, self.world_size)
        longer = 0 if self.tail == "drop" else longer
        start = rank * shortest + min(rank, longer)
        return start, start + shortest + (rank < longer)

    def _left(self, steps: int) -> list[Interval]:
        total = self.total
        parts = (self._part(rank, total) for rank in range(self.world_size))
        left = [(min(start + steps, stop), stop) for start, stop in parts]
        return self._between([*left, (total - self.dropped, total)])

    def _between(self, places: list[Interval]) -> list[Interval]:
        """The batches at these rising places, counting along the intervals."""
        found, before, intervals = [], 0, iter(self.intervals)
        first = last = 0
        for start, stop in places:
            while start < stop:
                while start >= before + last - first:
                    before += last - first
                    first, last = next(intervals)
                end = min(stop, before + last - first)
                found.append((first + start - before, first + end - before))
                start = end
        return found
