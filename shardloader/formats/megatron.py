"""Megatron's pair of files: tokens end to end in a .bin, and where its documents are in an .idx.

fairseq writes the same pair with no documents, so there each sequence is a row.
"""

import re
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Column, FieldType, Ints, RaggedColumn, cast_column
from shardloader.errors import DataError
from shardloader.formats.info import ReadOptions, ShardInfo, check_rows, even_blocks
from shardloader.formats.reader import Reader
from shardloader.formats.storage.content import Content, open_content
from shardloader.formats.storage.download import Download
from shardloader.formats.storage.file_systems import is_url, locate
from shardloader.wording import or_skip

MAGIC = b"MMIDIDX\0\0"
DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))

_FAIRSEQ_DTYPES = DTYPES | {6: "<f4", 7: "<f8", 9: "<u4", 10: "<u8"}

# The magic, version, dtype code and sequences. Only Megatron then has a count of document bounds.
_HEADER = struct.Struct("<9sQBQ")
_BIN = re.compile(r"\.bin(?=$|\?|::)")


def index_path(path: str) -> str | None:
    """Where the .idx of a .bin would be."""
    return _BIN.sub(".idx", path, 1) if _BIN.search(path) else None


def open_index(
    path: str, expected: ShardInfo | None, held: ExitStack
) -> tuple[Content, str] | None:
    """The open .idx beside a .bin, and its name."""
    if (index := index_path(path)) is None:
        return None
    fs, listed = locate(index)[0], expected and expected.index_file
    name = fs.split(index)[1]
    try:
        if is_url(index):
            known = ShardInfo(0, listed[0], 0, {}, (), True, checksum=listed[1]) if listed else None
            content = held.enter_context(Download(index, known).content(headers_only=False))
        else:
            content = held.enter_context(open_content(index))
    except (FileNotFoundError, PermissionError) as error:
        if listed or (isinstance(error, PermissionError) and not is_url(index)):
            raise DataError(
                f"its index {name} is missing or may not be read; put it back"
            ) from None
        return None
    start = content.read(0, min(content.size, len(MAGIC)), name)
    return (content, name) if MAGIC.startswith(start) else None


class MegatronReader(Reader):
    """The shard is the .bin. Opening it checks both ends of the index, and reading some rows
    checks their part of it, so that a large corpus starts at once."""

    def __init__(self, data: Content, index: Content, name: str, options: ReadOptions) -> None:
        self._data, self._index, self._name, self._options = data, index, name, options
        header = index.read(0, _HEADER.size, f"the header of {name}")
        _, version, code, sequences = _HEADER.unpack(header)
        dtypes, bounds, self._lengths_at = _FAIRSEQ_DTYPES, 0, _HEADER.size
        if index.size != _HEADER.size + 12 * sequences:  # which is all that fairseq writes
            dtypes, self._lengths_at = DTYPES, _HEADER.size + 8
            bounds = int.from_bytes(index.read(_HEADER.size, 8, f"the header of {name}"), "little")
        if version != 1 or code not in dtypes:
            raise DataError(
                f"{name} has format version {version} and dtype code {code}, and version 1 with "
                f"codes 1 to {len(dtypes)} is known; copy it again, or upgrade shardloader"
            )
        self._dtype = np.dtype(dtypes[code])
        self._sequences, self._bounds = sequences, bounds
        self._starts_at = self._lengths_at + 4 * sequences
        self._bounds_at = self._starts_at + 8 * sequences
        size = self._bounds_at + 8 * bounds
        index.require(0, size, name)
        if index.size not in (size, size + sequences):  # A multimodal index adds a byte for each.
            raise self._disagree(f"{name} has {index.size - size:,} bytes more than it says")
        # A writer that never ended a document left one bound. Megatron then takes each sequence.
        self.rows = check_rows(bounds - 1 if bounds > 1 else sequences)
        self._check_ends()
        self._chosen = options.choose(["tokens"])

    def describe(self) -> ShardInfo:
        field, size = FieldType("ragged", self._dtype.newbyteorder("=")), self._data.size
        schema = dict.fromkeys(self._chosen, field)
        return ShardInfo(self.rows, size, size, schema, even_blocks(self.rows, size), True)

    def read(self, start: int, stop: int) -> dict[str, Column]:
        if not self._chosen:
            return {}
        first, offsets = self._offsets(start, stop)
        raw = self._data.view(first, int(offsets[-1]) * self._dtype.itemsize, "the tokens")
        column: Column = RaggedColumn(self._data.keep(raw.view(self._dtype)), offsets)
        if wanted := (self._options.types or {}).get("tokens"):
            column = cast_column(column, wanted.dtype, "tokens")
        return {"tokens": column}

    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[Ints]:
        return [np.diff(self._offsets(start, stop)[1]) for _ in names]

    def _offsets(self, start: int, stop: int) -> tuple[int, Ints]:
        """The byte at which these documents begin, and their offsets in tokens from there."""
        bounds = self._document_bounds(start, stop)
        first, last = int(bounds[0]), int(bounds[-1])
        if first < 0 or last > self._sequences or (bounds[1:] < bounds[:-1]).any():
            raise self._disagree(f"the documents in {self._name} are out of order")
        starts = self._numbers(self._starts_at, "<i8", first, min(last + 1, self._sequences))
        if last == self._sequences:
            starts = np.append(starts, self._data.size)
        lengths, size = self._numbers(self._lengths_at, "<i4", first, last), self._dtype.itemsize
        wrong = (np.diff(starts) != lengths * size) | (lengths < 0)
        if wrong.any() or starts[0] % size:
            raise self._disagree(
                f"in {self._name}, the length of sequence {first + int(wrong.argmax()):,} "
                "is not the distance to the next"
            )
        return int(starts[0]), (starts[bounds - first] - starts[0]) // size

    def _document_bounds(self, start: int, stop: int) -> Ints:
        if self._bounds > 1:
            return self._numbers(self._bounds_at, "<i8", start, stop + 1)
        return np.arange(start, stop + 1, dtype=np.int64)

    def _check_ends(self) -> None:
        count, first, end = self._sequences, 0, 0
        if count:
            (first,) = self._numbers(self._starts_at, "<i8", 0, 1)
            (length,) = self._numbers(self._lengths_at, "<i4", count - 1, count)
            (end,) = self._numbers(self._starts_at, "<i8", count - 1, count)
            end += length * self._dtype.itemsize
        if first or end != self._data.size:
            state = "is cut short" if end > self._data.size else "is not the one that was indexed"
            raise self._disagree(
                f"the file {state}: it has {self._data.size:,} bytes, and {self._name} describes "
                f"{end - first:,}"
            )
        ends = [int(self._document_bounds(row, row)[0]) for row in (0, self.rows)]
        if ends != [0, count]:
            raise self._disagree(
                f"the documents in {self._name} cover sequences {ends[0]:,} to {ends[1]:,} "
                f"of {count:,}"
            )

    def _numbers(self, at: int, dtype: str, start: int, stop: int) -> NDArray[Any]:
        """Read and not mapped, since the arrays of an index are not aligned."""
        size = np.dtype(dtype).itemsize
        data = self._index.read(at + start * size, (stop - start) * size, self._name)
        return np.frombuffer(data, dtype).astype(np.int64, copy=False)

    def _disagree(self, cause: str) -> DataError:
        return DataError(f"{cause}; copy both files again{or_skip()}")
