"""The meter of a loader: what its tiers did, and which of them the training loop waited for."""

import math
import os
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from shardloader.debug.profiling.causes import TierStats
from shardloader.debug.profiling.events import SHORTEST_SPAN, EventLog, TimeSpan
from shardloader.debug.profiling.report import Stage, ratio
from shardloader.debug.profiling.setups import TaskShare, setup_of
from shardloader.debug.profiling.usage import Usage
from shardloader.execution.task import Future
from shardloader.loader.spec import LoaderSpec
from shardloader.loader.stream import BatchStream

_COUNTED = ("wait_seconds", "bytes_read", "restarts")
_HERE = ""  # in place of a pool, for tasks that ran in this process
# Less than this may be a library that is imported late.
_COLD_BYTES = 1 << 20
Interval = tuple[float, float]


class TierMeter:
    def __init__(self, name: str, spec: LoaderSpec, log: EventLog) -> None:
        self.name, self.setup, self._log = name, setup_of(spec), log
        self.startup = self.padding_share = 0.0
        self.usage, self._waited_before = Usage(), False
        self._rows = self._cache_capacity = 0
        self._seconds = defaultdict[str, float](float)
        self._delays = defaultdict[str, float](float)
        self._functions: defaultdict[str, Any] = defaultdict(Counter)  # seconds, by tier and name
        self._tasks: Counter[str] = Counter()
        self._nbytes: Counter[str] = Counter()
        self._finished: list[tuple[str, Interval, Sequence[TaskShare]]] = []
        self._observed: deque[Any] = deque()
        self._workers: set[tuple[str, int, int]] = set()
        self._workers_began: list[float] = []
        self._streams: dict[BatchStream, dict[str, float]] = {}  # with their totals when last read
        self._totals: dict[str, float] = dict.fromkeys(_COUNTED, 0.0)

    def attach(self, stream: BatchStream) -> None:
        totals = stream.stats()
        self._streams[stream] = {name: getattr(totals, name) for name in _COUNTED}
        stream.counters.observers.append(self._observe)

    def detach(self, stream: BatchStream) -> None:
        if stream in self._streams:
            self.count()
            del self._streams[stream]
            stream.counters.observers.remove(self._observe)

    def detach_all(self) -> None:
        for stream in list(self._streams):
            self.detach(stream)

    def count(self) -> None:
        """Catch up with the loader's own totals."""
        self._count_observed()
        for stream, before in list(self._streams.items()):
            totals = stream.stats()
            self.padding_share = totals.padding_share
            caches = (buffer for buffer in totals.buffers if buffer.name == "cache bytes")
            self._cache_capacity = next(caches).capacity or 0
            for name in _COUNTED:
                self._totals[name] += getattr(totals, name) - before[name]
                before[name] = getattr(totals, name)

    @property
    def restarts(self) -> int:
        return int(self._totals["restarts"])

    def work(self, stage: Stage) -> TierStats:
        """What the loader needs to know of one of its stages, to say why that is slow."""
        function = max(stage.functions, key=stage.functions.__getitem__, default=None)
        if function and sum(stage.functions.values()) < stage.own_seconds / 2:
            function = None
        return TierStats(
            tier=stage.name.partition("/")[2],
            function=function,
            blocked=0.0 if stage.computing is None else 1 - stage.computing,
            from_disk=self.usage.disk_bytes >= _COLD_BYTES,
            rows=self._rows,
            nbytes=int(self._totals["bytes_read"]),
            cache_capacity=self._cache_capacity,
        )

    def _observe(self, task: Future[Any]) -> None:
        """Called by whichever thread finishes a task, so the loop's thread does the counting."""
        if task.pid:  # else its worker died
            worker = "" if task.inline else f"{task.tier} worker", task.pid, task.thread
            pool = _HERE if task.inline else task.tier
            shares = self.setup.shares(task)
            self.usage.add(task, [share.tier for share in shares])
            self._observed.append((pool, task.started, worker, shares))

    def _count_observed(self) -> None:
        for _ in range(len(self._observed)):
            self._count_task(*self._observed.popleft())

    def _count_task(
        self, pool: str, start: float, worker: tuple[str, int, int], shares: Sequence[TaskShare]
    ) -> None:
        here = pool == _HERE
        self._finished.append((pool, (start, start + sum(s.seconds for s in shares)), shares))
        if not here and worker not in self._workers:
            self._workers.add(worker)
            self._workers_began += [start] * (worker[1] != os.getpid())  # a thread starts at once
        for tier, seconds, nbytes, functions, rows in shares:
            self._rows += rows
            self._seconds[tier] += seconds
            self._tasks[tier] += 1
            self._nbytes[tier] += nbytes
            self._functions[tier].update(functions)
            if here:  # it ran because the loop was waiting for it
                self._delays[tier] += seconds
            if not here or seconds >= SHORTEST_SPAN:
                self._log.span(TimeSpan(f"{self.name}/{tier}", start, seconds, *worker))
            start += seconds

    def charge_wait(self, asked: float, got: float) -> None:
        """TaskShare out one wait among the tasks that ran in it, all of which have reported by now.

        Batches come in order, so while a later pool is at work it is the one being waited for.
        """
        self._count_observed()
        if not self._finished:
            return
        finished, self._finished = self._finished, []
        began, self._workers_began = self._workers_began, []
        gaps, delays = [(asked, got)], defaultdict[str, float](float)
        for pool in (_HERE, *(pool.name for pool in reversed(self.setup.pools))):
            tasks = [(interval, shares) for name, interval, shares in finished if name == pool]
            if not tasks:
                continue
            tasks = [task for task in tasks if task[0][1] > asked]
            before = _length(gaps)
            gaps = _without(gaps, [interval for interval, _ in tasks])
            if pool != _HERE:
                for tier, share in _shares_of(tasks, asked).items():
                    delays[tier] += (before - _length(gaps)) * share
        first, self._waited_before = not self._waited_before, True
        if first:  # the loader has also laid out its epoch
            self.startup += _length(gaps)
        elif began:
            self.startup += _length(_without(gaps, [(max(began), got)]))
        # Passing a task to a worker and back is a part of it, unless that is the larger part.
        passing = 0.0 if first or began else ratio(_length(gaps), sum(delays.values()))
        for tier, seconds in delays.items():
            self._delays[tier] += seconds * (1 + passing)

    def stages(
        self, details: Mapping[str, str], inside: float, items: int, nbytes: int, steady: float
    ) -> list[Stage]:
        """The tiers and then the loader itself, which was asked for `inside` seconds in all."""
        self.count()
        stages = []
        pools = self.setup.pools
        for pool in pools:
            worked = sum(self._seconds[tier] for tier in pool.tiers)
            available = max(pool.workers, 1) * steady
            for tier in pool.tiers:
                # Mapped shards are in no task's result.
                made_bytes = (
                    int(self._totals["bytes_read"]) if tier == "load" else self._nbytes[tier]
                )
                made = (items, nbytes) if pool is pools[-1] else (self._tasks[tier], made_bytes)
                stages.append(
                    Stage(
                        f"{self.name}/{tier}",
                        details[f"{self.name}/{tier}"],
                        self._seconds[tier],
                        max(available - worked, 0.0) if pool.workers else 0.0,
                        self._delays[tier],
                        *made,
                        pool.workers,
                        ratio(self._seconds[tier], available),
                        dict(self._functions[tier]),
                        *self.usage.shares(tier),
                    )
                )
        blocked = sum(self._delays.values()) + self.startup
        rest = max(inside - blocked, 0.0)
        # Converting happens batch by batch, outside what the loader counts as waiting.
        converting = min(max(inside - self._totals["wait_seconds"], 0.0), rest)
        converting *= self.setup.converts
        for name, own, waited in [
            (f"{self.name}/pin", converting, 0.0),
            (self.name, rest - converting, blocked + converting),
        ]:
            busy = ratio(own, steady)
            stages.append(Stage(name, details[name], own, waited, own, items, nbytes, 0, busy))
        return stages


def _shares_of(
    tasks: Sequence[tuple[Interval, Sequence[TaskShare]]], asked: float
) -> dict[str, float]:
    """Each tier's share of the work that these tasks did since `asked`."""
    worked: defaultdict[str, float] = defaultdict(float)
    for (start, stop), shares in tasks:
        for share in shares:
            worked[share.tier] += share.seconds * ratio(stop - asked, stop - start)
    return {tier: ratio(seconds, sum(worked.values())) for tier, seconds in worked.items()}


def _length(intervals: Sequence[Interval]) -> float:
    return sum(stop - start for start, stop in intervals)


def _without(intervals: Sequence[Interval], cuts: Sequence[Interval]) -> list[Interval]:
    """What no cut covers of the intervals, which are in order and apart."""
    left, ahead = [], sorted(cuts, reverse=True)
    covered = -math.inf  # up to here
    for start, stop in intervals:
        while ahead and ahead[-1][0] < stop:
            first, last = ahead.pop()
            left.append((max(start, covered), first))
            covered = max(covered, last)
        left.append((max(start, covered), stop))
    return [(start, stop) for start, stop in left if start < stop]
