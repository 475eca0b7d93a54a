"""The trainer's own arena, and its register of the values that are shared for workers."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from shardloader.errors import WorkerError, ran_out
from shardloader.execution.pickling import Names
from shardloader.execution.processes.messages import TRAINER_ARENA
from shardloader.execution.processes.payloads import Payload, PayloadWriter, Stored
from shardloader.execution.task import Future, Keep, SharedValue
from shardloader.memory.arena import Arena, shared_file
from shardloader.memory.leases import Lease

T = TypeVar("T")


class TrainerArena:
    def __init__(self) -> None:
        self.fd = -1
        self._arena: Arena | None = None
        self._shared: weakref.WeakValueDictionary[int, SharedValue[Any]] = (
            weakref.WeakValueDictionary()
        )
        self._stored: dict[int, Stored] = {}
        self._dropped: deque[int] = deque()  # appended to by the collector, on any thread
        shared = self._shared
        self.names = Names(lambda number, _: shared[number])

    @property
    def arena(self) -> Arena:
        if self._arena is None:
            self.fd = shared_file()
            self._arena = Arena(self.fd, TRAINER_ARENA)
        return self._arena

    def store_context(self, context: Any) -> Stored:
        classes = self.names.classes  # filled while `context` is pickled, and pickled after it
        return _sending(lambda: Stored.make((context, classes), self.arena, [], met=classes))

    def pack(self, task: Future[Any]) -> Payload:
        return _sending(
            lambda: PayloadWriter(self.arena, self.names.classes).pack((task.fn, task.args))
        )

    def free(self, call: Payload) -> None:
        for region in call.regions:
            self.arena.free(region.offset)

    def share_local(self, task: Future[Any], kept: Keep[Any]) -> SharedValue[Any]:
        """It is copied to shared memory only if a worker needs it."""
        number = task.number

        def store() -> Stored:
            self._stored[number] = Stored.make(kept.value, self.arena, self.names.classes)
            return self._stored[number]

        return self._register(
            SharedValue(number, lambda: kept.value, store, kept.summary, task.args)
        )

    def share_remote(
        self, task: Future[Any], stored: Stored, lease: Lease, summary: Any
    ) -> SharedValue[Any]:
        def open_() -> Any:
            return stored.open(lambda _: lease.private_array(), self.names)

        # The value may name the shared values that its task was given, so they must live as long.
        return self._register(SharedValue(task.number, open_, lambda: stored, summary, task.args))

    def _register(self, shared: SharedValue[Any]) -> SharedValue[Any]:
        self._shared[shared.number] = shared
        weakref.finalize(shared, self._dropped.append, shared.number)
        return shared

    def collect(self) -> list[int]:
        """The numbers of the shared values that were dropped since the last call."""
        numbers = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for number in numbers:
            if stored := self._stored.pop(number, None):
                self.arena.free(stored.region.offset)
        return numbers

    def close(self) -> None:
        if self._arena is not None:
            self._arena = None
            os.close(self.fd)


def _sending(pack: Callable[[], T]) -> T:
    try:
        return pack()
    except Exception as error:
        if isinstance(error, WorkerError) or ran_out(error):
            raise
        raise WorkerError(
            f"a function or value cannot be pickled, so it cannot go to a worker: {error}; "
            "open files and make locks inside the function, or use no workers"
        ) from error
