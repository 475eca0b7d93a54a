"""Works out one value a row from a source's stored fields, in the calling process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Column, Ints, TextColumn, offsets_of
from shardloader.columns.dtypes import as_array
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions, ShardInfo
from shardloader.memory.mapping import guarded
from shardloader.ordering import unique
from shardloader.plan.choices import Choice, Mask
from shardloader.sources.corpus import UNREAD, Corpus, find_fields
from shardloader.sources.problems import Problem
from shardloader.sources.shard import Shard

ColumnFunction = Callable[[Mapping[str, NDArray[Any]]], Any]
# Opening a file costs as much as reading a block of one column, so mapped blocks are read together.
_MOST_ROWS, _MOST_BYTES = 1 << 20, 256 << 20
_GREATEST_SIZE = (1 << 31) - 1
_LENGTH = "_length"


@dataclass(frozen=True)
class RowRange:
    """`count` rows of a shard from `start`, which is row `first` of the source. If `mask` is not
    None, only those that it marks count."""

    shard: int
    start: int
    count: int
    first: int
    mask: Mask | None

    @property
    def chosen(self) -> int:
        return self.count if self.mask is None else int(np.count_nonzero(self.mask))

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """Values of the rows that count, with zeros for the others."""
        if self.mask is None:
            return values
        every = np.zeros(self.count, values.dtype)
        every[self.mask] = values
        return every


#: One value for each row that counts, range by range.
RowValues = Iterator[tuple[RowRange, NDArray[Any]]]


class StoredFields:
    """The fields of one source. Each is looked for when it is first asked for, so that it need not
    be among those that the loader delivers. `listed` are the shards as they were listed."""

    def __init__(
        self, listed: Sequence[Shard], infos: Sequence[ShardInfo | None], options: ReadOptions
    ) -> None:
        filled = [(s, info) for s, info in zip(listed, infos, strict=True) if info and info.rows]
        self._listed, self._infos = [s for s, _ in filled], [info for _, info in filled]
        self._options, self._corpora = options, dict[str, Corpus | None]()
        self._firsts = offsets_of([info.rows for info in self._infos])
        self.rows = int(self._firsts[-1])
        #: The shards that could not be read, and whose rows have no numbers.
        self.skipped = [s.path for s, info in zip(listed, infos, strict=True) if info is UNREAD]
        #: Why a `Measure` has made up the sizes of a range of rows, which it could not read.
        self.unmeasured: list[DataError] = []

    @cached_property
    def names(self) -> list[str]:
        schema = Corpus([self._listed[:1]], replace(self._options, fields=None)).schema
        sized = [name for name, field in schema.items() if field.kind in ("ragged", "binary")]
        return list(dict.fromkeys([*schema, *(name + _LENGTH for name in sized)]))

    def corpus(self, name: str) -> Corpus | None:
        """The source with this one field, or None if it has no such field."""
        if name not in self._corpora:
            corpus = None
            if name in find_fields(self._listed[0], [name], self._options)[1]:
                corpus = Corpus([self._listed], replace(self._options, fields=(name,)))
                corpus.describe_here()
            self._corpora[name] = corpus
        return self._corpora[name]

    def ranges(self, choice: Choice | None) -> Iterator[RowRange]:
        """All rows that `choice` may take, some blocks at a time."""
        for shard, info in enumerate(self._infos):
            most = min(_MOST_ROWS, _MOST_BYTES * info.rows // max(info.data_bytes, 1))
            together = max(most // max(info.blocks), 1) if info.sliceable else 1
            ends = offsets_of(info.blocks).tolist()
            for block in range(0, len(info.blocks), together):
                start, stop = ends[block], ends[min(block + together, len(info.blocks))]
                first = int(self._firsts[shard]) + start
                times = None if choice is None else choice.most(first, first + stop - start)
                mask = None if times is None else times.astype(bool, copy=False)
                if mask is None or mask.any():
                    yield RowRange(shard, start, stop - start, first, mask)

    def column(self, name: str, rows: RowRange) -> Column:
        if (corpus := self.corpus(name)) is None:
            raise self._listed[0].missing_field(name, self.names)
        options = corpus.options
        if (field := corpus.schema[name]).kind == "dense" and np.dtype(field.dtype).kind == "f":
            options = replace(options, fill={name: np.nan, **options.fill})
        if rows.mask is not None:
            options = replace(options, taken=(rows.start, rows.mask))
        return corpus.shards[rows.shard].read(rows.start, rows.start + rows.count, options)[name]

    def read(self, name: str, rows: RowRange) -> NDArray[Any]:
        """Text and ragged rows come as an array of objects."""
        stem = name.removesuffix(_LENGTH)
        sized = stem != name and not self.corpus(name) and self.corpus(stem)
        if sized and sized.schema[stem].kind in ("ragged", "binary"):
            values: NDArray[Any] = self.column(stem, rows).lengths()
        elif (column := self.column(name, rows)).type.kind == "dense":
            parts = column.buffers()
            values = parts[0].view() if len(parts) == 1 else np.concatenate(parts)
        else:
            items = column.tolist() if isinstance(column, TextColumn) else column
            values = np.fromiter(items, object, rows.count)
        values = values if rows.mask is None else values[rows.mask]
        values.flags.writeable = False  # it may be the user's own array
        return values

    def evaluate(
        self, function: str | ColumnFunction, choice: Choice | None, what: str
    ) -> RowValues:
        """A field's or a function's value for each row. `what` is its name in errors."""
        tried = isinstance(function, str)
        for rows in self.ranges(choice):
            halves = not tried and rows.chosen > 1
            yield rows, guarded(self._values, function, rows, what, halves)
            tried |= halves

    def locate(self, rows: RowRange, place: int | np.integer[Any]) -> str:
        """One of the rows that count, for an error."""
        row = place if rows.mask is None else np.flatnonzero(rows.mask)[place]
        return f"{self._listed[rows.shard].path}, row {rows.start + int(row):,}"

    def numbers(self, found: RowValues, what: str) -> RowValues:
        """The same values, which must be numbers of 0 or more."""
        for rows, values in found:
            if values.dtype.kind not in "biuf":
                raise ConfigError(f"{what} must give numbers, not {values[:3].tolist()!r:.60}")
            if not (good := (values >= 0) & (values < np.inf)).all():
                raise ConfigError(
                    f"{self.locate(rows, good.argmin())}: {what} is {values[good.argmin()]}, and "
                    "must be a finite number of 0 or more; leave such rows out with sl.Select"
                )
            yield rows, values

    def codes(self, name: str, choice: Choice | None, what: str) -> Ints:
        """For each row, the place of its value among the field's sorted values."""
        values = np.concatenate([own for _, own in self.evaluate(name, choice, what)])
        if not values.dtype.hasobject:
            return unique(values)[1]
        try:
            places = {value: place for place, value in enumerate(sorted(set(values)))}
        except TypeError:
            raise ConfigError(f"{what} must be a field of numbers or of text") from None
        return np.fromiter(map(places.__getitem__, values), np.int64, len(values))

    def _values(
        self, function: str | ColumnFunction, rows: RowRange, what: str, halves: bool
    ) -> NDArray[Any]:
        read: dict[str, NDArray[Any]] = {}

        def call(start: int, stop: int) -> NDArray[Any]:
            block = _Block(self, rows, read, slice(start, stop))
            given = block[function] if isinstance(function, str) else function(block)
            if (values := as_array(given)).shape != (stop - start,):
                raise ConfigError(
                    f"{what} must give one value a row, but for {stop - start:,} rows it gave the "
                    f"shape {values.shape}; a column function gets whole columns, not one row"
                )
            return values if values.flags.owndata else values.copy()

        count = rows.chosen
        values = call(0, count)
        if halves and not _same(values, np.append(call(0, count // 2), call(count // 2, count))):
            raise ConfigError(
                f"{what} gives other values when it gets the rows in two halves. It is run block "
                "by block, so a row's value may depend on that row alone; for a mean, a rank or a "
                "random draw, work the values out first and pass an array"
            )
        return values


#: Gives a number for each row of a source that the choice may take.
Measure = Callable[[StoredFields, Choice | None], RowValues]


def values_of(function: str | ColumnFunction) -> Measure:
    return lambda fields, choice: fields.numbers(fields.evaluate(function, choice, "`by`"), "`by`")


def row_sizes(corpus: Corpus, stored: Sequence[StoredFields], measures: Sequence[Measure]) -> Ints:
    """A table with each measure of every stored row, rounded up. `stored` has each source."""
    sizes: Any = np.zeros((sum(corpus.rows), len(measures)), np.int32)
    first = 0
    for source, fields in enumerate(stored):
        for place, measure in enumerate(measures):
            for rows, values in measure(fields, corpus.choice(source)):
                if values.max() > _GREATEST_SIZE:
                    raise ConfigError(
                        f"{fields.locate(rows, values.argmax())}: `by` is {values.max():,}, "
                        f"and may be {_GREATEST_SIZE:,} at most; divide it by something"
                    )
                whole = np.ceil(values) if values.dtype.kind == "f" else values
                sizes[first + rows.first :][: rows.count, place] = rows.spread(whole)
        first += fields.rows
        corpus.problems += [Problem(str(error)) for error in fields.unmeasured]
    return sizes  # type: ignore[no-any-return]


def _same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.dtype.kind == second.dtype.kind == "f":  # vector units round by the array's length
        return np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True)
    return np.array_equal(first, second)


class _Block(Mapping[str, NDArray[Any]]):
    """What a column function is given. It reads a column when that is first asked for."""

    def __init__(
        self, fields: StoredFields, rows: RowRange, read: dict[str, NDArray[Any]], part: slice
    ) -> None:
        self._fields, self._rows, self._read, self._part = fields, rows, read, part

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._read:
            self._read[name] = self._fields.read(name, self._rows)
        return self._read[name][self._part]

    def __contains__(self, name: object) -> bool:
        return name in self._fields.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields.names)

    def __len__(self) -> int:
        return len(self._fields.names)
