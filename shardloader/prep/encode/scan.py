"""The first pass: each field's type, the classes, the commonest words and the number of rows.

A type cannot be told from the first rows alone: `007` may come after a million numbers. The pass
also finds bad lines before any time is spent on tokenizing.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from shardloader.columns.column import Column, FieldType
from shardloader.errors import DataError
from shardloader.prep.advice import fill_flag, type_flag
from shardloader.prep.encode import classes
from shardloader.prep.encode.words import WordCounts, count_words
from shardloader.prep.read.chunk import (
    TEXT,
    Chunk,
    Parse,
    case_clash,
    first_true,
    is_blank,
    listing,
    no_value,
)
from shardloader.prep.read.csv.cells import CellCounts, plain_numbers
from shardloader.prep.read.store import ChunkStore
from shardloader.prep.request import PrepRequest
from shardloader.prep.settings import fold

LazyLocation = Callable[[], str]  # finding a line number is slow, so it is left until it is needed
_MOST_FIELDS = 10_000  # or records with ever new keys would fill the memory


@dataclass
class FieldSummary:
    """What has been seen of one field."""

    name: str
    first: LazyLocation
    type: Any = field(default_factory=pa.null)  # an Arrow type, or a FieldType
    cells: CellCounts | None = None
    gap: LazyLocation | None = None  # the first null
    classes: set[str] = field(default_factory=set)
    records: float = math.inf  # how many have this key, if it is one of JSON

    def add(self, later: "FieldSummary", forced: bool) -> None:
        if not forced:
            self.type = self.unified(later.type, later.first)
        if self.cells and later.cells:
            self.cells.add(later.cells)
        self.cells, self.gap = self.cells or later.cells, self.gap or later.gap
        self.classes |= later.classes
        self.records += later.records
        if len(self.classes) > classes.LIMIT:
            raise DataError(
                f"{later.first()}: field {self.name!r} has more than {classes.LIMIT:,} classes by "
                "here; check that it is the right field for --classes"
            )

    def unified(self, other: Any, place: LazyLocation) -> Any:
        """The type that holds both this field's values and others."""
        if isinstance(self.type, FieldType) or isinstance(other, FieldType):
            if isinstance(self.type, FieldType) and str(self.type) == str(other):
                return self.type
        elif self.type == other:
            return other
        else:
            schemas = [pa.schema([("", kind)]) for kind in (self.type, other)]
            try:
                return pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                pass
        raise DataError(
            f"{place()}: field {self.name!r} is {_plain(other)} from here, but "
            f"{_plain(self.type)} from {self.first()}; mend it, give it one type with "
            f"{type_flag(self.name, 'TYPE')} or choose other fields with --fields"
        )


@dataclass(frozen=True)
class ChunkSummary:
    """What one chunk adds to the scan."""

    chunk: Chunk
    summaries: dict[str, FieldSummary]
    words: list[pa.Table]
    numbers: dict[str, pa.Array]  # the columns of CSV cells that were converted to tell their type


class InputScan:
    """Collects what the first pass finds in the chunks."""

    def __init__(self, request: PrepRequest, chats: bool, store: ChunkStore | None) -> None:
        """The chunks are added to `store`, with their plain numbers converted."""
        self.store = store
        self._request, self._unstored = request, request.unstored(chats)
        self.rows = self.dropped = 0
        self.converted: set[str] = set()  # the fields whose cells some stored chunk has as numbers
        self.summaries: dict[str, FieldSummary] = {}
        self.words = WordCounts(request.encoding.vocab_size)
        # The values of the fields that --stratify and --group name, chunk by chunk.
        self.kept: dict[str, list[Any]] = {key: [] for key in request.split_by}
        self._first: LazyLocation | None = None

    def summarize(self, number: int, parse: Parse) -> ChunkSummary:
        """Parse, summarize and store one chunk. Several threads may call this at once."""
        chunk, request = parse(), self._request
        found = ChunkSummary(chunk, {}, [], {})
        for name, values in chunk.columns.items():
            if (key := fold(name)) in self._unstored:
                continue
            if key in found.summaries:
                raise case_clash(chunk.locate(0), (found.summaries[key].name, name))
            summary = found.summaries[key] = FieldSummary(
                name, partial(chunk.locate, 0), values.type
            )
            if isinstance(values, Column):
                continue
            summary.records = (chunk.key_counts or {}).get(key, math.inf)
            if chunk.delimiter and not request.is_text(key):
                numbers = plain_numbers(values)
                summary.type, summary.cells = pa.null(), CellCounts.of(chunk, values, numbers)
                if numbers is not None and key not in request.types:
                    found.numbers[name] = numbers
            empty = values.is_null() if values.null_count else None
            if key in request.classes:
                summary.classes = _class_names(chunk, name, values)
                if values.type == TEXT:
                    empty = is_blank(values).fill_null(True)
            if empty is not None and (row := first_true(empty)) is not None:
                summary.gap = partial(chunk.locate, row)
            if request.counts_words and key in request.encoded and values.type == TEXT:
                found.words.append(count_words(values))
        if self.store:
            converted = replace(chunk, columns=chunk.columns | found.numbers)
            self.store.add(number, converted, range(chunk.rows))
        return found

    def add(self, found: ChunkSummary) -> None:
        """Check a chunk's summary, and add it. The chunks must come in order."""
        chunk = found.chunk
        self.dropped += chunk.dropped
        if not chunk.rows:
            return
        if self._first is None:
            self._request.check_names(chunk)
        for key in self.summaries.keys() - found.summaries.keys():
            self.summaries[key].gap = self.summaries[key].gap or partial(chunk.locate, 0)
        for key, summary in found.summaries.items():
            if key in self.summaries:
                self.summaries[key].add(summary, forced=key in self._request.types)
            else:
                summary.gap = self._first or summary.gap
                self.summaries[key] = summary
        for key, summary in self.summaries.items():
            may_be_rare = summary.records < math.inf and not self._request.is_named(key)
            if not may_be_rare or len(self.summaries) > _MOST_FIELDS:
                self._check_gap(key)
        for key, kept in self.kept.items():
            kept.append(chunk.values_of(key))
        self.converted.update(map(fold, found.numbers))
        for counts in found.words:
            self.words.add(counts)
        self._first = self._first or partial(chunk.locate, 0)
        self.rows += chunk.rows

    def finish(self) -> None:
        """Leave out the JSON keys that few records have, and refuse any other gap."""
        few = max(self.rows // 10, 1) if self.rows > 1 else 0
        rare = {
            key: summary
            for key, summary in self.summaries.items()
            if summary.gap and summary.records <= few and not self._request.is_named(key)
        }
        if rare and len(rare) < len(self.summaries):
            self.summaries = {key: s for key, s in self.summaries.items() if key not in rare}
            names = [summary.name for summary in rare.values()]
            logging.getLogger("shardloader").warning(
                "keys that few records have are not stored: %s; to store one, pass a flag like %s",
                *(listing(names), fill_flag(names[0])),
            )
        for key in self.summaries:
            self._check_gap(key)

    def _check_gap(self, key: str) -> None:
        summary = self.summaries[key]
        if summary.gap and key not in self._request.fill:
            name = self._request.spelled(summary.name)
            raise DataError(f"{summary.gap()}: field {name!r}: {no_value(name)}")


def _class_names(chunk: Chunk, name: str, values: pa.Array) -> set[str]:
    try:
        return classes.names_in(values)
    except pa.ArrowException:
        raise DataError(
            f"{chunk.locate(0)}: field {name!r} is {values.type}, and --classes takes names, "
            "numbers or lists of them"
        ) from None


def _plain(kind: Any) -> str:
    return str(kind).replace("large_string", "text").replace("double", "float64")
