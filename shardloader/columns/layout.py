"""The arguments of the kernel and of its twin. native/kernel.h has the same numbers."""

import sys
from collections.abc import Hashable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.classes import Classes
from shardloader.columns.column import Ints
from shardloader.columns.dtypes import is_bfloat16
from shardloader.errors import DataError

#: The columns of `batch_stats`, a line a batch. Items and cells are of ragged fields.
#: The kernel leaves the two of truncation at 0, for whoever has the plan.
ROWS, ITEMS, CELLS, BYTES, CUT_ROWS, CUT_ITEMS, STAT_COLUMNS = range(7)
#: The columns of a table, which has a line for each array of each batch: the number of its leading
#: dimensions and up to three of them, its bytes, and the buffer and offset at which it lies.
RANK, SHAPE, NBYTES, BUFFER, OFFSET, TABLE_COLUMNS = 0, 1, 4, 5, 6, 7
#: The columns of a table of cuts, which has a line for each part of a row that is in a batch: its
#: first item, how many items it has at most, and 1 if the row is counted with this part.
FIRST, COUNT, BEGINS = range(3)
#: The label that a loss passes over, in torch and transformers.
IGNORED = -100
#: The kernel casts between these types, and bfloat16.
CASTABLE = {np.dtype(code): place for place, code in enumerate("?bBhHiIqQefd")}


def type_number(dtype: np.dtype[Any]) -> int:
    """The number by which the kernel knows a type that it can cast, or -1."""
    return len(CASTABLE) if is_bfloat16(dtype) else CASTABLE.get(dtype, -1)


class Kind(IntEnum):
    """What an array of a batch holds."""

    VALUES = 0
    LABELS = 1  # the values, with IGNORED for each row's first item, masked items and padding
    MASK = 2  # 1 for an item and 0 for padding
    SEGMENTS = 3  # for each item, its row's place in the line, from 1
    POSITIONS = 4  # for each item, its place in its row
    LENGTHS = 5
    OFFSETS = 6  # where each row begins among all items, and where the last ends
    CLASSES = 7  # the code of each row's text
    INDEX = 8  # each row's number in the source
    ROW_NUMBERS = 9  # each row's number in the columns
    NOTHING = 10  # None, which keeps the key's place for a list that Python makes


class Arrangement(IntEnum):
    """How ragged rows are laid out."""

    PADDED = 0  # a line for each row
    PACKED = 1  # end to end, in the lines that the selection names
    FLAT = 2  # end to end, with no padding
    LEFT = 3  # a line for each row, with the padding in front


class InputSpec(NamedTuple):
    """A column. Each segment is its values and, if it is ragged, its offsets. Dense rows that
    are read as ragged ones have no offsets: their items are along the second axis."""

    segments: tuple[tuple[NDArray[Any], Ints | None], ...]
    ragged: bool
    item_bytes: int
    type: int  # its `type_number`
    arrangement: Arrangement
    round_to: int
    room: int  # the column of the selection's `rooms` that cuts its rows, or -1
    fixed: bool  # whether it is padded to its room, and not to its longest row
    cut: bool = False  # whether the selection's `cuts` apply to it
    like: int = -1  # the input in which each row must be as long, or -1
    classes: Classes | None = None
    #: The input whose 0 marks padding at either end of a row, or -1. With `cut`, that is left out.
    trim: int = -1


def hole_in_mask(name: str) -> DataError:
    """The error for an input that `trim` names."""
    return DataError(
        f"field {name!r} has a 0 between two tokens, but padding can be only at the ends of a row; "
        "if it marks the tokens that count, read it as loss_mask with `fields`"
    )


class OutputSpec(NamedTuple):
    """An array of each batch. `pad` is repeated over padding and filler."""

    key: Hashable
    kind: Kind
    input: int = -1
    dtype: np.dtype[Any] = np.dtype(np.int64)
    trailing: tuple[int, ...] = ()
    type: int = -1
    pad: bytes = b"\0"
    mask: int = -1  # this input and all later ones, of 0 and 1, say which labels count


class Spec(NamedTuple):
    """What all batches of a window share."""

    inputs: tuple[InputSpec, ...]
    outputs: tuple[OutputSpec, ...]
    full_size: int  # the rows or lines that every batch is filled up to, or 0
    span_starts: Ints  # a row's number in the source is its own, plus the shift of its span
    span_shifts: Ints
    paths: tuple[bytes, ...]  # the files whose versions are read after a run
    segments: int = 0  # the rows that each packed line is filled up to


class Selection(NamedTuple):
    """A run: batch b is `rows[starts[b]:starts[b] + sizes[b]]`. Row -1 is filler."""

    rows: Ints
    starts: Ints
    sizes: Ints
    lines: Ints | None = None  # for each of `rows`, its line in a packed batch
    rooms: Ints | None = None  # [batches, fields]: the greatest widths
    repeated: bool = False  # whether the index is -1 throughout
    most_bytes: int = sys.maxsize  # the kernel stops after the batch that passes this
    cuts: Ints | None = None  # for each of `rows`, the part of it that is taken

    def part(
        self, first: int, last: int, repeated: bool = False, most_bytes: int = sys.maxsize
    ) -> "Selection":
        """Those of its batches."""
        rooms = None if self.rooms is None else self.rooms[first:last]
        starts, sizes = self.starts[first:last], self.sizes[first:last]
        return Selection(
            self.rows, starts, sizes, self.lines, rooms, repeated, most_bytes, self.cuts
        )
