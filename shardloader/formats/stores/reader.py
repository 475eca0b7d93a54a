"""The arrays of a store, seen as fields like the members of an .npz file."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from shardloader.columns.column import Column, FieldType, Ints, chain
from shardloader.errors import RefusedError
from shardloader.formats.info import ReadOptions, ShardInfo, even_blocks
from shardloader.formats.numpy.reader import ArraysReader
from shardloader.formats.numpy.stored_array import check_dimensions
from shardloader.formats.storage.content import Content
from shardloader.formats.stores.array import StoreArray, chunk_blocks
from shardloader.formats.stores.hdf5 import Hdf5File
from shardloader.formats.stores.safetensors import SafetensorsStore
from shardloader.formats.stores.store import Store
from shardloader.wording import fields_option

# An HDF5 file may begin with a block of the user's, as MATLAB's do.
_HDF5_MAGIC, _HDF5_MAGIC_AT = b"\x89HDF\r\n\x1a\n", (0, 512, 1024, 2048, 4096)


def store_in(path: str, content: Content, held: ExitStack) -> Store | None:
    """The file as an array store, if it is one."""
    start = content.head(_HDF5_MAGIC_AT[-1] + 8)
    if any(start.startswith(_HDF5_MAGIC, at) for at in _HDF5_MAGIC_AT):
        return Hdf5File(path, content, held)
    if start[4:9] == b"\0\0\0\0{":  # the length of a header, and its JSON
        return SafetensorsStore(content)
    return None


class StoreReader(ArraysReader[StoreArray]):
    def __init__(self, store: Store, options: ReadOptions) -> None:
        self._size = store.size
        arrays = {name: StoreArray(store, name, own) for name, own in store.layouts.items()}
        super().__init__(arrays, options, bare=not any(own.path for own in store.layouts.values()))
        for name, array in self._chosen():
            array.fill = options.fill.get(name, array.fill)
        layouts = dict.fromkeys(array.layout for _, array in self._chosen())
        options.check_budget(
            "the chunks of one row",
            sum(own.chunks[0] * own.row_bytes for own in layouts if own.chunks and not own.raw),
            "write it with chunks of fewer rows",
        )

    def describe(self) -> ShardInfo:
        # As in an .npz file, the choice among the fields of the same rows changes no block.
        fields = [field for field in self._stored.values() if field.rows == self.rows]
        arrays = dict.fromkeys(a for field in fields for a in (field.array, field.offsets) if a)
        layouts, nbytes = [array.layout for array in arrays], sum(array.nbytes for array in arrays)
        if any(layout.variable for layout in layouts):  # Metadata do not tell their size.
            nbytes = max(nbytes, self._size)
        chunked = chunk_blocks(layouts, self.rows, nbytes)
        blocks = chunked or even_blocks(self.rows, nbytes)
        schema = {name: self._field_type(name) for name in self._fields}
        empty = (n for n, f in self._fields.items() if f.kind == "ragged" and not f.array.nbytes)
        layout = self.rows, self._size, nbytes, schema, blocks, not chunked
        return ShardInfo(*layout, valueless=frozenset(empty))

    def nulls(self, start: int, stop: int) -> dict[str, int]:
        plain = ((name, field) for name, field in self._fields.items() if not field.offsets)
        return {name: field.array.absent_rows(start, stop) for name, field in plain}

    def _chosen(self) -> Iterator[tuple[str, StoreArray]]:
        for name, field in self._fields.items():
            yield from ((name, array) for array in (field.array, field.offsets) if array)

    def _common_rows(self, fields: dict[str, Any]) -> int:
        for name, array in self._chosen():
            check_dimensions(name, len(array.layout.shape))
            if why := array.layout.refusal:
                raise RefusedError(f"field {name!r} {why}; leave it out with {fields_option()}")
        return super()._common_rows(fields)

    def _field_type(self, name: str) -> FieldType:
        field = self._fields[name]
        return field.array.layout.variable or field.type

    def _column(self, name: str, start: int, stop: int) -> Column:
        field = self._fields[name]
        if field.offsets:
            return super()._column(name, start, stop)
        array, bad_rows = field.array, self._options.bad_rows
        rows = array.view(start, stop) if bad_rows is None else array.intact(start, stop, bad_rows)
        return array.column(field.within(rows))

    def _copied(self, name: str, ranges: Ints) -> Column:
        field = self._fields[name]
        if not field.offsets:
            return field.array.column(field.within(field.array.take(ranges)))
        if None in (field.array.layout.offset, field.offsets.layout.offset):
            return chain([self._column(name, start, stop) for start, stop in ranges.tolist()])
        return super()._copied(name, ranges)
