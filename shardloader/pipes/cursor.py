"""One pass over a stage. A stage writes `start` and `next`; the rest is added around them."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from shardloader.execution import BufferStats, Gauge
from shardloader.pipes import state as states
from shardloader.pipes.blame import BufferFullError, blame
from shardloader.pipes.graph import traverse
from shardloader.pipes.packing import Packed
from shardloader.pipes.pipe import Pipe
from shardloader.pipes.scope import Scope, current_scope

if TYPE_CHECKING:
    from shardloader.pipes.kinds import Readable

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")

#: The cursor whose `start` is running: it adopts those that plain `iter()` opens meanwhile.
starting: ContextVar["Cursor[Any] | None"] = ContextVar("shardloader_starting", default=None)


class Work(NamedTuple):
    """What a stage's workers have done in this pass."""

    workers: int
    seconds: float
    nbytes: int
    restarts: int


class Cursor(Generic[T_co]):
    """An iterator over a pipe that can be saved, restored, pickled and closed at any moment."""

    # Slots keep our own fields out of `vars(self)`, which is the stage's state.
    __slots__ = (
        *("pipe", "_epoch", "_scope", "_step", "_delivered", "_status"),
        *("_opened", "_gauges", "_resources", "_release", "__weakref__"),
    )

    #: Attributes that `start` makes anew, and that the default state leaves out.
    transient: ClassVar[tuple[str, ...]] = ()
    pipe: Any
    _release: Callable[[], object] | None

    def __init__(self, pipe: Pipe, epoch: int, scope: Scope | None = None) -> None:
        self.pipe = pipe
        self._epoch = epoch
        self._scope = scope or current_scope()
        self._begin()

    # What a stage implements

    def start(self) -> None:
        """Open inputs and set attributes. It also runs before a restore, so keep it cheap."""

    def next(self) -> T_co:
        """The next element, or raise StopIteration."""
        raise NotImplementedError(f"{type(self).__qualname__} must define next()")

    def get_state(self) -> dict[str, Any]:
        """Values and input cursors by name. The caller copies them."""
        own = getattr(self, "__dict__", {})
        return {name: value for name, value in own.items() if name not in self.transient}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over what `get_state` gave, straight after `start`."""
        for name, value in state.items():
            setattr(self, name, value)

    def buffers(self) -> Sequence[BufferStats]:
        """This stage's own buffers: by default those made by `gauge`."""
        return [gauge.stats() for gauge in self._gauges]

    def work(self) -> Work | None:
        """What this stage's workers have done, if it has any."""
        return None

    # What a stage calls

    @property
    def epoch(self) -> int:
        """Which pass this is. Draw randomness from it, and each pass differs yet restores."""
        return self._epoch

    @property
    def delivered(self) -> int:
        """The number of elements so far, counting those that were errors."""
        return self._delivered

    def open(self, pipe: "Readable[U]", epoch: int | None = None) -> "Cursor[U]":
        """A cursor over an input, closed together with this one."""
        child = pipe._open(self._epoch if epoch is None else epoch, self._scope)
        self._opened.append(child)
        return child

    def on_close(self, release: Callable[[], object]) -> None:
        """Call `release` once this cursor is closed, exhausted or dropped.

        It must not refer to the cursor, which could then never be dropped.
        """
        if self._release is None:
            self._resources = ExitStack()
            self._release = weakref.finalize(self, self._resources.close)
        self._resources.callback(release)

    def gauge(self, name: str, capacity: int | None) -> Gauge:
        """A buffer that `stats` reports. Call its `set(size)` when the size changes."""
        self._gauges.append(Gauge(name, capacity))
        return self._gauges[-1]

    # What a reader calls

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            item: T_co = self._step(self)
        except StopIteration as stop:
            self._stopped(stop)
            raise
        except Exception as error:
            self._failed(error)
            raise
        self._delivered += 1
        return item

    def state_dict(self) -> dict[str, Any]:
        """The position, with a copy of every element that waits in a buffer."""
        return states.save(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position of this pipe, or of one built the same way."""
        states.load(self, state)

    def stats(self) -> dict[str, list[BufferStats]]:
        """The buffers of this stage and of those it reads, by their names in the graph."""
        names = {id(node.pipe): node.name for node in traverse(self.pipe).nodes}
        found: dict[str, list[BufferStats]] = {}
        cursors: list[Cursor[Any]] = [self]
        seen: set[int] = set()
        for cursor in cursors:
            if buffers := cursor.buffers():
                found.setdefault(names.get(id(cursor.pipe), repr(cursor.pipe)), []).extend(buffers)
            cursors += [below for below in cursor._upstream() if id(below) not in seen]
            seen.update(map(id, cursor._upstream()))
        return found

    def close(self) -> None:
        """End workers and threads, and release what this stage and its inputs hold."""
        self._end("closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.pipe, Packed(self.state_dict(), Pipe, self.pipe, "state"))

    def __repr__(self) -> str:
        return f"<cursor of {self.pipe!r} at element {self._delivered}>"

    # Inner workings

    def _begin(self) -> None:
        step, wrap = type(self).next, self._scope.wrap
        self._step: Callable[[Any], Any] = wrap(self.pipe, step) if wrap else step
        self._delivered = 0
        self._status = "open"
        self._opened: list[Cursor[Any]] = []
        self._gauges: list[Gauge] = []
        self._release = None
        token = starting.set(self)
        try:
            type(self).start(self)
        except Exception as error:
            self.close()
            blame(error, self.pipe, lambda: "while starting", type(self).start)
            raise
        finally:
            starting.reset(token)

    def _end(self, status: str) -> None:
        if self._status != "open":
            return
        self._status, self._step = status, _stop
        try:
            if self._release:
                self._release()
        finally:
            for child in self._opened:
                child.close()

    def _stopped(self, stop: StopIteration) -> None:
        self._end("exhausted")

    def _failed(self, error: Exception) -> None:
        blame(error, self.pipe, self._where, type(self).next)
        if not isinstance(error, BufferFullError):
            self._delivered += 1

    def _element(self) -> str:
        return f"at element {self._delivered}" + (f" of pass {self._epoch}" if self._epoch else "")

    def _where(self) -> str:
        where = self._element()
        if len(self._opened) == 1 and self._opened[0].delivered not in (0, self._delivered + 1):
            where += f", after input element {self._opened[0].delivered - 1}"
        return where

    def _upstream(self) -> Sequence["Cursor[Any]"]:
        return self._opened


def _stop(cursor: Cursor[Any]) -> Any:
    raise StopIteration


def _restore(pipe: "Readable[U]", state: dict[str, Any]) -> Cursor[U]:
    cursor = pipe._open(state["cursor"]["epoch"], current_scope())
    cursor.load_state_dict(state)
    return cursor
