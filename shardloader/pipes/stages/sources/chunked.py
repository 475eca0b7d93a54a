"""Batches from a reader that gives a chunk of examples at a time."""

import copy
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from shardloader.arguments import whole_number
from shardloader.errors import ConfigError, DataError
from shardloader.execution.epochs import division_of
from shardloader.execution.generators import call_seeded, generators_kept
from shardloader.legacy.pipes import Revised
from shardloader.ordering import derive_seed, kept_apart, planned_seeds
from shardloader.pipes import cursor
from shardloader.pipes.errors import deliver
from shardloader.pipes.kinds import Batchify, IterPipe
from shardloader.pipes.runs import ElementFunction, Parallelism, ParallelMap
from shardloader.pipes.stages.batcher import Batching, stack
from shardloader.pipes.stages.flat_mapper import as_dict, rows_of
from shardloader.pipes.stages.sources.iterable import spans
from shardloader.pipes.stages.sources.sampled import order_of
from shardloader.samplers import RandomSampler, SequentialSampler

_OUR_SAMPLERS = RandomSampler, SequentialSampler  # they leave the global generators alone


class ChunkReader(Protocol):
    def chunk_count(self) -> int: ...

    def read_chunk(self, index: int, /) -> Iterable[Any]: ...


def chunks(
    reader: ChunkReader,
    chunk_sampler: Any = None,
    example_sampler: Any = None,
    batch_size: int = 1,
    preloaders: int = 1,
    cache_size: int = 2048,
    *,
    batchify_fn: Batchify | None = list,
    drop_last: bool = False,
    threads: bool = False,
    seed: int | None = 0,
) -> IterPipe[Any]:
    """Make batches from data that is read a chunk at a time, such as a file at a time.

    Args:
        reader: An object with `chunk_count()` and `read_chunk(index)`. A chunk is an iterable of
            examples, or a dict of columns.
        chunk_sampler: The order of the chunks: a sampler, or a class or function that makes one
            from a size. None is the stored order.
        example_sampler: The same, for the examples within each chunk.
        batch_size: The examples in a batch, which may come from several chunks.
        preloaders: The workers that read chunks ahead; 0 for none. The order does not depend on it.
        cache_size: About how many examples to read ahead. Preloaders always read one chunk ahead.
        batchify_fn: A function from a list of examples to a batch. None stacks them into arrays.
        drop_last: Whether to leave out a last batch that is short.
        threads: Whether the preloaders are threads, and not processes.
        seed: Seeds the samplers that have no seed of their own. None picks one now.

    Returns:
        A pipe of batches.

    Raises:
        ConfigError: `reader` lacks one of its methods, `example_sampler` fits only one size of
            chunk, or a number is out of range.

    Example:
        >>> class Reader:
        ...     def chunk_count(self):
        ...         return 2
        ...
        ...     def read_chunk(self, index):
        ...         return range(10 * index, 10 * index + 3)
        >>> list(pipes.chunks(Reader(), batch_size=4, threads=True))
        [[0, 1, 2, 10], [11, 12]]
    """
    for method in ("chunk_count", "read_chunk"):
        if not callable(getattr(reader, method, None)):
            raise ConfigError(f"a chunk reader needs {method}(), and {reader!r:.80} has none")
    if not (example_sampler is None or callable(example_sampler) or _resizes(example_sampler)):
        raise ConfigError(
            "example_sampler must fit chunks of any size: pass a sampler class such as "
            f"RandomSampler, or a function from a size to indices, not {example_sampler!r:.80}"
        )
    how = Parallelism(whole_number(preloaders, "preloaders", 0), threads)
    pipe = Chunks(reader, chunk_sampler, example_sampler, how, cache_size, seed)
    pipe._set_batching(batch_size, batchify_fn, drop_last)
    return pipe


def _resizes(sampler: Any) -> bool:
    return hasattr(sampler, "reset") and hasattr(sampler, "for_epoch")


def _order(sampler: Any, size: int, epoch: int, seed: int, apart: bool) -> Sequence[int]:
    if sampler is None:
        return range(size)
    if callable(sampler):
        own = derive_seed(seed, epoch, "sampler")
        if sampler in _OUR_SAMPLERS:
            with planned_seeds(own):
                sampler = sampler(size)
        else:
            with generators_kept():
                sampler = call_seeded(kept_apart(own, apart), sampler, size)
    elif _resizes(sampler):
        sampler = copy.copy(sampler)
        sampler.reset(size)
    return order_of(sampler, epoch, seed, apart)


class Chunks(Revised, Batching, IterPipe[Any]):
    settings = ("size", "drop_last", "seed")
    _is_source = True

    def __init__(
        self,
        reader: ChunkReader,
        chunk_sampler: Any,
        example_sampler: Any,
        how: Parallelism,
        cache_size: int,
        seed: int | None,
    ) -> None:
        self.reader, self.how = reader, how
        self.chunk_sampler, self.example_sampler = chunk_sampler, example_sampler
        self.cache_size = whole_number(cache_size, "cache_size")
        self.seed = self._resolve_seed(seed)
        self.current = True
        self.first = 0  # where in the order of chunks this split begins

    def extra_repr(self) -> str:
        return f"{type(self.reader).__name__}, {self.size}, preloaders={self.how.workers}"

    def chunk_order(self, epoch: int) -> list[int]:
        count = whole_number(self.reader.chunk_count(), "chunk_count()", 0)
        order = list(_order(self.chunk_sampler, count, epoch, self.seed, self.current))
        for index in order:
            if not 0 <= index < count:
                raise ConfigError(f"chunk_sampler gave {index!r}, but there are {count} chunks")
        return order

    def examples(self, chunk: Any, epoch: int, place: int) -> "_Examples":
        if not isinstance(chunk, Iterable) and not hasattr(chunk, "__getitem__"):
            raise DataError(f"read_chunk must give the chunk's examples, not {chunk!r:.80}")
        chunk = as_dict(chunk)
        if not (size := _size_of_columns(chunk) if self.batchify_fn is stack else 0):
            chunk = rows_of(chunk) if isinstance(chunk, dict) else list(chunk)
            size = len(chunk)
        turn = derive_seed(epoch, place) >> 1
        order = _order(self.example_sampler, size, turn, self.seed, self.current) if size else ()
        return _Examples(chunk, order)

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[Any]]:
        if self.drop_last:
            return [self]
        order = self.chunk_order(epoch)
        cuts = spans(len(order), count, 1)
        return [self._with(chunk_sampler=order[cut], first=self.first + cut.start) for cut in cuts]

    @property
    def _split(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.first,)

    @property
    def _shuffles(self) -> bool:  # type: ignore[override]
        return self.chunk_sampler is not None or self.example_sampler is not None

    @property
    def _seeds_inline(self) -> bool:  # type: ignore[override]
        foreign = callable(self.example_sampler) and self.example_sampler not in _OUR_SAMPLERS
        return foreign or not self.how.workers

    def _division(self) -> tuple[int, int]:
        return division_of(self.chunk_sampler)

    class Cursor(cursor.Cursor[Any]):
        pipe: "Chunks"
        transient = ("runs", "level", "chunk_size")

        def start(self) -> None:
            self.order: list[int] | None = None
            self.entered = 0  # chunks of `order`; those being preloaded are read again on a restore
            self.examples = _Examples([], ())  # of the last one entered
            self.rows: list[Any] = []
            self.chunk_size = 0  # the largest so far, as a guess at those in flight
            self.runs: ParallelMap | None = None
            self.level = self.gauge("cache", self.pipe.cache_size)

        def next(self) -> Any:
            if self.order is None:
                self.order = self.pipe.chunk_order(self.epoch)
            size = self.pipe.size
            while len(self.rows) < size and (self.examples or self.entered < len(self.order)):
                if not self.examples:
                    self._enter_chunk()
                part = self.examples.take(size - len(self.rows))
                if isinstance(part, dict) and len(next(iter(part.values()))) == size:
                    self._preload()
                    return part
                self.rows += rows_of(part)
            rows, self.rows = self.rows, []
            if not self.pipe.batches_in(len(rows)):
                raise StopIteration
            self._preload()
            return self.pipe.make_batch(rows)

        def get_state(self) -> dict[str, Any]:
            left = rows_of(copy.copy(self.examples).take(len(self.examples)))
            return {**super().get_state(), "examples": left[::-1]}

        def set_state(self, state: dict[str, Any]) -> None:
            left = state["examples"][::-1]
            super().set_state({**state, "examples": _Examples(left, range(len(left)))})

        def _preload(self) -> None:
            if self.runs is not None:
                self.runs.fill()
                self.level.set(self._held(self.runs.in_flight))

        def _enter_chunk(self) -> None:
            pipe = self.pipe
            if self.runs is None:
                seed = None if pipe.how.in_threads else derive_seed("read", pipe.seed, self.epoch)
                function = ElementFunction(_Listing(pipe.reader), seed, pipe.current)
                first, me = pipe.first + self.entered, weakref.proxy(self)
                self.runs = ParallelMap(
                    function, pipe.how, lambda: me._next_chunk(), first, most_items=1
                )
                self.on_close(self.runs.close)
            chunks: deque[Any] = deque()
            self.runs.take(chunks)
            self.entered += 1
            place = pipe.first + self.entered - 1
            self.examples = pipe.examples(deliver(chunks[0]), self.epoch, place)
            self.chunk_size = max(self.chunk_size, len(self.examples))

        def _next_chunk(self) -> int:
            """The number of a chunk to preload, if there is one and the cache has room."""
            order, ahead = self.order or (), self.runs.in_flight if self.runs else 0
            full = ahead and self._held(ahead + 1) > self.pipe.cache_size
            # Until one has come, the size of a chunk is not known.
            early = ahead >= (self.runs.workers if self.runs else 0) > 0 and not self.chunk_size
            if full or early or self.entered + ahead >= len(order):
                raise StopIteration
            return order[self.entered + ahead]

        def _held(self, in_flight: int) -> int:
            return len(self.examples) + in_flight * self.chunk_size

        def work(self) -> cursor.Work | None:
            return self.runs.work() if self.runs else None

        def _where(self) -> str:
            if not (self.order and self.entered):
                return self._element()
            return f"{self._element()}, after reaching chunk {self.order[self.entered - 1]}"


class _Examples:
    """What is left of a chunk, which is a list of examples or a dict of arrays, in an order."""

    def __init__(self, chunk: list[Any] | dict[Any, Any], order: Sequence[int]) -> None:
        self._chunk = chunk if isinstance(chunk, dict) else [chunk[index] for index in order]
        self._order, self._taken = np.array(order, np.intp), 0

    def __len__(self) -> int:
        return len(self._order) - self._taken

    def take(self, count: int) -> Any:
        """Up to so many examples, in the chunk's own form."""
        part = slice(self._taken, self._taken + min(count, len(self)))
        self._taken = part.stop
        if isinstance(self._chunk, list):
            return self._chunk[part]
        return {name: column.take(self._order[part], 0) for name, column in self._chunk.items()}


def _size_of_columns(chunk: Any) -> int:
    """The examples in a dict of arrays of numbers, whose rows need not be taken apart only to be
    stacked again. It is 0 for any other chunk."""
    if not isinstance(chunk, dict) or any(type(c) is not np.ndarray for c in chunk.values()):
        return 0
    plain = all(c.ndim and c.dtype.kind in "biufc" and c.dtype.isnative for c in chunk.values())
    return sizes.pop() if plain and len(sizes := set(map(len, chunk.values()))) == 1 else 0


class _Listing:
    """Reads a chunk to its end where it runs, even if the reader gives a generator."""

    def __init__(self, reader: ChunkReader) -> None:
        self.reader = reader

    def __call__(self, index: int) -> Any:
        chunk = self.reader.read_chunk(index)
        return list(chunk) if hasattr(chunk, "__next__") else chunk
