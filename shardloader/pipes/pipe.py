"""What every stage has: a name, inputs, the line that built it, and pickling."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar

from shardloader import legacy, pickles
from shardloader.errors import ConfigError
from shardloader.execution.tracebacks import PACKAGE
from shardloader.ordering import in_plan, resolve_seed
from shardloader.pipes.cloudpickled import Cloudpickled
from shardloader.pipes.errors import note_stage
from shardloader.pipes.scope import current_scope

R = TypeVar("R")
_NESTED_STAGES = 16  # that a pickler recurses through at most
#: The package's own stages by their names in graphs, states and pickles, such as "iter.Mapper".
#: Stages subclass the two kinds of pipe, whose methods therefore find them here, with no import.
STAGES: dict[str, Any] = {}


class Pipe:
    """An immutable recipe. Subclass `IterPipe` or `MapPipe`, and keep inputs in attributes."""

    kind: ClassVar[str]
    #: Attributes that shape the stream: a state saved under other values is refused.
    settings: ClassVar[tuple[str, ...]] = ()

    #: Whether its attributes are data, which are not to be searched for inputs.
    _is_source = False
    #: Whether its order differs from pass to pass.
    _shuffles = False
    #: Whether it gives one element for each that it reads, in their order.
    _in_step = False
    #: Whether readers elsewhere share its passes, so that a loop which is left does not end one.
    _shared = False
    #: Whether it seeds the global generators on the thread that reads it.
    _seeds_inline = False
    #: For a child of a fork or demux, the stage that it shares with its siblings.
    _hub: Any = None

    built_at: str
    _cache: dict[str, Any]  # worked out on demand, and never pickled or copied

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        pipe = super().__new__(cls)
        pipe.built_at = _callers_line()
        pipe._cache = {}
        return pipe

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("shardloader.") and hasattr(cls, "kind"):
            STAGES[cls._stage_name()] = cls
        for name, where in _NOTED.items():
            if inspect.isfunction(method := vars(cls).get(name)):
                setattr(cls, name, _noted(method, where))

    def inputs(self) -> Sequence["Pipe"]:
        """List the pipes that this one reads. Override it if they are not in its attributes.

        Returns:
            By default the pipes in its attributes, including those in lists, tuples and dicts.

        Example:
            >>> source = pipes.iterable(range(3))
            >>> source.map(str).inputs() == (source,)
            True
        """
        if "inputs" not in self._cache:
            values = [] if self._is_source else list(self._attributes().values())
            self._cache["inputs"] = _pipes_in(values)
        return self._cache["inputs"]  # type: ignore[no-any-return]

    def tiers(self) -> Sequence[tuple[str, str]]:
        """List inner steps for graphs to draw ahead of this stage. Override it to show some.

        Returns:
            A (name, detail) pair for each step, in order. By default there are none.

        Example:
            >>> class Download(pipes.IterPipe):
            ...     def tiers(self):
            ...         return [("fetch", "8 threads")]
            >>> pipes.traverse(Download())
            Graph(iter.Download/fetch, iter.Download)
        """
        return ()

    def extra_repr(self) -> str:
        """Describe this stage's arguments for `repr`, graphs and error notes. Override it freely.

        Returns:
            The text between the brackets. By default, the attributes named in `settings`.

        Example:
            >>> pipes.iterable(range(9)).take(3).extra_repr()
            'count=3'
        """
        return self._describe_settings()

    def apply(self, fn: Callable[[Self], R]) -> R:
        """Call a function on this pipe, so that a stage of your own fits in a chain of calls.

        Args:
            fn: A function or a class that takes a pipe.

        Returns:
            `fn(self)`.

        Example:
            >>> def in_pairs(pipe):
            ...     return pipe.batch(2, list)
            >>> list(pipes.iterable(range(4)).apply(in_pairs))
            [[0, 1], [2, 3]]
        """
        return fn(self)

    @classmethod
    def _stage_name(cls) -> str:
        return f"{cls.kind}.{cls.__name__}"

    def _division(self) -> tuple[int, int]:
        """Which part of its data it gives, such as a rank's, and of how many."""
        return 0, 1

    def _resolve_seed(self, seed: int | None) -> int:
        if seed is None and not in_plan():
            self._cache["seeded in"] = os.getpid()  # processes that it forks have the same
        return resolve_seed(seed)

    def _begin_loop(self, loop: Any, shuffled: bool, parts: int) -> int | None:
        """For a loader, take part in a new loop, and say in which epoch."""
        return None

    def _saved_order(self) -> Any:
        """How it shuffles or draws, where releases differ. A state holds it from the start."""
        return None

    def _use_order(self, order: Any) -> None:
        """Draw as a state says in all later passes: by a `_saved_order`, or by `OLD_ORDER`
        from `legacy/pipes.py`."""

    def _describe_settings(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self.settings)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    def _detail(self) -> str:
        try:
            return str(self.extra_repr())
        except Exception:  # errors are reported with this text, so it must not fail too
            return "..."

    def __repr__(self) -> str:
        return f"{self._stage_name()}({self._detail()})"

    def __bool__(self) -> bool:
        return True

    def __copy__(self) -> Self:
        return self._with()

    def _with(self, **attributes: Any) -> Self:
        """A copy in which these attributes differ."""
        twin = Pipe.__new__(type(self))
        vars(twin).update(self._attributes(), **attributes)
        return twin

    def __getstate__(self) -> Any:
        return self._attributes()

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__getstate__()
        if isinstance(state, dict):
            state = {
                name: Cloudpickled(value, Pipe, self, name)
                for name, value in state.items()
                if name != "_cache"
            }
            if self._depth() % _NESTED_STAGES == 0:
                state = {"_cache": _InputsFirst(upstream([self])[:-1]), **state}
        name = self._stage_name()
        own = STAGES.get(name) is type(self)
        cls = name if own else Cloudpickled(type(self), Pipe, self, "__class__")
        return *pickles.reduced("pipe", cls), state

    def _depth(self) -> int:
        if "depth" not in self._cache:
            for stage in upstream([self]):
                below = [source._cache.get("depth", 0) for source in stage.inputs()]
                stage._cache["depth"] = 1 + max(below, default=0)
        return self._cache["depth"]  # type: ignore[no-any-return]


class _InputsFirst:
    """Makes a long chain pickle from its source onwards, so that the pickler does not recurse
    through all of it. It unpickles as an empty `_cache`."""

    def __init__(self, stages: list[Pipe]) -> None:
        self.stages = stages

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("empty cache", self.stages)


def empty_cache(stages: list[Pipe]) -> dict[str, Any]:
    return {}


def upstream(roots: Sequence[Pipe]) -> list[Pipe]:
    """The roots and all they read, inputs first. It does not recurse, so chains may be long."""
    order = []
    seen = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        pipe, inputs_done = stack.pop()
        if inputs_done:
            order.append(pipe)
        elif id(pipe) not in seen:
            seen.add(id(pipe))
            stack.append((pipe, True))
            stack += [(source, False) for source in reversed(pipe.inputs())]
    return order


def known_length(pipe: Any) -> int | None:
    try:
        return len(pipe)
    except TypeError:
        return None


def blank(cls: Any) -> Pipe:
    """A pipe for a pickle to fill, of a user's class or of the stage with this name."""
    kind: type[Pipe] = (STAGES.get(cls) or pickles.find(cls)) if isinstance(cls, str) else cls
    return Pipe.__new__(kind)


def _callers_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def _pipes_in(values: list[Any]) -> tuple[Pipe, ...]:
    found: list[Pipe] = []
    seen = set()
    stack = values[::-1]
    while stack:
        value = stack.pop()
        if isinstance(value, Pipe | dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Pipe):
                found.append(value)
            else:
                stack.extend(reversed(value.values() if isinstance(value, dict) else value))
    return tuple(found)


_NOTED: dict[str, Callable[..., str]] = {
    "__len__": lambda: "in len()",
    "__getitem__": lambda index: f"at index {index!r:.80}",
    "__getitems__": lambda indices: f"at indices {indices!r:.80}",
}


def _noted(method: Callable[..., Any], where: Callable[..., str]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(pipe: Pipe, *args: Any) -> Any:
        try:
            wrap = current_scope().wrap if args else None
            return (wrap(pipe, method) if wrap else method)(pipe, *args)
        except Exception as error:
            if isinstance(error, StopIteration):  # it would pass for the end of the stream
                raise RuntimeError(f"{pipe!r} raised StopIteration {where(*args)}") from error
            note_stage(error, pipe, lambda: where(*args), method)
            raise

    return call


def function_name(fn: Any) -> str:
    """A short name that is the same from run to run, and never calls the user's `repr`."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__


def function(fn: Any, name: str) -> Callable[..., Any]:
    """`fn`, if it can be called."""
    if not callable(fn):
        raise ConfigError(f"{name} must be a function, not {fn!r:.80}")
    return fn  # type: ignore[no-any-return]


def as_pipe(value: Any) -> Pipe:
    """A pipe itself, or the `.pipe` of a loader or a cursor."""
    pipe = value if isinstance(value, Pipe) else getattr(value, "pipe", None)
    if not isinstance(pipe, Pipe):
        raise ConfigError(
            f"expected a pipe or a loader, got {type(value).__name__}; "
            "wrap data in pipes.iterable() or pipes.sequence()"
        )
    return pipe


legacy.add_old_names(__name__)
