"""What is known of a shard, and the settings with which it is read."""

import gc
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import BadRows, FieldType
from shardloader.errors import ConfigError, DataError, RefusedError, redacted
from shardloader.memory.host import default_budget

# Blocks decide the order of an epoch, so changing these two changes every user's stream.
BLOCK_ROWS = 65_536
BLOCK_BYTES = 16 << 20
# Planning costs memory by the block, so a false row count must not get that far.
MAX_ROWS = 1 << 36
# The most levels of lists that pyarrow reads from a Parquet file.
MAX_NESTING = 49
# Working out the default budget takes longer than reading a small file.
_ALWAYS_FITS = 16 << 20
# With fewer new objects than this, a collection is quick.
_MANY_OBJECTS = 100_000

Histogram = tuple[NDArray[np.int64], NDArray[np.int64]]
"""The distinct lengths in a block, ascending, and how many rows have each."""
# What `ShardInfo.unread`, also in older manifests, says of parts that hold no rows.
_NO_ROWS_LOST = re.compile(r"its members |members with no extension, such as|the token ")


@dataclass(frozen=True)
class ReadOptions:
    """Which fields to read (None: all), what replaces nulls, and how much may be decoded."""

    fields: tuple[str, ...] | None = None
    fill: Mapping[str, Any] = field(default_factory=dict)
    allow_pickle: bool = False
    max_bytes: int | None = None
    optional: Collection[str] = ()
    """Those of `fields` that a file need not have."""
    types: Mapping[str, FieldType] | None = None
    """Fields that are read as another type than they are stored in."""
    taken: tuple[int, NDArray[np.bool_]] | None = None
    """The first row that is read, and which rows from there will be used. Others may be null."""
    bad_rows: BadRows | None = None
    """If it is a list, a row with a bad value is added to it, and is no error. Its place in the
    column holds anything of its stored length."""
    as_is: bool = False
    """Whether the source is in braces, which makes rows of a tar's hidden folders too."""

    casts: Mapping[str, Any] = field(default_factory=dict)
    """The dtypes that the loader will cast fields to, for a source that joins shards by itself."""

    def choose(self, stored: Collection[str]) -> list[str]:
        """The names to read out of those that a file has."""
        if self.fields is None:
            return list(stored)
        for name in self.fields:
            if name not in stored and name not in self.optional:
                raise ConfigError(f"there is no field {name!r}; the fields are {some_of(stored)}")
        return [name for name in dict.fromkeys(self.fields) if name in stored]

    def check_budget(self, what: str, nbytes: int, remedy: str) -> None:
        """Refuse to decode more than fits in memory."""
        if self.max_bytes is None and nbytes <= _ALWAYS_FITS:
            return
        budget = default_budget() if self.max_bytes is None else self.max_bytes
        if nbytes > budget:
            raise RefusedError(
                f"{what} would take {nbytes:,} bytes once decoded, and the memory budget is "
                f"{budget:,}; {remedy}"
            )


@dataclass
class ShardInfo:
    """A shard's size and layout: the same from its headers as from a manifest. It is never changed,
    but not frozen either, since that would slow the reading of a large manifest."""

    rows: int
    file_bytes: int
    data_bytes: int
    """The decoded size of all fields, chosen or not, as far as headers tell it."""
    schema: dict[str, FieldType]
    blocks: tuple[int, ...]
    """The rows of each block. No block is empty."""
    sliceable: bool
    """Whether a range of rows can be read without decoding the rest."""
    lengths: Mapping[str, list[Histogram]] = field(default_factory=dict, compare=False)
    """For each ragged field, one histogram a block."""
    checksum: str | None = None
    valueless: frozenset[str] = frozenset()
    """Fields of nothing but nulls and empty lists, whose type is only the writer's guess."""
    unread: str | None = None
    """What to say of a part of the file that looks like data and is not read."""
    index_file: tuple[int, str] | None = None
    """In a manifest, the size and checksum of the .idx that belongs to a Megatron .bin."""
    flat: tuple[str, int, int | None] | None = None
    """For a flat token file: its stored dtype, its header's bytes, and the token that ends a row.
    Without that token, each token is a row."""
    listing_only: bool = False
    """Whether a window holds only the names of its rows, and so may have many more of them."""


class ShardFile(NamedTuple):
    """A listed shard. `name` stays the same when its folder moves; `info` is the manifest's."""

    path: str
    name: str
    info: ShardInfo | None = None
    partitioned: bool = False
    """Whether the `key=value` folders in `name` are fields even when nobody names them."""
    as_tokens: ShardInfo | None = None
    """The manifest's entry in place of `info`, if it describes the file as flat tokens."""
    as_is: bool = False
    """Whether its source is in braces, which lets a part of the file go unread."""
    logged: Mapping[str, str | None] | None = None
    """For a file of a Delta table, the partition values that its path does not give."""
    table_columns: tuple[str, ...] = ()
    """The columns of that table which are null if the file lacks them."""


def histogram_of(lengths: NDArray[np.int64]) -> Histogram:
    values, counts = np.unique(lengths, return_counts=True)
    return values.astype(np.int64), counts.astype(np.int64)


def even_blocks(rows: int, data_bytes: int) -> tuple[int, ...]:
    """Cut a sliceable shard into blocks that differ by one row at most."""
    if rows == 0:
        return ()
    return cut_evenly(rows, min(rows, max(-(-rows // BLOCK_ROWS), -(-data_bytes // BLOCK_BYTES))))


def cut_evenly(rows: int, count: int) -> tuple[int, ...]:
    size, longer = divmod(rows, count)
    return (size + 1,) * longer + (size,) * (count - longer)


def check_rows(rows: int) -> int:
    if not 0 <= rows <= MAX_ROWS:
        raise DataError(f"it claims {rows:,} rows, and a shard may have {MAX_ROWS:,}; split it")
    return rows


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making objects by the shard, which the garbage collector would go over again and again.

    With 100,000 shards that took two thirds of the time.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            # This makes them old at once. Each younger generation would go over them all.
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()


def check_unread(path: str, unread: str | None, remedy: str = "") -> None:
    """Refuse a file of which some rows would not be read."""
    if unread and not _NO_ROWS_LOST.match(unread):
        raise RefusedError(f"{path}: {unread}{remedy}")


def warn(path: str, message: str) -> None:
    """Say that a source may not mean what its user thinks."""
    logging.getLogger("shardloader").warning("%s", redacted(f"{path}: {message}"))


def some_of(names: Collection[str], limit: int = 40) -> str:
    """Names for an error message."""
    shown = ", ".join(repr(name) for name in list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
