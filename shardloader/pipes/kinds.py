"""The two kinds of pipe, and the methods that chain stages onto them.

A method has only the signature and the documentation that users see. It names a class in `stages/`,
which checks the arguments and does the work: "Mapper" is in `stages/mapper.py`.
"""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, cast

from shardloader.errors import ConfigError
from shardloader.pipes import cursor as cursors
from shardloader.pipes.pipe import STAGES, Pipe, as_pipe
from shardloader.pipes.readable import Readable, T_co
from shardloader.pipes.scope import Scope

U = TypeVar("U")
Batchify = Callable[[list[Any]], Any]


class IterPipe(Readable[T_co]):
    """A pipe whose elements are read one after another, and the base class of your own stages.

    A pipe describes a stream and never changes: each method returns a new pipe. Each loop reads
    its next pass, in which shuffles differ. `len(pipe)` is exact, or raises `TypeError`.

    To write a stage, keep its arguments in attributes and nest a subclass of `Cursor`. Name in
    the class attribute `settings` the attributes that must be the same for a state to load.

    Example:
        >>> class RunningSum(pipes.IterPipe):
        ...     def __init__(self, source):
        ...         self.source = source
        ...
        ...     class Cursor(pipes.Cursor):
        ...         def start(self):
        ...             self.source, self.total = self.open(self.pipe.source), 0
        ...
        ...         def next(self):
        ...             self.total += next(self.source)
        ...             return self.total
        >>> list(pipes.iterable(range(5)).apply(RunningSum).batch(3, list))
        [[0, 1, 3], [6, 10]]
    """

    kind = "iter"
    Cursor: ClassVar[Any]
    _split: tuple[int, ...] = ()  # for a source that `split` has cut, which part it is

    def __len__(self) -> int:
        raise TypeError(f"{self!r} has no length that is known without reading it")

    def _open(self, epoch: int, scope: Scope) -> "cursors.Cursor[T_co]":
        if not hasattr(self, "Cursor"):
            raise TypeError(f"{self!r} must nest a class Cursor(pipes.Cursor) that defines next()")
        return self.Cursor(self, epoch, scope)  # type: ignore[no-any-return]

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence["IterPipe[T_co]"]:
        """Cut one pass into pipes that can be read apart, such as on different machines.

        The cut is made at the source, and later stages run on each part alone.

        Args:
            count: The most parts to make.
            epoch: The pass to cut. Read each part with `cursor(epoch)`.
            multiple: Sources cut at multiples of this many elements.

        Returns:
            Pipes that together give each element once. A pipe that cannot be cut, such as one
            with `take`, is its own only part.

        Example:
            >>> [list(part) for part in pipes.iterable(range(6)).split(2)]
            [[0, 1, 2], [3, 4, 5]]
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
        """Apply a function to each element, in parallel if asked. The order is always kept.

        Args:
            fn: A function of one element.
            workers: The number of processes or threads. With 0, `fn` runs in the reading thread.
                `"auto"` adds workers while the reader has to wait.
            threads: Whether the workers are threads. That suits a function that releases the GIL.
            seed: Seeds the global generators of `random`, NumPy and torch for each element, so
                that any number of processes, 0 included, gives the same results. Without it,
                processes use the seed 0, and `workers=0` leaves the generators alone.
            timeout: The seconds that one element may take. It needs worker processes.

        Returns:
            A pipe of the results.

        Raises:
            ConfigError: `fn` is not callable, `seed` is given with worker threads, or `timeout`
                without worker processes.
            WorkerError: While reading, an element times out or keeps killing its worker.

        Example:
            >>> list(pipes.iterable(["a", "bc"]).map(len, workers=2, threads=True))
            [1, 2]
        """
        return _iter("Mapper", self, fn, workers, threads, seed, timeout)

    def filter(self, fn: Callable[[T_co], object]) -> "IterPipe[T_co]":
        """Keep the elements that pass a test.

        Args:
            fn: A function of one element, which returns true to keep it.

        Returns:
            A pipe of those elements. It has no `len()`.

        Raises:
            ConfigError: `fn` is not callable.

        Example:
            >>> list(pipes.iterable(range(6)).filter(lambda x: x % 2))
            [1, 3, 5]
        """
        return _iter("Filter", self, fn)

    def flat_map(self, fn: Callable[[T_co], Iterable[U]]) -> "IterPipe[U]":
        """Replace each element with any number of elements.

        Args:
            fn: A function from one element to a list, a generator or a pipe. A restore runs a
                generator again, so it must give the same elements each time.

        Returns:
            A pipe of everything that `fn` gives, in order. It has no `len()`.

        Raises:
            ConfigError: `fn` is not callable.

        Example:
            >>> list(pipes.iterable(["a b", "c"]).flat_map(str.split))
            ['a', 'b', 'c']
        """
        return _iter("FlatMapper", self, fn)

    def shuffle(self, buffer_size: int, seed: int | None = 0) -> "IterPipe[T_co]":
        """Shuffle the stream by drawing each element at random from a buffer.

        Args:
            buffer_size: The elements to hold. A buffer as long as the stream shuffles it fully.
            seed: Decides the order, together with the number of the pass. None picks one now.

        Returns:
            A pipe of the same elements, in a new order for each pass.

        Raises:
            ConfigError: `buffer_size` is not a positive integer, or `seed` is not an integer.

        Example:
            >>> sorted(pipes.iterable(range(5)).shuffle(100, seed=1))
            [0, 1, 2, 3, 4]
        """
        return _iter("Shuffler", self, buffer_size, seed)

    def batch(
        self, size: int, batchify_fn: Batchify | None = None, drop_last: bool = False
    ) -> "IterPipe[Any]":
        """Group consecutive elements into batches.

        Args:
            size: The elements in a batch.
            batchify_fn: A function from a list of elements to a batch. By default they are
                stacked into arrays, within their dicts and tuples. `list` gives plain lists.
            drop_last: Whether to leave out a last batch that is short.

        Returns:
            A pipe of batches.

        Raises:
            ConfigError: `size` is not a positive integer, or `batchify_fn` is not callable.
            DataError: While reading, elements of different shapes cannot be stacked.

        Example:
            >>> list(pipes.iterable(range(5)).batch(2))
            [array([0, 1]), array([2, 3]), array([4])]
        """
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
        """Group elements of similar length into batches, so that they need little padding.

        It sorts a buffer of elements by length, cuts it into batches, and shuffles those.

        Args:
            size: The elements in a batch.
            length_fn: A function that gives an element's length. Elements with fields need one.
            batchify_fn: A function from a list of elements to a batch, such as `batchify.Pad()`.
                None stacks them.
            drop_last: Whether to leave out the last elements, if they do not fill a batch.
            buffer_size: The elements to sort at a time; by default enough for 100 batches.
            seed: Decides the order of the batches. None picks one now.

        Returns:
            A pipe of batches.

        Raises:
            ConfigError: `size` is not a positive integer, or the buffer is smaller than a batch.
                While reading, if `length_fn` is `len` and that counts the elements' fields.

        Example:
            >>> sorted(pipes.iterable(["a", "long", "b", "word"]).bucket(2))
            [['a', 'b'], ['long', 'word']]
        """
        return _iter("Bucketer", self, size, length_fn, batchify_fn, drop_last, buffer_size, seed)

    def unbatch(self) -> "IterPipe[Any]":
        """Take batches apart. A batch is a list, an array, or dicts and tuples of those.

        A list holds rows, except in the default batches of `DatasetLoader` and torch's
        `DataLoader`, where it holds fields.

        Returns:
            A pipe of the rows of each batch.

        Raises:
            DataError: While reading, an element is not a batch, or its fields differ in length.
            ConfigError: While reading, a list of arrays could hold either rows or fields.

        Example:
            >>> list(pipes.iterable([{"x": [1, 2], "y": ["a", "b"]}]).unbatch())
            [{'x': 1, 'y': 'a'}, {'x': 2, 'y': 'b'}]
        """
        return _iter("Unbatcher", self)

    def take(self, count: int) -> "IterPipe[T_co]":
        """Stop after a number of elements.

        Args:
            count: The most elements to give.

        Returns:
            A pipe of the first `count` elements.

        Raises:
            ConfigError: `count` is not an integer of 0 or more.

        Example:
            >>> list(pipes.iterable(range(100)).take(3))
            [0, 1, 2]
        """
        return _iter("Taker", self, count)

    def repeat(self, times: int | None = None) -> "IterPipe[T_co]":
        """Read the pipe several times. Each time is a new pass, so shuffles differ.

        Args:
            times: The number of passes. With None, it ends only if a pass is empty.

        Returns:
            A pipe of one pass after another.

        Raises:
            ConfigError: `times` is neither None nor an integer of 0 or more.

        Example:
            >>> list(pipes.iterable([1, 2]).repeat().take(5))
            [1, 2, 1, 2, 1]
        """
        return _iter("Repeater", self, times)

    def shard(self, num_parts: int, part_index: int) -> "IterPipe[T_co]":
        """Keep one of several interleaved parts of the stream, such as one for each rank.

        Earlier stages still make every element, so put it ahead of the costly ones.

        Args:
            num_parts: The number of parts.
            part_index: The part to keep, from 0.

        Returns:
            A pipe of every `num_parts`-th element, starting at `part_index`.

        Raises:
            ConfigError: `part_index` is not an integer from 0 to `num_parts - 1`. While reading
                in a job of several processes, if the stream is this part already, or was shuffled
                with `seed=None`.

        Example:
            >>> list(pipes.iterable(range(7)).shard(3, 1))
            [1, 4]
        """
        return _iter("Sharder", self, num_parts, part_index)

    def prefetch(self, buffer_size: int = 2) -> "IterPipe[T_co]":
        """Run the earlier stages in a background thread, ahead of the reader.

        Args:
            buffer_size: The elements to keep ready.

        Returns:
            A pipe of the same elements.

        Raises:
            ConfigError: `buffer_size` is not a positive integer.

        Example:
            >>> list(pipes.iterable(range(3)).map(str).prefetch(2))
            ['0', '1', '2']
        """
        return _iter("Prefetcher", self, buffer_size)

    def convert(
        self, output: str = "numpy", pin_memory: bool = False, device: Any = None
    ) -> "IterPipe[Any]":
        """Convert the NumPy arrays in each element to the arrays of a framework.

        Args:
            output: `"numpy"`, `"torch"`, `"jax"` or `"mxnet"`.
            pin_memory: Whether the arrays come in page-locked memory.
            device: Where to move them.

        Returns:
            A pipe of elements with the same structure.

        Raises:
            ConfigError: `output` is unknown or is not installed, or `device` does not suit it.

        Example:
            >>> list(pipes.iterable(range(4)).batch(2).convert("torch"))
            [tensor([0, 1]), tensor([2, 3])]
        """
        return _iter("Converter", self, output, pin_memory, device)

    def fork(
        self, n: int, buffer_size: int | None = 1000, copy: bool = False
    ) -> tuple["IterPipe[T_co]", ...]:
        """Make several pipes that each give every element, while this one is read only once.

        Args:
            n: The number of pipes.
            buffer_size: How many elements one of them may be ahead of another; None for any.
            copy: Whether each gets writable copies of NumPy arrays, and not read-only views.

        Returns:
            The `n` pipes.

        Raises:
            ConfigError: `n` or `buffer_size` is not a positive integer.
            BufferFullError: While reading, one pipe gets too far ahead.

        Example:
            >>> inputs, targets = pipes.iterable([1, 2]).fork(2)
            >>> list(pipes.zip(inputs, targets.map(lambda x: -x)))
            [(1, -1), (2, -2)]
        """
        return tuple(STAGES["iter.Fork"](self, n, buffer_size, copy).children())

    def demux(
        self, n: int, classify: Callable[[T_co], int | None], buffer_size: int | None = 1000
    ) -> tuple["IterPipe[T_co]", ...]:
        """Send each element to one of several pipes, while this one is read only once.

        Args:
            n: The number of pipes.
            classify: A function from an element to the number of its pipe, or to None to drop it.
            buffer_size: How many elements may wait for pipes that are behind; None for any.

        Returns:
            The `n` pipes.

        Raises:
            ConfigError: `n` or `buffer_size` is not a positive integer, or `classify` is not
                callable.
            DataError: While reading, `classify` gives something other than a pipe's number.
            BufferFullError: While reading, too many elements wait for another pipe.

        Example:
            >>> even, odd = pipes.iterable(range(6)).demux(2, lambda x: x % 2)
            >>> list(even), list(odd)
            ([0, 2, 4], [1, 3, 5])
        """
        return tuple(STAGES["iter.Demux"](self, n, classify, buffer_size).children())

    def with_spec(self, element_spec: Any) -> "IterPipe[T_co]":
        """Declare the pipe's `element_spec`, and check each element against it.

        Args:
            element_spec: An `ArraySpec`, or dicts and tuples of them.

        Returns:
            A pipe of the same elements.

        Raises:
            ConfigError: `element_spec` holds something else.
            DataError: While reading, an element does not fit.

        Example:
            >>> pipe = pipes.iterable([[1], [2, 3]]).with_spec(pipes.ArraySpec("int64", (None,)))
            >>> list(pipe)
            [[1], [2, 3]]
        """
        return _iter("Declared", self, element_spec)

    def to_map(self, key_fn: Callable[[T_co], Any] | None = None) -> "MapPipe[T_co]":
        """Make the elements available by index. All are read into memory at first use.

        Args:
            key_fn: A function from an element to its index. By default that is its position.

        Returns:
            A `MapPipe` of the elements.

        Raises:
            ConfigError: `key_fn` is not callable.
            DataError: At first use, two elements have the same key.

        Example:
            >>> pipes.iterable(["apple", "pear"]).to_map(lambda word: word[0])["p"]
            'pear'
        """
        return _map("Table", self, key_fn)


class MapPipe(Readable[T_co]):
    """A pipe whose elements are read by index, like a map-style dataset in torch.

    `pipes.sequence` makes one from a list or a dataset, and `to_iter` turns one into a stream. A
    subclass defines `__getitem__` and `__len__`, and may add `__getitems__` to read a whole batch.

    Example:
        >>> class Squares(pipes.MapPipe):
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def __getitem__(self, index):
        ...         return index * index
        >>> Squares()[3], list(Squares())
        (9, [0, 1, 4, 9])
    """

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
        """List the valid indices. Override it if they are not 0, 1, 2 and so on.

        Returns:
            Every index, in order.

        Example:
            >>> pipes.sequence({"a": 1, "b": 2}).indices()
            ['a', 'b']
        """
        return range(len(self))

    def _open(self, epoch: int, scope: Scope) -> "cursors.Cursor[T_co]":
        return self.to_iter()._open(epoch, scope)

    def map(self, fn: Callable[[T_co], U], workers: int = 0) -> "MapPipe[U]":
        """Apply a function to an element each time that it is read.

        Args:
            fn: A function of one element.
            workers: Must be 0. For workers, use `to_iter().map(fn, workers=...)`.

        Returns:
            A `MapPipe` of the results, with the same indices.

        Raises:
            ConfigError: `fn` is not callable, or `workers` is not 0.

        Example:
            >>> pipes.sequence(["a", "b"]).map(str.upper)[1]
            'B'
        """
        if workers:
            raise ConfigError(
                f"{self!r} is read one index at a time, so workers have nothing to read ahead; "
                f"use .to_iter().map(fn, workers={workers!r})"
            )
        return _map("Mapper", self, fn)

    def batch(
        self, size: int, batchify_fn: Batchify | None = None, drop_last: bool = False
    ) -> "MapPipe[Any]":
        """Group consecutive elements into batches, each read with one call of `__getitems__`.

        Args:
            size: The elements in a batch.
            batchify_fn: A function from a list of elements to a batch. By default they are
                stacked into arrays, within their dicts and tuples.
            drop_last: Whether to leave out a last batch that is short.

        Returns:
            A `MapPipe` whose index is the number of a batch.

        Raises:
            ConfigError: `size` is not a positive integer, or `batchify_fn` is not callable.

        Example:
            >>> pipes.sequence(range(10)).batch(4)[2]
            array([8, 9])
        """
        return _map("Batcher", self, size, batchify_fn, drop_last)

    def to_iter(self, sampler: Iterable[Any] | None = None, seed: int = 0) -> IterPipe[Any]:
        """Read the elements as a stream, in the order of a sampler.

        Args:
            sampler: Any iterable of indices; by default all, in order. Where it gives a list of
                indices, the stream has a list of elements.
            seed: Seeds a sampler that has no seed of its own.

        Returns:
            An `IterPipe` of the elements.

        Raises:
            ConfigError: `sampler` is a class, or `seed` is not an integer.

        Example:
            >>> list(pipes.sequence("abc").to_iter([[2, 0], [1]]))
            [['c', 'a'], ['b']]
        """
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
