"""The executor interface, and the two kinds that stay in this process."""

import _thread
import atexit
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from time import monotonic, perf_counter, thread_time
from typing import Any, ClassVar, Self

from shardloader.errors import WorkerError
from shardloader.execution.failures import Failure
from shardloader.execution.task import Future, Keep, SharedValue, TaskContext, running

# A thread cannot be stopped, so one that is in a long read or download is left to end by itself.
# At exit it gets longer, since ending the interpreter under it may abort the process.
_CLOSE_SECONDS, _EXIT_SECONDS = 0.5, 5.0


class Executor:
    """Runs tasks, which are calls of `fn(context, *args)`, on named tiers of workers.

    A tier of no workers runs each task on the thread that asks for its result.
    Any thread may submit.
    """

    kind: ClassVar[str]

    def __init__(self, context: Any = None, tiers: Mapping[str, int] = {}) -> None:
        self.context, self.tiers = context, dict(tiers)
        self.restarts = 0
        self.observers: list[Callable[[Future[Any]], None]] = []  # each sees every finished task
        self._numbers = itertools.count(1)
        self._owner, self._closed = os.getpid(), False

    @property
    def closed(self) -> bool:
        """Also true in a fork, to which the workers do not belong."""
        return self._closed or os.getpid() != self._owner

    def submit(
        self,
        tier: str,
        fn: Callable[..., Any],
        *args: Any,
        label: str = "a task",
        then: Callable[[Future[Any]], Any] | None = None,
    ) -> Future[Any]:
        """`label` is what errors call the task. The thread that finishes it calls `then(future)`,
        and what that returns or raises becomes the future's result."""
        if self.closed:
            raise closed_error()
        future: Future[Any] = Future(next(self._numbers), tier, fn, args, label, then)
        if self.tiers.get(tier):
            self._start(future)
        else:
            future.inline, future.run_inline = True, self._run
        return future

    def resize(self, tier: str, count: int) -> None:
        self.tiers[tier] = count

    def close(self) -> None:
        """End the workers. Tasks that they have not begun fail."""
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, future: Future[Any]) -> None:
        raise NotImplementedError

    def _run(self, future: Future[Any]) -> None:
        """Run a task on this thread."""
        future.pid, future.thread = self._owner, threading.get_native_id()
        value, error, future.started = None, None, perf_counter()
        token, cpu = running.set(TaskContext(None, future.sections)), thread_time()
        try:
            value = future.fn(self.context, *future.args)
        except BaseException as raised:
            if future.inline and not isinstance(raised, Exception):
                raise
            error = Failure.capture(raised).rebuild()
        finally:
            running.reset(token)
        future.seconds, future.cpu_seconds = perf_counter() - future.started, thread_time() - cpu
        self._finish(future, self._keep(future, value) if isinstance(value, Keep) else value, error)

    def _keep(self, future: Future[Any], kept: Keep[Any]) -> SharedValue[Any]:
        return SharedValue(future.number, lambda: kept.value, summary=kept.summary)

    def _finish(self, future: Future[Any], value: Any, error: BaseException | None) -> None:
        try:
            for observer in self.observers[:]:
                observer(future)
        except Exception as raised:  # It would end this thread, and later tasks would never run.
            value, error = None, raised
        finally:
            future.finish(value, error)


class InlineExecutor(Executor):
    """Has no workers."""

    kind = "inline"


class ThreadExecutor(Executor):
    """Starts a tier's threads as tasks come. Idle ones sleep until the next."""

    kind = "threads"

    def __init__(self, context: Any = None, tiers: Mapping[str, int] = {}) -> None:
        super().__init__(context, tiers)
        self._queues: dict[str, SimpleQueue[Future[Any] | None]] = {t: SimpleQueue() for t in tiers}
        self._threads: dict[str, list[WorkerThread]] = {tier: [] for tier in tiers}
        self._starting = threading.RLock()

    def close(self, seconds: float | None = _CLOSE_SECONDS) -> None:
        """Waits that long for running tasks, or with None until they are done."""
        if os.getpid() != self._owner:
            return
        self._closed = True
        for queue in self._queues.values():
            queue.put(None)
        wait_for([thread for tier in self._threads.values() for thread in tier], seconds)

    def _start(self, future: Future[Any]) -> None:
        queue, threads = self._queues[future.tier], self._threads[future.tier]
        if len(threads) < self.tiers[future.tier]:
            with self._starting:
                if len(threads) < self.tiers[future.tier]:
                    threads.append(WorkerThread(self, future.tier, lambda: self._work(queue)))
        queue.put(future)
        if self._closed:  # the threads may have ended before it came
            future.finish(None, closed_error())

    def _work(self, queue: "SimpleQueue[Future[Any] | None]") -> None:
        while True:
            if (future := queue.get()) is None:
                return queue.put(None)  # for the next thread
            if future.cancelled or self._closed:
                future.finish(None, closed_error())
            else:
                self._run(future)
            del future  # or its result would live for as long as this thread is idle


class WorkerThread(threading.Thread):
    """A started thread of an executor, which is closed at exit if nobody has done so."""

    def __init__(self, executor: Executor, name: str, target: Callable[[], None]) -> None:
        super().__init__(target=target, name=f"shardloader-{name}", daemon=True)
        self.executor = weakref.ref(executor)
        uninterrupted(self.start)


def uninterrupted(start: Callable[[], object]) -> None:
    """Start threads or processes on a thread that runs no signal handler. A Ctrl-C in the middle
    would leave a lock of `threading` in the wrong state, or a process that nobody reaps."""
    if threading.get_ident() != threading.main_thread().ident:
        start()
        return
    future: Future[object] = Future(0, "", bool, (), "", None)

    def run() -> None:
        try:
            future.finish(start(), None)
        except BaseException as error:
            future.finish(None, error)

    try:
        _thread.start_new_thread(run, ())
    except (RuntimeError, MemoryError) as error:
        future.finish(None, error)
    finally:
        try:
            future.result()
        finally:
            future.result()  # A Ctrl-C is raised only once the start is complete.


def wait_for(threads: list[WorkerThread], seconds: float | None) -> None:
    """The collector may close an executor from a worker thread, which must not wait for others."""
    if not isinstance(threading.current_thread(), WorkerThread):
        deadline = None if seconds is None else monotonic() + seconds
        for thread in threads:
            thread.join(deadline and max(deadline - monotonic(), 0))


@atexit.register
def _close_all() -> None:
    threads = [thread for thread in threading.enumerate() if isinstance(thread, WorkerThread)]
    for executor in filter(None, {thread.executor() for thread in threads}):
        executor.close()
    wait_for([thread for thread in threads if thread.is_alive()], _EXIT_SECONDS)


@contextmanager
def waking_politely() -> Iterator[None]:
    """Woken by a task, a worker would otherwise take the core from the trainer that sent it.
    Woken by the disk, it should have a core at once."""
    lowered = False
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # any other policy is the user's choice
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            lowered = True
    yield
    if lowered:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def closed_error() -> WorkerError:
    return WorkerError("the workers have been closed, or belong to the parent process")
