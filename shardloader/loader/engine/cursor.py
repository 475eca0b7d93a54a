"""The cursor: hands out one batch at a time, and knows the position after the last."""

import logging
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

from shardloader.errors import DataError, ShardloaderError
from shardloader.execution.failures import explain_shortage
from shardloader.execution.folding import fold
from shardloader.loader.engine.batch_queue import BatchQueue, Delivery
from shardloader.loader.engine.engine import Engine
from shardloader.loader.engine.job import Job
from shardloader.loader.engine.schedule import NO_BATCHES, Ending, Schedule
from shardloader.loader.engine.stats import Counters, Handed, LoaderStats
from shardloader.memory.launch import process_group
from shardloader.outputs import Converter
from shardloader.outputs.framework import Output
from shardloader.outputs.run import taker
from shardloader.plan.position import UNKNOWN, Position
from shardloader.plan.ranks import find_place, warn_of_whole_tasks

T = TypeVar("T")
# A program often looks at a few batches before it makes its process group. So the group is looked
# for before each of the first batches, and after them before each run.
_WATCHED_BATCHES = 16


class _Current:
    """The delivery that is being handed out, of which the first `offered` batches have been put
    in `ready`. The position follows from how many of those are left, so taking one moves it, in a
    single step of C that no signal handler or other thread can see half done."""

    __slots__ = ("delivery", "offered", "ready", "start", "take", "world_size")

    def __init__(
        self,
        start: Position,
        delivery: Delivery = Delivery(),  # noqa: B008
        world_size: int = 1,
        ready: Any = (),
        offered: int = 0,
    ) -> None:
        self.start, self.delivery, self.world_size = start, delivery, world_size
        self.ready, self.offered = ready, offered
        self.take = taker(self.ready)

    @property
    def taken(self) -> int:
        return self.offered - len(self.ready)

    @property
    def position(self) -> Position:
        delivery, taken = self.delivery, self.taken
        if taken < len(delivery.stretch.tally):
            at = delivery.at and (delivery.at[0], delivery.at[1] + taken)
        elif delivery.ending:
            return Position(self.start.epoch + 1)
        else:
            taken, at = taken + delivery.stretch.gap, delivery.then
        return self.start.advanced(self.world_size, taken, at) if taken or at else self.start


class LoaderCursor:
    """Iterates to the end of an epoch. By then it stands at the start of the next, and goes on
    from there after `move_to`."""

    def __init__(self, job: Job, position: Position) -> None:
        self.job, self.counters = job, Counters()
        self.current = _Current(position)
        self.epoch = position.epoch  # the one that is being read
        self._engine: Engine | None = None
        self._queue: BatchQueue | None = None
        self._converter = job.options.converter
        self._output: Output | None = None  # that of the queue
        self._delivered = False  # anything, in this epoch
        self._lock, self._busy = threading.RLock(), False
        self._reader: int | None = None  # the thread that last asked for a batch
        self._expects_main = threading.current_thread() is threading.main_thread()
        self._origin = position  # where this pass began
        self._awaits_group = job.options.ranks._automatic
        self._watched = _WATCHED_BATCHES * self._awaits_group
        self._wrong_split = self._streamed = False

    @property
    def engine(self) -> Engine:
        if self._engine is not None and self._engine.workers.closed:  # as in a fork
            self.close()
        if self._engine is None:
            self._engine = Engine(self.job, self.counters)
        return self._engine

    @property
    def position(self) -> Position:
        return self.current.position

    @property
    def finished(self) -> bool:
        position = self.current.position
        return position.epoch != self.epoch or self.job.is_over(position)

    def settled_position(self) -> Position:
        """The position, past whatever comes next that turns out to hold no batch: only so is it
        known whether the last one has been delivered."""
        here = self.position
        doubtful = here.window is not None or self.job.options.on_error == "skip"
        if doubtful and here.splits and self._queue:
            with suppress(Exception):  # it is raised again, when its batch is asked for
                self._if_idle(lambda: self._exclusively(self._advance))
        return self.position

    def _if_idle(self, step: Callable[[], None]) -> None:
        """Nothing is done for a signal handler that has interrupted the cursor, nor for another
        thread than the reader's, since a step may run the user's functions."""
        ours = self._reader in (None, threading.get_ident())
        if ours and not self._busy and self._lock.acquire(blocking=False):
            try:
                step()
            finally:
                self._lock.release()

    def move_to(self, position: Position) -> None:
        """What is prefetched is kept if the cursor is there already."""
        self.find_rank_again()
        self._origin, self._wrong_split = position, False
        if position != self.position:
            self._stop()
            self.current = _Current(position)
        elif self.finished:
            self._replace(_Current(position))
        self.epoch, self._delivered = position.epoch, bool(position.splits)

    def convert_with(self, converter: Converter) -> None:
        """What is prefetched for another converter or device is dropped."""
        if converter is not self._converter or (self._output and self._output.outdated):
            self._stop()
            self._converter = converter

    def find_rank_again(self) -> None:
        """A length or a batch is often asked for before the process group is made. Ranks cannot
        know what the others took meanwhile, so each goes back to where its pass began."""
        ranks, engine = self.job.options.ranks, self._engine
        if engine is None or not ranks._automatic:
            return
        place = engine.workers.place
        if self._streamed and place.world_size > 1 and not process_group():
            return  # a group that has ended leaves the split as it is
        if place != find_place(ranks, counting=True):
            self.close()
            if not self.finished and self.position != self._origin:
                self.current, self._wrong_split = _Current(self._origin), True

    def state_dict(self, position: Position | None = None) -> dict[str, Any]:
        self._if_idle(self.find_rank_again)
        self._if_idle(self._identify)
        return self.job.save(position or self.settled_position())

    def load_state_dict(self, state: Any, allow_changes: bool = False) -> None:
        self.find_rank_again()
        self._identify()
        position = self.job.restore(state, allow_changes)
        self._locked(lambda: self.engine.schedule.check(position))
        self.move_to(position)

    def length(self, position: Position | None = None) -> int:
        self._if_idle(self.find_rank_again)
        return self._locked(lambda: self.engine.schedule.length(position or self.position))

    def ask(self, question: Callable[[Schedule], T]) -> T:
        """Put a question to the schedule that leaves the position as it is."""
        return self._locked(lambda: question(self.engine.schedule))

    def _identify(self) -> None:
        if not (known := self.job.fingerprint()).data or UNKNOWN in known.settings.values():
            self._locked(lambda: self.engine.planner.identify())

    def _locked(self, call: Callable[[], T]) -> T:
        with self._lock:
            busy = self._busy
            try:
                self._busy = True
                return self._guarded(call)
            finally:
                self._busy = busy

    def stats(self) -> LoaderStats:
        if engine := self._engine:
            engine.workers.report()
        if queue := self._queue:
            queue.report()
        return self.counters.stats(_handed(self.current), self.job.options, self.job.source_rows())

    def close(self) -> None:
        """End the workers. The position stays, and further use starts new ones."""
        self._stop()
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()
            engine.workers.report()

    def __iter__(self) -> "LoaderCursor":
        return self

    def __next__(self) -> Any:
        while True:
            try:
                # Python runs no signal handler between these two lines, as it would after a call.
                for batch in self.current.take:
                    return batch
            except IndexError:
                pass
            self.refill()

    def refill(self) -> None:
        """Make the next batch ready, or raise StopIteration at the end of the epoch."""
        with self._lock:
            self._reader = threading.get_ident()
            self._exclusively(self._offer)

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
            self.close() if self.job.options.executor == "threads" else self._stop()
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

    def _offer(self) -> None:
        if self._awaits_group and process_group():
            self._awaits_group, self._watched = False, 0
            self.find_rank_again()
        if self._wrong_split:
            raise ShardloaderError(
                "this loop took batches before the process group was made, so the ranks would not "
                "agree on what is left; start a new loop over the loader, or make the group first"
            )
        self.convert_with(self._converter)
        self._advance()
        now = self.current
        if not now.ready and now.offered < len(now.delivery.stretch.tally):
            ready = now.delivery.stretch.batches.take(only_one=self._watched > 0)
            self._watched -= 1
            offered = now.offered + len(ready)
            self.current = _Current(now.start, now.delivery, now.world_size, ready, offered)

    def _advance(self) -> None:
        """Go on to a delivery that has a batch left."""
        if self.current.taken < len(self.current.delivery.stretch.tally):
            return
        asked = perf_counter()
        while self.current.taken == len(self.current.delivery.stretch.tally):
            position = self.position
            if position.epoch != self.epoch or self.job.is_over(position):
                self._replace(_Current(position))
                self.counters.latest = perf_counter()
                raise StopIteration
            engine = self.engine
            if self._queue is None:
                self._warn_of_thread()
                if not self._streamed:
                    self._streamed = True
                    warn_of_whole_tasks(self.job.options.ranks)
                self._output = self._converter.open(engine.workers.pool)
                self._queue = engine.stream(position, self._output)
            delivery = next(self._queue)
            self._inspect(delivery)
            world_size = engine.workers.place.world_size
            self._replace(_Current(position, delivery, world_size))
        if self._converter.locks_arena:
            self.engine.workers.report()
        self.counters.waited_since(asked)

    def _warn_of_thread(self) -> None:
        elsewhere = threading.current_thread() is not threading.main_thread()
        if self._expects_main and elsewhere and self.job.seeds_inline:
            self._expects_main = False
            logging.getLogger("shardloader").warning(
                "a loader seeds the global generators for your functions, here on another thread "
                "than the one that made it, which upsets the draws of both; give each tier a "
                "worker, or read it through loader.pipe.prefetch()"
            )

    def _inspect(self, delivery: Delivery) -> None:
        """Log, warn and refuse here, on the trainer's thread."""
        stretch, ending, counters = delivery.stretch, delivery.ending, self.counters
        self._delivered |= len(stretch.tally) > 0
        if stretch.problems:
            counters.log(problem for _, problem in stretch.problems)
        if ending and not self._delivered and counters.problems:
            raise DataError('nothing is left of this epoch: on_error="skip" has skipped all of it')
        if ending and ending.shortage == NO_BATCHES:
            logging.getLogger("shardloader").warning(NO_BATCHES)
        elif ending and ending.shortage:
            warnings.warn(ending.shortage, RuntimeWarning, stacklevel=2)

    def _replace(self, current: _Current) -> None:
        before, self.current = self.current, current
        self.counters.add(_handed(before))

    def _stop(self) -> None:
        """Drop what is prefetched."""
        # With the queue gone first, a signal handler that saves the state cannot draw from it.
        queue, self._queue, self._output = self._queue, None, None
        self._replace(_Current(self.position))
        if queue is not None:
            queue.close()


def _handed(current: _Current) -> Handed:
    delivery, taken = current.delivery, current.taken
    _, tally, _, problems = delivery.stretch
    skipped = sum(problem.rows for due, problem in problems if due <= taken) if problems else 0
    dropped = 0, 0
    if taken == len(tally):
        ending = delivery.ending or Ending()
        dropped = delivery.dropped_rows + ending.dropped_rows, ending.dropped_batches
    marks = delivery.on_kernel, delivery.repeated
    return Handed(tally, taken, delivery.by_source, *marks, skipped, *dropped)
