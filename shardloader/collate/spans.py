"""The rows that a window draws on, as columns, and those of them that it takes."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.parts import Context, Span, blank, cast_whole
from shardloader.collate.spec import casts, column_key
from shardloader.columns.column import Column, DenseColumn, Ints, chain, offsets_of
from shardloader.columns.gather import Gather
from shardloader.columns.kernel import kernel
from shardloader.columns.scattered import RowFinder
from shardloader.errors import DataError
from shardloader.memory import stamps
from shardloader.memory.mapping import FileStamp, guard_faults
from shardloader.memory.stamps import FileWatch

if TYPE_CHECKING:
    from shardloader.collate.decoders.batch import BatchDecoder


class TableColumns(NamedTuple):
    """The columns and `Gather` of a span table, which each process builds once. `lost` has errors
    by the span's number, and `changed` by path."""

    columns: dict[str, Column]  # by the names of the batch's fields
    gather: Gather
    watch: FileWatch
    lost: dict[int, str]
    changed: dict[str, DataError]
    decoder: "BatchDecoder | None"


class SpanTable:
    """Spans end to end. The windows that are scattered over the same shards share one, so that a
    window costs nothing for each shard."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans, self.starts = spans, offsets_of([span.rows for span in spans])
        own = [[(s.first, s.first + s.rows)] if s.ranges is None else s.ranges for s in spans]
        ranges = np.concatenate(own)
        self._shard_starts = np.array([span.source_row - span.first for span in spans], np.int64)
        # Where each range of stored rows begins, and how far its numbers in the source lie ahead.
        self._ranges = offsets_of(ranges[:, 1] - ranges[:, 0])[:-1]
        self._shifts = ranges[:, 0] + self._shard_starts.repeat(list(map(len, own))) - self._ranges
        self.has_lost = not all(span.bundle for span in spans)
        self._prepared: TableColumns | None = None
        self._finders: dict[str, RowFinder] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SpanTable, (self.spans,)

    def span_of(self, rows: Ints) -> Ints:
        return self.starts.searchsorted(rows, "right") - 1

    def numbers(self, rows: Ints) -> Ints:
        """Each row's number in the source."""
        return np.asarray(rows + self._shifts[self._ranges.searchsorted(rows, "right") - 1])

    def in_shards(self, rows: Ints) -> Ints:
        """Each row's number in its shard."""
        return self.numbers(rows) - self._shard_starts[self.span_of(rows)]

    def sources(self, rows: Ints) -> Ints:
        """Each row's place in a mix."""
        return np.asarray(self._sources[self.span_of(rows)])

    def mapping(self, changed: Mapping[str, DataError]) -> dict[int, str]:
        """The error of each span that maps one of these files."""
        return {
            number: str(changed[file.path])
            for number, span in enumerate(self.spans if changed else ())
            for file in (span.part().mapped if span.bundle else ())
            if file.path in changed
        }

    def without(self, errors: Mapping[str, str]) -> "SpanTable":
        """These spans, of which those are lost whose path has an error."""
        return SpanTable(
            [
                span._replace(bundle=None, problem=errors[span.path])
                if span.path in errors
                else span
                for span in self.spans
            ]
        )

    def checked(self, context: Context) -> "SpanTable":
        """Check that the spans' files are unchanged. With `skip`, the result has the spans of
        changed files marked as lost."""
        known = self._prepared
        intact = not (known and (known.lost or known.changed))
        if (
            intact
            and self._watch
            and not self._watch.changed(self._watch.due())
            and not guard_faults()
        ):
            return self
        spans = list(self.spans)
        for number, span in enumerate(spans):
            try:
                for file in span.part().files:
                    stamps.verify(file)
                for error in span.damage().values():
                    raise error
            except DataError as error:
                if not context.skip:
                    raise
                spans[number], intact = span._replace(bundle=None, problem=str(error)), False
        return self if intact else SpanTable(spans)

    def finder(self, context: Context, name: str) -> RowFinder:
        """The `RowFinder` of a stored column. Lost spans count as empty rows."""
        if name not in self._finders:
            field = context.column_types[name]
            parts = [s.column(name) if s.bundle else blank(field, s.rows) for s in self.spans]
            self._finders[name] = RowFinder(parts)
        return self._finders[name]

    def prepared(self, context: Context) -> TableColumns:
        if self._prepared is None:
            self._prepared = self._prepare(context)
        return self._prepared

    @cached_property
    def _sources(self) -> Ints:
        return np.array([span.source for span in self.spans], np.int64)

    @cached_property
    def _watch(self) -> FileWatch | None:
        """Of all files that the spans were read from, unless one could not be."""
        if self.has_lost:
            return None
        try:
            return FileWatch((file for span in self.spans for file in span.part().files), rarity=10)
        except DataError:
            return None

    def _prepare(self, context: Context) -> TableColumns:
        tables, lost, types = [], {}, context.column_types
        mapped: set[FileStamp] = set()
        for number, span in enumerate(self.spans):
            try:
                for file in span.part().mapped - mapped:
                    stamps.verify(file)  # slicing reads the offsets
                tables.append({key: span.column(key) for key in types})
                mapped |= span.part().mapped
            except DataError as error:
                if not context.skip:
                    raise
                lost[number] = str(error)
                tables.append({key: blank(field, span.rows) for key, field in types.items()})
        views = [view for table in tables for column in table.values() for view in column.buffers()]
        for name, dtype in casts(context.batch_spec.fields).items():
            if name in types and len({table[name].type for table in tables}) > 1:
                for table, span in zip(tables, self.spans, strict=True):
                    table[name] = cast_whole(table[name], dtype, name, span.path)
        stored = {key: chain([table[key] for table in tables]) for key in types}
        spec, watch, sources = context.batch_spec, FileWatch(mapped, views), None
        columns = {n: stored[column_key(n, field)] for n, field in context.stored_fields.items()}
        if spec.source:
            each = (np.broadcast_to(np.int64(span.source), span.rows) for span in self.spans)
            sources = chain(list(map(DenseColumn, each)))
        gather = spec.gather(columns, (self._ranges, self._shifts), watch.paths, sources)
        decoder = None
        if context.decoders and columns:
            from shardloader.collate.decoders.batch import BatchDecoder

            decoder = BatchDecoder(context.decoders, columns, stored)
        return TableColumns(columns, gather, watch, lost, {}, decoder)


class TakenRows(NamedTuple):
    """The rows of a table that a window takes, in the order that its plan goes by: from each range
    `starts` to `stops`, `counts` rows. Those are all of it, or else the next of `picks`, which are
    counted from its start."""

    table: SpanTable
    starts: Ints
    stops: Ints
    counts: Ints
    picks: Ints | None
    #: Whether the ranges have yet to be read from their files, and memory has room for them.
    unread: bool = False
    #: The rows' lengths, if they are no stored field's.
    lengths: Ints | None = None
    #: With `skip`, the lengths that lost rows are given, so that the batches stay as counted.
    expected: Ints | None = None

    def in_table(self, places: Ints | None = None) -> Ints:
        """The table's rows at these places among the taken ones, or at all."""
        if places is not None and self.takes_all:
            return places
        ends = offsets_of(self.counts)
        rows = np.empty(ends[-1] if places is None else len(places), np.int64)
        places = None if places is None else np.ascontiguousarray(places, np.int64)
        kernel.look_up(self.starts, ends, places, rows, self.picks)
        return rows

    @property
    def takes_all(self) -> bool:
        """Whether they are all of the table's rows, in order."""
        bounds = np.append(self.starts, self.table.starts[-1])
        return self.picks is None and np.array_equal(bounds, offsets_of(self.counts))


class Truncation:
    """The `items` that some `rows` of a table lose to `too_long="truncate"`."""

    def __init__(self, rows: Ints, items: Ints) -> None:
        order = np.lexsort((items, rows))
        self.rows, self.items = rows[order], items[order]

    @cached_property
    def _low_bits(self) -> NDArray[np.bool_]:
        """Which low bits its rows have. They rule most rows out, for a search is slow."""
        found = np.zeros(16 << len(self.rows).bit_length(), bool)
        found[self.rows & (len(found) - 1)] = True
        return found

    def of(self, rows: Ints) -> Ints:
        possible, items = self._low_bits, np.zeros(len(rows), np.int64)
        some = np.flatnonzero(possible.take(rows & (len(possible) - 1)))
        place = self.rows.searchsorted(rows[some], "right") - 1
        items[some] = np.where(self.rows[place] == rows[some], self.items[place], 0)
        return items
