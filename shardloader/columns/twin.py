"""The kernel in NumPy. It is the oracle of the kernel's tests, does the casts that the kernel
lacks, explains its errors, and stands in where nothing could compile it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, TextColumn, offsets_of, ranges_of
from shardloader.columns.dtypes import as_flags, cast
from shardloader.columns.layout import (
    BEGINS,
    BUFFER,
    BYTES,
    CELLS,
    COUNT,
    FIRST,
    IGNORED,
    ITEMS,
    NBYTES,
    OFFSET,
    RANK,
    ROWS,
    SHAPE,
    TABLE_COLUMNS,
    Arrangement,
    InputSpec,
    Kind,
    OutputSpec,
    Selection,
    Spec,
    hole_in_mask,
)
from shardloader.errors import DataError
from shardloader.memory import libc

Batch = dict[Any, Any]


def batches(
    spec: Spec, selection: Selection, batch_stats: Ints, names: Sequence[str]
) -> list[Batch]:
    """The selected batches, and their `batch_stats`. Errors call the inputs by `names`."""
    places = list(_places(spec, selection))
    made: list[Batch] = [{} for _ in places]
    batch_stats[:] = 0
    batch_stats[:, ROWS] = selection.sizes
    if not places:
        return made
    run = _Run(spec, selection, places, names)
    if selection.cuts is not None:
        batch_stats[:, ROWS] = [np.count_nonzero(selection.cuts[p[p >= 0], BEGINS]) for p in places]
    for output in spec.outputs:
        if output.kind < Kind.INDEX:
            arrays: Any = _of_column(run, output, batch_stats)
        else:
            arrays = [_of_rows(spec, output.kind, rows, selection.repeated) for rows in run.slots]
        for number, array in enumerate(arrays):
            made[number][output.key] = array
            batch_stats[number, BYTES] += 0 if array is None else array.nbytes
    return made


def _places(spec: Spec, selection: Selection) -> Iterator[Ints]:
    """Each batch's places in the selection, in the shape of a scalar field, with -1 for filler."""
    for start, size in zip(selection.starts.tolist(), selection.sizes.tolist(), strict=True):
        own = np.arange(start, start + size)
        if selection.lines is None:
            yield np.concatenate([own, np.full(max(spec.full_size - size, 0), -1)])
        else:
            counts = np.bincount(selection.lines[own], minlength=spec.full_size)
            places = np.full((spec.full_size, max(counts.max(), spec.segments)), -1)
            places[np.arange(places.shape[1]) < counts[:, None]] = own
            yield places


class _Run:
    """`slots` has each batch's rows, with filler."""

    def __init__(
        self, spec: Spec, selection: Selection, places: list[Ints], names: Sequence[str]
    ) -> None:
        self.spec, self.selection, self.names = spec, selection, names
        self.slots = [_picked(selection.rows, own, -1) for own in places]
        self._places = np.concatenate(places, axis=None)
        self._rows = np.concatenate(self.slots, axis=None)

    def room(self, source: InputSpec) -> Ints | None:
        rooms = self.selection.rooms
        return None if rooms is None or source.room < 0 else rooms[:, source.room]

    def locate(self, number: int) -> tuple[Ints, Ints, Ints]:
        """Each slot's segment, first item and length in that input, once it has been cut."""
        source, name = self.spec.inputs[number], self.names[number]
        segment, first, lengths = _locate(source, self._rows, name)
        if source.like >= 0:
            like = self.names[source.like]
            wanted = _locate(self.spec.inputs[source.like], self._rows, like)[2]
            for slot in np.flatnonzero(lengths != wanted):
                raise DataError(
                    f"field {name!r} has {lengths[slot]:,} items where {like!r} has "
                    f"{wanted[slot]:,}, but the two are cut together; make them equally long, "
                    f"or in `fields` leave {name!r} out or give it as sl.Field(like=False)"
                )
        if source.ragged and source.cut and (cuts := self._cuts(source)) is not None:
            skipped = np.minimum(cuts[:, FIRST], lengths)
            first, lengths = first + skipped, np.minimum(cuts[:, COUNT], lengths - skipped)
        if source.ragged and (room := self.room(source)) is not None:
            lengths = np.minimum(lengths, np.repeat(room, [rows.size for rows in self.slots]))
        return segment, first, lengths

    def _cuts(self, source: InputSpec) -> Ints | None:
        """For each slot, the part of its row that is taken."""
        cuts = self.selection.cuts
        if source.trim < 0:
            return None if cuts is None else _picked(cuts, self._places, 0)
        lengths = self.locate(source.trim)[2]
        row = np.repeat(np.arange(len(lengths)), lengths)
        position = np.arange(len(row)) - offsets_of(lengths)[row]
        real = _counted(self, source.trim, row, position)
        row, position = row[real], position[real]
        if ((np.diff(row) == 0) & (np.diff(position) != 1)).any():
            raise hole_in_mask(self.names[source.trim])
        firsts = np.zeros(len(lengths), np.int64)
        rows, places = np.unique(row, return_index=True)
        firsts[rows] = position[places]
        if (planned := self._cuts(mask := self.spec.inputs[source.trim])) is not None and mask.cut:
            firsts += planned[:, FIRST]
        return np.column_stack([firsts, np.bincount(row, minlength=len(lengths))])


def _picked(values: Ints, places: Ints, filler: int) -> Ints:
    picked = np.full(places.shape + values.shape[1:], filler, np.int64)
    picked[places >= 0] = values[places[places >= 0]]
    return picked


def _of_rows(spec: Spec, kind: Kind, rows: Ints, repeated: bool) -> Ints | None:
    if kind != Kind.INDEX:
        return rows if kind == Kind.ROW_NUMBERS else None
    shifts = spec.span_shifts[spec.span_starts.searchsorted(rows, "right") - 1]
    return np.where((rows < 0) | repeated, -1, rows + shifts)


def _of_column(run: _Run, output: OutputSpec, batch_stats: Ints) -> Iterator[NDArray[Any]]:
    source, name = run.spec.inputs[output.input], run.names[output.input]
    segment, first, lengths = run.locate(output.input)
    ends, bounds = offsets_of(lengths), offsets_of([rows.size for rows in run.slots])
    row = np.repeat(np.arange(len(lengths)), lengths)
    position = np.arange(len(row)) - ends[row]
    items: NDArray[Any] = position if output.kind == Kind.POSITIONS else np.ones(len(row), np.int32)
    if output.kind in (Kind.VALUES, Kind.LABELS, Kind.CLASSES):
        items = _values(source, segment[row], first[row] + position)
        items = items if output.kind == Kind.CLASSES else cast(items, output.dtype, name)
    if output.kind == Kind.LABELS:
        items[position == 0] = IGNORED
        for mask in range(output.mask, len(run.spec.inputs)) if output.mask >= 0 else ():
            items[~_counted(run, mask, row, position)] = IGNORED
    pad, room = (
        np.frombuffer(output.pad * output.dtype.itemsize, output.dtype, 1)[0],
        run.room(source),
    )
    for number, rows in enumerate(run.slots):
        own = lengths[bounds[number] : bounds[number + 1]].reshape(rows.shape)
        part = slice(ends[bounds[number]], ends[bounds[number + 1]])
        if output.kind in (Kind.LENGTHS, Kind.OFFSETS):
            yield own.copy() if output.kind == Kind.LENGTHS else offsets_of(own.ravel())
            continue
        if source.classes is not None:
            text, array = items[part].tobytes(), np.full(rows.shape, pad, output.dtype)
            spans = pairwise(offsets_of(own[rows >= 0]).tolist())
            codes = [source.classes.code(text[start:stop], name) for start, stop in spans]
            array[rows >= 0] = cast(np.array(codes, np.int64), output.dtype, name)
            yield array
            continue
        filled = _filled(source, own, room[number] if room is not None and source.fixed else None)
        if source.ragged and output.kind == Kind.VALUES:
            batch_stats[number, [ITEMS, CELLS]] += own.sum(), filled.size
        array = np.full(filled.shape + output.trailing, pad, output.dtype)
        if output.kind == Kind.SEGMENTS and source.arrangement == Arrangement.PACKED:
            array[filled] = (row[part] - bounds[number]) % max(rows.shape[1], 1) + 1
        else:
            array[filled] = items[part]
        yield array


def _filled(source: InputSpec, lengths: Ints, width: int | None) -> NDArray[np.bool_]:
    """Which places of a batch's array hold items, and not padding."""
    if not source.ragged:
        return lengths > 0
    if source.arrangement == Arrangement.FLAT:
        return np.ones(lengths.sum(), bool)
    if width is None:
        width = -(-lengths.max(initial=0) // source.round_to) * source.round_to
    used = lengths.sum(axis=1) if source.arrangement == Arrangement.PACKED else lengths
    filled: NDArray[np.bool_] = np.arange(width) < used[..., None]
    return filled[..., ::-1] if source.arrangement == Arrangement.LEFT else filled


def _counted(run: _Run, mask: int, row: Ints, position: Ints) -> NDArray[np.bool_]:
    segment, first, _ = run.locate(mask)
    values = _values(run.spec.inputs[mask], segment[row], first[row] + position)
    return as_flags(values, run.names[mask])


def _locate(source: InputSpec, rows: Ints, name: str) -> tuple[Ints, Ints, Ints]:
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
        elif source.ragged:
            here = np.flatnonzero(segment == number)
            first[here], length[here] = first[here] * values.shape[1], values.shape[1]
    return segment, first, length


def _values(source: InputSpec, segment: Ints, place: Ints) -> NDArray[Any]:
    model, offsets = source.segments[0]
    axes = 2 if source.ragged and offsets is None else 1
    items = np.empty((len(place), *model.shape[axes:]), model.dtype)
    for number in np.flatnonzero(np.bincount(segment)):
        here = np.flatnonzero(segment == number)
        values = source.segments[number][0]
        items[here] = values[np.unravel_index(place[here], values.shape[:axes])]
    return items


def unpack(
    outputs: Sequence[OutputSpec], table: Ints, buffers: Sequence[NDArray[np.uint8]], pool: object
) -> list[Batch]:
    """The batches of a run that the kernel, perhaps on another machine, gathered into buffers."""

    def array(output: OutputSpec, entry: list[int]) -> NDArray[Any] | None:
        if output.kind == Kind.NOTHING:
            return None
        shape = (*entry[SHAPE : SHAPE + entry[RANK]], *output.trailing)
        view: NDArray[Any] = np.ndarray(shape, output.dtype, buffers[entry[BUFFER]], entry[OFFSET])
        return view if entry[BUFFER] else view.copy()

    return [
        {output.key: array(output, entry) for output, entry in zip(outputs, line, strict=True)}
        for line in table.tolist()
    ]


def copy(
    from_table: Ints,
    from_buffers: Sequence[NDArray[Any]],
    to_table: Ints,
    to_buffers: Sequence[NDArray[Any]],
) -> None:
    """Copy each array from its place in one table to its place in the other."""

    def place(entry: list[int], buffers: Sequence[NDArray[Any]]) -> NDArray[np.uint8]:
        return buffers[entry[BUFFER]].reshape(-1).view(np.uint8)[entry[OFFSET] :][: entry[NBYTES]]

    lines = (table.reshape(-1, TABLE_COLUMNS).tolist() for table in (from_table, to_table))
    for source, target in zip(*lines, strict=True):
        if target[NBYTES]:
            place(target, to_buffers)[:] = place(source, from_buffers)


def deal(groups: Ints | None, rows: Ints | None, generator: Any, counts: Ints, out: Ints) -> None:
    """Sort the rows by group, as they come in `rows` or else rising, and set each group's count.
    Without `groups` there is one. With a bit `generator`, each row gets 32 of its bits, with which
    Fisher and Yates's shuffle, inside out, chooses the row's place in its group."""
    rows = np.arange(len(out)) if rows is None else rows
    numbers = np.zeros(len(out), np.int8) if groups is None else groups[rows]
    counts[:] = np.bincount(numbers, minlength=len(counts))
    order = np.argsort(numbers, kind="stable")
    out[:] = rows[order]
    if generator is not None:
        bits = generator.random_raw((len(out) + 1) // 2).astype("<u8").view("<u4")[order]
        within, dealt = ranges_of(0 * counts, counts), out.tolist()
        for at, (before, draw) in enumerate(zip(within.tolist(), bits.tolist(), strict=True)):
            place = at - before + (draw * (before + 1) >> 32)
            dealt[at], dealt[place] = dealt[place], dealt[at]
        out[:] = dealt


def spread(shares: Ints, rows: Ints, out: Ints) -> None:
    """Spread sources evenly among each other. Each has its share of `rows`, which are counted
    within the source. In `out` they are counted along all sources."""
    due = (2 * ranges_of(0 * shares, shares) + 1) * len(rows) // np.repeat(shares, shares)
    out[:] = (rows + np.repeat(offsets_of(shares)[:-1], shares))[np.argsort(due, kind="stable")]


def select(bits: NDArray[np.uint8], ranges: Ints, out: Ints) -> None:
    """For each (first, size, skip, take), list `take` of that range's rows whose bit is set, after
    the first `skip`. They are counted from `first`."""
    for (first, size, skip, take), at in zip(ranges, offsets_of(ranges[:, 3]), strict=False):
        chosen = np.unpackbits(bits[first // 8 :], count=first % 8 + size)[first % 8 :]
        out[at : at + take] = np.flatnonzero(chosen)[skip : skip + take]


def draw(units: Ints, bits: int, shuffles: Ints, samples: Ints, out: Ints) -> None:
    """As `select`, of rows that are drawn. A sample also has (order, point, stride, draws): its
    rows lie end to end as `shuffles[order:]` has them, each as long as its `units`, and are drawn
    at `point` and then every `stride << bits` units."""
    for sample, at in zip(samples, offsets_of(samples[:, 3]), strict=False):
        first, size, skip, take, order, point, stride, draws = sample
        rows, points = shuffles[order : order + size], point + (np.arange(draws) * stride << bits)
        drawn = rows[units[first + rows].cumsum().searchsorted(points, "right")]
        out[at : at + take] = np.sort(drawn)[skip : skip + take]


def extents(
    offsets: tuple[Ints, ...],
    starts: Ints,
    rows: Ints,
    counts: Ints | None,
    firsts: Ints | None,
    lengths: Ints,
) -> None:
    """Set the length of each ragged row, and its first item within its segment. Segment s has
    `offsets[s]`, and begins at row `starts[s]`. With `counts`, each of `rows` begins a range of so
    many."""
    rows = rows if counts is None else ranges_of(rows, counts)
    segments = starts[: len(offsets)].searchsorted(rows, "right") - 1
    for segment in np.unique(segments).tolist():
        places = rows[own := segments == segment] - starts[segment]
        lengths[own] = offsets[segment][places + 1] - offsets[segment][places]
        if firsts is not None:
            firsts[own] = offsets[segment][places]


def look_up(
    starts: Ints, ends: Ints, places: Ints | None, out: Ints, picks: Ints | None = None
) -> None:
    """The numbers at some places, or at all, among ranges that lie end to end. Range r has the
    places from `ends[r]` to `ends[r + 1]`, and the numbers from `starts[r]` on, or else those that
    `picks` counts from there."""
    places = np.arange(len(out)) if places is None else places
    own = ends.searchsorted(places, "right") - 1
    out[:] = starts[own] + (places - ends[own] if picks is None else picks[places])


def count(values: NDArray[Any], bounds: Ints, totals: Ints) -> None:
    """Add to `totals` how often ranges of uint8 or uint16 values have each possible one."""
    for start, stop in bounds.tolist():
        np.add.at(totals, values[start:stop], 1)


def advise(bounds: Ints, advice: int) -> None:
    """Call `madvise` on each range of addresses."""
    for start, stop in bounds.tolist():
        libc.madvise(start, stop - start, advice)


def stack(columns: tuple[NDArray[Any], ...], out: NDArray[Any]) -> None:
    """Columns of scalars, side by side."""
    np.stack(columns, axis=1, out=out)


def strings(utf8: NDArray[np.uint8], offsets: Ints, binary: bool) -> list[Any]:
    """Rows of text, as `str` or `bytes`."""
    return TextColumn(utf8, offsets, binary).tolist()


def is_utf8(utf8: NDArray[np.uint8], offsets: Ints) -> bool:
    """Whether `strings` can decode every row."""
    try:
        strings(utf8, offsets, binary=False)
    except DataError:
        return False
    return True
