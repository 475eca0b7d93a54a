"""The trainer's own arena, and its register of the values that are held for workers."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from shardloader.errors import WorkerError
from shardloader.execution.held import Held, Keep
from shardloader.execution.messages import TRAINER_ARENA
from shardloader.execution.parcels import Packer, Parcel, Stored
from shardloader.execution.pickling import Names
from shardloader.execution.tasks import Task
from shardloader.memory import Arena, Lease, shared_file

T = TypeVar("T")


class Outbox:
    def __init__(self) -> None:
        self.fd = -1
        self._arena: Arena | None = None
        self._held: weakref.WeakValueDictionary[int, Held[Any]] = weakref.WeakValueDictionary()
        self._stored: dict[int, Stored] = {}
        self._dropped: deque[int] = deque()  # appended to by the collector, on any thread
        held = self._held
        self.names = Names(lambda number, _: held[number])

    @property
    def arena(self) -> Arena:
        if self._arena is None:
            self.fd = shared_file()
            self._arena = Arena(self.fd, TRAINER_ARENA)
        return self._arena

    def store_context(self, context: Any) -> Stored:
        classes = self.names.classes  # filled while `context` is pickled, and pickled after it
        return _sending(lambda: Stored.make((context, classes), self.arena, [], met=classes))

    def pack(self, task: Task[Any]) -> Parcel:
        return _sending(lambda: Packer(self.arena, self.names.classes).pack((task.fn, task.args)))

    def free(self, call: Parcel) -> None:
        for region in call.regions:
            self.arena.free(region.offset)

    def hold_local(self, task: Task[Any], kept: Keep[Any]) -> Held[Any]:
        """It is copied to shared memory only if a worker needs it."""
        number = task.number

        def store() -> Stored:
            self._stored[number] = Stored.make(kept.value, self.arena, self.names.classes)
            return self._stored[number]

        return self._register(Held(number, lambda: kept.value, store, kept.summary, task.args))

    def hold_remote(self, task: Task[Any], stored: Stored, lease: Lease, summary: Any) -> Held[Any]:
        def open_() -> Any:
            return stored.open(lambda _: lease.private_array(), self.names)

        # The value may name the held values that its task was given, so they must live as long.
        return self._register(Held(task.number, open_, lambda: stored, summary, task.args))

    def _register(self, held: Held[Any]) -> Held[Any]:
        self._held[held.number] = held
        weakref.finalize(held, self._dropped.append, held.number)
        return held

    def collect(self) -> list[int]:
        """The numbers of the held values that were dropped since the last call."""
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
    except WorkerError:
        raise
    except Exception as error:
        raise WorkerError(
            f"a function or value cannot be pickled, so it cannot go to a worker: {error}; "
            "open files and make locks inside the function, or use no workers"
        ) from error
