"""The schedule of a loader with steps."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import CheckpointError, ConfigError
from shardloader.ordering import derive_seed
from shardloader.plan.position import Fingerprint, Position
from shardloader.plan.ranks import RankInfo
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.recipes.concat import Concat
from shardloader.plan.recipes.lines import Lines
from shardloader.plan.requests import JoinRequest, Shares, WindowRequest
from shardloader.plan.schedule import Assignment, Ending, LoaderSchedule, Windows
from shardloader.plan.steps import checkpoint
from shardloader.plan.steps.balance import Amounts, balanced, leveled
from shardloader.plan.steps.checkpoint import RunIdentity
from shardloader.plan.steps.earlier_recipes import differ_only_in_sizes, recipe_from
from shardloader.plan.steps.endless import EndlessLane, LaneWindow, Mixture
from shardloader.plan.steps.lanes import (
    EpochLane,
    LaneRange,
    PartAt,
    Segment,
    segment_at,
    steps_in_epoch,
)
from shardloader.plan.steps.settings import Steps, slots_of
from shardloader.plan.steps.stages import Schedules, Stage, sizes_of, step_of
from shardloader.plan.steps.supply import Returned


class LaneWindows(Windows):
    """What `StepSchedule` also needs from the reader if `Steps` has a total."""

    mixture: Mixture

    @abstractmethod
    def undelivered(self, request: WindowRequest, delivered: Callable[[Any], Ints]) -> Returned:
        """What is left of a window. `delivered` picks some batches, given the opened window."""


class _OpenPart:
    """A part with the request for its window. Its order is worked out once."""

    def __init__(self, request: WindowRequest, order: Callable[[Any], Ints]) -> None:
        self.request, self._find_order = request, order
        self._order: Ints | None = None

    def order(self, opened: Any) -> Ints:
        if self._order is None:
            self._order = self._find_order(opened)
        return self._order


@dataclass(frozen=True)
class StepSchedule(LoaderSchedule):
    """Each assignment is this rank's batches in some steps, joined from its lanes' windows."""

    steps: Steps
    recipe: Recipe
    shares: Shares
    seed: int
    shuffle: bool

    def assignments(
        self, position: Position, rank: RankInfo, windows: LaneWindows
    ) -> Iterator[Assignment]:
        self.check(position, rank)
        parts, sizes = dict[LaneRange, _OpenPart](), sizes_of(position, self.steps)
        while True:
            end = self._step_count(position.epoch, rank, windows)
            ending = self._ending(position.epoch, end, windows)
            lanes = self._lanes(position, rank, windows)
            step, first = step_of(position, self.steps)
            if step >= end and ending:
                yield Assignment(ending=ending)
            while step < end:
                size = sizes.at(step)
                slots = slots_of(size, rank.rank, rank.world_size)
                per_lane, before = size // self.steps.lanes, sizes.before(step)
                segment = segment_at(partial(lanes, step), per_lane, slots, step, end)
                parts = self._opened(segment, position.epoch, windows, parts)
                request = self._joined(segment, position.epoch, slots, parts, size, before)
                # Only lanes of a run with a total tell of these, since it has no end of an epoch.
                count, dropped = len(segment.part), sum(p.dropped_rows for p in segment.ended)
                for start, stop, repeated in segment.repeated:
                    if stop > first:
                        yield Assignment(
                            request,
                            max(start, first),
                            stop,
                            count,
                            repeat=0 if repeated else None,
                            dropped_rows=dropped if stop == count else 0,
                            ending=ending if (segment.steps.stop, stop) == (end, count) else None,
                        )
                step, first = segment.steps.stop, 0
            if ending is None:
                return
            position, parts = Position(position.epoch + 1), {}

    def of_step(
        self, position: Position, step: int, rank: RankInfo, windows: LaneWindows
    ) -> Iterator[JoinRequest]:
        """The batches of all ranks at a step, lane by lane, so that only one window is held. The
        `places` of a request are those in the step."""
        size = sizes_of(position, self.steps).at(step)
        per_lane = size // self.steps.lanes
        for lane in range(self.steps.lanes):
            slots = range(lane * per_lane, (lane + 1) * per_lane)
            lanes = self._lanes(position, rank, windows)
            segment = segment_at(partial(lanes, step), per_lane, slots, step, step + 1)
            yield self._joined(segment, 0, slots, self._opened(segment, 0, windows, {}), size, 0)

    def length(self, position: Position, rank: RankInfo, windows: LaneWindows) -> int:
        self.steps._slots(rank.rank, rank.world_size)
        steps = self._step_count(position.epoch, rank, windows)
        return sizes_of(position, self.steps).before(steps) // rank.world_size

    def is_over(self, position: Position) -> bool:
        total = self.steps.total
        return total is not None and step_of(position, self.steps)[0] >= total

    def check(self, position: Position, rank: RankInfo) -> None:
        step, within = step_of(position, self.steps)
        for size in sizes_of(position, self.steps).between(step, self.steps.total):
            slots_of(size, rank.rank, rank.world_size)
        for stage, following in pairwise(self._stages(position)):
            if following.start > step and stage.recipe != repr(self.recipe):
                self._check_earlier(stage, step)
        if within and position.splits[-1][0] != rank.world_size:
            raise CheckpointError(
                f"the checkpoint was saved in the middle of step {step:,} on a world size of "
                f"{position.splits[-1][0]}, not {rank.world_size}; go on with that world size, and "
                "save between two steps to change it"
            )

    def save(self, position: Position, fingerprint: Fingerprint) -> dict[str, Any]:
        return checkpoint.save(position, self._identity(fingerprint))

    def restore(self, state: Any, fingerprint: Fingerprint, allow_changes: bool) -> Position:
        return checkpoint.restore(state, self._identity(fingerprint), allow_changes)

    def _check_earlier(self, stage: Stage, step: int) -> None:
        if not differ_only_in_sizes(recipe_from(stage.recipe, self.recipe), self.recipe):
            raise CheckpointError(
                f"step {max(step, stage.start):,} has the recipe {stage.recipe}, and a loader with "
                f"{self.recipe!r} can make the batches of an earlier recipe only if the two differ "
                "in nothing but sizes; use a loader with that recipe and a checkpoint of it, and "
                "change the recipe between two steps"
            )

    @property
    def _schedules(self) -> Schedules:
        return Schedules(self.shares.schedules, self.steps, repr(self.recipe))

    def _stages(self, position: Position) -> tuple[Stage, ...]:
        return self._schedules.stages(self._schedules.history(position))

    def _identity(self, known: Fingerprint) -> RunIdentity:
        steps, shares, pairs = self.steps, self.shares, self.steps._sizes.pairs
        unused = ("weights", "rows", "tail") if steps.total else ("weights",)
        measures = shares.in_tokens or (steps.balance and self.shuffle and shares.lengths_vary)
        settings = {name: value for name, value in known.settings.items() if name not in unused}
        settings |= {
            "unit": shares.unit,
            "tokens": shares.tokens if measures else None,
            "batches_per_step": list(map(list, pairs)) if pairs[1:] else steps.batches_per_step,
            "lanes": steps.lanes,
            "balance": steps.balance,
            "has a total": steps.total is not None,
        }
        settings.setdefault("rows", None)  # a source may later become the first of a mix
        return RunIdentity(self.recipe, settings, known.sources, self._schedules)

    def _step_count(self, epoch: int, rank: RankInfo, windows: Windows) -> int:
        if self.steps.total is not None:
            return self.steps.total
        return steps_in_epoch(int(windows.counts(epoch).batches.sum()), self.steps, rank.tail)

    def _ending(self, epoch: int, steps: int, windows: Windows) -> Ending | None:
        if self.steps.total is not None:
            return None
        counts, per_step = windows.counts(epoch), self.steps._last_size
        batches = int(counts.batches.sum())
        if batches and not steps:
            raise ConfigError(
                f'an epoch has {batches} batches for steps of {per_step}, so tail="drop" leaves '
                'none; use smaller batches or tail="repeat"'
            )
        dropped = max(batches - steps * per_step, 0)
        return Ending(counts.dropped_rows, dropped, not batches)

    def _lanes(
        self, position: Position, rank: RankInfo, windows: LaneWindows
    ) -> Callable[[int, int], PartAt]:
        """Gives the parts of a lane, from a step and the lane's number."""
        if self.steps.total is None:
            counts = windows.counts(position.epoch).batches
            of_epoch = cache(partial(EpochLane, counts, steps=self.steps, tail=rank.tail))
            return lambda _, lane: of_epoch(lane).part_at
        stages, undelivered = self._stages(position), partial(self._undelivered, windows)
        lanes = cache(lambda lane: EndlessLane(windows.mixture, lane, stages, undelivered))
        starts = [stage.start for stage in stages]
        return lambda step, lane: partial(lanes(lane).part_at, bisect_right(starts, step) - 1)

    def _undelivered(self, windows: LaneWindows, part: LaneRange) -> dict[int, Returned]:
        """Each source's rows that the end of a stage leaves in a part's window."""
        window = part.window
        assert isinstance(window, LaneWindow)
        left = windows.undelivered(
            self._request(0, window, windows),
            lambda opened: self._order(0, part, opened)[: part.stop - part.offset],
        )
        firsts = offsets_of(np.subtract(window.stops, window.starts))
        bounds, found = left.rows.searchsorted(firsts), {}
        for place, source in enumerate(window.supplies):
            rows, skips, lengths = (column[bounds[place] : bounds[place + 1]] for column in left)
            found[source] = Returned(rows - firsts[place], skips, lengths)
        return found

    def _opened(
        self, segment: Segment, epoch: int, windows: Windows, before: dict[LaneRange, _OpenPart]
    ) -> dict[LaneRange, _OpenPart]:
        """The segment's parts. A window that the one before had too keeps its request."""
        epoch = 0 if self.steps.total else epoch  # each pass of a pipe over it is the same stream
        requests = {part.window: own.request for part, own in before.items()}
        for part in segment.parts:
            if part.window not in requests:
                requests[part.window] = self._request(epoch, part.window, windows)
        return {
            part: before.get(part)
            or _OpenPart(requests[part.window], partial(self._order, epoch, part))
            for part in segment.parts
        }

    def _request(self, epoch: int, window: Hashable, windows: Windows) -> WindowRequest:
        if isinstance(window, LaneWindow):
            request = window.request(self.shuffle)
        else:
            assert isinstance(window, int)
            request = windows.request(epoch, window)
        recipe = request.cutting.recipe
        costs, counted = self._balances(recipe), self.shares.named or self._levels_shares(recipe)
        cutting = request.cutting._replace(
            costs=costs,
            sources=len(self.shares.names) if counted else 0,
            tokens=self.shares.tokens if costs or counted else None,
            joined=True,
        )
        return replace(request, cutting=cutting)

    def _joined(
        self,
        segment: Segment,
        epoch: int,
        slots: range,
        parts: dict[LaneRange, _OpenPart],
        size: int,
        before: int,
    ) -> JoinRequest:
        """The request for this rank's batches in a segment. Each step has `size` batches, and
        `before` batches of all ranks precede the segment."""
        own = [parts[part] for part in segment.parts]
        counts = {parts[part].request: part.batches for part in segment.parts}
        places = {request: place for place, request in enumerate(counts)}

        def arrange(opened: Sequence[Any]) -> Ints:
            return segment.batches([part.order(opened[places[part.request]]) for part in own])

        # Several parts may share a window, and the one that has its first batch speaks for it.
        begun = (segment.parts[number] for number in segment.part[segment.place == 0].tolist())
        firsts = (part for part in begun if not (part.chosen.start or part.borrowed))
        return JoinRequest(
            windows=list(counts),
            counts=list(counts.values()),
            which=np.array([places[part.request] for part in own])[segment.part],
            arrange=arrange,
            seed=derive_seed(self.seed, 0 if self.steps.total else epoch, "draws"),
            places=np.add.outer(before + np.arange(len(segment.steps)) * size, slots).reshape(-1),
            reported=[places[parts[part].request] for part in firsts],
            held=len({slot * self.steps.lanes // size for slot in slots}),
            by_source=self.shares.named,
        )

    def _order(self, epoch: int, part: LaneRange, opened: Any) -> Ints:
        """The numbers of a part's batches in their window, in the order of the lane."""
        first, own, amounts = part.chosen.start, slice(part.chosen.start, part.chosen.stop), None
        recipe, per_step = self.recipe, self.steps._last_size // self.steps.lanes
        if isinstance(part.window, LaneWindow):
            recipe, per_step = part.window.recipe, part.window.per_step
        if opened.by_source is not None and self._levels_shares(recipe):
            amounts = Amounts.of(opened.by_source.run(first, own.stop), int(self.shares.in_tokens))
        seed = derive_seed(self.seed, epoch, "steps")
        if (costs := opened.costs) is not None:
            cells, widths = costs.cells[own], costs.widths[own]
            return first + balanced(cells, widths, part.offset, per_step, seed, amounts)
        if amounts is not None:
            return first + leveled(amounts, seed)
        return np.arange(first, part.chosen.stop)

    def _balances(self, recipe: Recipe) -> bool:
        one_shape = isinstance(recipe, Lines) or not self.shares.lengths_vary
        return self.steps.balance and self.shuffle and not one_shape

    def _levels_shares(self, recipe: Recipe) -> bool:
        """Recipes that group rows by length make batches of mostly one source, and a shuffle of
        those would let the shares drift. Balanced lanes must keep their order to stay level."""
        if len(self.shares.names) == 1 or not self.shuffle:
            return False
        if self._balances(recipe):
            return self.steps.lanes == 1
        by_length = recipe._by_length and not isinstance(recipe, Concat)
        return bool(self.steps.total) and (by_length or recipe.group is not None)
