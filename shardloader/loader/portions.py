"""Chosen portions of an epoch, made apart from the rest of it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardloader.loader.engine.engine import Engine
from shardloader.loader.engine.errands import Errand, Steps
from shardloader.loader.engine.feed import Feed, Portion
from shardloader.loader.engine.job import Counts, Job, Opened, Planner
from shardloader.loader.engine.stats import Ledger
from shardloader.plan.position import Fingerprint, Position


def with_options(job: Job, **changes: Any) -> Job:
    twin = copy.copy(job)
    twin.options = replace(job.options, **changes)
    return twin


class Maker:
    """An engine that makes any portions, in any order."""

    def __init__(self, job: Job) -> None:
        self.engine = Engine(job, Ledger())
        self._planner = _KeepsLastWindow(self.engine.planner)

    def route(self, position: Position) -> list[Portion]:
        """What is left of the epoch for the engine's rank."""
        portions = Errand(self.engine.route(position)).result()
        return [part._replace(ending=None) for part in portions if part.window is not None]

    def feed(self, portions: Sequence[Portion]) -> Feed:
        def route() -> Steps[list[Portion]]:
            yield from ()
            return list(portions)

        return Feed(self._planner, self.engine.staff, iter([route()]), self.engine.job.calls_user)

    def close(self) -> None:
        self.engine.staff.close()


class _KeepsLastWindow(Planner):
    """Portions that follow each other often share a window, which is then planned only once."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self.concurrency = planner, planner.concurrency
        self._last: dict[tuple[int, int], Opened] = {}

    def fingerprint(self) -> Steps[Fingerprint]:
        return self._planner.fingerprint()

    def windows(self, epoch: int) -> Steps[int]:
        return self._planner.windows(epoch)

    def count(self, epoch: int) -> Steps[Counts]:
        return self._planner.count(epoch)

    def open(self, epoch: int, window: int) -> Steps[Opened]:
        opened = self._last.get((epoch, window))
        if opened is None:
            self._last = {}
            opened = yield from self._planner.open(epoch, window)
            self._last = {(epoch, window): opened}
        return opened


def cut(portions: Sequence[Portion], count: int, multiple: int) -> list[list[Portion]]:
    """At most `count` even groups. Windows whose batches are not counted stay whole."""
    if any(portion.last is None for portion in portions):
        step = -(-len(portions) // count)
        return [list(portions[start : start + step]) for start in range(0, len(portions), step)]
    step = -(-batches_in(portions) // (count * multiple)) * multiple
    groups: list[list[Portion]] = []
    room = 0
    for portion in portions:
        first, end = portion.first, portion.last or 0
        while first < end:
            if not room:
                groups.append([])
                room = step
            last = min(first + room, end)
            groups[-1].append(portion._replace(first=first, last=last))
            first, room = last, room - (last - first)
    return groups


def batches_in(portions: Sequence[Portion]) -> int:
    return sum((portion.last or 0) - portion.first for portion in portions)
