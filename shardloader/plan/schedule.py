"""Schedules: from a position to the batches that a rank has still to deliver.

A schedule is a pure value. What it needs to know of the data, it asks of `Windows`.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import CheckpointError, ConfigError
from shardloader.plan.position import Fingerprint, Position, restore, save
from shardloader.plan.ranks import Interval, RankInfo, Split
from shardloader.plan.recipes.base import Sizes


class Counts(NamedTuple):
    batches: Ints  # of each window
    dropped_rows: int
    #: The skipped rows that no window's plan tells of.
    problems: tuple[Any, ...] = ()


class Windows(ABC):
    """The windows of each epoch."""

    def ready(self, epoch: int) -> bool:
        """Whether the other questions can be asked of this epoch yet."""
        return True

    @abstractmethod
    def number(self, epoch: int) -> int: ...

    @abstractmethod
    def counts(self, epoch: int) -> Counts: ...

    @abstractmethod
    def request(self, epoch: int, window: int) -> Any:
        """What to give the reader to open one. Its method `divided` adds boundaries."""

    @abstractmethod
    def sizes(self, epoch: int, window: int) -> Sizes: ...


class Ending(NamedTuple):
    """The end of an epoch. It is `empty` if no rank had a batch, and `shortage` says why only this
    one had none."""

    dropped_rows: int = 0
    dropped_batches: int = 0
    empty: bool = False
    shortage: str | None = None


class Slice(NamedTuple):
    """A range of the batches of one window of an epoch, which has `batches` in all. `last` and
    `batches` are None if they have not been counted. `repeat` is the rank, if it takes them only
    to fill up its steps. They are numbered after `boundaries` have divided some."""

    epoch: int
    window: int
    first: int = 0
    last: int | None = None
    batches: int | None = None
    repeat: int | None = None
    boundaries: tuple[int, ...] = ()


def split_slices(slices: Sequence[Slice], count: int, multiple: int) -> list[list[Slice]]:
    """At most `count` even groups. Windows whose batches are not counted stay whole."""
    if any(part.last is None for part in slices):
        step = -(-len(slices) // count)
        return [list(slices[start : start + step]) for start in range(0, len(slices), step)]
    step = -(-batches_in(slices) // (count * multiple)) * multiple
    groups: list[list[Slice]] = []
    room = 0
    for part in slices:
        first, end = part.first, part.last or 0
        while first < end:
            if not room:
                groups.append([])
                room = step
            last = min(first + room, end)
            groups[-1].append(part._replace(first=first, last=last))
            first, room = last, room - (last - first)
    return groups


def batches_in(slices: Sequence[Slice]) -> int:
    return sum((part.last or 0) - part.first for part in slices)


class Assignment(NamedTuple):
    """Batches for this rank to deliver, as in a `Slice`, from the window that `request` opens.
    Assignments that follow each other share a window if they have the very same request. One
    without a request only ends an epoch."""

    request: Any = None
    first: int = 0
    last: int | None = 0
    batches: int | None = None
    repeat: int | None = None
    #: The window's number, if the position has to name it because nothing has been counted.
    anchor: int | None = None
    dropped_rows: int = 0
    ending: Ending | None = None


class Schedule(ABC):
    #: Whether its stream has the workers to itself, and so may keep threads that read ahead.
    reads_ahead = True

    @abstractmethod
    def assignments(
        self, position: Position, rank: RankInfo, windows: Any
    ) -> Iterator[Assignment | None]:
        """All from `position` on, epoch after epoch. It gives None while an epoch is not ready."""

    def is_over(self, position: Position) -> bool:
        """Whether the stream has an end, and this is it."""
        return False


class LoaderSchedule(Schedule):
    """The schedule of a whole loader, whose positions can be saved."""

    @abstractmethod
    def length(self, position: Position, rank: RankInfo, windows: Any) -> int:
        """This rank's batches in the epoch, those before the position included."""

    @abstractmethod
    def check(self, position: Position, rank: RankInfo) -> None:
        """Refuse a restored position that this rank cannot go on from."""

    @abstractmethod
    def save(self, position: Position, fingerprint: Fingerprint) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: Any, fingerprint: Fingerprint, allow_changes: bool) -> Position: ...


@dataclass(frozen=True)
class EpochSchedule(LoaderSchedule):
    """Each rank takes a contiguous part of each epoch's batches."""

    #: Whether counting a window's batches means opening it, which a lone rank can do without.
    counts_by_opening: bool = False
    #: Whether only running the user's functions can tell how many batches a window has.
    opaque: bool = False

    def assignments(
        self, position: Position, rank: RankInfo, windows: Windows
    ) -> Iterator[Assignment | None]:
        later = map(Position, itertools.count(position.epoch + 1))
        for start in itertools.chain([position], later):
            while not windows.ready(start.epoch):
                yield None
            slices, ending = self.rest(start, rank, windows)
            for number, assignment in enumerate(_assigned(slices, windows), 1):
                yield assignment._replace(ending=ending if number == len(slices) else None)
            if not slices:
                yield Assignment(ending=ending)

    def rest(
        self, position: Position, rank: RankInfo, windows: Windows
    ) -> tuple[list[Slice], Ending]:
        """What is left of the epoch for this rank."""
        epoch = position.epoch
        if self._uncounted(position, rank):
            start, first = position.window or (0, 0)
            numbers = range(start, windows.number(epoch))
            return [Slice(epoch, n, first if n == start else 0) for n in numbers], Ending()
        split, batches, boundaries = self._split(position, rank, windows)
        if split.missing and rank.tail == "split" and not rank.may_repeat:
            subject = "1 batch does" if split.total == 1 else f"{split.total:,} batches do"
            raise ConfigError(
                f"{subject} not divide evenly among {rank.world_size} ranks, and "
                'tail="split" cannot make enough of them, as when each has one row; pass '
                'ranks=sl.Ranks(tail="repeat") to repeat some. A new run may also take tail="drop" '
                'to leave some out, or tail="uneven" to let the ranks differ by a step'
            )
        shortage = None if position.splits else _shortage(split, rank)
        starts, done = offsets_of(batches), position.under(rank.world_size)[1]
        slices = list(_slices(epoch, starts, split.own(rank.rank, done), None))
        if (again := split.repeat(rank.rank)) is not None and done < split.steps(rank.rank):
            slices += _slices(epoch, starts, [(again, again + 1)], rank.rank)
        slices = [part._replace(boundaries=boundaries.get(part.window, ())) for part in slices]
        dropped = windows.counts(epoch).dropped_rows
        return slices, Ending(dropped, split.dropped, not batches.any(), shortage)

    def repeats(self, position: Position, rank: RankInfo, windows: Windows) -> bool:
        """Whether any rank has to repeat a batch in this epoch."""
        return rank.world_size > 1 and self._split(position, rank, windows)[0].missing > 0

    def length(self, position: Position, rank: RankInfo, windows: Windows) -> int:
        if self.opaque and self._uncounted(position, rank):
            raise TypeError(
                "this loader has no len(): only running dataset_fn and batch_sampler_fn tells "
                "how many batches there are"
            )
        split = self._split(position, rank, windows, divided=False)[0]
        earlier = sum(steps for _, steps in position.under(rank.world_size)[0])
        return earlier + split.steps(rank.rank)

    def check(self, position: Position, rank: RankInfo) -> None:
        if rank.tail == "uneven" and (history := position.under(rank.world_size)[0]):
            raise CheckpointError(
                f"the checkpoint is from a world size of {history[-1][0]}, not {rank.world_size}, "
                'and with tail="uneven" its ranks need not have been at the same step'
            )

    def save(self, position: Position, fingerprint: Fingerprint) -> dict[str, Any]:
        return save(position, fingerprint)

    def restore(self, state: Any, fingerprint: Fingerprint, allow_changes: bool) -> Position:
        return restore(state, fingerprint, allow_changes)

    def _uncounted(self, position: Position, rank: RankInfo) -> bool:
        anchored = not position.splits or position.window is not None
        return self.counts_by_opening and rank.world_size == 1 and anchored

    def _split(
        self, position: Position, rank: RankInfo, windows: Windows, divided: bool = True
    ) -> tuple[Split, Ints, dict[int, tuple[int, ...]]]:
        """How the ranks share the batches that were left when this world size took over, each
        window's number of batches, and the boundaries that `tail="split"` adds. A rank's steps are
        the same whether or not the batches are `divided` for it."""
        self.check(position, rank)
        batches, history = (
            windows.counts(position.epoch).batches,
            position.under(rank.world_size)[0],
        )
        total = int(batches.sum())
        if rank.tail != "split" or (rank.world_size == 1 and not history):
            return Split.after(total, history, rank), batches, {}
        from shardloader.plan.division import Division

        division = Division(batches, partial(windows.sizes, position.epoch))
        split = Split.after(total, history, rank, division.divide)
        return division.divide(split) if divided else split, division.batches, division.boundaries


@dataclass(frozen=True)
class SliceSchedule(Schedule):
    """Some slices of one epoch, for a split of a pipe or a worker of the data service. Its
    positions count from their start."""

    slices: Sequence[Slice]

    reads_ahead = False

    def assignments(
        self, position: Position, rank: RankInfo, windows: Windows
    ) -> Iterator[Assignment]:
        return _assigned(self.rest(position), windows)

    def is_over(self, position: Position) -> bool:
        return not self.rest(position)

    def rest(self, position: Position) -> list[Slice]:
        if position.window is not None:
            window, first = position.window
            left = (part for part in self.slices if part.window >= window)
            return [part._replace(first=first) if part.window == window else part for part in left]
        done, rest = sum(steps for _, steps in position.splits), []
        for part in self.slices:
            if part.last is None or part.first + done < part.last:
                rest.append(part._replace(first=part.first + done))
            done = max(part.first + done - (part.last or part.first), 0)
        return rest


def _assigned(slices: Iterable[Slice], windows: Windows) -> Iterator[Assignment]:
    groups = itertools.groupby(slices, lambda part: (part.epoch, part.window, part.boundaries))
    for (epoch, window, boundaries), group in groups:
        request = windows.request(epoch, window)
        request = request.divided(boundaries) if boundaries else request
        for _, _, first, last, batches, repeat, _ in group:
            yield Assignment(
                request, first, last, batches, repeat, window if last is None else None
            )


def _slices(
    epoch: int, starts: Ints, intervals: list[Interval], repeat: int | None
) -> Iterator[Slice]:
    for start, stop in intervals:
        while start < stop:
            window = int(np.searchsorted(starts, start, "right")) - 1
            before, after = starts[window : window + 2].tolist()
            last = min(stop, after) - before
            yield Slice(epoch, window, start - before, last, after - before, repeat)
            start = after


def _shortage(split: Split, rank: RankInfo) -> str | None:
    if split.steps(rank.rank):
        return None
    cause = f"an epoch has {split.total} batches for {rank.world_size} ranks"
    if split.total and rank.tail == "drop":
        raise ConfigError(
            f'{cause}, so tail="drop" leaves none; use smaller batches or tail="repeat"'
        )
    return f"{cause}, so rank {rank.rank} has none" if split.total else None


def near(known: dict[int, Any], epoch: int, value: Any, reach: int) -> dict[int, Any]:
    """What is known of an epoch, with what was known of those within `reach` of it."""
    return {other: own for other, own in known.items() if abs(other - epoch) < reach} | {
        epoch: value
    }
