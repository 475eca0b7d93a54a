"""The meters of a pipe: one for each stage, put around its steps from outside."""

import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from shardloader.debug.profiling.events import SHORTEST_SPAN, EventLog, TimeSpan
from shardloader.debug.profiling.report import Stage, ratio
from shardloader.debug.profiling.sizes import Sizes
from shardloader.debug.profiling.tiers import TierMeter
from shardloader.debug.profiling.usage import Usage
from shardloader.execution.gauge import BufferStats
from shardloader.execution.task import Future
from shardloader.loader.pipe import Loader
from shardloader.pipes import Cursor, Graph
from shardloader.pipes.cursor import Work
from shardloader.pipes.graphs.node import Node
from shardloader.pipes.pipe import upstream
from shardloader.pipes.scope import Step
from shardloader.pipes.stages.prefetcher import Prefetcher

# Each of the first items is measured, and then ever fewer.
_THINNING = 32


class StageMeter:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.seconds = self.in_inputs = 0.0  # in its steps, and the part of that in other stages
        self.items = self.measure_at = 0
        self.sizes, self.usage = Sizes(), Usage()
        self.workers = self.restarts = 0
        self.in_workers = self.startup = 0.0  # seconds
        self.tiers: TierMeter | None = None
        self.cursors: weakref.WeakSet[Cursor[Any]] = weakref.WeakSet()

    def measure(self, item: Any) -> None:
        self.sizes.add(item)
        self.measure_at = self.items + 1 + self.items // _THINNING


class _Nested(threading.local):
    seconds = 0.0  # so far in the stages that the running step has called


class PipeMeters:
    def __init__(self, graph: Graph, log: EventLog) -> None:
        self.on, self.log, self.nested = True, log, _Nested()
        self._graph = graph
        self._meters = {id(n.pipe): StageMeter(n) for n in graph.nodes if n.kind != "tier"}
        self._reads: dict[tuple[int, Step], Step] = {}

    @property
    def loaders(self) -> list[TierMeter]:
        return [meter.tiers for meter in self._meters.values() if meter.tiers]

    @property
    def startup(self) -> float:
        return sum(map(_startup, self._meters.values()))

    @property
    def restarts(self) -> int:
        return sum(meter.restarts for meter in self._meters.values())

    def buffers(self) -> Iterator[tuple[str, BufferStats]]:
        for meter in self._meters.values():
            if cursors := list(meter.cursors):
                newest = max(cursors, key=lambda cursor: cursor.epoch)
                yield from ((meter.node.name, stats) for stats in newest.buffers())

    def wrap(self, pipe: Any, step: Step) -> Step:
        """The hook for `watching`. A pipe that is not in the graph counts as part of its reader."""
        if (meter := self._meters.get(id(pipe))) is None:
            return step
        if pipe.kind == "iter":
            return self._timed(meter, _Stepper(self, meter, step).step)
        if (id(pipe), step) not in self._reads:
            self._reads[id(pipe), step] = self._timed(meter, step)
        return self._reads[id(pipe), step]

    def _timed(self, meter: StageMeter, step: Step) -> Step:
        nested, name, pid = self.nested, meter.node.name, os.getpid()
        many = step.__name__ == "__getitems__"

        def timed(*args: Any) -> Any:
            if not self.on:
                return step(*args)
            # Totals are set, not added to: `__getitems__` may call its own `__getitem__`.
            outer, items, seconds = nested.seconds, meter.items, meter.seconds
            own = seconds - meter.in_inputs
            nested.seconds, start = 0.0, perf_counter()
            try:
                item = step(*args)
                meter.items = items + (len(item) if many else 1)
                if items >= meter.measure_at and meter.items > items:
                    measuring = perf_counter()
                    meter.measure(item[0] if many else item)
                    nested.seconds += perf_counter() - measuring  # it is no stage's own time
                return item
            finally:
                elapsed = perf_counter() - start
                own_within = meter.seconds - meter.in_inputs - own
                meter.seconds = seconds + elapsed
                meter.in_inputs = seconds - own + nested.seconds - own_within
                nested.seconds = outer + elapsed
                if elapsed >= SHORTEST_SPAN:
                    self.log.span(
                        TimeSpan(name, start, elapsed, "", pid, threading.get_native_id())
                    )

        return timed

    def stages(self, steady: float) -> tuple[list[Stage], set[str]]:
        """Every stage, inputs first, and the names of those that run behind a prefetch."""
        details = {node.name: node.detail for node in self._graph.nodes}
        stages: list[Stage] = []
        # The share of each stage's time that the loop waited for. Only a prefetch hides any.
        felt: dict[str, float] = {}
        ahead: set[str] = set()
        for meter in reversed(self._meters.values()):
            node, own = meter.node, self._own_stages(meter, details, steady)
            weight = passed_on = felt.get(node.name, 1.0)
            if node.name in ahead:
                ahead.update(stage.name for stage in own)
            if prefetches := isinstance(node.pipe, Prefetcher):
                waited, made = self._behind(meter)
                passed_on = weight * ratio(waited, made)
                rest = max(waited - made, 0.0)
                own = [
                    replace(
                        own[0],
                        own_seconds=rest,
                        wait_seconds=meter.seconds - rest,
                        delay_seconds=rest,
                        busy=ratio(rest, steady),
                    )
                ]
            for source in node.pipe.inputs():
                name = self._meters[id(source)].node.name
                felt[name] = max(felt.get(name, 0.0), passed_on)
                if prefetches or node.name in ahead:
                    ahead.add(name)
            stages[:0] = [replace(s, delay_seconds=s.delay_seconds * weight) for s in own]
        return stages, ahead

    def _behind(self, meter: StageMeter) -> tuple[float, float]:
        """How long a prefetch was waited for, and how long its input worked, without start-up."""
        (source,) = meter.node.pipe.inputs()
        startup = sum(_startup(self._meters[id(pipe)]) for pipe in upstream([source]))
        waited = meter.seconds  # with the time of its input, if it cannot read ahead
        return max(waited - startup, 0.0), max(self._meters[id(source)].seconds - startup, 0.0)

    def _own_stages(self, meter: StageMeter, details: dict[str, str], steady: float) -> list[Stage]:
        here, workers = max(meter.seconds - meter.in_inputs, 0.0), meter.workers
        made = meter.items, meter.sizes.total(meter.items)
        if meter.tiers:
            return meter.tiers.stages(details, here, *made, steady)
        own, waited = (meter.in_workers, meter.seconds) if workers else (here, meter.in_inputs)
        delay, busy = max(here - meter.startup, 0.0), ratio(own, max(workers, 1) * steady)
        node = meter.node
        figures = own, waited, delay, *made, workers, busy
        return [Stage(node.name, node.detail, *figures, {}, *meter.usage.shares(""))]


def _startup(meter: StageMeter) -> float:
    return meter.tiers.startup if meter.tiers else meter.startup


class _Stepper:
    """One cursor's step, which also looks at its workers if it has any."""

    def __init__(self, meters: PipeMeters, meter: StageMeter, step: Step) -> None:
        self._meters, self._meter, self._step = meters, meter, step
        self._next: Step = self._begin
        self._seen = Work(0, 0.0, 0, 0)

    def step(self, cursor: Any) -> Any:
        return self._next(cursor)

    def _begin(self, cursor: Any) -> Any:
        meter, log, self._next = self._meter, self._meters.log, self._step
        if not self._meters.on:
            return self._step(cursor)
        meter.cursors.add(cursor)
        if isinstance(cursor, Loader.Cursor):
            meter.tiers = meter.tiers or TierMeter(meter.node.name, cursor.stream.spec, log)
            meter.tiers.attach(cursor.stream)
            cursor.on_close(partial(meter.tiers.detach, cursor.stream))
            self._next = self._of_loader
            return self._of_loader(cursor)
        start = perf_counter()
        try:
            return self._step(cursor)
        finally:
            if work := cursor.work():
                spent = perf_counter() - start - self._meters.nested.seconds
                meter.startup += max(spent - work.seconds, 0.0)
                self._count(work)
                self._next = self._of_workers
                if executor := getattr(getattr(cursor, "runs", None), "executor", None):
                    note = partial(_note, log, meter.usage, meter.node.name)
                    executor.observers.append(note)

    def _of_loader(self, cursor: Any) -> Any:
        asked = perf_counter()
        try:
            return self._step(cursor)
        finally:
            if self._meter.tiers:
                self._meter.tiers.charge_wait(asked, perf_counter())

    def _of_workers(self, cursor: Any) -> Any:
        try:
            return self._step(cursor)
        finally:
            if (work := cursor.work()) and work != self._seen:
                self._count(work)

    def _count(self, work: Work) -> None:
        meter, seen, self._seen = self._meter, self._seen, work
        meter.workers = work.workers
        meter.in_workers += work.seconds - seen.seconds
        meter.restarts += work.restarts - seen.restarts


def _note(log: EventLog, usage: Usage, name: str, task: Future[Any]) -> None:
    if task.pid:
        usage.add(task)
        log.span(
            TimeSpan(name, task.started, task.seconds, f"{name} worker", task.pid, task.thread)
        )
