"""The rows of a `Sliding` whose positions lie in one stored shard."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple, Self

import numpy as np

from shardloader.arguments import MOST_ROWS
from shardloader.columns.column import (
    BadRows,
    Column,
    DenseColumn,
    FieldType,
    Ints,
    offsets_of,
    ranges_of,
)
from shardloader.columns.sliding import Stretches, picked, slide
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions, ShardInfo, even_blocks
from shardloader.formats.reader import chained
from shardloader.formats.write.flat import flatten
from shardloader.memory.mapping import FileStamp
from shardloader.plan.choices import digest_of
from shardloader.plan.position import digest
from shardloader.sources.corpus import Corpus, find_fields
from shardloader.sources.shard import Shard

SERIES, POSITION = PLACES = "_series", "_position"
_VALID = "_valid"


@dataclass(frozen=True)
class Spans:
    """The checked settings. `fields` has the stored name and the offsets of each new field."""

    fields: Mapping[str, tuple[str, tuple[int, ...]]]
    stride: int
    repeat: bool
    ragged: bool
    #: Of the stored fields that are lists of one length, and so count as dense.
    widths: Mapping[str, int]
    #: The partition fields that are text, though some folders' values look like numbers.
    text_keys: tuple[str, ...] = ()

    @cached_property
    def before(self) -> int:
        """The least offset. The position itself always counts."""
        return min(0, *(min(offsets) for _, offsets in self.fields.values()))

    @cached_property
    def after(self) -> int:
        return max(0, *(max(offsets) for _, offsets in self.fields.values()))

    def masked(self, name: str) -> str | None:
        """The field whose mask this is."""
        field = name.removesuffix(_VALID)
        return field if self.repeat and field in self.fields and name not in self.fields else None

    def stored_name(self, name: str) -> str | None:
        """None for a field that is worked out."""
        return None if name in PLACES or self.masked(name) else self.fields.get(name, (name,))[0]

    def by_offsets(self, names: Iterable[str]) -> dict[tuple[int, ...], tuple[str, ...]]:
        """The stored fields behind these names, by the sorted offsets at which they are read."""
        used: dict[str, set[int]] = {}
        for name in filter(self.stored_name, names):
            stored, offsets = self.fields.get(name, (name, (0,)))
            used.setdefault(stored, set()).update(offsets)
        keys = {stored: tuple(sorted(offsets)) for stored, offsets in used.items()}
        return {key: tuple(n for n in keys if keys[n] == key) for key in keys.values()}

    def stored_casts(self, casts: Mapping[str, Any]) -> dict[str, Any]:
        """By stored name, the widest of the dtypes that the new fields are cast to."""
        by_size = sorted(casts.items(), key=lambda cast: np.dtype(cast[1]).itemsize)
        return {str(self.stored_name(name)): dtype for name, dtype in by_size}


class Series(NamedTuple):
    """Some rows of some series. Series `number[i]` has `length[i]` positions, and begins at stored
    row `begin[i]`; if it is ragged, it is that row. It has `counts[i]` rows from `position[i]`."""

    number: Ints
    begin: Ints
    length: Ints
    position: Ints
    counts: Ints

    @classmethod
    def of(cls, begin: Ints, length: Ints, spans: Spans) -> "Series":
        first, last = (0, 0) if spans.repeat else (-spans.before, spans.after)
        count = (-((first + last - length) // spans.stride)).clip(0)
        return cls(np.arange(len(begin)), begin, length, np.full_like(begin, first), count)

    def cut(self, which: Ints, start: Ints, stop: Ints, stride: int) -> "Series":
        """Rows `start` to `stop` of those series, as far as they have them."""
        start, stop = (edge.clip(0, self.counts[which]) for edge in (start, stop))
        which, start, count = (own[start < stop] for own in (which, start, stop - start))
        position = self.position[which] + start * stride
        return Series(self.number[which], self.begin[which], self.length[which], position, count)

    def within(self, start: int, stop: int, spans: Spans) -> "Series":
        """The rows whose positions lie in these stored rows."""
        first = max(int(self.begin.searchsorted(start, "right")) - 1, 0)
        which = np.arange(first, self.begin.searchsorted(stop))
        if spans.ragged:
            which = which[self.begin[which] >= start]
            return self.cut(which, 0 * which, self.counts[which], spans.stride)
        firsts = self.begin[which] + self.position[which]
        low, high = (-((firsts - edge) // spans.stride) for edge in (start, stop))
        return self.cut(which, low, high, spans.stride)

    def stored_rows(self, spans: Spans) -> tuple[Ints, Ints]:
        """The start and stop of the stored rows that each needs."""
        if spans.ragged:
            return self.begin, self.begin + 1
        last = self.position + (self.counts - 1) * spans.stride
        low, high = self.position + spans.before, last + spans.after + 1
        return self.begin + low.clip(0), self.begin + np.minimum(high, self.length)


@dataclass(frozen=True)
class SlidingShard(Shard):
    """`parts` are the stored shards that its spans reach. `series` counts their rows end to end."""

    parts: tuple[Shard, ...]
    spans: Spans
    series: Series
    short_series: int = 0
    #: Whether it has `_series` and `_position` though nobody names them.
    indexed: bool = False

    is_series = True

    @property
    def in_memory(self) -> bool:  # type: ignore[override]
        return self.parts[0].in_memory

    def with_index(self) -> Self:
        return replace(self, indexed=True)

    def described(self, options: ReadOptions, lengths: bool = False) -> Self:
        spans, series, wanted = self.spans, self.series, options.fields
        inner, used = self._inner(options), [stored for stored, _ in spans.fields.values()]
        for name, filled in product(wanted or spans.fields, options.fill):
            alike = spans.stored_name(name) == spans.stored_name(filled)
            if alike and repr(options.fill.get(name)) != repr(options.fill[filled]):
                raise ConfigError(
                    f"{name!r} and {filled!r} are one stored field; give both one fill"
                )
        if inner.fields is not None:  # The corpus names a field that is missing.
            found = find_fields(self.parts[0], inner.fields, inner)[1]
            inner = replace(inner, fields=(*used, *filter(found.__contains__, inner.fields)))
        corpus = Corpus([self.parts], inner, casts=inner.casts, text_keys=spans.text_keys)
        corpus.describe_here()
        infos = [shard.info for shard in corpus.shards if shard.info]
        schema = {}
        for name, (stored, offsets) in spans.fields.items():
            field = corpus.schema[stored]
            width = [spans.widths[stored]] if stored in spans.widths else []
            schema[name] = replace(field, kind="dense", shape=(len(offsets), *width, *field.shape))
            if spans.repeat:
                schema[name + _VALID] = FieldType("dense", np.dtype(bool), (len(offsets),))
        rows, firsts = int(series.counts.sum()), offsets_of([info.rows for info in infos])
        nbytes = self._data_bytes(schema, sum(info.data_bytes for info in infos) / firsts[-1])
        for name, field in corpus.schema.items():
            if name not in used or name in (wanted or ()):
                by_item = spans.ragged and field.kind == "ragged"
                schema.setdefault(name, replace(field, kind="dense") if by_item else field)
        for name in PLACES:
            if self.indexed or name in (wanted or ()):
                schema[name] = FieldType("dense", np.dtype(np.int64))
        options.choose(schema)
        blocks = even_blocks(rows, nbytes)
        if not (sliceable := all(info.sliceable for info in infos)):
            edges = offsets_of([rows for info in infos for rows in info.blocks]).tolist()
            counts = (int(series.within(*own, spans).counts.sum()) for own in pairwise(edges))
            blocks = tuple(filter(None, counts))
        sums = [info.checksum for info in infos]
        size, checksum = sum(info.file_bytes for info in infos), digest(sums) if all(sums) else None
        info = ShardInfo(rows, size, nbytes, schema, blocks, sliceable, checksum=checksum)
        return replace(self, info=info, parts=tuple(corpus.shards))

    def _data_bytes(self, schema: Mapping[str, FieldType], stored_row_bytes: float) -> int:
        """The stored rows, and what cannot be a view of them. Checkpoints depend on this."""
        spans, series = self.spans, self.series
        low, high = series.stored_rows(spans)
        nbytes = int(stored_row_bytes * (high - low).sum())
        for name, field in schema.items():
            copied = series.counts
            if name in spans.fields and (np.diff(offsets := spans.fields[name][1]) == 1).all():
                copied = np.minimum(copied, len(offsets) // spans.stride * spans.repeat)
            nbytes += int(copied.sum()) * np.dtype((field.dtype, field.shape)).itemsize
        return nbytes

    def _inner(self, options: ReadOptions) -> ReadOptions:
        """The same options by stored names."""
        stored, names = self.spans.stored_name, options.fields
        fields = None if names is None else tuple(dict.fromkeys(filter(None, map(stored, names))))
        fill = {str(stored(name)): value for name, value in options.fill.items()}
        options = replace(options, fill=fill, casts=self.spans.stored_casts(options.casts))
        return replace(options, fields=fields, optional=(), taken=None, types=None)

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        assert self.info
        spans, names, ends = self.spans, options.choose(self.info.schema), self._ends
        first = ends.searchsorted(ranges[:, 0], "right") - 1
        counts = ends.searchsorted(ranges[:, 1]) - first
        which = ranges_of(first, counts)
        start, stop = ranges.repeat(counts, axis=0).T - ends[which]
        series = self.series.cut(which, start, stop, spans.stride)
        needed, shift = _covering(*series.stored_rows(spans), counts)
        begin = series.begin + shift  # among the rows that were read
        rows = Stretches(series.position, series.counts, 0 * begin, series.length, spans.stride)
        inner = self._inner(replace(options, fields=tuple(names)))
        try:
            stored = self._read(needed, inner, None)
        except DataError:  # No row may need the bad value.
            if len(ranges) > 1:
                return super().take(ranges, options)
            stored = {}
            for offsets, fields in spans.by_offsets(names).items():
                own, bad = replace(inner, fields=fields), BadRows()
                stored |= self._read(needed, own, bad)
                for found, reason in bad:
                    first = _first_reached(np.sort(found), series, rows, offsets, spans.ragged)
                    self._report(first, reason, int(ranges[0, 0]), options, own)
        return {name: self._field(name, stored, series, rows, begin) for name in names}

    @cached_property
    def _ends(self) -> Ints:
        return offsets_of(self.series.counts)

    def _read(self, ranges: Ints, options: ReadOptions, bad: BadRows | None) -> dict[str, Column]:
        found, first = [], 0
        for part in self.parts if options.fields else ():
            assert part.info
            own, first = (ranges - first).clip(0, part.info.rows), first + part.info.rows
            if len(own := own[own[:, 0] < own[:, 1]]):
                own_bad: BadRows | None = None if bad is None else []
                found.append(part.take(own, replace(options, bad_rows=own_bad)))
                if bad is not None and own_bad:
                    bad += [(rows + first - part.info.rows, why) for rows, why in own_bad]
        return chained(found) if found else {}

    def _field(
        self, name: str, stored: Mapping[str, Column], series: Series, rows: Stretches, begin: Ints
    ) -> Column:
        spans = self.spans
        if name == SERIES:
            return DenseColumn(series.number.repeat(series.counts))
        if name == POSITION:
            return DenseColumn(rows.items([0])[0][:, 0])
        if field := spans.masked(name):
            return _valid(rows, spans.fields[field][1])
        source, offsets = spans.fields.get(name, (name, None))
        column = stored[source]
        if offsets and (width := spans.widths.get(source)) is not None:
            lengths = column.lengths()
            if (odd := lengths[lengths != width]).size:
                raise DataError(
                    f"{self.path}: field {source!r} has lists of {width:,} and of {odd[0]:,} "
                    "items; with group=, each is one position, so pad them to one length. If each "
                    "is a whole series, leave out group="
                )
            parts = zip(column.segments, column.buffers()[::2], strict=True)
            arrays = [values.reshape(len(part), width, *values.shape[1:]) for part, values in parts]
            return slide(arrays, rows.shifted(begin), offsets)
        if not spans.ragged and column.type.kind == "dense":
            return slide(column.buffers(), rows.shifted(begin), offsets)
        if not spans.ragged:
            return picked(flatten([column]), rows.shifted(begin).items([0])[0][:, 0])
        if column.type.kind != "ragged":
            return picked(flatten([column]), begin.repeat(series.counts))
        if (odd := np.flatnonzero((lengths := column.lengths())[begin] != series.length)).size:
            raise DataError(
                f"{self.path}: in series {series.number[odd[0]]:,}, field {source!r} has "
                f"{lengths[begin[odd[0]]]:,} items where {series.length[odd[0]]:,} were expected; "
                "the ragged fields of a series must be equally long, so leave it out of `fields`"
            )
        return slide(column.buffers()[::2], rows.shifted(offsets_of(lengths)[begin]), offsets)

    def _report(
        self, first: Ints, reason: str, start: int, options: ReadOptions, inner: ReadOptions
    ) -> None:
        """`first` has a bad stored row, or -1, for each row from `start`."""
        if options.bad_rows is not None:
            options.bad_rows.append((start + np.flatnonzero(first >= 0), reason))
            return
        if options.taken:
            first = first[options.taken[1][start - options.taken[0] :][: len(first)]]
        for row in first[first >= 0][:1]:
            self._read(np.array([[row, row + 1]]), inner, None)  # Its error names the stored row.
            raise DataError(f"{self.path}: {reason}")

    def identity(self) -> list[object]:
        spans, table = self.spans, np.stack(self.series)
        fields = sorted([name, *own] for name, own in spans.fields.items())
        inner = [part.identity() for part in self.parts]
        return [["sliding", digest(fields), spans.stride, spans.repeat, digest_of(table), inner]]

    def stamps(self) -> list[FileStamp]:
        return [stamp for part in self.parts for stamp in part.stamps()]

    def light(self) -> Self:
        return replace(self, parts=tuple(part.light() for part in self.parts))


def _covering(low: Ints, high: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Rising ranges that cover those, with one for each `counts` of them or fewer. Also returns
    for each how far its rows move once these ranges lie end to end."""
    opens = np.zeros(len(low), bool)
    opens[offsets_of(counts)[:-1]] = True
    opens[1:] &= low[1:] > high[:-1]
    ranges = np.stack([low[opens], high[np.roll(opens, -1)]], axis=1)
    return ranges, (offsets_of(np.diff(ranges))[:-1] - ranges[:, 0])[opens.cumsum() - 1]


def _first_reached(
    bad: Ints, series: Series, rows: Stretches, offsets: tuple[int, ...], ragged: bool
) -> Ints:
    """For each row, one of the sorted stored rows `bad` that its offsets reach, or -1."""
    bad, found = np.append(bad, MOST_ROWS), np.full(rows.counts.sum(), -1)
    for run in np.split(offsets, np.flatnonzero(np.diff(offsets) > 1) + 1):
        low, high = rows.shifted(series.begin).items([run[0], run[-1]])[1].T
        if ragged:
            low = high = series.begin.repeat(series.counts)
        first = bad[bad.searchsorted(low)]
        found = np.where(first <= high, first, found)
    return found


def _valid(rows: Stretches, offsets: tuple[int, ...]) -> Column:
    positions = rows.items([0])[0]
    left = rows.high.repeat(rows.counts)[:, None] - positions
    return DenseColumn((-positions <= np.array(offsets)) & (left > np.array(offsets)))
