"""One pass over a fork's or demux's input, shared by the cursors of its children."""

import threading
import weakref
from collections import deque
from typing import Any

from shardloader.pipes.cursor import capture, restore
from shardloader.pipes.errors import BufferFullError, pull
from shardloader.pipes.scope import Scope

# A child's part in a pass. Elements are kept for it in all but the last.
UNSTARTED, READING, TO_BE_RESTORED, GONE = "unstarted", "reading", "to be restored", "gone"


class SharedPass:
    def __init__(self, pipe: Any, epoch: int, scope: Scope) -> None:
        self.hub = pipe._open(epoch, scope)
        self.status = [UNSTARTED] * pipe.n
        self.taken = [0] * pipe.n
        self._routed = [0] * pipe.n  # below `taken` while a restored child is ahead of the pass
        self._queues: list[deque[Any]] = [deque() for _ in range(pipe.n)]
        self._pending: list[Any] = []  # read, but there was no room for it
        self._capacity = pipe.buffer_size if scope.probe is None else None
        self._levels = [self.hub.gauge(f"child {i}", self._capacity) for i in range(pipe.n)]
        self._lock = threading.RLock()  # children may be read by different threads
        self._late: dict[int, set[int]] = {}  # for each child, the siblings under way when it came
        self._moved: dict[int, SharedPass] = {}

    def home(self, child: int) -> "SharedPass":
        """The pass that a child which joined this one reads now."""
        return self._moved.get(child, self)

    def hand_over(self, newer: "SharedPass", restarting: int) -> None:
        """Move to `newer` the children that joined after `restarting` and have read nothing yet.

        After a peek at b, `zip(a, b)` opens a in the old pass, and b then starts a new one.
        """
        with self._lock:
            for child, before in self._late.items():
                if restarting in before and self.status[child] == READING and not self.taken[child]:
                    newer.enter(child, 0)
                    self.leave(child)
                    self._moved[child] = newer

    def arrive(self, child: int) -> None:
        """Note which siblings are under way, as a child joins from its start."""
        with self._lock:
            self._late[child] = {
                other for other, part in enumerate(self.status) if part == GONE or self.taken[other]
            }

    def take(self, child: int) -> Any:
        with self._lock:
            if child in self._moved:
                return self._moved[child].take(child)
            queue = self._queues[child]
            while not queue:
                self._advance(child)
            self.taken[child] += 1
            self._levels[child].set(len(queue) - 1)
            return queue.popleft()

    def _advance(self, asker: int) -> None:
        # Read before looking for room: at the end of the input, none is needed.
        if not self._pending:
            self._pending.append(pull(self.hub))
        children, item = self.hub.pipe.route(self._pending[0], asker)
        children = [child for child in children if self.status[child] != GONE]
        for child in children:
            if self._capacity is not None and len(self._queues[child]) >= self._capacity:
                raise BufferFullError(
                    f"child {child} of {self.hub.pipe!r} lags {self._capacity} elements behind "
                    f"child {asker}; read it or close its cursor, then go on, or raise "
                    "buffer_size (None lifts the bound)"
                )
        self._pending.clear()
        for child in children:
            self._routed[child] += 1
            if self._routed[child] > self.taken[child]:
                self._queues[child].append(item)
                if child != asker:
                    self._levels[child].set(len(self._queues[child]))

    def enter(self, child: int, taken: int) -> None:
        with self._lock:
            queue = self._queues[child]
            for _ in range(min(taken - self.taken[child], len(queue))):
                queue.popleft()
            self.status[child], self.taken[child] = READING, taken
            self._levels[child].set(len(queue))

    def leave(self, child: int) -> None:
        with self._lock:
            if child in self._moved:
                self._moved[child].leave(child)
                return
            self.status[child] = GONE
            self._queues[child].clear()
            self._levels[child].set(0)
            if set(self.status) == {GONE}:
                self.hub.close()

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            return {
                "hub": capture(self.hub),
                "status": list(self.status),
                "taken": list(self.taken),
                "routed": list(self._routed),
                "queues": [list(queue) for queue in self._queues],
                "pending": list(self._pending),
            }

    def load(self, state: dict[str, Any]) -> None:
        restore(self.hub, state["hub"])
        self.status = [TO_BE_RESTORED if part == READING else part for part in state["status"]]
        self.taken, self._routed, self._pending = state["taken"], state["routed"], state["pending"]
        for queue, level, items in zip(self._queues, self._levels, state["queues"], strict=True):
            queue.extend(items)
            level.set(len(queue))


class PassTable:
    """Where the cursors of one hub's children find each other's pass."""

    def __init__(self) -> None:
        self._passes: list[weakref.ref[SharedPass]] = []  # newest first
        self._awaiting: SharedPass | None = None  # it outlives its cursors, for unstarted children
        self._lock = threading.RLock()

    def join(self, child: Any, epoch: int, scope: Scope) -> SharedPass:
        """The newest pass that this child has not started, else a new one."""
        with self._lock:
            shared = self._find(child.index, epoch, UNSTARTED, 0)
            if shared is None:
                anew = scope.loop and scope.loop.opening  # a new loop may be in the next epoch
                older = [old for old in self._alive() if anew or old.hub.epoch == epoch]
                shared = self._new(child.source, epoch, scope)
                if older:
                    older[0].hand_over(shared, child.index)
            shared.arrive(child.index)
            return self._enter(shared, child.index, 0)

    def awaits(self, child: int) -> bool:
        """Whether the newest pass holds elements for a child that has not started it."""
        return self._awaiting is not None and self._awaiting.status[child] == UNSTARTED

    def rejoin(self, child: Any, state: dict[str, Any], scope: Scope) -> SharedPass:
        """The pass that a sibling has restored, else the one in this child's own state."""
        epoch, taken = state["hub"]["epoch"], state["taken"][child.index]
        with self._lock:
            shared = self._find(child.index, epoch, TO_BE_RESTORED, taken)
            if shared is None:
                shared = self._new(child.source, epoch, scope)
                shared.load(state)
            return self._enter(shared, child.index, taken)

    def _alive(self) -> list[SharedPass]:
        return list(filter(None, (reference() for reference in self._passes)))

    def _find(self, child: int, epoch: int, status: str, taken: int) -> SharedPass | None:
        for shared in self._alive():
            fits = shared.hub.epoch == epoch and shared.taken[child] <= taken
            if fits and shared.status[child] == status:
                return shared
        return None

    def _new(self, hub: Any, epoch: int, scope: Scope) -> SharedPass:
        self._awaiting = shared = SharedPass(hub, epoch, scope)
        self._passes = [weakref.ref(shared), *(old for old in self._passes if old())]
        return shared

    def _enter(self, shared: SharedPass, child: int, taken: int) -> SharedPass:
        shared.enter(child, taken)
        if shared is self._awaiting and set(shared.status) <= {READING, GONE}:
            self._awaiting = None
        return shared
