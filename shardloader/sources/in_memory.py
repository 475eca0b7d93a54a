"""Data in memory as one shard, with the checksums by which a checkpoint knows it."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import (
    Column,
    FieldType,
    Ints,
)
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions, ShardInfo, even_blocks
from shardloader.formats.storage.content import errors_with_path
from shardloader.sources.holders import (
    Holder,
    OneField,
    OpenArray,
    holders_of,
    instance_of,
    is_group,
)
from shardloader.sources.kinds import checked_dtype
from shardloader.sources.shard import Shard

if TYPE_CHECKING:
    pass

_SAMPLED_ROWS, _SAMPLED_BYTES = 16, 256
# Checkpoints cover all values of data up to this size, which takes some milliseconds.
_HASHED_BYTES = 32 << 20


class InMemory:
    """What the user gave, and its fields. A pickle holds only the first."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, (self.data,)

    @cached_property
    def holders(self) -> dict[str, Holder]:
        holders: dict[str, Holder] = {}
        for holder in holders_of(self.data):
            if twice := holders.keys() & holder.schema.keys():
                raise DataError(f"two of its fields are both called {twice.pop()!r}; rename one")
            holders |= dict.fromkeys(holder.schema, holder)
        if not holders:
            raise DataError("it has no columns")
        if len({holder.rows for holder in holders.values()}) > 1:
            each = ", ".join(f"{n!r} has {h.rows:,}" for n, h in list(holders.items())[:40])
            advice = "; give a dict of the arrays that belong together" * is_group(self.data)
            raise DataError(f"its fields differ in their number of rows ({each})" + advice)
        return holders

    def arrays(self) -> list[NDArray[Any]]:
        """The user's own arrays and tensors, which are read in place."""
        held = [each.values for each in self.holders.values() if type(each) is OneField]
        return [array for array in held if isinstance(array, np.ndarray)]

    @cached_property
    def info(self) -> ShardInfo:
        holders = dict.fromkeys(self.holders.values())
        _check_indexes(self.data)
        rows, nbytes = next(iter(holders)).rows, sum(holder.nbytes for holder in holders)
        schema = {name: holder.schema[name] for name, holder in self.holders.items()}
        schema |= _formatted(self.data, schema)
        chunked, checksum = None, self._checksum(rows)
        if layouts := [holder.layout for holder in holders if isinstance(holder, OpenArray)]:
            from shardloader.formats.stores.array import chunk_blocks

            chunked = chunk_blocks(layouts, rows, nbytes)
        blocks = chunked or even_blocks(rows, nbytes)
        return ShardInfo(rows, nbytes, nbytes, schema, blocks, not chunked, checksum=checksum)

    @cached_property
    def content(self) -> int | None:
        """A checksum of all rows, or None for large data. It leaves out objects and fields with
        nulls, and does not depend on how a table is divided into chunks."""
        if self.info.data_bytes > _HASHED_BYTES:
            return None
        of_values = of_lengths = 0
        for name, holder in self.holders.items():
            with suppress(DataError):
                whole = np.array([[0, holder.rows]])
                column = holder.hashed.take(whole, ReadOptions((name,)))[name]
                for values, *offsets in filter(None, (s.buffers() for s in column.segments)):
                    of_values = zlib.crc32(values.tobytes(), of_values)
                    of_lengths = zlib.crc32(np.diff(offsets).tobytes(), of_lengths)
        return of_values << 32 | of_lengths

    def _checksum(self, rows: int) -> str:
        """A hash of a few rows, so that a checkpoint notices a DataFrame that was shuffled anew."""
        digest = hashlib.sha256()
        ranges = np.array([(row, row + 1) for row in sampled_rows(rows)], np.int64)
        for name, holder in self.holders.items() if rows else ():
            for row in _single_rows(holder.hashed, name, ranges):
                for buffer in row.buffers():
                    digest.update(buffer.flat[:_SAMPLED_BYTES].tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class MemoryShard(Shard):
    memory: InMemory
    types: Mapping[str, FieldType] | None = None

    in_memory = True
    row_noun = "row"

    @classmethod
    def of(cls, data: Any) -> Self:
        memory, path = InMemory(data), f"the {type(data).__name__}"
        with errors_with_path(path):
            return cls(path, "in memory", memory.info, memory, memory.info.schema)

    def arrays(self) -> list[Any]:
        return self.memory.arrays()

    def without_chunks(self) -> Self:
        if not self.info or self.info.sliceable:
            return self
        blocks = even_blocks(self.info.rows, self.info.data_bytes)
        return replace(self, info=replace(self.info, blocks=blocks, sliceable=True))

    def read_as(self, schema: Mapping[str, FieldType]) -> Self:
        return replace(self, types=schema)

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        holders, columns = self.memory.holders, dict[str, Column]()
        types = self.types or (self.info.schema if self.info else {})
        names = options.choose(types or holders)
        with errors_with_path(self.path):
            for holder in dict.fromkeys(holders[name] for name in names):
                own = tuple(name for name in names if holders[name] is holder)
                changed = {n: types[n] for n in own if types and types[n] != holder.schema[n]}
                columns |= holder.take(ranges, replace(options, fields=own, types=changed))
        return {name: columns[name] for name in names}


def sampled_rows(rows: int) -> range:
    """The rows that a checksum covers."""
    return range(0, rows, rows // _SAMPLED_ROWS + 1)


def _single_rows(holder: Holder, name: str, ranges: Ints) -> list[Column]:
    """The row of each range, unless it has a null."""
    try:
        column = holder.take(ranges, ReadOptions((name,)))[name]
    except DataError:
        alone = ranges[:, None] if len(ranges) > 1 else ()
        return [row for own in alone for row in _single_rows(holder, name, own)]
    return [column.slice(row, row + 1) for row in range(len(ranges))]


def _formatted(data: Any, schema: Mapping[str, FieldType]) -> dict[str, FieldType]:
    """The fields of numbers to which a Hugging Face dataset's `with_format` gives a dtype."""
    if not instance_of(data, "datasets.Dataset"):
        return {}
    if (dtype := data.format["format_kwargs"].get("dtype")) is None:
        return {}
    dtype = checked_dtype(
        str(dtype).removeprefix("torch.") if instance_of(dtype, "torch.dtype") else dtype
    )
    columns = data.format["columns"]
    return {
        name: replace(field, dtype=dtype)
        for name, field in schema.items()
        if field.dtype is not None and field.dtype.kind in "biuf"
        if name in columns or name.partition(".")[0] in columns
    }


def _check_indexes(data: Any) -> None:
    """Refuse pandas objects in a dict if a label is at other places in two of them."""
    for (name, one), (other_name, other) in combinations(_indexes(data, ""), 2):
        if not one.equals(other) and not set(one).isdisjoint(other):
            raise ConfigError(
                f"the index of {name!r} differs from that of {other_name!r}, and rows are paired "
                "by position; pair them by label with pandas.concat(..., axis=1), or by position "
                "with the .to_numpy() of each"
            )


def _indexes(data: Any, name: str) -> Iterator[tuple[str, Any]]:
    if instance_of(data, "pandas.Series") or instance_of(data, "pandas.DataFrame"):
        yield name, data.index
    elif isinstance(data, dict):
        for key, values in data.items():
            yield from _indexes(values, f"{name}.{key}" if name else key)
