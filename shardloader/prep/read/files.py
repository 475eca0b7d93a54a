"""Reads one input file by its format, or several whose n-th rows belong together.

A reader yields functions that each parse a chunk, so that the parsing can run on threads.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.columns.column import Column
from shardloader.errors import ConfigError, DataError
from shardloader.prep.read.arrays import read_numpy, read_table
from shardloader.prep.read.chunk import Advance, Chunk, Parse, is_blank, listing, part
from shardloader.prep.read.csv.reader import read_delimited
from shardloader.prep.read.json import read_records
from shardloader.prep.read.text import InputFile, read_lines
from shardloader.prep.settings import ReadSettings

_READERS = {
    "text": read_lines,
    "csv": read_delimited,
    "tsv": read_delimited,
    "json": read_records,
    "jsonl": read_records,
    "parquet": read_table,
    "arrow": read_table,
    "npy": read_numpy,
    "npz": read_numpy,
}


def read_file(source: InputFile, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
    return _READERS[source.format](source, reading, advance)


def read_aligned(
    files: dict[str, InputFile], reading: ReadSettings, advance: Advance
) -> Iterator[Parse]:
    """Read files side by side, each as one field. Lines that are blank in all are left out."""
    whole = replace(reading, keep_blank=True, fields=())
    sides = {name: _PairedFile(source, whole, advance) for name, source in files.items()}
    are_lines = all(source.format == "text" for source in files.values())
    while rows := min(side.ready() for side in sides.values()):
        first = next(iter(sides.values()))
        start, locate = first.start, first.chunk.locate
        columns = {name: side.take(rows) for name, side in sides.items()}
        kept = np.arange(rows)
        if are_lines and not reading.keep_blank:
            filled = pc.invert(reduce(pc.and_, map(is_blank, columns.values())))
            kept = kept[filled.to_numpy(zero_copy_only=False)]
            columns = {name: column.filter(filled) for name, column in columns.items()}
        chosen = {name: column for name, column in columns.items() if reading.wants(name)}
        yield partial(Chunk, chosen, len(kept), partial(_place, locate, start + kept), tuple(files))

    common = min(side.taken for side in sides.values())
    counts = {side.source.name: side.count_all() for side in sides.values()}
    if max(counts.values()) > common:
        unit = "lines" if are_lines else "rows"
        found = ", ".join(f"{name} has {count:,} {unit}" for name, count in counts.items())
        raise DataError(f"the paired files differ in length: {found}; they must match row for row")


def _place(locate: Callable[[int], str], kept: Any, row: int) -> str:
    return locate(int(kept[row]))


class _PairedFile:
    def __init__(self, source: InputFile, reading: ReadSettings, advance: Advance) -> None:
        self.source = source
        self.chunks = (parse() for parse in read_file(source, reading, advance))
        self.chunk = Chunk({}, 0, str, ())
        self.start = self.taken = 0

    def ready(self) -> int:
        """How many rows can be taken now; 0 only at the end."""
        while self.start == self.chunk.rows:
            chunk = next(self.chunks, None)
            if chunk is None:
                return 0
            if len(chunk.columns) != 1 or chunk.delimiter:
                raise ConfigError(
                    f"{self.source.name}: NAME=FILE takes text lines or a file with one field, "
                    f"and this is a table of {listing(chunk.names)}; give it without NAME=, or "
                    "read its lines with --input-format text"
                )
            self.chunk, self.start = chunk, 0
        return self.chunk.rows - self.start

    def take(self, rows: int) -> Any:
        (column,) = self.chunk.columns.values()
        self.start += rows
        self.taken += rows
        return part(column, self.start - rows, self.start)

    def count_all(self) -> int:
        """The rows of the file, not counting blank lines at its very end."""
        count = self.taken
        while rows := self.ready():
            column = self.take(rows)
            if isinstance(column, Column) or column.type != pa.large_string():
                count = self.taken
            elif len(filled := np.flatnonzero(~is_blank(column).to_numpy(zero_copy_only=False))):
                count = self.taken - rows + int(filled[-1]) + 1
        return count
