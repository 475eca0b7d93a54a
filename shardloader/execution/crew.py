"""The crew: tiers of workers that run tasks, and are replaced when they die.

It has no thread. Replies are read, and workers supervised, when its owner polls or waits.
"""

import itertools
import os
import select
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic, perf_counter
from typing import Any

from shardloader.errors import WorkerError
from shardloader.execution.failures import Failure
from shardloader.execution.held import Keep
from shardloader.execution.messages import TRAINER_ARENA, Reply, Start
from shardloader.execution.outbox import Outbox
from shardloader.execution.parcels import Stored
from shardloader.execution.scene import LockedScene, Scene, playing
from shardloader.execution.seat import Seat
from shardloader.execution.tasks import Task
from shardloader.memory import Lessor
from shardloader.memory.arena import IDLE_BYTES

# A dead worker's socket stays open if a child of its own inherited it.
_CHECK_SECONDS = 0.25


def can_start_workers() -> bool:
    """Workers inherit descriptors, which Windows cannot do, and need an interpreter to run."""
    return os.name == "posix" and bool(sys.executable) and not getattr(sys, "frozen", False)


class Crew:
    """Tasks are calls of `fn(context, *args)`. A tier of no workers runs each task in this process,
    when its result is asked for. Only workers that were there from the start may return a `Keep`.
    `lock_memory` page-locks the results of the last tier. `idle_bytes` is the shared memory that
    each worker may keep for reuse."""

    def __init__(
        self,
        context: Any,
        tiers: Mapping[str, int],
        timeout: float | None = None,
        lock_memory: bool = False,
        idle_bytes: int = IDLE_BYTES,
    ) -> None:
        self.restarts = 0
        self.observers: list[Callable[[Task[Any]], None]] = []  # each sees every finished task
        self._context, self._timeout = context, timeout
        self._idle_bytes = min(idle_bytes, IDLE_BYTES)
        self._locked_tier = list(tiers)[-1] if lock_memory and os.name == "posix" else None
        self._numbers, self._arenas = itertools.count(1), itertools.count(TRAINER_ARENA + 1)
        self._owner, self._checked = os.getpid(), monotonic()
        self._outbox = Outbox()
        self._stored_context: Stored | None = None
        self._seats: list[Seat] = []
        self._locked: list[LockedScene] = []
        self._wait = partial(_wait_in, weakref.ref(self))
        self._finalizer = weakref.finalize(self, _end, self._seats, self._outbox, self._locked)
        try:
            for tier, count in tiers.items():
                self._add_seats(tier, count)
            self._start_vacant()
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        """Also true in a fork, to which the workers do not belong."""
        return not self._finalizer.alive or os.getpid() != self._owner

    @property
    def pids(self) -> list[int]:
        return [seat.process.pid for seat in self._seats if seat.process]

    @property
    def leased_bytes(self) -> int:
        return sum(lessor.leased_bytes for lessor in self._lessors())

    @property
    def lock_refused(self) -> bool:
        return any(lessor.lock_refused for lessor in self._lessors())

    def _lessors(self) -> list[Lessor]:
        return [seat.lessor for seat in self._seats] + [scene.lessor for scene in self._locked]

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def resize(self, tier: str, count: int) -> None:
        """Workers that are let go finish their tasks first."""
        seats = self._working(tier)
        for seat in seats[count:]:
            seat.retiring = True
        self._add_seats(tier, count - len(seats))
        self._start_vacant()

    def submit(
        self, tier: str, fn: Callable[..., Any], *args: Any, label: str = "a task"
    ) -> Task[Any]:
        self._check_open()
        task: Task[Any] = Task(next(self._numbers), tier, fn, args, label, self._wait)
        if dropped := self._outbox.collect():
            for seat in self._seats:
                seat.forget += dropped
        if seats := self._working(tier):
            task.call = self._outbox.pack(task)
            self._start_vacant()
            turn = task.number % len(seats)
            min(seats[turn:] + seats[:turn], key=lambda seat: len(seat.queue)).give(task)
        return task

    def poll(self, block: bool = False) -> None:
        """Take in the replies that have come. With `block`, first wait a while for one."""
        self._check_open()
        poller = select.poll() if self._seats else None
        if poller is None:
            return
        for seat in self._seats:
            if seat.process:
                writing = select.POLLOUT if seat.process.has_unsent else 0
                poller.register(seat.process, select.POLLIN | writing)
        events = dict(poller.poll(1000 * _CHECK_SECONDS if block else 0))
        check = monotonic() - self._checked > _CHECK_SECONDS
        for seat in list(self._seats):
            if seat.process and (check or seat.process.fileno() in events):
                self._attend(seat, check)
        if check:
            self._checked = monotonic()

    def wait(self, task: Task[Any]) -> None:
        self._check_open()
        if task.call is None and not task.done:
            self._run_here(task)
        while not task.done:
            self.poll(block=True)

    def _check_open(self) -> None:
        if self.closed:
            raise WorkerError("the workers have been closed, or belong to the parent process")

    def _working(self, tier: str) -> list[Seat]:
        return [seat for seat in self._seats if seat.tier == tier and not seat.retiring]

    def _add_seats(self, tier: str, count: int) -> None:
        if count > 0 and not can_start_workers():
            raise WorkerError("worker processes cannot be started on this system; use no workers")
        for _ in range(count):
            self._seats.append(Seat(tier, next(self._arenas), tier == self._locked_tier))

    def _start_vacant(self) -> None:
        for seat in self._seats:
            if seat.process is None:
                self._start(seat)

    def _start(self, seat: Seat) -> None:
        self._stored_context = self._stored_context or self._outbox.store_context(self._context)
        fds = {TRAINER_ARENA: self._outbox.fd} | {s.arena: s.lessor.fd for s in self._seats}
        seat.start(Start(seat.arena, fds, self._stored_context, seat.lessor.lock, self._idle_bytes))

    def _attend(self, seat: Seat, check: bool) -> None:
        process = seat.process
        assert process
        exited = check and process.exited()  # asked first, so that its last replies are read
        if process.has_unsent:
            process.flush()
        for message in process.receive():
            seat.heard = monotonic()
            if isinstance(message, Reply):
                self._accept(seat, message)
            else:
                seat.became_ready()
        if exited or process.hung_up:
            self._replace(seat, None)
        elif self._timeout is not None and seat.overdue(self._timeout):
            self._replace(seat, self._timeout)
        elif seat.retiring and not seat.queue:
            self._seats.remove(seat)
            seat.close()

    def _replace(self, seat: Seat, timeout: float | None) -> None:
        self.restarts += 1
        given_up = seat.vacate(timeout)
        for task, error in given_up:
            self._finish(task, None, error)
        if seat.queue or not given_up:
            self._start(seat)

    def _accept(self, seat: Seat, reply: Reply) -> None:
        task = seat.queue.popleft()
        assert seat.process and task.number == reply.number
        task.pid, task.started, task.seconds = seat.process.pid, reply.started, reply.seconds
        task.sections = reply.sections
        task.nbytes = reply.outcome.nbytes + (reply.kept.region.used if reply.kept else 0)
        buffers = [seat.lessor.lease(region).array() for region in reply.outcome.regions]
        lease = reply.kept and seat.lessor.lease(reply.kept.region)
        try:
            value = None if task.cancelled else reply.outcome.open(buffers, self._outbox.names)
        except Exception as cause:
            error = WorkerError(f"the result of {task.label} cannot be unpickled: {cause!r}")
            error.__cause__ = cause
            return self._finish(task, None, error)
        if reply.failed and value:
            return self._finish(task, None, value.rebuild())
        if reply.kept and lease:
            value = self._outbox.hold_remote(task, reply.kept, lease, value)
        return self._finish(task, value, None)

    def _run_here(self, task: Task[Any]) -> None:
        if task.tier == self._locked_tier and not self._locked:
            self._locked.append(LockedScene())
        task.pid, task.started = os.getpid(), perf_counter()
        value = error = None
        scene = self._locked[0] if task.tier == self._locked_tier else Scene()
        scene.sections = task.sections
        try:
            with playing(scene):
                value = task.fn(self._context, *task.args)
        except Exception as raised:
            error = Failure.capture(raised).rebuild()
        task.seconds = perf_counter() - task.started
        if isinstance(value, Keep):
            value = self._outbox.hold_local(task, value)
        self._finish(task, value, error)

    def _finish(self, task: Task[Any], value: Any, error: BaseException | None) -> None:
        if task.call:
            self._outbox.free(task.call)
        task.finish(value, error)
        for observer in self.observers:
            observer(task)


def _wait_in(crew: "weakref.ref[Crew]", task: Task[Any]) -> None:
    """Seats hold tasks, so a task that held its crew would keep the workers alive for ever."""
    if (owner := crew()) is None:
        raise WorkerError(f"the workers were closed before {task.label} was done")
    owner.wait(task)


def _end(seats: list[Seat], outbox: Outbox, locked: list[LockedScene]) -> None:
    for seat in seats:
        if seat.process:
            seat.process.kill()
    while seats:
        seats.pop().close()
    while locked:
        locked.pop().lessor.close()
    outbox.close()
