"""The cursor: hands out one batch at a time, and knows the position of the last it handed out."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from shardloader.errors import DataError
from shardloader.execution.folding import fold
from shardloader.loader.engine.engine import Engine
from shardloader.loader.engine.feed import Delivery, Feed
from shardloader.loader.engine.job import Job
from shardloader.loader.engine.stats import Handed, Ledger, LoaderStats
from shardloader.outputs import Converter
from shardloader.plan.position import Position, restore, save
from shardloader.plan.ranks import find_place

T = TypeVar("T")
_IDLE = Delivery((), np.empty((0, 3), np.int64))


class LoaderCursor:
    """Iterates to the end of an epoch. By then it stands at the start of the next, and goes on
    from there once `finished` is cleared."""

    def __init__(self, job: Job, position: Position) -> None:
        self.job, self.ledger = job, Ledger()
        self.finished = False
        self._position = position  # at the start of the present delivery
        self._engine: Engine | None = None
        self._feed: Feed | None = None
        self._deliveries: Iterator[Delivery] = iter(())
        self._delivery, self._left = _IDLE, 0
        self._batches: Iterator[Any] = iter(())
        self._delivered = False  # anything, in this epoch

    @property
    def engine(self) -> Engine:
        if self._engine is not None and self._engine.staff.closed:  # this is a fork
            self.close()
        if self._engine is None:
            self._engine = Engine(self.job, self.ledger)
        return self._engine

    @property
    def position(self) -> Position:
        steps, at = len(self._delivery.tally) - self._left, self._delivery.at
        if not steps or self._engine is None:
            return self._position
        world_size = self._engine.staff.place.world_size
        return self._position.advanced(world_size, steps, at and (at[0], at[1] + steps))

    def settled_position(self) -> Position:
        """The position, past whatever comes next that turns out to hold no batch: only so is it
        known whether the last one has been delivered."""
        doubtful = self._position.window is not None or self.job.options.on_error == "skip"
        if doubtful and self._feed and not self._left and self._position.splits:
            try:
                self._guarded(self._refill)
            except StopIteration:
                pass
            except Exception:
                self._stop()  # it is raised again, when its batch is asked for
        return self.position

    def move_to(self, position: Position) -> None:
        """What is prefetched is kept if the cursor is there already."""
        # A len() for a schedule is often asked before the process group is made.
        unused = self._engine if self.ledger.started is None else None
        if unused and unused.staff.place != find_place(self.job.options.ranks):
            self.close()
        if position != self.position:
            self._stop()
            self._position = position
        self._delivered = bool(position.splits)

    def state_dict(self) -> dict[str, Any]:
        return save(self.settled_position(), self._guarded(self.engine.fingerprint))

    def load_state_dict(self, state: Any) -> None:
        position = restore(state, self._guarded(self.engine.fingerprint))
        self.engine.check(position)
        self.move_to(position)

    def length(self) -> int:
        return self._guarded(lambda: self.engine.length(self.position))

    def stats(self) -> LoaderStats:
        if self._engine is not None:
            self._engine.staff.report()
        options = self.job.options
        return self.ledger.stats(self._handed_out(), options.converter.pinning, options.workers)

    def close(self) -> None:
        """End the workers. The position stays, and further use starts new ones."""
        self._stop()
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.staff.close()
        self.job.options.converter.close()

    def __iter__(self) -> "LoaderCursor":
        return self

    def __next__(self) -> Any:
        try:
            if not self._left:
                self._refill()
            elif (feed := self._feed) and feed.tick_at and perf_counter() > feed.tick_at:
                feed.tick()
            batch = next(self._batches)
            self._left -= 1
            if not self._left:
                self._settle()
        except StopIteration:
            raise
        except Exception as error:
            self._stop()  # so that asking again starts from the batch that failed
            fold(error)
            raise
        except BaseException:
            self.close()  # Ctrl-C may have left any of the engine's state half changed
            raise
        return batch

    def _guarded(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except BaseException as error:
            if not isinstance(error, Exception):
                self.close()
            fold(error)
            raise

    def _refill(self) -> None:
        start, converter = perf_counter(), self.job.options.converter
        while not self._left:
            if self.finished:
                raise StopIteration
            engine = self.engine
            if self._feed is None:
                self._deliveries = self._feed = engine.feed(self._position)
                if converter.ahead:
                    self._deliveries = _one_ahead(self._feed, converter)
            self._delivery = next(self._deliveries)
            self._left = len(self._delivery.tally)
            if not self._left:
                self._settle()
        self._delivered = True
        plain = converter.identity or converter.ahead
        batches = self._delivery.batches
        self._batches = iter(batches) if plain else map(converter, batches)
        self.ledger.waited_since(start)

    def _settle(self) -> None:
        """Account for a delivery that has been handed out in full."""
        assert self._engine
        delivery, ledger = self._delivery, self.ledger
        if delivery.ending and not self._delivered and (ledger.skipped_shards or self._skipped()):
            raise DataError('nothing is left of this epoch: on_error="skip" has skipped all of it')
        ledger.add(self._handed_out())
        ledger.latest = perf_counter()
        if delivery.ending:
            ledger.totals.update(delivery.ending._asdict())
            position = Position(self._position.epoch + 1)
            self.finished, self._delivered = True, False
        else:
            world_size, steps = self._engine.staff.place.world_size, len(delivery.tally)
            position = self._position.advanced(world_size, steps + delivery.gap, delivery.then)
        self._position, self._delivery, self._batches = position, _IDLE, iter(())

    def _skipped(self) -> bool:
        return self.ledger.totals["skipped_rows"] > 0

    def _handed_out(self) -> Handed:
        """Of the present delivery."""
        delivery = self._delivery
        tally = delivery.tally[: -self._left] if self._left else delivery.tally
        return tally, delivery.on_kernel, delivery.repeated

    def _stop(self) -> None:
        """Drop what is prefetched."""
        self.ledger.add(self._handed_out())
        self._position, self._delivery, self._left = self.position, _IDLE, 0
        feed, self._feed = self._feed, None
        self._deliveries = self._batches = iter(())
        if feed is not None:
            feed.close()


def _one_ahead(feed: Feed, converter: Converter) -> Iterator[Delivery]:
    """The deliveries a batch at a time, each begun on its way before the one before is given."""
    singles = (single for delivery in feed for single in _singles(delivery, converter))
    waiting = next(singles)
    while True:
        try:
            following = next(singles)
        except Exception:
            yield waiting
            raise
        yield waiting
        waiting = following


def _singles(delivery: Delivery, converter: Converter) -> Iterator[Delivery]:
    count, at = len(delivery.tally), delivery.at
    if not count:
        yield delivery
    for number, batch in enumerate(delivery.batches):
        single = delivery._replace(
            batches=(finish() for finish in [converter.start(batch)]),
            tally=delivery.tally[number : number + 1],
            at=at and (at[0], at[1] + number),
        )
        if number + 1 < count:
            single = single._replace(gap=0, then=at and (at[0], at[1] + number + 1), ending=None)
        yield single
