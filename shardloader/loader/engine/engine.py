"""The engine: a job with its workers, and the route of this rank through each epoch."""

import itertools
import logging
import warnings
from collections.abc import Iterator

import numpy as np

from shardloader.columns import Ints, offsets_of
from shardloader.errors import CheckpointError, ConfigError
from shardloader.loader.engine.errands import Errand, Steps
from shardloader.loader.engine.feed import Ending, Feed, Portion
from shardloader.loader.engine.job import Counts, Job
from shardloader.loader.engine.staff import Staff
from shardloader.loader.engine.stats import Ledger
from shardloader.plan.position import Fingerprint, Position
from shardloader.plan.ranks import Interval, Split

_log = logging.getLogger("shardloader")


class Engine:
    def __init__(self, job: Job, ledger: Ledger) -> None:
        self.job = job
        self.staff = Staff(job, ledger)
        self.planner = job.planner(self.staff)
        self._counts: dict[int, Errand[Counts]] = {}

    def fingerprint(self) -> Fingerprint:
        return Errand(self.planner.fingerprint()).result()

    def check(self, position: Position) -> None:
        """Refuse a restored position that this rank cannot go on from."""
        _, world_size, tail = self.staff.place
        if tail == "uneven" and (history := position.under(world_size)[0]):
            raise CheckpointError(
                f"the checkpoint is from a world size of {history[-1][0]}, not {world_size}, and "
                'with tail="uneven" its ranks need not have been at the same step'
            )

    def length(self, position: Position) -> int:
        """This rank's steps in the epoch, those before the position included."""
        if self.job.opaque and self._uncounted(position):
            raise TypeError(
                "this loader has no len(): only running dataset_fn and batch_sampler_fn tells "
                "how many batches there are"
            )
        split = Errand(self._split(position)).result()[0]
        history = position.under(self.staff.place.world_size)[0]
        return sum(steps for _, steps in history) + split.steps(self.staff.place.rank)

    def feed(self, position: Position) -> Feed:
        """The endless stream from `position`."""
        later = map(Position, itertools.count(position.epoch + 1))
        routes = map(self.route, itertools.chain([position], later))
        return Feed(self.planner, self.staff, routes, self.job.calls_user)

    def route(self, position: Position) -> Steps[list[Portion]]:
        """What is left of the epoch for this rank. The last portion has its ending."""
        epoch, place = position.epoch, self.staff.place
        if self._uncounted(position):
            start, first = position.window or (0, 0)
            windows = range(start, (yield from self.planner.windows(epoch)))
            portions = [Portion(epoch, w, first if w == start else 0) for w in windows]
            return _ended(portions, epoch, Ending(0, 0))
        split, counts = yield from self._split(position)
        done = position.under(place.world_size)[1]
        if not position.splits:
            self._check_not_empty(split)
        starts = offsets_of(counts.batches)
        portions = list(_portions(epoch, starts, split.own(place.rank, done), None))
        if (again := split.repeat(place.rank)) is not None and done < split.steps(place.rank):
            portions += _portions(epoch, starts, [(again, again + 1)], place.rank)
        return _ended(portions, epoch, Ending(counts.dropped_rows, split.dropped))

    def counts(self, epoch: int) -> Steps[Counts]:
        known = self._counts.get(epoch)
        if known is None or known.error:
            self._counts = {e: errand for e, errand in self._counts.items() if abs(e - epoch) < 2}
            known = self._counts[epoch] = Errand(self.planner.count(epoch))
        return known.follow()

    def _uncounted(self, position: Position) -> bool:
        alone = self.staff.place.world_size == 1
        anchored = not position.splits or position.window is not None
        return self.job.counts_by_opening and alone and anchored

    def _split(self, position: Position) -> Steps[tuple[Split, Counts]]:
        self.check(position)
        counts = yield from self.counts(position.epoch)
        history = position.under(self.staff.place.world_size)[0]
        return Split.after(int(counts.batches.sum()), history, self.staff.place), counts

    def _check_not_empty(self, split: Split) -> None:
        rank, world_size, tail = self.staff.place
        if split.steps(rank):
            return
        cause = f"an epoch has {split.total} batches for {world_size} ranks"
        if split.total == 0:
            _log.warning("an epoch has no batches: the recipe drops every row")
        elif tail == "drop":
            raise ConfigError(
                f'{cause}, so tail="drop" leaves none; use smaller batches or tail="repeat"'
            )
        else:
            warnings.warn(f"{cause}, so rank {rank} has none", RuntimeWarning, stacklevel=2)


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
