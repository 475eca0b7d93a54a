"""The process executor. One thread hears from the workers, and replaces those that die."""

import itertools
import os
import select
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from shardloader.arguments import MOST_WORKERS, whole_number
from shardloader.errors import WorkerError, ran_out
from shardloader.execution.executor import (
    Executor,
    ThreadExecutor,
    WorkerThread,
    closed_error,
    uninterrupted,
    wait_for,
)
from shardloader.execution.processes.handle import PendingTask, WorkerHandle
from shardloader.execution.processes.messages import TRAINER_ARENA, Reply, Start
from shardloader.execution.processes.payloads import Stored
from shardloader.execution.processes.trainer_arena import TrainerArena
from shardloader.execution.task import Future, Keep, SharedValue
from shardloader.memory.arena import IDLE_BYTES
from shardloader.memory.leases import Lease

# A dead worker's socket stays open if a child of its own inherited it.
_CHECK_SECONDS = 0.25
_CLOSE_SECONDS = 10.0
_RESULTS = "results"


def can_start_workers() -> bool:
    """Workers inherit descriptors, which Windows cannot do, and need an interpreter to run."""
    return os.name == "posix" and bool(sys.executable) and not getattr(sys, "frozen", False)


class ProcessExecutor(Executor):
    """Only workers that were there from the start may return a `Keep`. `lock_memory` page-locks
    the results of the last tier. `idle_bytes` is the shared memory that each worker may keep for
    reuse."""

    kind = "processes"

    def __init__(
        self,
        context: Any,
        tiers: Mapping[str, int],
        timeout: float | None = None,
        lock_memory: bool = False,
        idle_bytes: int = IDLE_BYTES,
    ) -> None:
        if not can_start_workers():
            raise WorkerError("worker processes cannot be started on this system; use no workers")
        super().__init__(context, tiers)
        self._timeout, self._idle_bytes = timeout, min(idle_bytes, IDLE_BYTES)
        self._locked_tier = list(tiers)[-1] if lock_memory else None
        self._arena_numbers = itertools.count(TRAINER_ARENA + 1)
        self._arena = TrainerArena()
        self._workers: list[WorkerHandle] = []
        self._lock = threading.RLock()  # over the workers and the arena
        # Large results are unpickled, and copied by their `then`, side by side and with no lock.
        self._readers = ThreadExecutor(None, {_RESULTS: max(tiers.values(), default=0) or 1})
        self._sleeping = False
        self._threads: list[WorkerThread] = []
        self._alarm: tuple[socket.socket, ...] = ()
        try:
            self._alarm = socket.socketpair()
            self._alarm[1].setblocking(False)
            self._stored_context: Stored = self._arena.store_context(context)
            for tier, count in tiers.items():
                self._add_workers(tier, count)
            self._start_vacant()
            self._threads.append(WorkerThread(self, "supervisor", self._supervise))
        except BaseException as error:
            with self._lock:  # after a Ctrl-C, the supervisor may have started
                self._closed = True
                self._wake()
                self._release(closed_error())
            if isinstance(error, OSError):
                raise _cannot_run(error) from error
            raise

    @property
    def pids(self) -> list[int]:
        return [process.pid for worker in self._workers[:] if (process := worker.process)]

    @property
    def leased_bytes(self) -> int:
        return sum(worker.lessor.leased_bytes for worker in self._workers[:])

    @property
    def lock_refused(self) -> bool:
        return any(worker.lessor.lock_refused for worker in self._workers[:])

    def close(self) -> None:
        self._closed = True
        if os.getpid() != self._owner:  # a fork has no supervisor, and the lock may be held
            self._release(None)
        else:
            self._wake()
            wait_for(self._threads, _CLOSE_SECONDS)
            self._readers.close()

    def resize(self, tier: str, count: int) -> None:
        """Workers that are let go finish their tasks first."""
        if count == self.tiers[tier] or self.closed:
            return
        with self._lock:
            workers, self.tiers[tier] = self._working(tier), count
            for worker in workers[count:]:
                worker.retiring = True
            self._add_workers(tier, max(count - len(workers), 0))
            self._start_vacant()
        self._wake()

    def _start(self, future: Future[Any]) -> None:
        with self._lock:
            if self._closed:
                raise closed_error()
            if dropped := self._arena.collect():
                for worker in self._workers:
                    worker.forget += dropped
            call = self._arena.pack(future)
            future.sent_bytes = call.nbytes
            started, workers = self._start_vacant(), self._working(future.tier)
            turn = future.number % len(workers)
            worker = min(workers[turn:] + workers[:turn], key=lambda worker: len(worker.queue))
            worker.give(PendingTask(future, call, []))
            if started or self._sleeping or (worker.process and worker.process.has_unsent):
                self._wake()

    def _keep(self, future: Future[Any], kept: Keep[Any]) -> SharedValue[Any]:
        with self._lock:
            return self._arena.share_local(future, kept)

    def _working(self, tier: str) -> list[WorkerHandle]:
        return [worker for worker in self._workers if worker.tier == tier and not worker.retiring]

    def _add_workers(self, tier: str, count: int) -> None:
        for _ in range(whole_number(count, "a number of workers", 0, MOST_WORKERS)):
            number = next(self._arena_numbers)
            self._workers.append(WorkerHandle(tier, number, tier == self._locked_tier))

    def _start_vacant(self) -> bool:
        vacant = [worker for worker in self._workers if worker.process is None]
        for worker in vacant:
            uninterrupted(partial(self._start_process, worker))
        return bool(vacant)

    def _start_process(self, worker: WorkerHandle) -> None:
        fds = {TRAINER_ARENA: self._arena.fd} | {w.arena: w.lessor.fd for w in self._workers}
        context, lock = self._stored_context, worker.lessor.lock
        worker.start(Start(worker.arena, fds, context, lock, self._idle_bytes))

    def _wake(self) -> None:
        with suppress(OSError, IndexError):
            self._alarm[1].send(b"!")

    def _supervise(self) -> None:
        error, quiet = closed_error(), False
        checked = now = monotonic()
        try:
            while not self._closed:
                events = self._poll(quiet)
                before, now = now, monotonic()
                with self._lock:
                    check, quiet = now - checked >= _CHECK_SECONDS, not events
                    for worker in self._workers[:]:
                        if now - before > 1.5 * _CHECK_SECONDS:  # the whole job was suspended
                            worker.heard = min(worker.heard + now - before, now)
                        if worker.process and (check or worker.process.fileno() in events):
                            self._attend(worker, check)
                    checked = now if check else checked
        except Exception as cause:
            error = _cannot_run(cause)
        finally:
            with self._lock:
                self._closed = True
                self._release(error)

    def _poll(self, quiet: bool) -> dict[int, int]:
        """After a quiet spell with no tasks, it sleeps until something happens."""
        poller = select.poll()
        poller.register(self._alarm[0], select.POLLIN)
        with self._lock:
            self._sleeping = quiet and not any(worker.queue for worker in self._workers)
            for worker in self._workers:
                if worker.process:
                    writing = select.POLLOUT if worker.process.has_unsent else 0
                    poller.register(worker.process, select.POLLIN | writing)
        events = dict(poller.poll(None if self._sleeping else 1000 * _CHECK_SECONDS))
        if self._alarm[0].fileno() in events:
            self._alarm[0].recv(4096)
        return events

    def _attend(self, worker: WorkerHandle, check: bool) -> None:
        process = worker.process
        assert process
        exited = check and process.exited()  # asked first, so that its last replies are read
        if process.has_unsent:
            process.flush()
        for message in process.receive():
            worker.heard = monotonic()
            if isinstance(message, Reply):
                self._accept(worker, message)
            else:
                worker.became_ready()
        if exited or process.hung_up:
            self._replace(worker, None)
        elif self._timeout is not None and worker.overdue(self._timeout):
            self._replace(worker, self._timeout)
        elif worker.retiring and not worker.queue:
            self._workers.remove(worker)
            worker.close()

    def _replace(self, worker: WorkerHandle, timeout: float | None) -> None:
        self.restarts += 1
        given_up = worker.vacate(timeout)
        for future, call, _ in given_up:
            self._arena.free(call)
            self._finish(future, None, WorkerError(f"{future.label} {future.crash}"))
        if worker.queue or not given_up:
            self._start_process(worker)

    def _accept(self, worker: WorkerHandle, reply: Reply) -> None:
        future, call, _ = worker.queue[0]
        assert worker.process and future.number == reply.number
        future.pid = future.thread = worker.process.pid
        future.started, future.seconds = reply.started, reply.seconds
        future.cpu_seconds, future.sections = reply.cpu_seconds, reply.sections
        future.nbytes = reply.outcome.nbytes + (reply.kept.region.used if reply.kept else 0)
        buffers = [worker.lessor.lease(region).array() for region in reply.outcome.regions]
        lease = reply.kept and worker.lessor.lease(reply.kept.region)
        worker.queue.popleft()
        self._arena.free(call)
        open_result = partial(self._open_result, reply, buffers, lease)
        if reply.foreign and not reply.kept:  # such as MXNet arrays, whose mode belongs to a thread
            future.defer(open_result)
        elif buffers and not reply.kept:
            closed = lambda _: future.finish(None, closed_error())  # noqa: E731 (unless it has run)
            self._readers.submit(_RESULTS, lambda _: open_result(future), then=closed)
        else:
            open_result(future)

    def _open_result(
        self, reply: Reply, buffers: list[Any], lease: Lease | None, future: Future[Any]
    ) -> None:
        try:
            value = None if future.cancelled else reply.outcome.open(buffers, self._arena.names)
        except Exception as cause:
            error = WorkerError(f"the result of {future.label} cannot be unpickled: {cause!r}")
            error.__cause__ = cause
            return self._finish(future, None, error)
        if reply.failed and value:
            return self._finish(future, None, value.rebuild())
        if reply.kept and lease:
            value = self._arena.share_remote(future, reply.kept, lease, value)
        return self._finish(future, value, None)

    def _release(self, error: WorkerError | None) -> None:
        """End the workers, and give `error` to whoever waits for their tasks."""
        for worker in self._workers:
            if worker.process:
                worker.process.kill()
        while self._workers:
            worker = self._workers.pop()
            for future, _, _ in worker.queue if error else ():
                future.finish(None, error)
            worker.close()
        self._readers.close()
        self._arena.close()
        for end in self._alarm:
            end.close()


def _cannot_run(cause: Exception) -> WorkerError:
    remedy = {
        "file descriptors": "each needs three descriptors, so raise `ulimit -n` or use fewer",
        "memory": "memory has run out, so use fewer, or a smaller memory_budget",
    }.get(ran_out(cause) or "")
    error = WorkerError(f"worker processes cannot run ({cause}); {remedy or 'use workers=0'}")
    error.__cause__ = cause
    return error
