"""The schedule: from a position to the portions of windows that this rank has still to deliver."""

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardloader.columns import Ints, offsets_of
from shardloader.errors import CheckpointError, ConfigError
from shardloader.execution import Future
from shardloader.loader.engine.job import Counts, Job, Opened, Planner
from shardloader.loader.engine.workers import Workers
from shardloader.plan.position import Position
from shardloader.plan.ranks import Interval, Split, find_place


class Ending(NamedTuple):
    """The end of an epoch. `shortage` is what to warn of, if this rank had no batch in it."""

    dropped_rows: int = 0
    dropped_batches: int = 0
    shortage: str | None = None


class Portion(NamedTuple):
    """Batches `first` to `last` of a window with `batches`; uncounted, it has neither."""

    epoch: int
    window: int | None
    first: int = 0
    last: int | None = None
    batches: int | None = None
    repeat: int | None = None
    ending: Ending | None = None


#: Starts to open the window of a portion, given its epoch and number.
Opener = Callable[[int, int], Future[Opened]]


class Schedule:
    def __init__(self, job: Job, planner: Planner, workers: Workers) -> None:
        self._job, self._planner, self._workers = job, planner, workers
        self._counts: dict[int, Counts] = {}
        self._counting = threading.RLock()  # len() and the dispatcher may ask at once

    def check(self, position: Position) -> None:
        """Refuse a restored position that this rank cannot go on from."""
        _, world_size, tail = self._workers.place
        if tail == "uneven" and (history := position.under(world_size)[0]):
            raise CheckpointError(
                f"the checkpoint is from a world size of {history[-1][0]}, not {world_size}, and "
                'with tail="uneven" its ranks need not have been at the same step'
            )

    def length(self, position: Position) -> int:
        """This rank's steps in the epoch, those before the position included."""
        if self._job.opaque and self._uncounted(position):
            raise TypeError(
                "this loader has no len(): only running dataset_fn and batch_sampler_fn tells "
                "how many batches there are"
            )
        self._planner.prepare(position.epoch)
        rank, world_size, _ = self._workers.place
        earlier = sum(steps for _, steps in position.under(world_size)[0])
        return earlier + self._split(position)[0].steps(rank)

    def total(self, epoch: int) -> int:
        """The epoch's batches over all ranks."""
        self._planner.prepare(epoch)
        return self._split(Position(epoch))[0].total

    def stream(self, position: Position) -> tuple[Iterator[Portion | None], Opener]:
        """Every portion from `position` on, epoch after epoch, with None while an epoch is not
        prepared; and what opens their windows."""
        return self._endless(position), self._planner.open

    def _endless(self, position: Position) -> Iterator[Portion | None]:
        later = map(Position, itertools.count(position.epoch + 1))
        for start in itertools.chain([position], later):
            while not self._planner.prepared(start.epoch):
                yield None
            yield from self.portions(start)

    def portions(self, position: Position) -> list[Portion]:
        """What is left of the epoch for this rank. The last portion has its ending."""
        find_place(self._job.options.ranks)  # refuses a rank that was only guessed, for len()
        epoch, place = position.epoch, self._workers.place
        if self._uncounted(position):
            start, first = position.window or (0, 0)
            windows = range(start, self._planner.windows(epoch))
            portions = [Portion(epoch, w, first if w == start else 0) for w in windows]
            return _ended(portions, epoch, Ending())
        split, counts = self._split(position)
        done = position.under(place.world_size)[1]
        shortage = None if position.splits else self._shortage(split)
        starts = offsets_of(counts.batches)
        portions = list(_portions(epoch, starts, split.own(place.rank, done), None))
        if (again := split.repeat(place.rank)) is not None and done < split.steps(place.rank):
            portions += _portions(epoch, starts, [(again, again + 1)], place.rank)
        return _ended(portions, epoch, Ending(counts.dropped_rows, split.dropped, shortage))

    def _uncounted(self, position: Position) -> bool:
        alone = self._workers.place.world_size == 1
        anchored = not position.splits or position.window is not None
        return self._job.counts_by_opening and alone and anchored

    def _split(self, position: Position) -> tuple[Split, Counts]:
        self.check(position)
        counts, place = self._counted(position.epoch), self._workers.place
        history = position.under(place.world_size)[0]
        return Split.after(int(counts.batches.sum()), history, place), counts

    def _counted(self, epoch: int) -> Counts:
        if (counts := self._counts.get(epoch)) is None:
            with self._counting:
                counts = self._counts.get(epoch) or self._planner.count(epoch)
                near = {e: known for e, known in self._counts.items() if abs(e - epoch) < 8}
                self._counts = near | {epoch: counts}
        return counts

    def _shortage(self, split: Split) -> str | None:
        rank, world_size, tail = self._workers.place
        if split.steps(rank):
            return None
        cause = f"an epoch has {split.total} batches for {world_size} ranks"
        if split.total and tail == "drop":
            raise ConfigError(
                f'{cause}, so tail="drop" leaves none; use smaller batches or tail="repeat"'
            )
        return f"{cause}, so rank {rank} has none" if split.total else NO_BATCHES


NO_BATCHES = "an epoch has no batches: the recipe drops every row"


def _portions(
    epoch: int, starts: Ints, intervals: list[Interval], repeat: int | None
) -> Iterator[Portion]:
    for start, stop in intervals:
        while start < stop:
            window = int(np.searchsorted(starts, start, "right")) - 1
            before, after = starts[window : window + 2].tolist()
            last = min(stop, after) - before
            yield Portion(epoch, window, start - before, last, after - before, repeat)
            start = after


def _ended(portions: list[Portion], epoch: int, ending: Ending) -> list[Portion]:
    *others, last = portions or [Portion(epoch, None)]
    return [*others, last._replace(ending=ending)]
