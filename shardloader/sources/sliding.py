"""`Sliding`: a row for each position in a series, with spans around it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from decimal import Decimal
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from shardloader.arguments import MOST_ROWS, whole_number
from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.manifest import find_prep_record
from shardloader.formats.storage.folders import partitions_of
from shardloader.sources.column_functions import StoredFields
from shardloader.sources.conversions import Units, checked_units, partition_type
from shardloader.sources.corpus import Corpus, find_fields
from shardloader.sources.kinds import SourceLike
from shardloader.sources.listing import list_source, reusable
from shardloader.sources.mix import Mix
from shardloader.sources.shard import Shard
from shardloader.sources.sliding_shard import PLACES, SERIES, Series, SlidingShard, Spans
from shardloader.sources.source import Contents, Source

_MOST_OFFSETS = 1 << 24
_UUID = re.compile(r"[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}")
_UNSIGNED = r"(?:(?<!\d\.)\d+\.\d+(?!\.?\d)|\d+)(?:e[-+]\d{1,3}(?!\d))?"
# A hyphen after a letter or a digit is a sign only where the other name has none, as in t-1 and t0.
_NUMBERS = re.compile(rf"((?:(?<![^\W_])-)?{_UNSIGNED})"), re.compile(rf"(-?{_UNSIGNED})")


@dataclass(frozen=True, eq=False)
class Sliding(Source):
    """A source with a row for each position in a series, such as a time series or an episode.

    A series is a file, or a table in memory. With `group` it is the adjacent rows with one value of
    that field, also across files. Without it, if the spans name ragged fields, it is a stored row.
    No span leaves its series. `_series` and `_position` say where a row lies: they serve `Select`,
    `Weighted` and `split`, and are in the batch with `index=True`.

    Args:
        source: Shards or data in memory.
        spans: For each new field, its offsets from the position, in the stored field of that name;
            or a pair of a stored name and offsets. A number `n` means `range(n)` for every numeric
            field but `group`, or for the ragged ones if there are any. Fields that no span names
            give their value at offset 0.
        stride: The distance between the positions of two rows.
        group: The field whose value tells the series.
        edge: With `"drop"`, rows begin at the first position where all spans fit, and end at the
            last. With `"repeat"` they begin at 0, a span repeats the ends of its series, and
            `<field>_valid` is False where it does.

    Raises:
        ConfigError: An argument is not valid. A loader raises it if a span names no numeric field,
            or if no series is long enough for a row.
        DataError: From a loader, if the rows of a group are not adjacent.

    Example:
        >>> spans = {"past": ("y", range(-3, 0)), "future": ("y", range(2))}
        >>> batch = next(iter(sl.load(sl.Sliding({"y": np.arange(9)}, spans), 2)))
        >>> batch["past"].tolist(), batch["future"].tolist()
        ([[0, 1, 2], [1, 2, 3]], [[3, 4], [4, 5]])
    """

    source: SourceLike
    spans: int | Mapping[str, Any]
    _: KW_ONLY
    stride: int = 1
    group: str | None = None
    edge: Literal["drop", "repeat"] = "drop"

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", reusable(self.source))
        object.__setattr__(self, "stride", whole_number(self.stride, "stride", most=MOST_ROWS))
        if self.edge not in ("drop", "repeat"):
            raise ConfigError(f'edge must be "drop" or "repeat", not {self.edge!r}')
        if not (self.group is None or isinstance(self.group, str)):
            raise ConfigError(f"group must be the name of one field, not {self.group!r:.60}")
        if not isinstance(self.spans, Mapping):
            _offsets(self.spans, "spans", number=True)
        elif not self._named():
            raise ConfigError('spans names no field; give one, as in {"y": range(24)}')

    def _named(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        assert isinstance(self.spans, Mapping)
        named = {}
        for name, span in self.spans.items():
            pair = isinstance(span, tuple | list) and len(span) == 2 and isinstance(span[0], str)
            stored, offsets = span if pair else (name, span)
            named[name] = stored, _offsets(offsets, f"the span of {name!r}")
        return named

    def _contents(self, options: ReadOptions) -> Contents:
        listing = replace(options, fields=None, casts={})
        inner = None if isinstance(self.source, Mix) else list_source(self.source, listing)
        if inner is None or inner.choose or inner.dataset is not None:
            raise ConfigError(
                "Sliding needs stored rows in their order, so it cannot take a dataset of items, a "
                "Mix or a selection; give it shards or arrays, and select or mix its own rows"
            )
        # A file may also hold arrays with other rows, so only those of the spans are looked at.
        if isinstance(self.spans, Mapping):
            options = replace(options, fields=tuple(name for name, _ in self._named().values()))
        elif options.fields:
            found = find_fields(inner.shards[0], (), options)[1]
            options = replace(
                options, fields=tuple(n for n in options.fields if n in found) or None
            )
        inner = replace(inner, shards=[_described(shard, listing) for shard in inner.shards])
        infos = [shard.info or shard.described(options).info for shard in inner.shards]
        fields = StoredFields(inner.shards, infos, options)
        if not fields.rows:
            return inner  # The loader says that it is empty.
        filled = [(s, own) for s, own in zip(inner.shards, infos, strict=True) if own and own.rows]
        shards, firsts = [s for s, _ in filled], offsets_of([own.rows for _, own in filled])
        spans = self._bound(shards[0], options, _text_keys(shards))
        units: Units = {}
        casts = spans.stored_casts(options.casts)
        for shard, info in filled:
            units = checked_units(units, shard.path, info, casts, casts)
        if spans.ragged:
            name = next(iter(spans.fields.values()))[0]
            lengths = np.concatenate(
                [fields.column(name, r).lengths() for r in fields.ranges(None)]
            )
            series = Series.of(np.arange(fields.rows), lengths, spans)
        else:
            _check_prepared(shards)
            edges = _group_edges(fields, self.group) if self.group else firsts
            given = self.source.values() if isinstance(self.source, dict) else [self.source]
            if not any(isinstance(own, list | tuple) for own in given):
                for number in np.flatnonzero(~np.isin(firsts, edges)).tolist():
                    _check_order(shards[number - 1].path, shards[number].path)
            series = Series.of(edges[:-1], np.diff(edges), spans)
        if not series.counts.any():
            raise ConfigError(
                f"{shards[0].path}: a row needs {spans.after - spans.before + 1:,} positions, and "
                f"the longest series has {series.length.max():,}; use shorter spans, or "
                'edge="repeat". Files that continue one series need a group= field'
            )
        made = []
        for number, (start, stop) in enumerate(pairwise(firsts.tolist())):
            if (own := series.within(start, stop, spans)).counts.any():
                low, high = own.stored_rows(spans)
                first, last = firsts.searchsorted([low.min(), high.max() - 1], "right") - 1
                own = own._replace(begin=own.begin - firsts[first])
                parts, shard = tuple(shards[first : last + 1]), shards[number]
                made.append(SlidingShard(shard.path, shard.name, None, parts, spans, own))
        made[0] = replace(made[0], short_series=int((series.counts == 0).sum()))
        return Contents(list(made), index_fields=PLACES, inseparable=SERIES)

    def _bound(self, first: Shard, options: ReadOptions, text_keys: tuple[str, ...]) -> Spans:
        """The spans, fitted to the fields of the first shard."""
        if isinstance(self.spans, Mapping):
            named = self._named()
            casts = Spans(named, self.stride, False, False, {}).stored_casts(options.casts)
            corpus = Corpus([[first]], options, casts=casts, text_keys=text_keys)
        else:
            corpus = Corpus([[first]], options, casts=options.casts, text_keys=text_keys)
            kinds = {name: own.kind for name, own in corpus.schema.items() if name != self.group}
            spanned = {"ragged"} if "ragged" in kinds.values() else {"dense"}
            spanned |= {"dense"} if self.group else set()
            named = {n: (n, tuple(range(self.spans))) for n in kinds if kinds[n] in spanned}
        types = {stored: corpus.schema[stored] for stored, _ in named.values()}
        lists = tuple(name for name, own in types.items() if own.kind == "ragged")
        ragged, widths = bool(lists) and not self.group, {}
        allowed = {"ragged"} if ragged else {"dense", "ragged"}
        if not types or any(own.kind not in allowed for own in types.values()):
            found = ", ".join(f"{name} is {own}" for name, own in types.items()) or "there is none"
            raise ConfigError(f"spans need fields of numbers, all or none of them ragged; {found}")
        if lists and self.group:
            row = corpus.shards[0].read(0, 1, replace(options, fields=lists))
            widths = {name: len(row[name][0]) for name in lists}
        return Spans(named, self.stride, self.edge == "repeat", ragged, widths, text_keys)


def _described(shard: Shard, options: ReadOptions) -> Shard:
    """With all of its fields, as a manifest has them, so that its header need not be read again.
    If one of them stands in the way, it is described later for those that are chosen."""
    with suppress(ConfigError, DataError):
        return shard if shard.info or options.allow_pickle else shard.described(options)
    return shard


def _text_keys(shards: list[Shard]) -> tuple[str, ...]:
    found = {
        pair for s in shards for pair in {**partitions_of(s.path), **s.partitions(None)}.items()
    }
    return tuple(
        sorted({key for key, value in found if partition_type([value], None).dtype is None})
    )


def _offsets(span: Any, what: str, number: bool = False) -> tuple[int, ...]:
    if number or not hasattr(span, "__len__"):
        return tuple(range(whole_number(span, what, most=_MOST_OFFSETS)))
    if not 0 < len(span[: _MOST_OFFSETS + 1]) <= _MOST_OFFSETS:
        raise ConfigError(f"{what} must have from 1 to {_MOST_OFFSETS:,} offsets, not {span!r:.60}")
    return tuple(whole_number(n, f"an offset in {what}", -MOST_ROWS, MOST_ROWS) for n in span)


def _check_prepared(shards: list[Shard]) -> None:
    folders = {shard.path.rpartition("/")[0]: shard for shard in shards if not shard.in_memory}
    for shard in folders.values():
        record = find_prep_record(shard.path, {})
        if record and (record.content.get("shuffled") or len(record.content["splits"]) > 1):
            raise ConfigError(
                f"{shard.path}: its rows were shuffled or split at random when they were prepared, "
                "so they form no series; prepare them without that, and split the Sliding"
            )


def _check_order(before: str, after: str) -> None:
    """Refuse files of one series if the first names in which their paths differ may be listed out
    of order: Spark and pyarrow give each write a random name, and 0.1 is listed before 0.05."""
    names = _first_unlike(before.split("/"), after.split("/"))
    one, other = map(_UUID.search, names)
    why = (
        one and other and one[0] != other[0] and "whose random names do not tell which comes first"
    )
    for pattern in _NUMBERS:
        first, second = _first_unlike(*map(pattern.split, names))
        if pattern.fullmatch(first) and pattern.fullmatch(second):
            why = why or (Decimal(first) > Decimal(second) and f"though {second} is below {first}")
            break
    if why:
        raise ConfigError(
            f"a series goes on from {before} into {after}, {why}; give the files as a list in the "
            "order of time, or write the data again in one go, sorted by group and then by time"
        )


def _first_unlike(ones: list[str], others: list[str]) -> tuple[str, str]:
    return next((pair for pair in zip(ones, others, strict=False) if pair[0] != pair[1]), ("", ""))


def _group_edges(fields: StoredFields, group: str) -> Ints:
    """The stored row at which each series begins, and that at which the last ends."""
    edges, seen, last = [], set[Any](), None
    for rows, values in fields.evaluate(group, None, f"group={group!r}"):
        starts = np.flatnonzero(np.append(not seen or values[0] != last, values[1:] != values[:-1]))
        for start, value in zip(starts.tolist(), values[starts].tolist(), strict=True):
            if value != value:
                raise DataError(
                    f"{fields.locate(rows, start)}: {group!r} has no value; give it one"
                )
            if value in seen:
                raise DataError(
                    f"{fields.locate(rows, start)}: the rows whose {group!r} is {value!r:.60} are "
                    f"not adjacent; sort the data by {group!r}, and then by time. If each file "
                    "has series of its own, give them values that no other file has"
                )
            seen.add(value)
        edges.append(rows.first + starts)
        last = values[-1]
    return np.concatenate([*edges, [fields.rows]])
