"""The memory of a run of batches: the interface, the pool, and buffers to send elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, TextColumn, offsets_of
from shardloader.columns.kernel import NATIVE, kernel
from shardloader.columns.layout import BUFFER, NBYTES, OFFSET, TABLE_COLUMNS, OutputSpec

Bytes = NDArray[np.uint8]
#: For some dtypes, another that holds all their values.
Widening = tuple[tuple[np.dtype[Any], np.dtype[Any]], ...]
#: Below this, copying an array out of shared memory costs less than leasing it.
LARGE_BYTES = 256 << 10


class TextLists:
    """The list of strings of each batch of a run. Batch b has the rows from `bounds[b]` to
    `bounds[b + 1]` of the column, which is checked here, so that making the lists cannot fail."""

    def __init__(self, column: TextColumn, bounds: list[int]) -> None:
        utf8, offsets, binary = column.utf8.view(np.uint8), column.offsets, column.binary
        if not (binary or kernel.is_utf8(utf8, offsets)):
            column.tolist()  # which says what is wrong
        #: The arguments of the kernel's `strings` for each batch.
        self.parts = [(utf8, offsets[a : b + 1], binary) for a, b in pairwise(bounds)]

    def __iter__(self) -> Iterator[list[Any]]:
        return starmap(kernel.strings, self.parts)


class Completion(NamedTuple):
    """What Python adds to the kernel's dicts: for some keys a list with each batch's value, and
    then a function of each batch. With `needs_numpy`, these hold or read NumPy arrays."""

    lists: Mapping[Hashable, list[Any] | TextLists] = {}
    finish: Callable[[Any], Any] | None = None
    needs_numpy: bool = False

    def __call__(self, batches: Any) -> Any:
        if not (self.lists or self.finish):
            return batches
        texts = {key: own.parts for key, own in self.lists.items() if type(own) is TextLists}
        if len(texts) == len(self.lists) and not (self.finish or type(batches) is list):
            kernel.add_texts(batches, texts)  # strings are cheapest just before they are used
            return batches
        batches = list(batches)
        for key, values in self.lists.items():
            for batch, value in zip(batches, values, strict=False):  # a run may stop early
                batch[key] = value
        return list(map(self.finish, batches)) if self.finish else batches


def values_as(container: type, batch: dict[Any, Any]) -> Any:
    """As a `finish`, it makes each batch a tuple or a list."""
    return container(batch.values())


class RunWriter(ABC):
    """A run whose arrays are ready to be written, to wherever an allocator wants them."""

    outputs: tuple[OutputSpec, ...]
    complete: Completion

    @abstractmethod
    def in_pool(self, pool: "Pool") -> Any:
        """Write it in one pass. The result iterates over dicts, and its length is what is left."""

    @abstractmethod
    def measure(self) -> Ints:
        """A new table of its arrays, as `layout` describes it: [batches, outputs, columns]."""

    @abstractmethod
    def fill(self, table: Ints, buffers: tuple[NDArray[Any], ...]) -> None:
        """Write each array to the buffer and offset that the table now has for it."""


class Allocator(ABC):
    """Decides where the arrays of a run lie, so that each row is written only once."""

    #: For batches that are made one by one, in Python.
    pool: "Pool"
    #: The dtypes that whoever gets the batches would have to widen.
    widening: Widening = ()

    @abstractmethod
    def make(self, run: RunWriter) -> Any:
        """The run's batches, in this memory."""


class Pool(Allocator):
    """The kernel's own memory, in which each array has a block to itself. It keeps up to
    `idle_bytes` of dropped arrays for reuse. With `lock` its pages stay in RAM."""

    def __init__(self, idle_bytes: int = 0, lock: bool = False) -> None:
        self.handle = kernel.pool(idle_bytes, lock) if NATIVE else None

    @property
    def pool(self) -> "Pool":  # type: ignore[override]
        return self

    def make(self, run: RunWriter) -> Any:
        return run.complete(run.in_pool(self))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> NDArray[Any]:
        return np.ndarray(shape, dtype, kernel.pool_block(self.handle, nbytes) if NATIVE else None)

    @property
    def used_bytes(self) -> int:
        return int(kernel.pool_state(self.handle)[0]) if NATIVE else 0

    @property
    def lock_refused(self) -> bool:
        return not NATIVE or bool(kernel.pool_state(self.handle)[1])

    def close(self) -> None:
        """Keep no idle memory from now on. Arrays in use stay as they are."""
        if NATIVE:
            kernel.pool_close(self.handle)


#: Allocates each array anew, and frees it when it dies.
UNPOOLED = Pool()


@dataclass
class PackedBatches(RunWriter):
    """A run on its way to another process, in a few buffers rather than in many arrays."""

    outputs: tuple[OutputSpec, ...]
    table: Ints
    buffers: tuple[NDArray[Any], ...]
    complete: Completion = field(default_factory=Completion)

    def in_pool(self, pool: Pool) -> Any:
        return kernel.unpack(self.outputs, self.table, self.buffers, pool.handle)

    def measure(self) -> Ints:
        return self.table.copy()

    def fill(self, table: Ints, buffers: tuple[NDArray[Any], ...]) -> None:
        kernel.copy(self.table, self.buffers, table, buffers)

    def __iter__(self) -> Iterator[Any]:
        yield from UNPOOLED.make(self)


@dataclass
class Packer(Allocator):
    """For a run that goes to another process: one buffer for all small arrays, and one for each
    large one, to be leased alone. `empty` gives the buffers, such as from a worker's arena."""

    empty: Callable[[int], Bytes]
    widening: Widening = ()

    pool = Pool(8 << 20)  # for batches that are copied to the buffers as soon as they are made

    def make(self, run: RunWriter) -> PackedBatches:
        table = run.measure()
        arrays = table.reshape(-1, TABLE_COLUMNS)
        nbytes = arrays[:, NBYTES]
        large = nbytes >= LARGE_BYTES
        offsets = offsets_of(np.where(large, 0, -(-nbytes // 8) * 8))
        arrays[:, BUFFER], arrays[:, OFFSET] = large * np.cumsum(large), ~large * offsets[:-1]
        buffers = tuple(map(self.empty, [int(offsets[-1]), *nbytes[large].tolist()]))
        run.fill(table, buffers)
        lists = {
            key: list(islice(values, len(table))) for key, values in run.complete.lists.items()
        }
        return PackedBatches(run.outputs, table, buffers, run.complete._replace(lists=lists))
