"""From a position to this rank's batches of the steps that are left."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from shardloader.columns import Ints
from shardloader.errors import CheckpointError, ConfigError
from shardloader.execution import Future
from shardloader.loader.engine.job import Opened
from shardloader.loader.engine.options import Options
from shardloader.loader.engine.schedule import NO_BATCHES, Ending, Opener, Portion, Schedule
from shardloader.loader.engine.workers import HERE
from shardloader.loader.steps.mixes import MixJob
from shardloader.loader.steps.planner import Planned, StepPlanner
from shardloader.plan.position import Position
from shardloader.plan.ranks import find_place
from shardloader.plan.steps import Steps
from shardloader.plan.steps.checkpoint import history_of, step_of
from shardloader.plan.steps.endless import EndlessLane
from shardloader.plan.steps.lanes import EpochLane, Lane, Part, Segment, segment_at, steps_in_epoch
from shardloader.plan.steps.stages import stages_of


class StepSchedule(Schedule):
    """A portion's window is a segment, which has the number of its first step."""

    _job: MixJob
    _planner: StepPlanner

    @property
    def _steps(self) -> Steps:
        assert self._job.options.steps
        return self._job.options.steps

    @property
    def _slots(self) -> range:
        return self._steps._slots(*self._workers.place[:2])

    def check(self, position: Position) -> None:
        slots, world_size = self._slots, self._workers.place.world_size
        step, within = step_of(position, self._steps)
        if within and len(slots) * position.splits[-1][0] != self._steps.batches_per_step:
            raise CheckpointError(
                f"the checkpoint was saved in the middle of step {step:,} on a world size of "
                f"{position.splits[-1][0]}, not {world_size}; go on with that world size, and save "
                "between two steps to change it"
            )

    def length(self, position: Position) -> int:
        return len(self._slots) * self._step_count(position.epoch)

    def total(self, epoch: int) -> int:
        return self._steps.batches_per_step * self._step_count(epoch)

    def stream(self, position: Position) -> tuple[Iterator[Portion | None], Opener]:
        find_place(self._job.options.ranks)  # refuses a rank that was only guessed, for len()
        self.check(position)
        reader = _Reader(self._planner, self._slots, self._job.options)
        return self._portions(position, reader), reader.open

    def trace(self, position: Position, step: int) -> dict[str, Any]:
        """Lane by lane, so that only one window is held."""
        per_lane, found = self._steps._per_lane, []
        for lane in range(self._steps.lanes):
            slots = range(lane * per_lane, (lane + 1) * per_lane)
            segment = segment_at(self._lanes(position), per_lane, slots, step, step + 1)
            for number, part in enumerate(segment.parts):
                own = np.flatnonzero(segment.part == number)
                place, *columns = self._planner.trace(part, segment.place[own])
                found.append((slots.start + own[place], *columns))
        batch, source, file, row, index = map(np.concatenate, zip(*found, strict=True))
        source = np.array(self._job.names)[source] if self._job.named else source
        return {"batch": batch, "source": source, "file": file, "row": row, "_index": index}

    def _step_count(self, epoch: int) -> int:
        if self._steps.total is not None:
            return self._steps.total
        batches = int(self._counted(epoch).batches.sum())
        return steps_in_epoch(batches, self._steps, self._job.options.ranks.tail)

    def _lanes(self, position: Position) -> Callable[[int], Lane]:
        steps, planner = self._steps, self._planner
        if steps.total is None:
            counts, tail = self._counted(position.epoch).batches, self._job.options.ranks.tail
            return cache(partial(EpochLane, counts, steps=steps, tail=tail))
        stages = stages_of(self._job.schedules, history_of(position))
        return cache(lambda lane: EndlessLane(planner.mixture, lane, stages, planner.undelivered))

    def _portions(self, position: Position, reader: "_Reader") -> Iterator[Portion]:
        while True:
            epoch, end = position.epoch, self._step_count(position.epoch)
            ending, lanes = self._ending(epoch, end), self._lanes(position)
            step, first = step_of(position, self._steps)
            if step >= end and ending:
                yield Portion(epoch, None, ending=ending)
            while step < end:
                segment = reader.segment = segment_at(
                    lanes, self._steps._per_lane, self._slots, step, end
                )
                count = len(segment.part)
                for start, stop, repeated in segment.repeated:
                    if stop > first:
                        own = ending if segment.steps.stop == end and stop == count else None
                        repeat = 0 if repeated else None
                        yield Portion(epoch, step, max(start, first), stop, count, repeat, own)
                step, first = segment.steps.stop, 0
            if ending is None:
                return
            position = Position(epoch + 1)

    def _ending(self, epoch: int, steps: int) -> Ending | None:
        if self._steps.total is not None:
            return None
        counts, per_step = self._counted(epoch), self._steps.batches_per_step
        batches = int(counts.batches.sum())
        if batches and not steps:
            raise ConfigError(
                f'an epoch has {batches} batches for steps of {per_step}, so tail="drop" leaves '
                'none; use smaller batches or tail="repeat"'
            )
        dropped = max(batches - steps * per_step, 0)
        return Ending(counts.dropped_rows, dropped, None if batches else NO_BATCHES)


class _Reader:
    """Opens the segment of the latest portion. It keeps the windows that the next will need."""

    segment: Segment

    def __init__(self, planner: StepPlanner, slots: range, options: Options) -> None:
        self._planner, self._slots, self._threads = planner, slots, options.threads
        self._endless = options.steps is not None and options.steps.total is not None
        self._plans: dict[tuple[int, Hashable], Future[Planned]] = {}
        self._orders: dict[tuple[int, Part], Ints] = {}

    def open(self, epoch: int, step: int) -> Future[Opened]:
        """On threads the joining is left to whoever waits for the result, so that the next window
        is planned at the same time as this."""
        epoch = 0 if self._endless else epoch  # each pass of a pipe over it is the same stream
        parts = {(epoch, part.window): part for part in self.segment.parts}
        self._plans = {key: plan for key, plan in self._plans.items() if key in parts}
        for key, part in parts.items():
            self._plans[key] = self._plans.get(key) or self._planner.plan(epoch, part)
        join = partial(self._join, epoch, self.segment, self._plans)
        if not self._threads:
            return Future.of(join())
        opening: Future[Opened] = Future(0, HERE, bool, (), "", None)
        opening.defer(lambda future: future.finish(join(), None))
        return opening

    def _join(self, epoch: int, segment: Segment, started: dict[Any, Future[Planned]]) -> Opened:
        planner, known = self._planner, self._orders
        plans = [started[epoch, part.window].result() for part in segment.parts]
        self._orders = {
            (epoch, part): known[epoch, part]
            if (epoch, part) in known
            else planner.order(epoch, part, plan)
            for part, plan in zip(segment.parts, plans, strict=True)
        }
        return planner.join(epoch, segment, self._slots, plans, list(self._orders.values()))
