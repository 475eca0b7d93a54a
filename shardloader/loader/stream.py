"""The stream: hands out one batch at a time, and knows the position after the last."""

import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from shardloader.collate.runs import Run
from shardloader.columns.allocator import Allocator
from shardloader.errors import DataError, ShardloaderError
from shardloader.execution.failures import explain_shortage
from shardloader.execution.tracebacks import fold
from shardloader.loader.file_reader import FileReader, FileSpec
from shardloader.loader.prefetch import Prefetcher
from shardloader.loader.shard_reader import ShardReader, ShardSpec
from shardloader.loader.spec import LoaderSpec
from shardloader.loader.stats import Counters, Delivered, LoaderStats
from shardloader.loader.window_reader import WindowReader
from shardloader.loader.workers import Workers
from shardloader.outputs.output import Converter, Output, taker
from shardloader.plan.position import UNKNOWN, Position
from shardloader.plan.ranks import RankInfo
from shardloader.plan.schedule import Ending, Schedule

T = TypeVar("T")
_READERS: dict[type, Any] = {ShardSpec: ShardReader, FileSpec: FileReader}


class Engine:
    """A loader's workers and its reader. No thread refers to it, so they end as soon as it is
    dropped. Streams that are read one after another may share one."""

    def __init__(self, spec: LoaderSpec, rank: RankInfo, counters: Counters | None = None) -> None:
        self.spec = spec
        self.workers = Workers(spec.options, spec.context, counters or Counters(), rank)
        self.reader: WindowReader = _READERS[type(spec)](spec, self.workers)
        self.prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self.close = weakref.finalize(self, _close, self.prefetchers, self.workers)

    def ask(self, question: Callable[[RankInfo, Any], T], epoch: int | None = None) -> T:
        """Call a method of a schedule, about this epoch, with the rank and the windows."""
        if epoch is not None:
            self.reader.prepare(epoch)
        return question(self.workers.rank, self.reader)


def _close(prefetchers: Iterable[Prefetcher], workers: Workers) -> None:
    for prefetcher in list(prefetchers):
        prefetcher.close()
    workers.close()


class _Progress:
    """The run that is being handed out, of which the first `offered` batches have been put
    in `ready`. The position follows from how many of those are left, so taking one moves it, in a
    single step of C that no signal handler or other thread can see half done."""

    __slots__ = ("offered", "ready", "run", "start", "take", "world_size")

    def __init__(
        self,
        start: Position,
        run: Run = Run(),  # noqa: B008
        world_size: int = 1,
        ready: Any = (),
        offered: int = 0,
    ) -> None:
        self.start, self.run, self.world_size = start, run, world_size
        self.ready, self.offered = ready, offered
        self.take = taker(self.ready)

    @property
    def taken(self) -> int:
        return self.offered - len(self.ready)

    @property
    def position(self) -> Position:
        run, taken = self.run, self.taken
        if taken < len(run.batch_stats):
            at = run.at and (run.at[0], run.at[1] + taken)
        elif run.ending:
            return Position(self.start.epoch + 1)
        else:
            taken, at = taken + run.gap, run.then
        return self.start.advanced(self.world_size, taken, at) if taken or at else self.start


class BatchStream:
    """A schedule's batches, to the end of an epoch. By then it stands at the start of the next,
    and goes on from there after `move_to`.

    It is given an `engine` to share, or a function that finds the rank for each that it makes.
    `warn` is given each epoch's `Ending`, which says if it had no batch for this rank."""

    def __init__(
        self,
        spec: LoaderSpec,
        schedule: Schedule,
        position: Position,
        engine: Engine | Callable[[], RankInfo],
        warn: Callable[[Ending], None] | None = None,
    ) -> None:
        self.spec, self._schedule, self._warn = spec, schedule, warn
        self.current = _Progress(position)
        self.epoch = position.epoch  # the one that is being read
        self._find_rank = None if isinstance(engine, Engine) else engine
        self._engine = engine if isinstance(engine, Engine) else None
        self.counters = self._engine.workers.counters if self._engine else Counters()
        self._prefetcher: Prefetcher | None = None
        self._converter = spec.options.converter
        self._output: Output | None = None  # that of the prefetcher
        self._delivered = False  # anything, in this epoch
        self._lock, self._busy = threading.RLock(), False
        self._thread: int | None = None  # the one that last asked for a batch

    @property
    def position(self) -> Position:
        return self.current.position

    @property
    def finished(self) -> bool:
        position = self.current.position
        return position.epoch != self.epoch or self._schedule.is_over(position)

    @property
    def rank_in_use(self) -> RankInfo | None:
        return engine.workers.rank if (engine := self._engine) else None

    def next(self, before: Callable[[], bool] = bool) -> Any:
        while True:
            try:
                # Python runs no signal handler between these two lines, as it would after a call.
                for batch in self.current.take:
                    return batch
            except IndexError:
                pass
            self.refill(before)

    def refill(self, before: Callable[[], bool] = bool) -> None:
        """Make the next batches ready, or raise StopIteration at the end of the epoch. `before` is
        called first, and if it returns True only one batch is made ready."""
        with self._lock:
            self._thread = threading.get_ident()
            self._exclusively(lambda: self._offer(before()))

    def next_run(self, allocator: Allocator) -> Run:
        """For a reader that takes whole runs, as that allocator makes them."""
        run = self._draw(lambda: allocator)
        start, world_size = self.current.start, self.current.world_size
        self.current = _Progress(start, run, world_size, offered=len(run.batch_stats))
        return run

    def settled_position(self) -> Position:
        """The position, past whatever comes next that turns out to hold no batch: only so is it
        known whether the last one has been delivered."""
        here = self.position
        doubtful = here.window is not None or self.spec.options.on_error == "skip"
        if doubtful and here.splits and self._prefetcher:
            with suppress(Exception):  # it is raised again, when its batch is asked for
                self.if_idle(lambda: self._exclusively(self._advance))
        return self.position

    def if_idle(self, step: Callable[[], None]) -> None:
        """Nothing is done for a signal handler that has interrupted the stream, nor for another
        thread than the one that reads it, since a step may run the user's functions."""
        ours = self._thread in (None, threading.get_ident())
        if ours and not self._busy and self._lock.acquire(blocking=False):
            try:
                step()
            finally:
                self._lock.release()

    def move_to(self, position: Position) -> None:
        """What is prefetched is kept if the stream is there already."""
        if position != self.position:
            self.stop()
            self.current = _Progress(position)
        elif self.finished:
            self._replace(_Progress(position))
        self.epoch, self._delivered = position.epoch, bool(position.splits)

    def use(self, spec: LoaderSpec, find_rank: Callable[[], RankInfo]) -> None:
        """End the workers. The next ones have this spec, whose schedule must be the same."""
        self.close()
        self.spec, self._find_rank = spec, find_rank

    def convert_with(self, converter: Converter) -> None:
        """What is prefetched for another converter or device is dropped."""
        if converter is not self._converter or (self._output and self._output.outdated):
            self.stop()
            self._converter = converter

    def ask(self, question: Callable[[RankInfo, Any], T], epoch: int | None = None) -> T:
        """As `Engine.ask`. The position stays as it is."""
        with self._lock:
            busy = self._busy
            try:
                self._busy = True
                return self._guarded(lambda: self._started_engine().ask(question, epoch))
            finally:
                self._busy = busy

    def identify(self) -> None:
        """Complete the loader's fingerprint."""
        if not (known := self.spec.fingerprint()).data or UNKNOWN in known.settings.values():
            self.ask(lambda _, reader: reader.identify())

    def stats(self) -> LoaderStats:
        if engine := self._engine:
            engine.workers.report()
        if prefetcher := self._prefetcher:
            prefetcher.report()
        spec = self.spec
        stats = self.counters.stats(_delivered_of(self.current), spec.options, spec.source_rows())
        return replace(stats, **spec.left_out())

    def stop(self) -> None:
        """Drop what is prefetched."""
        # With the prefetcher gone first, a signal handler that saves the state cannot draw from it.
        prefetcher, self._prefetcher, self._output = self._prefetcher, None, None
        self._replace(_Progress(self.position))
        if prefetcher is not None:
            prefetcher.close()

    def close(self) -> None:
        """End the workers. The position stays, and further use starts new ones."""
        self.stop()
        engine, self._engine = self._engine, None
        if engine is not None:
            self._find_rank = self._find_rank or partial(RankInfo, *engine.workers.rank)
            engine.close()
            engine.workers.report()

    def _started_engine(self) -> Engine:
        if self._engine is not None and self._engine.workers.closed:  # as in a fork
            self.close()
        if self._engine is None:
            assert self._find_rank
            self._engine = Engine(self.spec, self._find_rank(), self.counters)
        return self._engine

    def _exclusively(self, step: Callable[[], None]) -> None:
        if self._busy:
            raise ShardloaderError(
                "a signal handler or a transform asked its own loader for a batch"
            )
        try:
            self._busy = True
            self._guarded(step)
        except StopIteration:
            raise
        except Exception:
            # Asking again starts from the batch that failed. An error from a thread may be in a
            # cycle of references, through which a dropped loader would keep its threads.
            self.close() if self.spec.options.executor == "threads" else self.stop()
            raise
        finally:
            self._busy = False

    def _guarded(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except BaseException as error:
            if not isinstance(error, Exception):
                self.close()  # Ctrl-C may have left any of the engine's state half changed
            fold(error)
            explain_shortage(error)
            raise

    def _offer(self, only_one: bool) -> None:
        self.convert_with(self._converter)
        self._advance()
        now = self.current
        if not now.ready and now.offered < len(now.run.batch_stats):
            ready = now.run.batches.take(only_one)
            offered = now.offered + len(ready)
            self.current = _Progress(now.start, now.run, now.world_size, ready, offered)

    def _advance(self) -> None:
        """Go on to a run that has a batch left."""
        if self.current.taken < len(self.current.run.batch_stats):
            return
        asked = perf_counter()
        while not len(self._draw(self._open_output).batch_stats):
            pass
        if self._converter.locks_arena:
            self._started_engine().workers.report()
        self.counters.waited_since(asked)

    def _open_output(self) -> Output:
        self._output = self._converter.open(self._started_engine().workers.pool)
        return self._output

    def _draw(self, allocator: Callable[[], Allocator]) -> Run:
        position = self.position
        if self.finished:
            self._replace(_Progress(position))
            self.counters.latest = perf_counter()
            raise StopIteration
        engine = self._started_engine()
        workers, reader = engine.workers, engine.reader
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(
                workers,
                reader,
                self._schedule.assignments(position, workers.rank, reader),
                position.epoch,
                allocator(),
                threaded=self._schedule.reads_ahead,
            )
            engine.prefetchers.add(self._prefetcher)
            self._prefetcher.start()
        run = next(self._prefetcher)
        self._inspect(run)
        self._replace(_Progress(position, run, workers.rank.world_size))
        return run

    def _inspect(self, run: Run) -> None:
        """Log and refuse here, on the trainer's thread."""
        ending, counters = run.ending, self.counters
        self._delivered |= len(run.batch_stats) > 0
        if run.problems:
            counters.log(problem for _, problem in run.problems)
        if ending and not self._delivered and counters.problems:
            raise DataError('nothing is left of this epoch: on_error="skip" has skipped all of it')
        if ending and self._warn:
            self._warn(ending)

    def _replace(self, current: _Progress) -> None:
        before, self.current = self.current, current
        self.counters.add(_delivered_of(before))


def _delivered_of(current: _Progress) -> Delivered:
    run, taken = current.run, current.taken
    batch_stats, problems = run.batch_stats, run.problems
    skipped = sum(problem.rows for due, problem in problems if due <= taken) if problems else 0
    dropped = 0, 0
    if taken == len(batch_stats):
        ending = run.ending or Ending()
        dropped = run.dropped_rows + ending.dropped_rows, ending.dropped_batches
    flags = run.on_kernel, run.repeated
    return Delivered(batch_stats, taken, run.by_source, *flags, skipped, *dropped)
