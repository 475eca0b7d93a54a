"""The prefetcher: opens windows and starts runs ahead of the trainer, and gives them in order."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from shardloader.collate.runs import (
    Epoch,
    Run,
    RunRequest,
    Window,
    make_packed_run,
    make_run,
    skipped,
)
from shardloader.columns.allocator import Allocator
from shardloader.columns.layout import BYTES
from shardloader.errors import DataError, WorkerError
from shardloader.execution.dispatch import OrderedDispatcher, RunSizer
from shardloader.execution.executor import closed_error
from shardloader.execution.task import Future, SharedValue
from shardloader.loader.window_reader import Opened, WindowReader
from shardloader.loader.workers import BATCH, SEND, Workers
from shardloader.outputs.accelerator import RUNS_ON_DEVICE
from shardloader.outputs.output import Output
from shardloader.plan.schedule import Assignment
from shardloader.sources.problems import Problem, skippable

_RUNS_A_WORKER = 2
_NO_WINDOW = Opened(None, 0, 0, "")


class _Task(NamedTuple):
    """Batches `first` to `last` of an assignment, which end it if they are `final`."""

    assignment: Assignment
    opened: Opened
    first: int
    last: int
    final: bool
    epoch: Epoch


class _Crash(NamedTuple):
    """A run whose worker died or timed out, and how far it had come."""

    task: _Task
    cause: str
    progress: tuple[int, int]


class _Lost(NamedTuple):
    """A skipped batch that needs a substitute, to keep the ranks in step. `refusal` is raised if
    none is found."""

    task: _Task
    batch: int
    run: Run
    refusal: DataError


# A run that passes its byte limit stops early, and a task for the rest of it is queued.
_Entry = Run | BaseException | _Task | _Lost
_Outcome = list[_Entry] | _Crash


class Prefetcher:
    """Iterates over the runs of `assignments`, which begin in `epoch`.

    One dispatcher opens windows on the dataset tier, and another cuts them into runs for the batch
    tier. Each has a thread, unless the dataset tier is inline or `threaded` is false. After an
    error it cannot be used again; the caller makes a new one.

    If the allocator is an `Output`, a run's batches are an `OutputRun`, and the next few are
    sent to the device ahead of the trainer.
    """

    def __init__(
        self,
        workers: Workers,
        reader: WindowReader,
        assignments: Iterator[Assignment | None],
        epoch: int,
        allocator: Allocator,
        threaded: bool,
    ) -> None:
        self._workers, self._reader, self._epoch = workers, reader, epoch
        # What belongs to the trainer's thread is read here: its rank, and the functions to send.
        self._alone, self._executor = workers.alone, workers.executor
        self._output = output = allocator if isinstance(allocator, Output) else None
        # A worker process has an allocator of its own.
        remote = self._executor.kind == "processes" and workers.batch_workers > 0
        self._make: Any = make_packed_run if remote else make_run
        self._memory = allocator.widening if remote else allocator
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
        self._runs = OrderedDispatcher(self._start_runs(epoch), depth)
        self._threads = threads if threaded else None

    def start(self) -> None:
        """Take the dispatchers' threads. Whoever will close it must have it by now, as a
        Ctrl-C may come at any moment."""
        if self._threads:
            self._windows.draw_on(self._threads, "windows")
            self._runs.draw_on(self._threads, "runs")

    def __iter__(self) -> "Prefetcher":
        return self

    def __next__(self) -> Run:
        while not self._ready or isinstance(self._ready[0], _Task | _Lost):
            self._ready.extendleft(reversed(self._next_outcome()))
        if isinstance(self._ready[0], BaseException):
            raise self._ready.popleft()  # type: ignore[misc]
        run: Run = self._ready.popleft()  # type: ignore[assignment]
        if run.ending:
            self._epoch, self._wants_next_epoch = self._epoch + 1, False
        return run

    def _next_outcome(self) -> list[_Entry]:
        if self._ready and isinstance(lost := self._ready[0], _Lost):
            self._ready.popleft()
            return [self._substitute(lost)]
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

    def _start_runs(self, epoch: int) -> Iterator[Future[_Outcome] | None]:
        largest, begun = 1, 0
        for window in self._windows:
            if window is None:
                yield None
                continue
            assignment, opened = window[0], self._checked(window[0], window[1].result())
            del window
            largest = max(largest, opened.nbytes)
            room = max(self._workers.window_budget // largest - 1, 0)
            # The windows ahead are added one by one, so that they do not hold up the first.
            self._windows.depth = min(self._most_windows, room, begun := begun + 1)
            self._windows.wake()
            first, options = assignment.first, self._workers.options
            told = None if options.total_steps else (options.seed, epoch)
            end = opened.batches if assignment.last is None else assignment.last
            while (last := min(first + self._sizer.size, end)) < end and opened.window:
                yield self._start(_Task(assignment, opened, first, last, False, told))
                first = last
            yield self._start(_Task(assignment, opened, first, max(end, first), True, told))
            epoch += assignment.ending is not None
            del opened  # or it would be held while the next is opened

    def _checked(self, assignment: Assignment, opened: Opened) -> Opened:
        if opened.problems and not opened.window and not self._alone:
            raise self._workers.lost_step(opened.problems)  # type: ignore[misc]
        if opened.window and assignment.batches is not None:
            opened.check_count(assignment.batches)
        return opened

    def _start(self, task: _Task) -> Future[_Outcome]:
        assignment, opened, first, last, _, epoch = task
        if opened.window is None or first == last:
            return Future.of(self._placed(task, skipped(last - first)))
        request = RunRequest(first, last, assignment.repeat, self._most_bytes)
        arguments = opened.window, request, self._memory, epoch
        then = partial(self._finished, task)
        return self._executor.submit(BATCH, self._make, *arguments, label=opened.label, then=then)

    def _finished(self, task: _Task, future: Future[list[Run]]) -> _Outcome:
        if future.crash:
            return _Crash(task, future.crash, future.progress)
        try:
            runs = future.outcome()
        except DataError as error:  # not a row's, which comes inside a run: the window is lost
            if not skippable(error, self._workers.options.on_error == "skip"):
                raise
            runs = skipped(task.last - task.first, Problem(str(error), shard=task.opened.label))
        nbytes = future.nbytes or sum(int(run.batch_stats[:, BYTES].sum()) for run in runs)
        count = sum(len(run.batch_stats) + run.gap for run in runs)
        # An assignment may be very short, and then tells nothing of how long a run may be.
        if not (task.final and 8 * count < self._sizer.size):
            self._sizer.record(count, future.seconds, nbytes)
        # Where even one batch is more than a run's share of the budget, fewer runs are made ahead.
        self._runs.depth = min(self._depth, max(self._budget * count // max(nbytes, 1), 2))
        return self._placed(task, runs)

    def _placed(self, task: _Task, runs: list[Run]) -> list[_Entry]:
        """The runs with their places in the stream, and then an error or what is left to do."""
        assignment, opened, first, last, final, _ = task
        entries: list[_Entry] = []
        for run in runs:
            causes, refusal = [problem for _, problem in run.problems] or opened.problems, None
            if run.gap and self._workers.rank.tail != "uneven":
                refusal = self._workers.lost_step(causes)
            if refusal and (run.gap > 1 or opened.window is None):
                return [*entries, refusal]
            after, window = first + len(run.batch_stats) + run.gap, assignment.anchor
            if run.problems or opened.problems:
                run = run._replace(problems=self._counted(run, assignment, opened, first))
            run = run._replace(
                batches=self._output.stage(run.batches) if self._output else run.batches,
                repeated=assignment.repeat is not None,
                at=None if window is None else (window, first),
                then=None if window is None else (window, after),
                by_source=opened.by_source and opened.by_source.run(first, after),
            )
            if final and after >= last:
                counted = assignment.last is not None
                run = run._replace(
                    then=None if window is None else (window + 1, 0),
                    dropped_rows=assignment.dropped_rows if counted else opened.dropped_rows,
                    ending=assignment.ending,
                )
            if run.failure:
                before = (
                    [run._replace(failure=None)] if len(run.batch_stats) or run.problems else []
                )
                return [*entries, *before, run.failure.rebuild()]
            entries.append(_Lost(task, first, run, refusal) if refusal else run)
            first = after
        return [*entries, task._replace(first=first)] if first < last else entries

    def _counted(
        self, run: Run, assignment: Assignment, opened: Opened, first: int
    ) -> tuple[tuple[int, Problem], ...]:
        """The problems to count for a run that begins at batch `first`. A skipped row must count
        once over all ranks. So a repeated batch counts none, and a row that is in no batch counts
        with the first batch of its window."""
        problems, repeats = run.problems, assignment.repeat is not None
        if repeats:
            problems = tuple((due, problem._replace(rows=0)) for due, problem in problems)
        made = len(run.batch_stats)
        # With steps, the schedule has given a window's problems to one rank.
        if first or (repeats and not self._workers.options.steps) or (run.failure and not made):
            return problems
        return (*problems, *((min(made, 1), problem) for problem in opened.problems))

    def _substitute(self, lost: _Lost) -> Run | BaseException:
        """The gap, filled with another batch as a repeat."""
        from shardloader.collate.substitutes import make_substitute

        (assignment, opened, *_, epoch), batch, gap, refusal = lost
        make = partial(self._make, epoch=epoch)
        request = RunRequest(batch, batch + 1, assignment.repeat, self._most_bytes)
        for spare in self._reader.spares(assignment.request, opened, batch):
            wanted = make, opened.window, request, spare.window, spare.batches, self._memory
            run = self._executor.submit(BATCH, make_substitute, *wanted, label=spare.label).result()
            if run is None:
                continue
            if run.failure:
                return run.failure.rebuild()  # type: ignore[no-any-return]
            return gap._replace(
                batches=self._output.stage(run.batches) if self._output else run.batches,
                batch_stats=run.batch_stats,
                gap=0,
                problems=tuple((1, problem) for _, problem in gap.problems),
                repeated=True,
            )
        return refusal

    def _recover(self, crash: _Crash) -> list[_Entry]:
        """Name the rows that the worker died on, and deliver the run's batches before them."""
        task, (batch, row) = crash.task, crash.progress
        window: SharedValue[Window] | Any = task.opened.window
        where = window.get().describe(batch, row) if batch >= 0 else task.opened.label
        before: _Outcome = []
        if batch > task.first:
            before = self._start(task._replace(last=batch, final=False)).result()
        if isinstance(before, _Crash):
            return self._recover(before)
        return [*before, WorkerError(f"{where}: making the batch {crash.cause}")]


def _send(context: object, made: Future[_Outcome]) -> _Outcome:
    outcome = made.result()
    for entry in () if isinstance(outcome, _Crash) else outcome:
        if isinstance(entry, Run):
            entry.batches.send()
    return outcome
