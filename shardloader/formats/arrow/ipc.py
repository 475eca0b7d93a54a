"""Arrow IPC files and streams: mapped, or decoded a record batch at a time when compressed."""

import io
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from shardloader.columns.column import Column, Ints
from shardloader.formats.arrow.columns import (
    arrow_errors,
    check_dictionaries,
    column_of,
    combined,
    lengths_of,
    null_rows,
)
from shardloader.formats.arrow.ipc_index import BATCH, FILE_MAGIC, Message, read_index
from shardloader.formats.arrow.types import choose_fields, members_of, valueless
from shardloader.formats.info import ReadOptions, ShardInfo, check_rows, even_blocks
from shardloader.formats.reader import Reader, overlaps
from shardloader.formats.recent import Recent
from shardloader.formats.storage.content import Content, damaged

_END_MARK_BYTES = 8


class _Index(NamedTuple):
    batches: list[Message]
    others: list[Message]
    """The schema and the dictionaries."""
    bounds: list[int]


# A stream has no table of contents, and a shuffled window comes back to every shard. So the indices
# of files are kept, up to this many record batches in all, which take about 200 bytes each.
_recent = Recent[_Index](1 << 20, lambda index: len(index.batches) + 512)


def _index(content: Content, is_file: bool) -> _Index:
    messages = read_index(content, is_file)
    batches = [message for message in messages if message.kind == BATCH]
    others = [message for message in messages if message.kind != BATCH]
    return _Index(batches, others, [0, *itertools.accumulate(batch.rows for batch in batches)])


class IpcReader(Reader):
    def __init__(self, content: Content, options: ReadOptions) -> None:
        self._content = content
        self._options = options
        self._is_file = content.read(0, len(FILE_MAGIC), "the header") == FILE_MAGIC
        index = _recent.get(content.stamp, lambda: _index(content, self._is_file))
        self._batches, self._others, self._bounds = index
        self.rows = check_rows(self._bounds[-1])
        self._check_budget("its dictionaries", self._others)
        self._bytes = content.view(0, content.size, "the file")
        self._buffer = pa.py_buffer(self._bytes)
        with arrow_errors("the Arrow schema"):
            opener = pa.ipc.open_file if self._is_file else pa.ipc.open_stream
            self._schema = opener(self._buffer).schema
            self._fields = choose_fields(self._schema, options)

    def describe(self) -> ShardInfo:
        data_bytes = sum(message.decoded_bytes for message in self._others + self._batches)
        sliceable = not any(batch.compressed for batch in self._batches)
        if sliceable:
            blocks = even_blocks(self.rows, data_bytes)
        else:
            blocks = tuple(batch.rows for batch in self._batches if batch.rows)
            self._check_budget("a record batch", [max(self._batches, key=_inflated)])
        schema = {name: field.type for name, field in self._fields.items()}
        info = ShardInfo(self.rows, self._content.size, data_bytes, schema, blocks, sliceable)
        with arrow_errors("the Arrow schema"):
            leaves = [
                (path, any(node not in batch.empty for batch in self._batches))
                for node, path in enumerate(_nodes(self._schema))
                if path is not None
            ]
        return replace(info, valueless=valueless(schema, leaves), unread=self._unread())

    def read(self, start: int, stop: int) -> dict[str, Column]:
        with arrow_errors("the Arrow data"):
            return self._columns(self._table(list(self._fields), (start, stop)), start, stop)

    def take(self, ranges: Ints) -> dict[str, Column]:
        with arrow_errors("the Arrow data"):
            table = combined(self._table(list(self._fields), *ranges.tolist()))
            return self._columns(table, ranges[0, 0], ranges[-1, 1])

    def _columns(self, table: Any, start: int, stop: int) -> dict[str, Column]:
        check_dictionaries(table, f"rows {start:,} to {stop:,}", self._options)
        return {
            name: column_of(table, name, field, self._options, start, self._keep)
            for name, field in self._fields.items()
        }

    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[Ints]:
        with arrow_errors("the Arrow data"):
            table = self._table(names, (start, stop))
            return [lengths_of(table, self._fields[name]) for name in names]

    def nulls(self, start: int, stop: int) -> dict[str, int]:
        with arrow_errors("the Arrow data"):
            table = self._table(list(self._fields), (start, stop))
            return {name: null_rows(table, field) for name, field in self._fields.items()}

    def _unread(self) -> str | None:
        end = max((message.stop for message in self._others + self._batches), default=0)
        spare = self._content.size - end - _END_MARK_BYTES
        if self._is_file or spare <= 0:
            return None
        return (
            f"{spare:,} bytes after the end of its stream are not read; if several streams were "
            "written to one file, write each to a file of its own"
        )

    def _check_budget(self, what: str, messages: Sequence[Message]) -> None:
        if nbytes := sum(map(_inflated, messages)):
            remedy = "write the file again uncompressed, or in smaller record batches"
            self._options.check_budget(what, nbytes, remedy)

    def _table(self, names: Sequence[str], *ranges: Sequence[int]) -> Any:
        parts = [part for start, stop in ranges for part in overlaps(self._bounds, start, stop)]
        if not parts or not names:
            return pa.Table.from_batches([], self._schema)
        indices = sorted({index for index, _, _ in parts})
        for index in indices:
            self._check_budget(f"record batch {index}", [self._batches[index]])
        columns = list({self._fields[name].path[0] for name in names})
        decoded, batches = self._decode(indices, columns), {}
        for index in indices:
            batch = next(decoded, None)
            if batch is None or batch.num_rows != self._batches[index].rows:
                raise damaged(f"record batch {index} does not match its metadata")
            batches[index] = batch.select(columns)
            batches[index].validate()
        return pa.Table.from_batches([batches[at].slice(skip, count) for at, skip, count in parts])

    def _decode(self, indices: list[int], columns: list[str]) -> Iterator[Any]:
        # Naming the columns saves decompressing the others, but makes pyarrow copy mapped ones.
        compressed = any(self._batches[index].compressed for index in indices)
        included = sorted(map(self._schema.get_field_index, columns)) if compressed else None
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=included)
        if self._is_file:
            file = pa.ipc.open_file(self._buffer, options=options)
            yield from map(file.get_batch, indices)
            return
        wanted = [self._batches[index] for index in indices]
        wanted += [message for message in self._others if message.start < wanted[-1].start]
        wanted.sort(key=lambda message: message.start)
        stream = _Spliced([self._buffer[message.start : message.stop] for message in wanted])
        yield from pa.ipc.open_stream(stream, options=options)

    def _keep(self, array: NDArray[Any]) -> NDArray[Any]:
        """Swap a view of pyarrow's for the same view of our mapping, which travels by reference."""
        at = array.__array_interface__["data"][0] - self._buffer.address
        if not (array.nbytes and 0 <= at < self._content.size):
            return array
        view = self._bytes[at : at + array.nbytes].view(array.dtype).reshape(array.shape)
        return self._content.keep(view)


def _nodes(columns: Any, above: str = "") -> Iterator[str | None]:
    """The columns as a record batch lists them: an innermost one's dotted name, else None."""
    for column in columns:
        members = members_of(column.type)
        yield None if members else above + column.name
        yield from _nodes(members, f"{above}{column.name}.")


def _inflated(message: Message) -> int:
    return message.decoded_bytes if message.compressed else 0


class _Spliced(io.RawIOBase):
    """Chosen messages of a stream, served as a stream of their own without being copied."""

    def __init__(self, messages: list[Any]) -> None:
        self._messages = deque(messages)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if not self._messages or not size:
            return b""
        message = self._messages.popleft()
        if 0 <= size < len(message):
            self._messages.appendleft(message[size:])
            return message[:size]
        return message
