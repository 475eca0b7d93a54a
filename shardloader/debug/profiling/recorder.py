"""The training loop's side of a profile: how long each step waited, and how long it worked."""

import contextvars
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from time import perf_counter
from typing import Any

from shardloader.debug.profiling.events import SHORTEST_SPAN, EventLog, TimeSpan
from shardloader.debug.profiling.meters import PipeMeters
from shardloader.debug.profiling.report import LOOP, WAITING, Report, Stage, ratio
from shardloader.debug.profiling.sizes import Sizes
from shardloader.debug.profiling.tiers import TierMeter
from shardloader.execution.gauge import BufferStats
from shardloader.execution.tracebacks import fold
from shardloader.loader.dataset_loader import DatasetLoader
from shardloader.pipes import IterPipe, traverse
from shardloader.pipes.scope import watching

# The first steps are all measured, so that the bytes of a short run are exact.
_FIRST_STEPS = 16
# Two clock readings would be felt in so quick a step. While the loop itself does next to nothing,
# such steps are timed in groups.
_QUICK_STEP, _GROUP, _IDLE_SHARE = 5e-5, 128, 0.05
_LONGEST_GROUP = 0.03  # more than a busy machine's scheduler would explain


class Recorder(ABC):
    def __init__(self, subject: Any, limit: int | None, live: bool) -> None:
        self.graph, self.log = traverse(subject), EventLog()
        self._limit, self._live = limit, live
        self._steps, self._loop_is_idle = 0, True
        self._waited = self._worked = self._opening = 0.0
        self._began = self._read_at = self._paused_at = 0.0
        self._sizes = Sizes()
        self._final: Report | None = None

    @property
    @abstractmethod
    def loaders(self) -> Sequence[TierMeter]: ...

    @abstractmethod
    def _open(self, epoch: int | None) -> Iterator[Any]: ...

    @abstractmethod
    def _buffers(self) -> Iterable[tuple[str, BufferStats]]: ...

    @abstractmethod
    def _stages(self, steady: float) -> tuple[list[Stage], set[str]]:
        """The stages, and the names of those that a thread runs ahead of the loop."""

    @abstractmethod
    def _startup(self) -> float: ...

    def _restarts(self) -> int:
        return sum(loader.restarts for loader in self.loaders)

    def _ready(self) -> int:
        """How many of the next steps are sure not to wait."""
        return 0

    def _note_wait(self, asked: float, got: float) -> None:
        if got - asked >= SHORTEST_SPAN:
            self._span(WAITING, asked, got)

    def _resume(self) -> None:  # noqa: B027
        """The loop goes on reading."""

    @abstractmethod
    def _pause(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """End the workers of a run that was not live."""

    @property
    def _full(self) -> bool:
        return self._limit is not None and self._steps >= self._limit

    def watch(self, epoch: int | None) -> Iterator[Any]:
        """One pass. It can be asked again after an error, which a lone generator could not."""
        start = perf_counter()
        items = self._open(epoch)
        self._began = self._began or start
        self._opening += perf_counter() - start
        return chain.from_iterable(self._attempts(items))

    def _attempts(self, items: Iterator[Any]) -> Iterator[Iterable[Any]]:
        """A generator for the start and after each error, and then what is past the limit."""
        ended: list[bool] = []
        while not ended and self._final is None:
            left = None if self._limit is None else max(self._limit - self._steps, 0)
            yield self._timed(islice(items, left), ended)
        if self._final is not None and self._live:
            yield items

    def _timed(self, items: Iterator[Any], ended: list[bool]) -> Iterator[Any]:
        clock, due = perf_counter, 0.0
        self._resume()
        asked = clock()
        try:
            for item in items:
                got = clock()
                self._steps += 1
                self._waited += (wait := got - asked)
                if wait < SHORTEST_SPAN and got < due:
                    yield item
                    asked = clock()
                    self._note_work(got, asked)
                    if self._loop_is_idle and wait < _QUICK_STEP and (ready := self._ready()):
                        for item in islice(items, min(ready, _GROUP)):
                            self._steps += 1
                            yield item
                        asked = self._after_group(asked)
                else:
                    self._sizes.add(item)
                    self._note_wait(asked, got)
                    handed = clock()
                    yield item
                    due = self._after_step(handed)
                    asked = clock()
            if not self._full:
                self._ended_at(asked)
            ended.append(True)
        except Exception as error:
            self._ended_at(asked)
            fold(error)
            raise
        finally:
            self._paused_at = clock()
            self._pause()
            if self._full:
                self._final = self.report()

    def _note_work(self, start: float, stop: float) -> None:
        self._worked += stop - start
        if stop - start >= _QUICK_STEP and self._live:
            self._loop_is_idle = self._worked < self._waited * _IDLE_SHARE
            if stop - start >= SHORTEST_SPAN:
                self._span(LOOP, start, stop)

    def _after_group(self, start: float) -> float:
        now = perf_counter()
        if self._live and now - start > _LONGEST_GROUP:  # its batches were ready, so the loop woke
            self._note_work(start, now)
        else:
            self._waited += now - start
        return now

    def _after_step(self, handed: float) -> float:
        """Read the buffers as the loop finds them on its return. Gives when to do so next."""
        now = perf_counter()
        self._note_work(handed, now)
        if now >= self._read_at + self.log.interval:
            self._read_at = now
            self.log.read(now, self._buffers())
        return 0.0 if self._steps < _FIRST_STEPS else self._read_at + self.log.interval

    def _ended_at(self, asked: float) -> None:
        now = perf_counter()
        self._waited += now - asked
        self._note_wait(asked, now)

    def _span(self, name: str, start: float, stop: float) -> None:
        self.log.span(
            TimeSpan(name, start, stop - start, "", os.getpid(), threading.get_native_id())
        )

    def report(self) -> Report:
        if self._final is not None:
            return self._final
        waited, worked = self._waited + self._opening, self._worked
        startup = min(self._startup() + self._opening, waited)
        steady = waited + worked - startup
        stages, ahead = self._stages(steady)
        return Report(
            graph=self.graph,
            stages=stages,
            loop=Stage(LOOP, "", worked, waited, 0.0, *self._made(), busy=ratio(worked, steady)),
            live=self._live,
            began=self._began,
            ended=max(self._paused_at, self._read_at),
            startup_seconds=startup,
            levels=[replace(level, points=level.points[:]) for level in self.log.levels.values()],
            lengths=[lengths for loader in self.loaders for lengths in loader.setup.lengths()],
            padding_share=max((loader.padding_share for loader in self.loaders), default=0.0),
            restarts=self._restarts(),
            concurrent=frozenset(ahead | {stage.name for stage in stages if stage.workers}),
        )

    def _made(self) -> tuple[int, int]:
        """The steps so far, and their bytes."""
        return self._steps, self._sizes.total(self._steps)


class LoaderRecorder(Recorder):
    def __init__(self, loader: DatasetLoader, limit: int | None, live: bool) -> None:
        super().__init__(loader, limit, live)
        loader._check_open()
        self._loader, self._stream = loader, loader._stream
        self._meter = TierMeter(self.graph.nodes[-1].name, loader._spec, self.log)
        self._readers = 0  # an abandoned pass may be collected after the next has begun

    @property
    def loaders(self) -> Sequence[TierMeter]:
        return [self._meter]

    def _open(self, epoch: int | None) -> Iterator[Any]:
        if epoch is not None:
            self._loader.set_epoch(epoch)
        return iter(self._loader)

    def _buffers(self) -> Iterable[tuple[str, BufferStats]]:
        return [(self._meter.name, stats) for stats in self._stream.stats().buffers]

    def _stages(self, steady: float) -> tuple[list[Stage], set[str]]:
        details = {node.name: node.detail for node in self.graph.nodes}
        return self._meter.stages(details, self._waited, *self._made(), steady), set()

    def _startup(self) -> float:
        return self._meter.startup

    def _ready(self) -> int:
        return len(self._stream.current.ready)

    def _note_wait(self, asked: float, got: float) -> None:
        super()._note_wait(asked, got)
        self._meter.charge_wait(asked, got)

    def _resume(self) -> None:
        self._readers += 1
        if self._readers == 1:
            self._meter.attach(self._stream)

    def _pause(self) -> None:
        self._readers -= 1
        if not self._readers:
            self._meter.detach(self._stream)

    def close(self) -> None:
        self._loader.close()


class PipeRecorder(Recorder):
    def __init__(self, pipe: IterPipe[Any], limit: int | None, live: bool) -> None:
        super().__init__(pipe, limit, live)
        self._pipe, self._meters = pipe, PipeMeters(self.graph, self.log)
        self._own_cursors: list[Any] = []

    @property
    def loaders(self) -> Sequence[TierMeter]:
        return self._meters.loaders

    def _open(self, epoch: int | None) -> Iterator[Any]:
        if self._full:
            return self._pipe.cursor(epoch or 0)
        with watching(self._meters.wrap):
            cursor = self._pipe.cursor(epoch or 0)
            # Indexable stages find the hook in the context, which the loop's own reads must not.
            context = contextvars.copy_context()
        if not self._live:
            self._own_cursors.append(cursor)
        return map(context.run, repeat(cursor.__next__))

    def _buffers(self) -> Iterable[tuple[str, BufferStats]]:
        return self._meters.buffers()

    def _stages(self, steady: float) -> tuple[list[Stage], set[str]]:
        return self._meters.stages(steady)

    def _startup(self) -> float:
        return self._meters.startup

    def _restarts(self) -> int:
        return super()._restarts() + self._meters.restarts

    def _pause(self) -> None:
        if self._full:
            self._meters.on = False
            for loader in self.loaders:
                loader.detach_all()

    def close(self) -> None:
        while self._own_cursors:
            self._own_cursors.pop().close()
