"""The feed: opens windows and orders runs ahead of the trainer, and hands them over in order."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, cast

from shardloader.collate.runs import Run, Stretch, make_run, skipped
from shardloader.columns import Ints
from shardloader.errors import DataError, WorkerError
from shardloader.execution import RunSizer, Task
from shardloader.loader.engine.errands import Errand, Steps
from shardloader.loader.engine.job import Opened, Planner
from shardloader.loader.engine.staff import BATCH, Staff
from shardloader.sources.problems import Problem

_RUNS_A_WORKER = 2
# A slow trainer asks for a run rarely, so opening windows are also looked after this often.
_TICK_SECONDS = 0.02


class Ending(NamedTuple):
    dropped_rows: int
    dropped_batches: int


class Portion(NamedTuple):
    """Batches `first` to `last` of a window with `batches`; uncounted, it has neither."""

    epoch: int
    window: int | None
    first: int = 0
    last: int | None = None
    batches: int | None = None
    repeat: int | None = None
    ending: Ending | None = None


class Delivery(NamedTuple):
    """Batches for the trainer, then `gap` skipped ones. Where windows are not counted, `at` and
    `then` are the (window, batch) at its start and after its end."""

    batches: Iterable[Any]
    tally: Ints
    gap: int = 0
    on_kernel: bool = False
    repeated: bool = False
    at: tuple[int, int] | None = None
    then: tuple[int, int] | None = None
    ending: Ending | None = None


@dataclass
class _Slot:
    portion: Portion
    opening: Errand[Opened] | None
    next: int


class _Order(NamedTuple):
    """A run in the queue. Without a task it has only an error, or its portion's end, to give."""

    portion: Portion
    opened: Opened
    first: int = 0
    last: int = 0
    task: Task[Run] | None = None
    error: BaseException | None = None
    final: bool = False


_NOTHING = Opened(None, 0, 0, "")


class Feed:
    """Iterates over deliveries. `routes` gives each epoch's portions. An error spends it."""

    def __init__(
        self,
        planner: Planner,
        staff: Staff,
        routes: Iterator[Steps[list[Portion]]],
        calls_user: bool,
    ) -> None:
        self._planner, self._staff, self._routes = planner, staff, routes
        self._routing: Errand[list[Portion]] | None = None
        self._portions: deque[Portion] = deque()
        self._slots: deque[_Slot] = deque()
        self._orders: deque[_Order] = deque()
        self._ready: deque[Delivery | BaseException] = deque()
        self._epochs = self._ordered = self._window_bytes = 0
        self.tick_at: float | None = None  # when to call `tick`, if it has anything to do

        self._most_batches = staff.options.batch_prefetch
        self._depth = max(_RUNS_A_WORKER * staff.batch_workers, 1)
        longest = 4096 if self._most_batches is None else self._most_batches // (self._depth + 1)
        if calls_user and not staff.batch_workers:
            longest = 1  # nothing is gained by running a user's function early in this process
        # Beside its orders, each worker has a run that is delivered and not yet given back.
        held = self._depth + max(staff.batch_workers, 1)
        self._sizer = RunSizer(longest, staff.run_budget // held)
        staff.ledger.runs.capacity = self._depth
        staff.ledger.windows.capacity = staff.options.dataset_prefetch + 1

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Delivery:
        self._fill()
        self._staff.report_if_due()
        if isinstance(self._ready[0], BaseException):
            raise cast(BaseException, self._ready.popleft())  # no local, or it would hold us
        delivery = cast(Delivery, self._ready.popleft())
        self._epochs -= delivery.ending is not None
        return delivery

    def _fill(self) -> None:
        crew = self._staff.crew
        while not self._ready:
            crew.poll()
            self._advance(urgent=not self._orders)
            awaited = self._orders[0].task if self._orders else self._awaited()
            if awaited is not None and not awaited.done:
                if self._staff.in_this_process(awaited):
                    awaited.wait()
                else:
                    crew.poll(block=True)
            elif self._orders:
                self._take(self._orders.popleft())
                self._advance(urgent=False)
            elif not (self._routing or self._slots or self._portions):
                raise StopIteration

    def tick(self) -> None:
        if not self._staff.closed:
            self._staff.crew.poll()
            self._advance(urgent=False)

    def close(self) -> None:
        for order in self._orders:
            if order.task:
                order.task.cancel()
        for queue in (self._orders, self._slots, self._portions, self._ready):
            queue.clear()
        self._routing, self._routes = None, iter(())
        self._staff.ledger.runs.set(0)
        self._staff.ledger.windows.set(0)

    def _awaited(self) -> Task[Any] | None:
        errand = self._slots[0].opening if self._slots else self._routing
        return errand.awaited if errand else None

    def _advance(self, urgent: bool) -> None:
        """Do all that needs no waiting. When `urgent`, the trainer has nothing coming."""
        while self._route() | self._open(urgent) | self._order(urgent):
            urgent = urgent and not self._orders
        ledger = self._staff.ledger
        ledger.windows.set(sum(bool(slot.opening and slot.opening.done) for slot in self._slots))
        ledger.runs.set(sum(bool(order.task and order.task.done) for order in self._orders))
        opening = any(slot.opening and not slot.opening.done for slot in self._slots)
        busy = self._staff.dataset_workers and (opening or self._routing)
        self.tick_at = perf_counter() + _TICK_SECONDS if busy else None

    def _route(self) -> bool:
        if self._routing is None:
            # The next epoch is begun before this one ends, but not the one after it.
            if self._portions or self._epochs >= 2 or (steps := next(self._routes, None)) is None:
                return False
            self._routing = Errand(steps)
        if not self._routing.advance():
            return False
        if self._routing.error:
            if self._slots:  # it comes after their batches
                return False
            self._orders.append(_Order(Portion(0, None), _NOTHING, error=self._routing.error))
            self._routes = iter(())
        else:
            self._portions.extend(self._routing.result())
            self._epochs += 1
        self._routing = None
        return True

    def _open(self, urgent: bool) -> bool:
        errands = {slot.opening for slot in self._slots if slot.opening}
        opening = sum(not slot.opening.advance() for slot in self._slots if slot.opening)
        if not self._portions:
            return False
        portion, before = self._portions[0], self._slots[-1] if self._slots else None
        if before and before.portion[:2] == portion[:2]:
            errand = before.opening
        elif portion.window is None:
            errand = None
        else:
            # A window whose runs have all been ordered is still in use until they are taken.
            held = len(errands) + bool(self._orders and not self._slots)
            room = held <= self._staff.options.dataset_prefetch
            room = room and (held + 1) * self._window_bytes <= self._staff.window_budget
            if opening >= self._planner.concurrency or not (room or (urgent and not self._slots)):
                return False
            errand = Errand(self._planner.open(portion.epoch, portion.window))
        self._slots.append(_Slot(self._portions.popleft(), errand, portion.first))
        return True

    def _order(self, urgent: bool) -> bool:
        if not self._slots or len(self._orders) >= self._depth:
            return False
        slot = self._slots[0]
        portion, errand = slot.portion, slot.opening
        if errand and not errand.done:
            return False
        try:
            opened = self._checked(portion, errand.result()) if errand else _NOTHING
        except Exception as error:
            self._orders.append(_Order(portion, _NOTHING, error=error))
            self._slots.clear()
            self._portions.clear()
            self._routing, self._routes = None, iter(())
            return False
        self._window_bytes = max(self._window_bytes, opened.nbytes)
        end = opened.batches if portion.last is None else portion.last
        size = min(self._sizer.size, end - slot.next)
        if self._most_batches is not None and size > 0:
            # The run being delivered is ahead of the trainer too, but for one batch.
            room = self._most_batches - self._ordered - (self._sizer.size - 1)
            size = min(size, max(room, urgent))
            if size <= 0:
                return False
        first, slot.next = slot.next, slot.next + max(size, 0)
        self._orders.append(self._submit(portion, opened, first, slot.next, slot.next >= end))
        if slot.next >= end:
            self._slots.popleft()
        return True

    def _checked(self, portion: Portion, opened: Opened) -> Opened:
        if opened.held is None and (refusal := self._staff.lost_step(opened.problems)):
            raise refusal
        if opened.held and portion.batches not in (None, opened.batches):
            raise DataError(
                f"{opened.label}: a window has {opened.batches} batches where {portion.batches} "
                "were counted; a shard has changed (run `shardloader index` again), or a function "
                "gives another result each time"
            )
        return opened

    def _submit(
        self, portion: Portion, opened: Opened, first: int, last: int, final: bool
    ) -> _Order:
        task = None
        if opened.held and last > first:
            arguments = opened.held, first, last, portion.repeat
            task = self._staff.crew.submit(BATCH, make_run, *arguments, label=opened.label)
        self._ordered += last - first
        return _Order(portion, opened, first, last, task, final=final)

    def _take(self, order: _Order) -> None:
        portion, opened, first, last, task = order[:5]
        self._ordered -= last - first
        if order.error:
            self._ready.append(order.error)
            return
        if task and task.accident:
            self._take_accident(order, task)
            return
        run = Run([skipped(last - first)])
        if task:
            run = self._result(task, run, opened)
            self._sizer.record(last - first, task.seconds, task.nbytes or run.nbytes)
        ledger = self._staff.ledger
        ledger.skip(run.problems)
        if order.final:
            ledger.skip(opened.problems)
            ledger.totals["dropped_rows"] += opened.dropped_rows if portion.last is None else 0
        failure = run.failure and run.failure.rebuild()
        for batches, tally, gap in run.stretches:
            refusal = self._staff.lost_step(run.problems or opened.problems) if gap else None
            stretch = Stretch(batches, tally, 0 if refusal else gap)
            self._ready.append(self._delivery(order, run, stretch, first))
            first += len(tally) + gap
            if refusal:
                failure = refusal
                break
        if failure:
            self._ready.append(failure)

    def _result(self, task: Task[Run], lost: Run, opened: Opened) -> Run:
        try:
            return task.result()
        except DataError as error:  # not a row's, which comes inside the run: the window is lost
            if self._staff.options.on_error != "skip":
                raise
            lost.problems.append(Problem(str(error), shard=opened.label))
            return lost

    def _delivery(self, order: _Order, run: Run, stretch: Stretch, first: int) -> Delivery:
        portion = order.portion
        after = first + len(stretch.tally) + stretch.gap
        closes = order.final and after >= order.last
        at = then = None
        if portion.last is None and portion.window is not None:
            at = portion.window, first
            then = (portion.window + 1, 0) if closes else (portion.window, after)
        ending = portion.ending if closes else None
        return Delivery(*stretch, run.on_kernel, portion.repeat is not None, at, then, ending)

    def _take_accident(self, order: _Order, task: Task[Run]) -> None:
        """Name the rows that the worker died on, and deliver the run's batches before them."""
        portion, opened, (batch, row) = order.portion, order.opened, task.marks
        assert opened.held
        where = opened.held.get().describe(batch, row) if batch >= 0 else opened.label
        error = WorkerError(f"{where}: making the batch {task.accident}")
        self._orders.appendleft(_Order(portion, opened, error=error))
        if batch > order.first:
            self._orders.appendleft(self._submit(portion, opened, order.first, batch, False))
