"""Values laid out in an arena, so that the messages that name them stay small."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.execution.pickling import Bytes, Names, dump, load
from shardloader.memory.arena import Arena, Region

_INLINE_BYTES = 8 << 10
_ALIGNMENT = 64


class Payload(NamedTuple):
    """A value for one reader. Each large array has a region to itself, to be leased alone.
    Without `data`, the pickle is in the last region."""

    data: bytes | None
    regions: tuple[Region, ...]

    @property
    def nbytes(self) -> int:
        return len(self.data or b"") + sum(region.used for region in self.regions)

    def open(self, buffers: list[Bytes], names: Names) -> Any:
        """The value, given the bytes of the regions."""
        if self.data is None:
            return load(buffers[-1], buffers[:-1], names)
        return load(self.data, buffers, names)


class PayloadWriter:
    """Makes one payload. Arrays from `empty` are already in the arena, and are not copied again."""

    def __init__(self, arena: Arena, known: list[type], everything: bool = False) -> None:
        self._arena, self.known = arena, known
        self._inline_bytes = 0 if everything else _INLINE_BYTES
        self._placed: dict[tuple[int, int], Region] = {}

    def empty(self, nbytes: int) -> Bytes:
        if nbytes <= self._inline_bytes:
            return np.empty(nbytes, np.uint8)
        region, array = self._arena.allocate(nbytes)
        self._placed[_identity(array)] = region
        return array

    def pack(self, value: Any) -> Payload:
        data, buffers = dump(value, known=self.known, placed=self.is_placed)
        inline = len(data) <= self._inline_bytes
        if not inline:
            buffers.append(np.frombuffer(data, np.uint8))
        return Payload(data if inline else None, tuple(map(self._region_of, buffers)))

    def free_unused(self) -> None:
        while self._placed:
            self._arena.free(self._placed.popitem()[1].offset)

    def is_placed(self, array: NDArray[Any]) -> bool:
        return bool(self._placed) and _identity(array) in self._placed

    def _region_of(self, buffer: Bytes) -> Region:
        if self.is_placed(buffer):
            return self._placed.pop(_identity(buffer))
        region, array = self._arena.allocate(len(buffer))
        array[:] = buffer
        return region


def _identity(array: NDArray[Any]) -> tuple[int, int]:
    return array.__array_interface__["data"][0], array.nbytes


class Stored(NamedTuple):
    """A value for many readers, in one region: a table's length, the table, then the buffers."""

    arena: int
    region: Region

    @classmethod
    def make(
        cls, value: Any, arena: Arena, known: list[type], met: list[type] | None = None
    ) -> "Stored":
        data, buffers = dump(value, known=known, met=met, shared=True)
        buffers.append(np.frombuffer(data, np.uint8))
        sizes = [len(buffer) for buffer in buffers]
        table = pickle.dumps(sizes)
        *starts, end = _starts(len(table), sizes)
        region, array = arena.allocate(end)
        array[: 8 + len(table)] = np.frombuffer(len(table).to_bytes(8) + table, np.uint8)
        for start, buffer in zip(starts, buffers, strict=True):
            array[start : start + len(buffer)] = buffer
        return cls(arena.number, region)

    def open(self, view: Callable[["Stored"], Bytes], names: Names) -> Any:
        array = view(self)
        length = int.from_bytes(array[:8].tobytes())
        sizes = pickle.loads(array[8 : 8 + length].data)
        starts = _starts(length, sizes)
        *buffers, data = [array[at : at + size] for at, size in zip(starts, sizes, strict=False)]
        return load(data, buffers, names)


def _starts(table_bytes: int, sizes: list[int]) -> list[int]:
    starts = [0]
    for size in (8 + table_bytes, *sizes):
        starts.append(starts[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
    return starts[1:]
