"""One pass over a stage. A stage writes `start` and `next`; the rest is added around them."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from shardloader import legacy, pickles
from shardloader.errors import CheckpointError
from shardloader.execution.gauge import BufferStats, Gauge
from shardloader.pipes.cloudpickled import Cloudpickled, unsaveable
from shardloader.pipes.errors import BufferFullError, note_stage
from shardloader.pipes.graphs.graph import traverse
from shardloader.pipes.loops import Loop
from shardloader.pipes.nested import like, parts
from shardloader.pipes.pipe import Pipe
from shardloader.pipes.scope import Scope, current_scope
from shardloader.pipes.state import State, accept_state, opened_state, state_of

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


class Openable(Protocol[T_co]):
    """A pipe of either kind."""

    def _open(self, epoch: int, scope: Scope) -> "Cursor[T_co]": ...


class Cursor(Generic[T_co]):
    """An iterator over one pass of a pipe, which can be saved, restored, pickled and closed.

    `iter(pipe)` and `pipe.cursor(epoch)` make one. A stage of your own nests a subclass that
    defines `start` and `next`, as `IterPipe` shows. Its attributes are its state, apart from those
    named in the class attribute `transient`, and `self.pipe` is the stage.

    Example:
        >>> pipe = pipes.iterable(range(5))
        >>> with pipe.cursor() as cursor:
        ...     first, state = next(cursor), cursor.state_dict()
        >>> resumed = pipe.cursor()
        >>> resumed.load_state_dict(state)
        >>> list(resumed)
        [1, 2, 3, 4]
    """

    # Slots keep our own fields out of `vars(self)`, which is the stage's state.
    __slots__ = (
        *("pipe", "_epoch", "_scope", "_step", "_delivered", "_status", "_loop"),
        *("_opened", "_gauges", "_resources", "_release", "__weakref__"),
    )

    #: Attributes that `start` makes anew, and that the default state leaves out.
    transient: ClassVar[tuple[str, ...]] = ()
    pipe: Any
    _step: Callable[[Any], Any]
    _release: Callable[[], object] | None

    def __init__(self, pipe: Pipe, epoch: int, scope: Scope | None = None) -> None:
        self.pipe = pipe
        self._epoch = epoch
        self._scope = scope or current_scope()
        self._loop: Loop | None = None  # if this is the cursor that a loop reads
        self._begin()

    # What a stage implements

    def start(self) -> None:
        """Override this to open inputs and set attributes at the start of a pass.

        It also runs before each restore, so leave costly work to the first `next`.

        Example:
            >>> class Cursor(pipes.Cursor):
            ...     def start(self):
            ...         self.source, self.total = self.open(self.pipe.source), 0
        """

    def next(self) -> T_co:
        """Override this to make the next element. Readers call `next(cursor)` instead.

        Returns:
            The element.

        Raises:
            StopIteration: The pass is over.

        Example:
            >>> class Cursor(pipes.Cursor):
            ...     def next(self):
            ...         return 2 * next(self.source)
        """
        raise NotImplementedError(f"{type(self).__qualname__} must define next()")

    def get_state(self) -> dict[str, Any]:
        """Override this, with `set_state`, to save something other than the cursor's attributes.

        Returns:
            Values and input cursors by name. The caller copies them.

        Example:
            >>> class Cursor(pipes.Cursor):
            ...     def get_state(self):
            ...         return {"offset": self.file.tell()}
        """
        own = getattr(self, "__dict__", {})
        return {name: value for name, value in own.items() if name not in self.transient}

    def set_state(self, state: dict[str, Any]) -> None:
        """Override this to restore what `get_state` saved. It runs straight after `start`.

        Args:
            state: A copy of what `get_state` returned.

        Example:
            >>> class Cursor(pipes.Cursor):
            ...     def set_state(self, state):
            ...         self.file.seek(state["offset"])
        """
        for name, value in state.items():
            setattr(self, name, value)

    def buffers(self) -> Sequence[BufferStats]:
        """Report how full this stage's own buffers are. `stats` collects these.

        Returns:
            An entry for each buffer: by default, for those made by `gauge`.

        Example:
            >>> cursor = iter(pipes.iterable(range(9)).shuffle(4))
            >>> [(buffer.name, buffer.capacity) for buffer in cursor.buffers()]
            [('shuffle', 4)]
        """
        return [gauge.stats() for gauge in self._gauges]

    def work(self) -> Work | None:
        """Report what this stage's workers have done in this pass, for the profiler.

        Returns:
            A named tuple of `workers`, `seconds`, `nbytes` and `restarts`, or None if the stage
            has started no workers.

        Example:
            >>> with iter(pipes.iterable(range(9)).map(str, workers=2, threads=True)) as cursor:
            ...     next(cursor), cursor.work().workers
            ('0', 2)
        """
        return None

    # What a stage calls

    @property
    def epoch(self) -> int:
        """The number of this pass. Seed a random stage from it, so that passes differ."""
        return self._epoch

    @property
    def delivered(self) -> int:
        """The number of elements given so far, including those that raised an error."""
        return self._delivered

    def open(self, pipe: Openable[U], epoch: int | None = None) -> "Cursor[U]":
        """Start reading an input of your stage. Call it in `start`, and keep the result.

        Args:
            pipe: The input.
            epoch: The pass of the input to read; by default this cursor's own.

        Returns:
            A cursor that is closed together with this one. In an attribute, it is also saved.

        Example:
            >>> class Cursor(pipes.Cursor):
            ...     def start(self):
            ...         self.source = self.open(self.pipe.source)
        """
        child = pipe._open(self._epoch if epoch is None else epoch, self._scope)
        self._opened.append(child)
        return child

    def on_close(self, release: Callable[[], object]) -> None:
        """Have a function called once this cursor is closed, exhausted or garbage collected.

        Args:
            release: A function with no arguments. It must not refer to the cursor, which could
                then never be collected.

        Example:
            >>> cursor = iter(pipes.iterable(range(3)))
            >>> cursor.on_close(lambda: print("closed"))
            >>> cursor.close()
            closed
        """
        if self._release is None:
            self._resources = ExitStack()
            self._release = weakref.finalize(self, self._resources.close)
        self._resources.callback(release)

    def gauge(self, name: str, capacity: int | None) -> Gauge:
        """Make a buffer of your stage show in `stats` and in profiles.

        Args:
            name: What to call the buffer.
            capacity: The most that it holds, or None if there is no limit.

        Returns:
            An object whose `set(size)` you call when the size changes. Name its attribute in
            `transient`.

        Example:
            >>> class Cursor(pipes.Cursor):
            ...     transient = ("level",)
            ...
            ...     def start(self):
            ...         self.level = self.gauge("pending", 100)
        """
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
        """Save the position. Call it between elements, and not from a signal handler.

        Returns:
            A dict that can be pickled. It has a copy of every element that waits in a buffer.

        Raises:
            CheckpointError: The cursor is closed, or a stage holds something that cannot be
                saved, such as a running generator.

        Example:
            >>> import pickle
            >>> saved = pickle.dumps(iter(pipes.iterable(range(5))).state_dict())
        """
        if self._status == "closed":
            raise CheckpointError(
                f"the cursor of {self.pipe!r} is closed; take its state before closing it"
            )
        captured, loop = capture(self), self._scope.loop
        if loop and loop.readings:
            captured["readings"] = loop.saved(self.pipe)
        return state_of(self.pipe, captured)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position of this pipe, or of one built the same way.

        Args:
            state: What `state_dict` returned. The numbers of workers may have changed since.

        Raises:
            CheckpointError: The state is of other stages, sizes or seeds, or of a newer version.

        Example:
            >>> cursor = iter(pipes.iterable("abc"))
            >>> first, state, second = next(cursor), cursor.state_dict(), next(cursor)
            >>> cursor.load_state_dict(state)
            >>> list(cursor)
            ['b', 'c']
        """
        captured = accept_state(self.pipe, state)
        try:
            self.close()
            getattr(self, "__dict__", {}).clear()
            self._epoch = captured["epoch"]
            (loop := self._loop or Loop()).restore(self.pipe, captured)
            self._scope = replace(self._scope, loop=loop)
            self._begin()
            self._lead(loop)
            restore(self, captured)
        except BaseException:
            self._step = _unusable
            raise

    def stats(self) -> dict[str, list[BufferStats]]:
        """Report how full the buffers of this stage and of all earlier stages are.

        Returns:
            The buffers of each stage that has any, by the stage's name in the graph.

        Example:
            >>> list(iter(pipes.iterable(range(9)).shuffle(4).batch(2)).stats())
            ['iter.Shuffler']
        """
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
        """End the pass, with its workers and threads. Leaving a `with` block does the same.

        Example:
            >>> cursor = iter(pipes.iterable(range(9)).prefetch())
            >>> cursor.close()
            >>> list(cursor)
            []
        """
        self._end("closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        state = Cloudpickled(self.state_dict(), Pipe, self.pipe, "state")
        return pickles.reduced("cursor", self.pipe, state)

    def __repr__(self) -> str:
        return f"<cursor of {self.pipe!r} at element {self._delivered}>"

    # Inner workings

    def _begin(self) -> None:
        step, wrap = type(self).next, self._scope.wrap
        self._step = wrap(self.pipe, step) if wrap else step
        self._delivered = 0
        self._status = "open"
        self._opened: list[Cursor[Any]] = []
        self._gauges: list[Gauge] = []
        self._release = None
        try:
            with adopting(self):
                type(self).start(self)
        except Exception as error:
            self.close()
            note_stage(error, self.pipe, lambda: "while starting", type(self).start)
            raise

    def _lead(self, loop: Loop) -> None:
        self._loop, self._step = loop, loop.counting(self._step)

    def _end(self, status: str) -> None:
        if self._status != "open":
            return
        if self._loop and status == "exhausted":
            self._loop.finished = True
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
        note_stage(error, self.pipe, self._where, type(self).next)
        if not isinstance(error, BufferFullError):
            self._delivered += 1

    def _element(self) -> str:
        return f"at element {self._delivered}" + (f" of pass {self._epoch}" if self._epoch else "")

    def _where(self) -> str:
        where = self._element()
        if len(self._opened) == 1 and self._opened[0].delivered not in (0, self._delivered + 1):
            where += f", after input element {self._opened[0].delivered - 1}"
        return where

    def _ready(self) -> int:
        """How many of the next elements are made already, so that any thread may take them."""
        return 0

    def _upstream(self) -> Sequence["Cursor[Any]"]:
        return self._opened


@contextmanager
def adopting(parent: Cursor[Any]) -> Iterator[None]:
    """Within the block, `iter(pipe)` opens an input of this cursor, in the same pass."""
    token = starting.set(parent)
    try:
        yield
    finally:
        starting.reset(token)


def _stop(cursor: Cursor[Any]) -> Any:
    raise StopIteration


def reopen(pipe: Openable[U], state: dict[str, Any]) -> Cursor[U]:
    cursor = pipe._open(opened_state(state)[1]["epoch"], current_scope())
    cursor.load_state_dict(state)
    return cursor


def _unusable(cursor: Cursor[Any]) -> Any:
    raise CheckpointError("loading a state into this cursor failed; load another, or iterate anew")


def capture(cursor: Cursor[Any]) -> State:
    """One stage's state. Attributes that hold cursors nest their own states under "inputs"."""
    saved: State = {"epoch": cursor._epoch, "delivered": cursor._delivered}
    if cursor._status != "open":
        return saved
    numbers = {id(pipe): number for number, pipe in enumerate(cursor.pipe.inputs())}

    def nested(child: Cursor[Any]) -> State:
        return {"pipe": numbers.get(id(child.pipe), child.pipe), **capture(child)}

    values, inputs = {}, {}
    memo: dict[int, Any] = {id(cursor.pipe): cursor.pipe}
    for name, value in cursor.get_state().items():
        if isinstance(value, Cursor):
            inputs[name] = nested(value)
        elif _holds_cursors(value):
            inputs[name] = {"each": like(value, map(nested, parts(value)))}
        else:
            try:
                values[name] = copy.deepcopy(value, memo)
            except Exception as error:
                raise unsaveable(cursor.pipe, name, error) from None
    return {**saved, "values": values, "inputs": inputs}


def _holds_cursors(value: Any) -> bool:
    if type(value) not in (list, tuple, dict) or not value:
        return False
    return all(isinstance(part, Cursor) for part in parts(value))


def restore(cursor: Cursor[Any], saved: State) -> None:
    """Bring a cursor that has only been started to a captured state."""
    cursor._delivered = saved["delivered"]
    if "values" not in saved:
        cursor._end("exhausted")
        return
    spare: dict[tuple[int, int], list[Cursor[Any]]] = {}
    for child in reversed(cursor._opened):
        spare.setdefault((id(child.pipe), child.epoch), []).append(child)

    def reopened(inner: State) -> Cursor[Any]:
        pipe = inner["pipe"]
        pipe = cursor.pipe.inputs()[pipe] if isinstance(pipe, int) else pipe
        started = spare.get((id(pipe), inner["epoch"]))
        child = started.pop() if started else cursor.open(pipe, inner["epoch"])
        restore(child, inner)
        return child

    state = copy.deepcopy(saved["values"], {id(cursor.pipe): cursor.pipe})
    for name, inner in saved["inputs"].items():
        each = inner.get("each")
        state[name] = like(each, map(reopened, parts(each))) if each else reopened(inner)
    cursor.set_state(state)


legacy.add_old_names(__name__)
