"""The kernel in NumPy: the oracle of its tests, and its stand-in where nothing could compile it.

Rows are laid out in groups. Group g is `rows[bounds[g]:bounds[g + 1]]`, each cut to `widths[g]`
items. It takes one line of that width for each row or, when `packed`, one line for all of them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
# values, offsets (None for dense rows), items in the values, bytes from one item to the next
Segment = tuple[Bytes, Ints | None, int, int]
_MISMATCH = "the batches do not match the buffers"


@dataclass(frozen=True)
class Source:
    items: list[Bytes]  # each (items, item_bytes)
    offsets: list[Ints | None]
    starts: Ints
    item_bytes: int


def source(segments: list[Segment], item_bytes: int) -> Source:
    """Join segments into one numbering of rows."""
    items: list[Bytes] = []
    for values, _, count, stride in segments:
        if count and (count - 1) * stride + item_bytes > len(values):
            raise ValueError(_MISMATCH)
        items.append(np.lib.stride_tricks.as_strided(values, (count, item_bytes), (stride, 1)))
    rows = [count if offsets is None else len(offsets) - 1 for _, offsets, count, _ in segments]
    starts = np.cumsum([0, *rows], dtype=np.int64)
    return Source(items, [segment[1] for segment in segments], starts, item_bytes)


def lengths(source: Source, rows: Ints, out: Ints) -> None:
    """Each row's number of items: 1 if dense, and 0 for filler, which is row -1."""
    out[:] = _locate(source, rows)[2]


def gather(
    source: Source, rows: Ints, bounds: Ints, widths: Ints, packed: bool, pad: bytes, out: Bytes
) -> None:
    """Copy the rows into `out`, and repeat `pad` over the rest."""
    segment, first, length = _locate(source, rows[bounds[0] : bounds[-1]])
    row, position, target, total = _place(length, bounds, widths, packed)
    if total * source.item_bytes != len(out):
        raise ValueError(_MISMATCH)
    out.reshape(-1, len(pad))[:] = np.frombuffer(pad, np.uint8)
    lines = out.reshape(total, source.item_bytes)
    for number in np.unique(segment[length > 0]):
        here = np.flatnonzero(segment[row] == number)
        lines[target[here]] = source.items[number][first[row[here]] + position[here]]


def number(
    lengths: Ints, bounds: Ints, widths: Ints, packed: bool, positions: bool, out: Bytes
) -> None:
    """As int32: each item's position in its row, or its row's number in the line from 1."""
    row, position, target, total = _place(lengths[bounds[0] : bounds[-1]], bounds, widths, packed)
    if 4 * total != len(out):
        raise ValueError(_MISMATCH)
    first_in_line = np.repeat(bounds[:-1] - bounds[0], np.diff(bounds))[row] if packed else row
    out[:] = 0
    out.view(np.int32)[target] = position if positions else row - first_in_line + 1


def deal(groups: Ints, bits: NDArray[np.uint32], starts: Ints, out: Ints) -> None:
    """Deal each row to its group, which begins at `starts[group]` of `out`, and there to a place
    that its bits choose: Fisher and Yates's shuffle, inside out, of every group at once."""
    hands: list[list[int]] = [[] for _ in starts]
    for row, (group, draw) in enumerate(zip(groups.tolist(), bits.tolist(), strict=False)):
        hand = hands[group]
        hand.append(row)
        place = draw * len(hand) >> 32
        hand[-1], hand[place] = hand[place], row
    for start, hand in zip(starts.tolist(), hands, strict=True):
        out[start : start + len(hand)] = hand


def filled(out: NDArray[Any], data: memoryview, offset: int) -> NDArray[Any]:
    """`out`, once it has been given the bytes that begin at `offset`."""
    if not 0 <= offset <= len(data) - out.nbytes:
        raise ValueError(_MISMATCH)
    out[...] = np.ndarray(out.shape, out.dtype, data, offset)
    return out


def named(names: tuple[str, ...], values: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _locate(source: Source, rows: Ints) -> tuple[Ints, Ints, Ints]:
    """Each row's segment, first item and length."""
    outside = (rows < -1) | (rows >= source.starts[-1])
    if outside.any():
        raise IndexError(f"row {rows[outside][0]} is out of range")
    segment = np.searchsorted(source.starts, rows, "right") - 1
    first, length = rows - source.starts[segment], (rows >= 0).astype(np.int64)
    for number in np.unique(segment[rows >= 0]):
        if (offsets := source.offsets[number]) is not None:
            here = np.flatnonzero(segment == number)
            start, stop = offsets[first[here]], offsets[first[here] + 1]
            bad = (start < 0) | (stop < start) | (stop > len(source.items[number]))
            if bad.any():
                row = rows[here[bad][0]]
                raise ValueError(f"the offsets of row {row} fall, or point outside the values")
            first[here], length[here] = start, stop - start
    return segment, first, length


def _place(length: Ints, bounds: Ints, widths: Ints, packed: bool) -> tuple[Ints, Ints, Ints, int]:
    """For each item copied: its row, its position there and its place in the output; and the
    size of the output in items."""
    sizes = np.diff(bounds)
    width = np.repeat(widths, sizes)
    length = np.minimum(length, width)
    before = np.concatenate([[0], np.cumsum(length)])
    if packed:
        line_before = before[bounds - bounds[0]]
        if (np.diff(line_before) > widths).any():
            raise ValueError(_MISMATCH)
        start = before[:-1] + np.repeat(np.cumsum(widths) - widths - line_before[:-1], sizes)
    else:
        start = np.cumsum(width) - width
    row = np.repeat(np.arange(len(length)), length)
    position = np.arange(len(row)) - before[row]
    return row, position, start[row] + position, int((widths if packed else width).sum())
