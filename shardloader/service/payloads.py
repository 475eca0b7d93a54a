"""Values as a few flat arrays, which Ray moves without looking inside."""

import pickle
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardloader import pickles
from shardloader.columns.allocator import LARGE_BYTES
from shardloader.errors import ConfigError
from shardloader.execution.pickling import Bytes, dump, thaw
from shardloader.pipes.errors import Raised

COMPRESSIONS = ("zstd", "lz4")


class Payload(NamedTuple):
    """The pickles of some values in the first buffer, and their large arrays in the others."""

    buffers: list[Bytes]
    compression: str | None = None
    sizes: tuple[int, ...] = ()  # before compression

    @property
    def nbytes(self) -> int:
        return sum(self.sizes or map(len, self.buffers))

    def compressed(self, compression: str | None) -> "Payload":
        if compression is None:
            return self
        codec = _codec(compression)
        buffers = [np.frombuffer(codec.compress(buffer), np.uint8) for buffer in self.buffers]
        return Payload(buffers, compression, tuple(map(len, self.buffers)))

    def decompressed(self) -> "Payload":
        if self.compression is None:
            return self
        parts = map(_codec(self.compression).decompress, self.buffers, self.sizes)
        return Payload([np.frombuffer(part, np.uint8) for part in parts])

    def values(self) -> Iterator[Any]:
        """Their arrays are writable."""
        head, *others = self.decompressed().buffers
        buffers = (part if part.flags.writeable else part.copy() for part in others)
        for data, count in pickle.loads(head.data):
            yield thaw(data, list(islice(buffers, count)))

    def value(self) -> Any:
        return next(self.values())


class PayloadWriter:
    """Builds a payload. It copies each value at once, as a generator may refill its array."""

    def __init__(self) -> None:
        self._pickles: list[tuple[bytes, int]] = []
        self._buffers: list[Bytes] = []
        self.nbytes = 0

    def add(self, value: Any, copy: bool = True) -> None:
        data, buffers = dump(value)
        self._pickles.append((data, len(buffers)))
        self._buffers += [buffer.copy() for buffer in buffers] if copy else buffers
        self.nbytes += len(data) + sum(map(len, buffers))

    def payload(self) -> Payload:
        return Payload([np.frombuffer(pickle.dumps(self._pickles), np.uint8), *self._buffers])


def payload_of(*values: Any) -> Payload:
    writer = PayloadWriter()
    for value in values:
        writer.add(value)
    return writer.payload()


def error_payload(error: Exception) -> Payload:
    """A payload that `deliver(payload.value())` raises, with its type and its traceback."""
    return payload_of(Raised(error))


def stored_payload(value: Any) -> Payload:
    """A payload that later releases can open too, for the work folder."""
    buffers: list[Bytes] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < LARGE_BYTES
        if not small:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return small

    head = pickle.dumps([(pickles.dumps(value, stays_inside), len(buffers))])
    return Payload([np.frombuffer(head, np.uint8), *buffers])


def checked_compression(compression: object) -> str | None:
    if compression is not None and compression not in COMPRESSIONS:
        raise ConfigError(f'compression must be None, "zstd" or "lz4", not {compression!r:.80}')
    return compression


def _codec(name: str) -> Any:
    import pyarrow

    return pyarrow.Codec(name)
