"""The two kinds of pipe, and the methods that chain stages onto them."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, cast

from shardloader.errors import ConfigError
from shardloader.execution.folding import fold
from shardloader.pipes import cursor as cursors
from shardloader.pipes import spec
from shardloader.pipes.graphs.graph import traverse
from shardloader.pipes.pipe import STAGES, Pipe, as_pipe, upstream
from shardloader.pipes.scope import Scope, current_scope
from shardloader.samplers.arguments import whole_number

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
Batchify = Callable[[list[Any]], Any]
_SAFE_STAGES = 100  # opening one takes seven frames, of the thousand that Python allows by default


class Readable(Pipe, Generic[T_co]):
    """A pipe that can be iterated, which both kinds can."""

    #: False if passes may differ in length, so that `repeat` cannot multiply `len()`.
    steady_length: ClassVar[bool] = True

    @property
    def element_spec(self) -> Any:
        """The nested structure of an element, with an `ArraySpec` for each value."""
        if "spec" not in self._cache:
            self._cache["spec"] = self._known_spec() or [spec.infer(self)]
        return self._cache["spec"][0]

    @element_spec.setter
    def element_spec(self, element_spec: Any) -> None:
        self._declared_spec = [spec.declared(element_spec)]

    def cursor(self, epoch: int = 0) -> "cursors.Cursor[T_co]":
        """A new cursor over the given pass. `iter(pipe)` is pass 0."""
        try:
            return self._open(whole_number(epoch, "epoch", 0), current_scope())
        except RecursionError:
            if (count := len(upstream([self]))) < _SAFE_STAGES:
                raise
            raise ConfigError(
                f"a chain of {count} stages is too deep for Python's recursion limit; "
                "join neighbouring functions into one, or use sys.setrecursionlimit"
            ) from None

    def __iter__(self) -> "cursors.Cursor[T_co]":
        parent = cursors.starting.get()
        try:
            return parent.open(self) if parent else self.cursor()
        except Exception as error:
            fold(error)
            raise

    def _open(self, epoch: int, scope: Scope) -> "cursors.Cursor[T_co]":
        raise NotImplementedError

    def _known_spec(self) -> list[Any]:
        """The spec in a list, if it is known without reading; else an empty list."""
        declared = type(self).element_spec is not Readable.element_spec
        return [self.element_spec] if declared else getattr(self, "_declared_spec", [])

    def _repr_svg_(self) -> str:
        return traverse(self)._repr_svg_()


class IterPipe(Readable[T_co]):
    """A stream of elements. A subclass nests a class `Cursor` that reads one pass."""

    kind = "iter"
    Cursor: ClassVar[Any]

    def __len__(self) -> int:
        raise TypeError(f"{self!r} has no length that is known without reading it")

    def _open(self, epoch: int, scope: Scope) -> "cursors.Cursor[T_co]":
        if not hasattr(self, "Cursor"):
            raise TypeError(f"{self!r} must nest a class Cursor(pipes.Cursor) that defines next()")
        return self.Cursor(self, epoch, scope)  # type: ignore[no-any-return]

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence["IterPipe[T_co]"]:
        """At most `count` pipes that, read at pass `epoch`, give each element of that pass once.

        Sources cut at multiples of `multiple` elements. What cannot be cut is its own one split.
        """
        return [self]

    def map(
        self,
        fn: Callable[[T_co], U],
        workers: int | Literal["auto"] = 0,
        threads: bool = False,
        *,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> "IterPipe[U]":
        """`fn` of each element, in order: in this thread, in worker processes, or in threads."""
        return _iter("Mapper", self, fn, workers, threads, seed, timeout)

    def filter(self, fn: Callable[[T_co], object]) -> "IterPipe[T_co]":
        """The elements for which `fn` is true."""
        return _iter("Filter", self, fn)

    def flat_map(self, fn: Callable[[T_co], Iterable[U]]) -> "IterPipe[U]":
        """Everything in `fn` of each element."""
        return _iter("FlatMapper", self, fn)

    def shuffle(self, buffer_size: int, seed: int | None = 0) -> "IterPipe[T_co]":
        """Elements drawn at random from a sliding buffer, in a new order each pass."""
        return _iter("Shuffler", self, buffer_size, seed)

    def batch(
        self, size: int, batchify_fn: Batchify | None = None, drop_last: bool = False
    ) -> "IterPipe[Any]":
        """`size` elements at a time, stacked into arrays unless `batchify_fn` says otherwise."""
        return _iter("Batcher", self, size, batchify_fn, drop_last)

    def bucket(
        self,
        size: int,
        length_fn: Callable[[Any], Any] = len,
        batchify_fn: Batchify | None = list,
        drop_last: bool = False,
        *,
        buffer_size: int | None = None,
        seed: int | None = 0,
    ) -> "IterPipe[Any]":
        """Batches of elements of like length, cut from `buffer_size` sorted elements at a time."""
        return _iter("Bucketer", self, size, length_fn, batchify_fn, drop_last, buffer_size, seed)

    def unbatch(self) -> "IterPipe[Any]":
        """The rows of each batch: a list, an array, or dicts and tuples of those."""
        return _iter("Unbatcher", self)

    def take(self, count: int) -> "IterPipe[T_co]":
        """The first `count` elements."""
        return _iter("Taker", self, count)

    def repeat(self, times: int | None = None) -> "IterPipe[T_co]":
        """Pass after pass; for ever without `times`."""
        return _iter("Repeater", self, times)

    def shard(self, num_parts: int, part_index: int) -> "IterPipe[T_co]":
        """Every `num_parts`-th element, from `part_index` on."""
        return _iter("Sharder", self, num_parts, part_index)

    def prefetch(self, buffer_size: int = 2) -> "IterPipe[T_co]":
        """The same elements, read ahead by a thread."""
        return _iter("Prefetcher", self, buffer_size)

    def convert(
        self, output: str = "numpy", pin_memory: bool = False, device: Any = None
    ) -> "IterPipe[Any]":
        """Elements with their arrays as torch, JAX or MXNet arrays."""
        return _iter("Converter", self, output, pin_memory, device)

    def fork(
        self, n: int, buffer_size: int | None = 1000, copy: bool = False
    ) -> tuple["IterPipe[T_co]", ...]:
        """`n` pipes that each give every element, from one shared pass."""
        return tuple(STAGES["iter.Fork"](self, n, buffer_size, copy).children())

    def demux(
        self, n: int, classify: Callable[[T_co], int | None], buffer_size: int | None = 1000
    ) -> tuple["IterPipe[T_co]", ...]:
        """`n` pipes from one shared pass; `classify` picks one for each element, or None."""
        return tuple(STAGES["iter.Demux"](self, n, classify, buffer_size).children())

    def with_spec(self, element_spec: Any) -> "IterPipe[T_co]":
        """The same elements with a declared `element_spec`, against which each is checked."""
        return _iter("Declared", self, element_spec)

    def to_map(self, key_fn: Callable[[T_co], Any] | None = None) -> "MapPipe[T_co]":
        """All elements in memory, by `key_fn` or by position. They are read at first use."""
        return _map("Table", self, key_fn)


class MapPipe(Readable[T_co]):
    """Elements by index. A subclass defines `__getitem__` and `__len__`."""

    kind = "map"

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> T_co: ...

        def __len__(self) -> int: ...

    else:

        def __getattr__(self, name):
            if name in vars(IterPipe) and not name.startswith("_"):
                raise AttributeError(f"{name}() is for streams; use .to_iter().{name}(...)")
            return object.__getattribute__(self, name)

    def __getitems__(self, indices: Sequence[Any]) -> Sequence[T_co]:
        """The elements of a whole batch. Override it where one read is cheaper than many."""
        return [self[index] for index in indices]

    def indices(self) -> Sequence[Any]:
        """Every index, in order. Override it where they are not 0, 1, 2, ..."""
        return range(len(self))

    def _open(self, epoch: int, scope: Scope) -> "cursors.Cursor[T_co]":
        return self.to_iter()._open(epoch, scope)

    def map(self, fn: Callable[[T_co], U], workers: int = 0) -> "MapPipe[U]":
        """`fn` of each element, when it is read. Only a stream can be mapped by workers."""
        if workers:
            raise ConfigError(
                f"{self!r} is read one index at a time, so workers have nothing to read ahead; "
                f"use .to_iter().map(fn, workers={workers!r})"
            )
        return _map("Mapper", self, fn)

    def batch(
        self, size: int, batchify_fn: Batchify | None = None, drop_last: bool = False
    ) -> "MapPipe[Any]":
        """Batches by number, each from one whole-batch read."""
        return _map("Batcher", self, size, batchify_fn, drop_last)

    def to_iter(self, sampler: Iterable[Any] | None = None, seed: int = 0) -> IterPipe[Any]:
        """The elements in the sampler's order. A list of indices gives a list of elements."""
        if sampler is None or (isinstance(sampler, Sized) and not isinstance(sampler, Pipe)):
            return _iter("Reader", self, sampler, seed)
        return _iter("Lookup", sampler, self)


def _iter(stage: str, *args: Any) -> IterPipe[Any]:
    return cast("IterPipe[Any]", STAGES[f"iter.{stage}"](*args))


def _map(stage: str, *args: Any) -> MapPipe[Any]:
    return cast("MapPipe[Any]", STAGES[f"map.{stage}"](*args))


def as_iter(value: Any) -> IterPipe[Any]:
    """The stream of a pipe of either kind, or of a loader."""
    pipe: Any = as_pipe(value)
    return pipe.to_iter() if isinstance(pipe, MapPipe) else pipe
