"""The shards of a source, what is known of them so far, and their agreement on fields."""

import bisect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from shardloader.columns.column import FieldType, Ints, offsets_of
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.execution.task import Future
from shardloader.formats.info import ReadOptions, ShardInfo, check_unread, some_of, warn
from shardloader.formats.storage.content import preloading
from shardloader.formats.storage.patterns import braced
from shardloader.plan.choices import Choice, Subset
from shardloader.sources.conversions import checked_units, numeric_type, partition_type
from shardloader.sources.mix import Mix
from shardloader.sources.problems import Problem, skippable
from shardloader.sources.shard import PairedShard, Shard, Tasks, guarded_task, label, task_size
from shardloader.wording import counted

# Up to this many headers are read by `load`, so that errors come early. Workers read any more.
_DESCRIBED_AT_ONCE = 64
_DESCRIBING_THREADS = 16
# A misspelt name must not cost the reading of every tar.
_SEARCHED_FOR_A_FIELD = 16
UNREAD = ShardInfo(0, 0, 0, {}, (), True)
# pandas stores its index only where that is not a plain range, so some shards may lack it.
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class Corpus:
    """All shards of a loader, and the schema of the chosen fields. That is final once the corpus
    is made, so a shard that is described later must fit it. A field that the options call
    `optional` is in the schema if any shard has it."""

    _guessed: frozenset[str] = frozenset()  # fields in which no shard so far has a value
    _partition_types: Mapping[str, FieldType] = {}
    _units: Mapping[str, tuple[str, str]] = {}
    _warned = False
    _final = True
    #: The rows that each source takes. It is empty if all take each row once.
    choices: Sequence[Choice | None] = ()
    #: A table of lengths for all stored rows, where `by` is no stored ragged field, and its names.
    sizes: Ints
    sized_by: tuple[str, ...] = ()

    def __init__(
        self,
        listed: Sequence[Sequence[Shard]],
        options: ReadOptions,
        skip: bool = False,
        casts: Mapping[str, Any] | None = None,
        mix: Mix | None = None,
        text_keys: Collection[str] = (),
    ) -> None:
        """`listed` has the shards of each source. If they are only a part of it, `text_keys` are
        the partition fields that are text in the whole."""
        self.options, self.skip, self._casts, self.mix = options, skip, casts or {}, mix
        self.shards: list[Shard] = []
        self.sources: list[range] = []
        for shards in listed:
            first = len(self.shards)
            self.shards += shards
            self.sources.append(range(first, len(self.shards)))
        self.problems: list[Problem] = []
        self.fingerprint: dict[str, int | str] | None = None
        self.schema: dict[str, FieldType] = {}
        self._model: Shard | None = None
        self._agreed: object = None
        self._partition_types = self._find_partitions(text_keys)
        self._final = False
        self._describe_some()
        if self._depends_on_unknown():
            self._describe_all()
        del self._final
        for number, shard in enumerate(self.shards):
            if shard.info:
                self._fit(number)

    @property
    def unknown(self) -> list[int]:
        return [number for number, shard in enumerate(self.shards) if shard.info is None]

    @property
    def rows(self) -> list[int]:
        return [shard.info.rows if shard.info else 0 for shard in self.shards]

    def infos(self, source: int | None = None) -> list[ShardInfo | None]:
        """Each shard's info, by its number. With `source`, the list ends with that source's shards,
        and those before them are None."""
        own = range(len(self.shards)) if source is None else self.sources[source]
        return [None] * own.start + [shard.info for shard in self.shards[own.start : own.stop]]

    def in_memory(self) -> list[Shard]:
        """The shards that are data in memory. Such a source has only one."""
        firsts = (self.shards[own.start] for own in self.sources if own)
        return [shard for shard in firsts if shard.in_memory]

    def source_of(self, shard: int) -> int:
        return bisect.bisect_right(self.sources, shard, key=lambda source: source.stop)

    def choice(self, source: int) -> Choice | None:
        return self.choices[source] if self.choices else None

    def taken(self, shard: int, start: int, stop: int) -> Subset | None:
        """Which of these rows of a shard a pass may take; None for all."""
        if not (self.choices and (choice := self.choices[source := self.source_of(shard)])):
            return None
        first = int(self._first_rows[shard] - self._first_rows[self.sources[source].start])
        subset = Subset.empty(stop - start)
        subset.add(0, choice.most(first + start, first + stop).astype(bool, copy=False))
        return subset

    @cached_property
    def _first_rows(self) -> Ints:
        return offsets_of(self.rows)

    def pass_rows(self, source: int) -> int:
        """The rows of one pass over a source."""
        choice = self.choice(source)
        return choice.rows if choice else sum(info.rows for info in self.infos(source) if info)

    def describe_here(self) -> None:
        """Read the headers that are left now, and not in the dataset workers."""
        numbers = self.unknown
        self._describe_all()
        for number in numbers:
            self._fit(number)

    def learn(self, number: int, outcome: Shard | DataError) -> None:
        """Take in a shard's description. One that cannot be read counts as empty, if skipped."""
        self._take(number, outcome)
        self._fit(number)

    def warn_if_unmixed(self, window: int) -> None:
        """For a shuffled loader: say if a window is too small to mix blocks that are read whole."""
        decoded = [(s.info.blocks, s) for s in self.shards if s.info and not s.info.sliceable]
        sizes = ((max(blocks, default=0), shard) for blocks, shard in decoded)
        rows, shard = max(sizes, key=lambda own: (own[0], own[1].path), default=(0, self.shards[0]))
        if 2 * rows > window and (total := sum(self.rows)) > window:
            warn(
                shard.path,
                f"a row group, or other part that is decoded at once, has {rows:,} rows and the "
                f"window {window:,}, so its rows are hardly mixed with others; pass window="
                f"{min(8 * rows, total)}, {advice_on_mixing(shard)}",
            )

    def _take(self, number: int, outcome: Shard | DataError) -> None:
        if isinstance(outcome, DataError):
            if not skippable(outcome, self.skip):
                raise outcome
            self.problems.append(Problem(str(outcome), shard=self.shards[number].path))
            outcome = replace(self.shards[number], info=UNREAD)
        elif info := outcome.info:
            agreed = info.schema == self._agreed
            names = self.options.fields or self.schema
            if not (agreed or info.schema.keys() >= {*names}):
                needed = [name for name in names if name not in self.options.optional]
                outcome = outcome.with_fields(needed, self._type_elsewhere)
                info = outcome.info or info
            if info.unread and not outcome.as_is:
                remedy = (
                    ". To read only the rest, put the last name of the source in braces, as in "
                    f"{braced(outcome.path)!r}"
                )
                check_unread(
                    outcome.path, info.unread, remedy * (not isinstance(outcome, PairedShard))
                )
            if info.unread and not self._warned:
                self._warned = True
                warn(outcome.path, info.unread)
            if info.rows and (not agreed or self._guessed or self._partition_types):
                self._compare(outcome, info)
                self._agreed = None if info.valueless else info.schema
            timed = self._units if agreed else self.schema
            if info.rows and (
                units := checked_units(self._units, outcome.path, info, timed, self._casts)
            ):
                self._units = units
        self.shards[number] = outcome

    def _type_elsewhere(self, name: str) -> FieldType | None:
        """The type of a field that a shard lacks, if its rows will be filled or skipped."""
        if not (self.skip or name in self.options.fill):
            return None
        if self._model:
            return self.schema[name]
        for source in self.sources:
            for place, shard in enumerate(self.shards[source.start : source.stop]):
                known = self._described(shard) if place < _SEARCHED_FOR_A_FIELD else shard
                if isinstance(known, DataError) or not known.info or name in known.info.valueless:
                    continue
                info = known.with_fields([name], lambda name: None).info
                if info and name in info.schema:
                    return info.schema[name]
        return None

    def _find_partitions(self, text_keys: Collection[str]) -> dict[str, FieldType]:
        values: dict[str, set[str | None]] = {}
        for shard in self.shards:
            for name, value in shard.partitions(self.options.fields).items():
                values.setdefault(name, set()).add("" if name in text_keys else value)
        return {name: partition_type(own, self._casts.get(name)) for name, own in values.items()}

    def _describe_some(self) -> None:
        cheap = len(self.unknown) <= _DESCRIBED_AT_ONCE and not self.options.allow_pickle
        for source in self.sources:
            has_rows = False
            for number in source:
                shard = self.shards[number]
                if shard.info or not has_rows or (cheap and not shard.remote):
                    self._take(number, shard if shard.info else self._described(shard))
                    has_rows = has_rows or bool((info := self.shards[number].info) and info.rows)
            weight = self.mix.sources[self.sources.index(source)][1] if self.mix else 1
            if weight and not has_rows:
                cause = f"; {self.problems[-1].message}" if self.problems else ""
                raise DataError(
                    f"{self.shards[source[0]].path}: nothing is left to load, as there is no row "
                    f"in the source's {counted(len(source), 'shard')}{cause}"
                )

    def _depends_on_unknown(self) -> bool:
        """Whether a shard that is not described yet could still change the schema."""
        return bool(self._guessed) or any(
            (name in self._casts and field.dtype is not None and self._casts[name] != field.dtype)
            or (self.options.fields is None and _PANDAS_INDEX.fullmatch(name))
            for name, field in self.schema.items()
        )

    def _describe_all(self) -> None:
        numbers = self.unknown
        shards = [self.shards[number] for number in numbers]
        if any(shard.remote for shard in shards) and not self.options.allow_pickle:
            with ThreadPoolExecutor(_DESCRIBING_THREADS) as threads:
                outcomes = list(threads.map(self._described, shards))
        else:
            outcomes = list(map(self._described, shards))
        for number, outcome in zip(numbers, outcomes, strict=True):
            self._take(number, outcome)

    def _described(self, shard: Shard) -> Shard | DataError:
        return _described(shard, self.options)

    def _compare(self, shard: Shard, info: ShardInfo) -> None:
        """Check a shard's fields against the schema, and widen that where a cast allows it."""
        partitions = shard.partitions(self.options.fields)
        stored = info.schema | {name: self._partition_types[name] for name in partitions}
        if self._model is None:
            try:
                self.schema = {name: stored[name] for name in self.options.choose(stored)}
            except ConfigError as error:
                raise ConfigError(f"{shard.path}: {error}") from None
            self._model, self._guessed = shard, frozenset(self.schema)
        self._add_optional(shard, stored)
        self._compare_names(shard, self._model, stored)
        valueless = set(info.valueless) | (self.schema.keys() - stored.keys())
        for name, expected in self.schema.items():
            if name not in stored:
                continue
            found, dtype = stored[name], self._casts.get(name)
            if name in self._guessed and (shard is self._model or name not in info.valueless):
                try:
                    self.schema[name] = self._type_to_read(shard, name, found)
                except DataError as error:
                    if not skippable(error, self.skip):
                        raise
                    valueless.add(name)  # Its rows are left out when their window is opened.
            elif found == expected or name in info.valueless:
                pass
            elif dtype is not None and _can_be_cast(found, expected):
                self.schema[name] = replace(expected, dtype=dtype)
            else:
                raise DataError(
                    f"{shard.path}: field {name!r} is {found}, but {expected} in "
                    f"{self._first_with_values(name).path}; {_remedy(found, expected)}"
                )
        self._guessed &= valueless

    def _add_optional(self, shard: Shard, stored: Mapping[str, FieldType]) -> None:
        for name in self.options.fields or self.options.optional:
            if name not in self.options.optional or name not in stored or name in self.schema:
                continue
            if self._final:
                raise RefusedError(
                    f"{shard.path}: it has the field {name!r}, which the first shards lack; give "
                    "the shards that have it as a source of their own, in an sl.Mix"
                )
            self.schema[name], self._guessed = stored[name], self._guessed | {name}

    def _compare_names(self, shard: Shard, model: Shard, stored: Mapping[str, FieldType]) -> None:
        optional, extra = self.options.optional, []
        lacking = [name for name in self.schema if name not in stored and name not in optional]
        if self.options.fields is None:
            for name in filter(_PANDAS_INDEX.fullmatch, lacking):
                del self.schema[name]
            lacking = [name for name in lacking if name in self.schema]
            extra = [n for n in stored if n not in self.schema and not _PANDAS_INDEX.fullmatch(n)]
        for has, lacks, names in [(model, shard, lacking), (shard, model, extra)]:
            if names:
                raise DataError(
                    f"{lacks.path}: it lacks {some_of(names)}, which {has.path} has; "
                    "choose the fields that all shards have with fields=[...]"
                )

    def _first_with_values(self, name: str) -> Shard:
        filled = (s for s in self.shards if s.info and s.info.rows and name not in s.info.valueless)
        return next(s for s in filled if name in self.schema_of(s))

    def _type_to_read(self, shard: Shard, name: str, stored: FieldType) -> FieldType:
        """The type to read a field as. Batch workers do most casts, but objects, dates and fields
        whose type cannot hold their fill are cast as they are read."""
        dtype = self._casts.get(name)
        if dtype is None:
            return stored
        if stored.kind == "object":
            return numeric_type(self._objects(shard, name), dtype) or stored
        if stored.dtype is not None and (
            stored.dtype.kind == dtype.kind == "M"
            or not _holds(stored.dtype, self.options.fill.get(name, []))
        ):
            return replace(stored, dtype=dtype)
        return stored

    def _objects(self, shard: Shard, name: str) -> Iterator[Any]:
        """A field's rows, read in growing steps, since the first row mostly shows the type."""
        assert shard.info
        options, start = replace(self.options, fields=(name,), fill={}), 0
        while start < shard.info.rows:
            stop = min(16 * start + 1, shard.info.rows)
            yield from shard.read(start, stop, options)[name]
            start = stop

    def _fit(self, number: int) -> None:
        """Have a shard give the corpus's schema, unless it stores just that."""
        shard = self.shards[number]
        if not (shard.info and shard.info.rows) or (stored := shard.info.schema) == self.schema:
            return
        schema = self.schema_of(shard)
        same = schema.items() <= stored.items()
        if not same or (self.options.fields is None and len(stored) != len(schema)):
            self.shards[number] = shard.read_as(schema)

    def schema_of(self, shard: Shard) -> Mapping[str, FieldType]:
        """The schema without the optional fields that a shard lacks."""
        if not (self.options.optional and shard.info and shard.info.rows):
            return self.schema
        lacking = {*self.options.optional} - shard.info.schema.keys()
        return {name: field for name, field in self.schema.items() if name not in lacking}


def advice_on_mixing(shard: Shard) -> str:
    smaller = "write the files with a smaller row_group_size"
    if shard.is_series:
        return f"or {smaller}"
    return f"{smaller}, or shuffle them once with `shardloader prep --shuffle`"


def _can_be_cast(found: FieldType, expected: FieldType) -> bool:
    """Whether objects are numbers of that shape shows only when they are read."""
    return found.differs_in_dtype(expected) or (
        found.kind == "object" and expected.dtype is not None
    )


def _remedy(found: FieldType, expected: FieldType) -> str:
    if _can_be_cast(found, expected) or _can_be_cast(expected, found):
        return "cast it with sl.Field(dtype=...), or leave it out of `fields`"
    return (
        'leave it out of `fields`. If the files are different fields, pair them, as in {"x": '
        '"x.npy", "y": "y.npy"}; if each is one row, give sl.Files(...) as the source, for .npy '
        'files with fields={"data": sl.Array()}'
    )


def _holds(dtype: np.dtype[Any], fill: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
        value = np.asarray(fill)
        return value.dtype.kind not in "biuf" or np.array_equal(value.astype(dtype), value, True)
    return False


def find_fields(shard: Shard, names: Sequence[str], options: ReadOptions) -> tuple[Shard, set[str]]:
    """The shard with its header read, and those of `names` and `options.fields` that it has.

    Only these fields are looked at, since another may need `allow_pickle` or be unreadable."""
    names = (*(options.fields or ()), *names)
    looked = (*names, *(part for name in names if ";" in name for part in name.split(";")))
    options = replace(options, fields=looked, optional=looked)
    outcome = _described(shard, options)
    if isinstance(outcome, DataError):
        raise outcome
    info = outcome.with_fields(names, lambda name: None).info
    assert info
    return outcome, {*info.schema, *outcome.partitions(names)}.intersection(names)


def describe_all(corpus: Corpus, lengths: bool, workers: Tasks) -> None:
    """Have the workers read the headers that have not been read yet."""

    def start(numbers: list[int]) -> Future[list[Shard | DataError]]:
        shards = [corpus.shards[number] for number in numbers]
        arguments = describe_shards, shards, corpus.options, lengths
        return workers.submit(guarded_task, *arguments, label=label(shards))

    size = task_size(len(unknown := corpus.unknown), workers)
    chunks = (unknown[first : first + size] for first in range(0, len(unknown), size))
    outcomes = chain.from_iterable(workers.map(start, chunks))
    for number, outcome in zip(unknown, outcomes, strict=True):
        corpus.learn(number, outcome)


def describe_shards(
    context: object, shards: Sequence[Shard], options: ReadOptions, lengths: bool
) -> list[Shard | DataError]:
    with preloading([shard.path for shard in shards if not shard.remote]):
        return [_described(shard, options, lengths) for shard in shards]


def _described(shard: Shard, options: ReadOptions, lengths: bool = False) -> Shard | DataError:
    try:
        return shard if shard.info else shard.described(options, lengths)
    except ConfigError:  # A field is missing. Given all, the corpus says which, and who has it.
        with suppress(DataError):
            return shard.described(replace(options, fields=None))
        raise
    except DataError as error:
        return error
