"""The kernel in NumPy. It is the oracle of the kernel's tests, does the casts that the kernel
lacks, explains its errors, and stands in where nothing could compile it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.casting import cast
from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.layout import (
    BUFFER,
    BYTES,
    CELLS,
    ITEMS,
    OFFSET,
    RANK,
    ROWS,
    SHAPE,
    Arrangement,
    Input,
    Kind,
    Output,
    Selection,
    Spec,
)
from shardloader.errors import DataError

Batch = dict[Any, Any]


def batches(spec: Spec, selection: Selection, tally: Ints, names: Sequence[str]) -> list[Batch]:
    """The selected batches, and their `tally`. Errors call the inputs by `names`."""
    slots = list(_slots(spec.full_size, selection))
    made: list[Batch] = [{} for _ in slots]
    tally[:] = 0
    tally[:, ROWS] = selection.sizes
    for output in spec.outputs if slots else ():
        if output.kind < Kind.INDEX:
            source, name = spec.inputs[output.input], names[output.input]
            arrays: Any = _of_column(source, output, name, slots, selection.rooms, tally)
        else:
            arrays = [_of_rows(spec, output.kind, rows, selection.repeated) for rows in slots]
        for number, array in enumerate(arrays):
            made[number][output.key] = array
            tally[number, BYTES] += 0 if array is None else array.nbytes
    return made


def _slots(full_size: int, selection: Selection) -> Iterator[Ints]:
    """Each batch's rows, in the shape of a scalar field, with filler."""
    for start, size in zip(selection.starts.tolist(), selection.sizes.tolist(), strict=True):
        rows = selection.rows[start : start + size]
        if selection.lines is None:
            yield np.concatenate([rows, np.full(max(full_size - size, 0), -1)])
        else:
            counts = np.bincount(selection.lines[start : start + size], minlength=full_size)
            slots = np.full((full_size, counts.max()), -1)
            slots[np.arange(counts.max()) < counts[:, None]] = rows
            yield slots


def _of_rows(spec: Spec, kind: Kind, rows: Ints, repeated: bool) -> Ints | None:
    if kind != Kind.INDEX:
        return rows if kind == Kind.ROW_NUMBERS else None
    shifts = spec.span_shifts[spec.span_starts.searchsorted(rows, "right") - 1]
    return np.where((rows < 0) | repeated, -1, rows + shifts)


def _of_column(
    source: Input, output: Output, name: str, slots: list[Ints], rooms: Ints | None, tally: Ints
) -> Iterator[NDArray[Any]]:
    counts = [rows.size for rows in slots]
    segment, first, lengths = _locate(source, np.concatenate(slots, axis=None), name)
    room = None if rooms is None or source.room < 0 else rooms[:, source.room]
    if room is not None and source.ragged:
        lengths = np.minimum(lengths, np.repeat(room, counts))
    ends, bounds = offsets_of(lengths), offsets_of(counts)
    row = np.repeat(np.arange(len(lengths)), lengths)
    position = np.arange(len(row)) - ends[row]
    items: NDArray[Any] = position if output.kind == Kind.POSITIONS else np.ones(len(row), np.int32)
    if output.kind == Kind.VALUES:
        items = cast(_values(source, segment[row], first[row] + position), output.dtype, name)
    pad = np.frombuffer(output.pad * output.dtype.itemsize, output.dtype, 1)[0]
    for number, rows in enumerate(slots):
        own = lengths[bounds[number] : bounds[number + 1]].reshape(rows.shape)
        part = slice(ends[bounds[number]], ends[bounds[number + 1]])
        if output.kind == Kind.LENGTHS:
            yield own.copy()
            continue
        if not source.ragged:
            filled = own > 0
        elif source.arrangement == Arrangement.FLAT:
            filled = np.ones(own.sum(), bool)
        else:
            width = -(-own.max(initial=0) // source.round_to) * source.round_to
            used = own.sum(axis=1) if source.arrangement == Arrangement.PACKED else own
            filled = np.arange(room[number] if room is not None and source.fixed else width)
            filled = filled < used[..., None]
        if source.ragged and output.kind == Kind.VALUES:
            tally[number, [ITEMS, CELLS]] += own.sum(), filled.size
        array = np.full(filled.shape + output.trailing, pad, output.dtype)
        if output.kind == Kind.SEGMENTS and source.arrangement == Arrangement.PACKED:
            array[filled] = (row[part] - bounds[number]) % max(rows.shape[1], 1) + 1
        else:
            array[filled] = items[part]
        yield array


def _locate(source: Input, rows: Ints, name: str) -> tuple[Ints, Ints, Ints]:
    """Each row's segment, first item and length."""
    starts = offsets_of([len(v) if ends is None else len(ends) - 1 for v, ends in source.segments])
    if (outside := (rows < -1) | (rows >= starts[-1])).any():
        raise IndexError(f"row {rows[outside][0]} is out of range")
    segment = starts.searchsorted(rows, "right") - 1
    first, length = rows - starts[segment], (rows >= 0).astype(np.int64)
    for number in np.unique(segment[rows >= 0]):
        values, offsets = source.segments[number]
        if offsets is not None:
            here = np.flatnonzero(segment == number)
            start, stop = offsets[first[here]], offsets[first[here] + 1]
            if (bad := (start < 0) | (stop < start) | (stop > len(values))).any():
                raise DataError(
                    f"field {name!r}: the offsets of row {rows[here[bad][0]]} fall, or point "
                    "outside the values"
                )
            first[here], length[here] = start, stop - start
    return segment, first, length


def _values(source: Input, segment: Ints, place: Ints) -> NDArray[Any]:
    model = source.segments[0][0]
    items = np.empty((len(place), *model.shape[1:]), model.dtype)
    for number in np.flatnonzero(np.bincount(segment)):
        here = np.flatnonzero(segment == number)
        items[here] = source.segments[number][0][place[here]]
    return items


def unpack(
    outputs: Sequence[Output], table: Ints, buffers: Sequence[NDArray[np.uint8]], pool: object
) -> list[Batch]:
    """The batches of a run that the kernel, perhaps on another machine, gathered into buffers."""

    def array(output: Output, entry: list[int]) -> NDArray[Any] | None:
        if output.kind == Kind.NOTHING:
            return None
        shape = (*entry[SHAPE : SHAPE + entry[RANK]], *output.trailing)
        view: NDArray[Any] = np.ndarray(shape, output.dtype, buffers[entry[BUFFER]], entry[OFFSET])
        return view if entry[BUFFER] else view.copy()

    return [
        {output.key: array(output, entry) for output, entry in zip(outputs, line, strict=True)}
        for line in table.tolist()
    ]


def deal(groups: Ints | None, bits: NDArray[np.uint32], starts: Ints, out: Ints) -> None:
    """Deal each row to its group, which begins at `starts[group]` of `out`, and there to a place
    that its bits choose: Fisher and Yates's shuffle, inside out, of every group at once. Without
    `groups` there is one."""
    hands: list[list[int]] = [[] for _ in starts]
    numbers = [0] * len(out) if groups is None else groups.tolist()
    for row, (group, draw) in enumerate(zip(numbers, bits.tolist(), strict=False)):
        hand = hands[group]
        hand.append(row)
        place = draw * len(hand) >> 32
        hand[-1], hand[place] = hand[place], row
    for start, hand in zip(starts.tolist(), hands, strict=True):
        out[start : start + len(hand)] = hand


def stack(columns: tuple[NDArray[Any], ...], out: NDArray[Any]) -> None:
    """Columns of scalars, side by side."""
    np.stack(columns, axis=1, out=out)
