"""Where the messages of an Arrow IPC file or stream lie, and what they hold.

pyarrow tells a batch's rows only by decoding it, and never whether it was compressed, so the few
numbers needed for planning are read from the FlatBuffers metadata here.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from shardloader.formats.info import check_rows
from shardloader.formats.storage.content import Content, damaged, refuse_joined

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
DICTIONARY, BATCH = 2, 3
MAX_METADATA_BYTES = 256 << 20


class Message(NamedTuple):
    kind: int
    start: int
    stop: int
    rows: int
    decoded_bytes: int
    compressed: bool
    empty: frozenset[int] = frozenset()
    """The columns, nested ones included and in the schema's order, that hold no value."""


class _Table:
    """A FlatBuffers table. Fields go by their position in Arrow's Message.fbs and File.fbs."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._unpack("<I", pointer)
        self._vtable = self._at - self._unpack("<i", self._at)

    def number(self, position: int, code: str) -> int:
        at = self._find(position)
        return self._unpack(code, at) if at else 0

    def table(self, position: int) -> "_Table | None":
        at = self._find(position)
        return _Table(self._data, at) if at else None

    def structs(self, position: int, code: str) -> Iterator[tuple[int, ...]]:
        if at := self._find(position):
            at += self._unpack("<I", at)
            size = self._unpack("<I", at) * struct.calcsize(code)
            yield from struct.iter_unpack(code, self._data[at + 4 : at + 4 + size])

    def _find(self, position: int) -> int:
        slot = 4 + 2 * position
        if slot >= self._unpack("<H", self._vtable):
            return 0
        offset = self._unpack("<H", self._vtable + slot)
        return offset and self._at + offset

    def _unpack(self, code: str, at: int) -> int:
        return int(struct.unpack_from(code, self._data, at)[0])


def read_index(content: Content, is_file: bool) -> list[Message]:
    try:
        return list(_of_file(content) if is_file else _of_stream(content))
    except struct.error as error:
        raise damaged(f"the Arrow metadata are damaged ({error})") from None


def _of_stream(content: Content) -> Iterator[Message]:
    at = 0
    while at < content.size and (message := _message(content, at)):
        yield message
        at = message.stop


def _of_file(content: Content) -> Iterator[Message]:
    end = content.size - 10
    if end < 8 or content.read(end + 4, 6, "the footer") != FILE_MAGIC:
        raise damaged(
            f"the file is cut short: its {content.size:,} bytes do not end in an Arrow footer"
        )
    size = int.from_bytes(content.read(end, 4, "the footer"), "little")
    footer = _Table(_metadata(content, end - size, size))
    stop = 0
    for position, kind in ((2, DICTIONARY), (3, BATCH)):
        for (start,) in footer.structs(position, "<q16x"):
            message = _message(content, start)
            if message is None or message.kind != kind:
                raise damaged("the Arrow footer does not match the messages before it")
            stop = max(stop, message.stop)
            yield message
    refuse_joined(content, FILE_MAGIC * 2, end - size - stop)


def _metadata(content: Content, at: int, size: int) -> bytes:
    if size > MAX_METADATA_BYTES:
        raise damaged(
            f"the Arrow metadata claim {size:,} bytes, and the limit is {MAX_METADATA_BYTES:,}"
        )
    return content.read(at, size, "the Arrow metadata")


def _message(content: Content, start: int) -> Message | None:
    """The message at `start`, or None for the mark that ends a stream."""
    what = "an Arrow message"
    at = start + 4
    prefix = content.read(start, 4, what)
    if prefix == STREAM_MAGIC:  # Absent before Arrow 0.15.
        prefix = content.read(at, 4, what)
        at += 4
    size = int.from_bytes(prefix, "little")
    if not size:
        return None
    message = _Table(_metadata(content, at, size))
    kind, batch, body_size = message.number(1, "<B"), message.table(2), message.number(3, "<q")
    body = at + size
    content.require(body, body_size, what)
    if kind == DICTIONARY and batch:
        batch = batch.table(1)
    if kind not in (DICTIONARY, BATCH) or not batch:
        return Message(kind, start, body + body_size, 0, 0, False)
    decoded, compressed = body_size, batch.table(3) is not None
    if compressed:
        # A compressed buffer begins with its decoded size, or with -1 if it was left as it was.
        decoded = sum(
            max(struct.unpack("<q", content.read(body + offset, 8, what))[0], length)
            for offset, length in batch.structs(2, "<qq")
            if length > 0
        )
    rows = check_rows(batch.number(0, "<q"))
    nodes = enumerate(batch.structs(1, "<qq"))
    empty = frozenset(node for node, (length, nulls) in nodes if length == nulls)
    return Message(kind, start, body + body_size, rows, decoded, compressed, empty)
