"""The prefetcher: opens windows and starts runs ahead of the trainer, and gives them in order."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from shardloader.collate.runs import Run, RunRequest, Stretch, Window, make_packed_run, make_run
from shardloader.columns import Allocator, Ints
from shardloader.columns.layout import BYTES
from shardloader.errors import DataError, WorkerError
from shardloader.execution import Failure, Future, OrderedDispatcher, RunSizer, SharedValue
from shardloader.execution.executor import closed_error
from shardloader.loader.spec import Opened, WindowReader
from shardloader.loader.workers import BATCH, SEND, Workers
from shardloader.outputs.accelerator import RUNS_ON_DEVICE
from shardloader.outputs.framework import Output
from shardloader.plan.schedule import Assignment, Ending
from shardloader.sources.problems import Problem, skippable

_RUNS_A_WORKER = 2
_NO_WINDOW = Opened(None, 0, 0, "")


class Delivery(NamedTuple):
    """A stretch of batches for the trainer. Where windows are not counted, `at` and `then` are the
    (window, batch) at its start and after its end."""

    stretch: Stretch = Stretch()
    on_kernel: bool = False
    repeated: bool = False
    at: tuple[int, int] | None = None
    then: tuple[int, int] | None = None
    dropped_rows: int = 0
    ending: Ending | None = None
    by_source: Ints | None = None


class _Order(NamedTuple):
    """Batches `first` to `last` of an assignment, which end it if they are `final`."""

    assignment: Assignment
    opened: Opened
    first: int
    last: int
    final: bool


class _Crash(NamedTuple):
    """A run whose worker died or timed out, at these `marks`."""

    order: _Order
    accident: str
    marks: tuple[int, int]


# A run that passes its byte limit stops early, and an order for the rest of it is queued.
_Entry = Delivery | BaseException | _Order
_Outcome = list[_Entry] | _Crash


class Prefetcher:
    """Iterates over the deliveries of `assignments`, which begin in `epoch`.

    One dispatcher opens windows on the dataset tier, and another cuts them into runs for the batch
    tier. Each has a thread, unless the dataset tier is inline or `threaded` is false. After an
    error it cannot be used again; the caller makes a new one.

    If the allocator is an `Output`, a delivery's batches are an `OutputRun`, and the next few are
    sent to the device ahead of the trainer.
    """

    def __init__(
        self,
        workers: Workers,
        reader: WindowReader,
        assignments: Iterator[Assignment | None],
        epoch: int,
        allocator: Allocator,
        calls_user: bool,
        threaded: bool,
    ) -> None:
        self._workers, self._reader, self._epoch = workers, reader, epoch
        # What belongs to the trainer's thread is read here: its rank, and the functions to send.
        self._alone, self._executor = workers.alone, workers.executor
        self._allocator = allocator
        self._output = output = allocator if isinstance(allocator, Output) else None
        self._remote = self._executor.kind == "processes" and workers.batch_workers > 0
        self._sends_ahead = output is not None and output.sends_ahead and workers.batch_workers > 0
        self._sending: dict[Future[_Outcome], Future[_Outcome]] = {}
        self._ready: deque[_Entry] = deque()
        self._wants_next_epoch = self._closed = False
        options, threads = workers.options, workers.dispatchers
        self._open = reader.open if threaded else reader.open_once
        threaded = threaded and workers.dataset_workers > 0
        self._most_windows = options.dataset_prefetch if threaded else 0

        depth, longest = _RUNS_A_WORKER * workers.batch_workers, (output or Output).most_batches
        if options.batch_prefetch is not None:
            depth = min(depth, options.batch_prefetch)
            longest = min(longest, (options.batch_prefetch + 1) // (depth + 1))
        if calls_user and not workers.batch_workers:
            longest = 1  # nothing is gained by running a user's function early in this process
        # Beside those ahead, one run is being delivered, and each worker has one to get back.
        # torch rounds pinned memory up to a power of two.
        self._budget = workers.run_budget // (2 if output and output.pins else 1)
        self._depth = depth
        run_bytes = self._budget // (depth + 1 + workers.batch_workers)
        # Runs are sized from earlier ones, so the kernel stops one whose rows are far longer.
        self._most_bytes = run_bytes * 3 // 2
        local = output is not None and self._executor.kind != "processes"
        self._sizer = RunSizer(longest, run_bytes, local)
        workers.counters.runs.capacity = max(depth, 1)
        workers.counters.windows.capacity = options.dataset_prefetch + 1

        reader.prepare(epoch)
        self._windows = OrderedDispatcher(
            self._open_windows(assignments),
            min(self._most_windows, reader.concurrency - 1),  # until their size is known
        )
        self._runs = OrderedDispatcher(self._start_runs(), depth)
        self._threads = threads if threaded else None

    def start(self) -> None:
        """Take the dispatchers' threads. Whoever will close the queue must have it by now, as a
        Ctrl-C may come at any moment."""
        if self._threads:
            self._windows.draw_on(self._threads, "windows")
            self._runs.draw_on(self._threads, "runs")

    def __iter__(self) -> "Prefetcher":
        return self

    def __next__(self) -> Delivery:
        while not self._ready or isinstance(self._ready[0], _Order):
            self._ready.extendleft(reversed(self._next_outcome()))
        if isinstance(self._ready[0], BaseException):
            raise self._ready.popleft()  # type: ignore[misc]
        delivery: Delivery = self._ready.popleft()  # type: ignore[assignment]
        if delivery.ending:
            self._epoch, self._wants_next_epoch = self._epoch + 1, False
        return delivery

    def _next_outcome(self) -> list[_Entry]:
        if self._ready:
            rest: Any = self._ready.popleft()
            future: Future[_Outcome] | None = self._start(rest)
        else:
            if self._reader.prepare(self._epoch + self._wants_next_epoch):
                self._windows.wake()
            future = next(self._runs, None)
            if self._sends_ahead and future is not None:
                future = self._send_ahead(future)
        if future is None:
            raise closed_error() if self._closed else StopIteration
        outcome = future.result()
        return self._recover(outcome) if isinstance(outcome, _Crash) else outcome

    def _send_ahead(self, current: Future[_Outcome]) -> Future[_Outcome]:
        """Have the runs after this one sent as soon as they are made. Returns what to wait for."""
        sending, submit = self._sending, self._workers.dispatchers.submit
        for future in list(self._runs.started)[:RUNS_ON_DEVICE]:
            if future not in sending:
                sending[future] = submit(SEND, _send, future)
        return sending.pop(current, current)

    def report(self) -> None:
        """Bring the gauges up to date."""
        counters = self._workers.counters
        opening = [future for _, future in list(self._windows.started)]
        counters.windows.set(1 + sum(bool(future.done or future.run_inline) for future in opening))
        counters.runs.set(sum(future.done for future in list(self._runs.started)))

    def close(self) -> None:
        self._closed = True
        self._windows.close()
        for future in [*self._runs.close(), *self._sending.values()]:
            future.cancel()
        self._sending = {}
        self._ready.clear()
        self._workers.counters.runs.set(0)
        self._workers.counters.windows.set(0)

    # The rest runs on the dispatchers' and the workers' threads, if there are any.

    def _open_windows(
        self, assignments: Iterator[Assignment | None]
    ) -> Iterator[tuple[Assignment, Future[Opened]] | None]:
        request, opening = None, Future.of(_NO_WINDOW)
        for assignment in assignments:
            if assignment is None:
                self._wants_next_epoch = True
                yield None
                continue
            if assignment.request is not request:
                request = assignment.request
                opening = Future.of(_NO_WINDOW) if request is None else self._open(request)
            yield assignment, opening

    def _start_runs(self) -> Iterator[Future[_Outcome] | None]:
        largest = 1
        for window in self._windows:
            if window is None:
                yield None
                continue
            assignment, opened = window[0], self._checked(window[0], window[1].result())
            del window
            largest = max(largest, opened.nbytes)
            room = max(self._workers.window_budget // largest - 1, 0)
            self._windows.depth = min(self._most_windows, room)
            self._windows.wake()
            first, end = (
                assignment.first,
                opened.batches if assignment.last is None else assignment.last,
            )
            while (last := min(first + self._sizer.size, end)) < end and opened.window:
                yield self._start(_Order(assignment, opened, first, last, False))
                first = last
            yield self._start(_Order(assignment, opened, first, max(end, first), True))
            del opened  # or it would be held while the next is opened

    def _checked(self, assignment: Assignment, opened: Opened) -> Opened:
        if opened.problems and not opened.window and not self._alone:
            raise self._workers.lost_step(opened.problems)  # type: ignore[misc]
        if opened.window and assignment.batches is not None:
            opened.check_count(assignment.batches)
        return opened

    def _start(self, order: _Order) -> Future[_Outcome]:
        assignment, opened, first, last, _ = order
        if opened.window is None or first == last:
            return Future.of(self._deliveries(order, Run.skipped(last - first)))
        make, memory = (
            (make_packed_run, self._allocator.widening)
            if self._remote
            else (make_run, self._allocator)
        )
        arguments = (
            opened.window,
            RunRequest(first, last, assignment.repeat, self._most_bytes),
            memory,
        )
        then = partial(self._finished, order)
        return self._executor.submit(BATCH, make, *arguments, label=opened.label, then=then)

    def _finished(self, order: _Order, future: Future[Run]) -> _Outcome:
        if future.accident:
            return _Crash(order, future.accident, future.marks)
        count = order.last - order.first
        try:
            run = future.outcome()
        except DataError as error:  # not a row's, which comes inside the run: the window is lost
            if not skippable(error, self._workers.options.on_error == "skip"):
                raise
            run = Run.skipped(count, Problem(str(error), shard=order.opened.label))
        nbytes = future.nbytes or sum(int(s.tally[:, BYTES].sum()) for s in run.stretches)
        count = sum(len(stretch.tally) + stretch.gap for stretch in run.stretches)
        # An assignment may be very short, and then tells nothing of how long a run may be.
        if not (order.final and 8 * count < self._sizer.size):
            self._sizer.record(count, future.seconds, nbytes)
        # Where even one batch is more than a run's share of the budget, fewer runs are made ahead.
        self._runs.depth = min(self._depth, max(self._budget * count // max(nbytes, 1), 2))
        return self._deliveries(order, run)

    def _deliveries(self, order: _Order, run: Run) -> list[_Entry]:
        assignment, opened, first, last, final = order
        made: list[_Entry] = []
        # What a window drops is known from the schedule, unless its batches were not counted.
        dropped = opened.dropped_rows if assignment.last is None else assignment.dropped_rows
        for batches, tally, gap, problems in run.stretches:
            if self._output:
                batches = self._output.stage(batches)
            causes = [problem for _, problem in problems] or opened.problems
            if refusal := self._workers.lost_step(causes) if gap else None:
                gap, run.failure = 0, Failure(refusal)
            after = first + len(tally) + gap
            closes = final and after >= last
            if closes:
                problems += tuple((len(tally), problem) for problem in opened.problems)
            at = then = None
            if (window := assignment.anchor) is not None:
                at, then = (window, first), (window + 1, 0) if closes else (window, after)
            delivery = Delivery(
                stretch=Stretch(batches, tally, gap, problems),
                on_kernel=run.on_kernel,
                repeated=assignment.repeat is not None,
                at=at,
                then=then,
                dropped_rows=dropped if closes else 0,
                ending=assignment.ending if closes else None,
                by_source=None if opened.by_source is None else opened.by_source[first:after],
            )
            made.append(delivery)
            first = after
            if refusal:
                break
        if run.failure:
            return [*made, run.failure.rebuild()]
        return [*made, order._replace(first=first)] if first < last else made

    def _recover(self, crash: _Crash) -> list[_Entry]:
        """Name the rows that the worker died on, and deliver the run's batches before them."""
        order, (batch, row) = crash.order, crash.marks
        window: SharedValue[Window] | Any = order.opened.window
        where = window.get().describe(batch, row) if batch >= 0 else order.opened.label
        before: _Outcome = []
        if batch > order.first:
            before = self._start(order._replace(last=batch, final=False)).result()
        if isinstance(before, _Crash):
            return self._recover(before)
        return [*before, WorkerError(f"{where}: making the batch {crash.accident}")]


def _send(context: object, made: Future[_Outcome]) -> _Outcome:
    outcome = made.result()
    for entry in () if isinstance(outcome, _Crash) else outcome:
        if isinstance(entry, Delivery):
            entry.stretch.batches.send()
    return outcome
