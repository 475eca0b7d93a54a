"""Decodes the files of a window's batches into columns."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.decoders.base import Decoder, PendingRow
from shardloader.collate.decoders.padded import PaddedColumn, padded_again
from shardloader.collate.decoders.row_files import FieldFiles, item_row
from shardloader.columns.allocator import Pool
from shardloader.columns.column import Column, Ints, ObjectColumn, TextColumn
from shardloader.columns.gather import Compact, FieldSpec, Gather
from shardloader.columns.layout import Selection
from shardloader.errors import DataError
from shardloader.execution.task import report_progress, section

# Nearly the largest freed block from which glibc learns to keep memory, which is 32 MiB.
_SCRATCH_BYTES = 30 << 20


class Decoded(NamedTuple):
    """A batch's decoded fields, by place in the batch. A place with an error has no value."""

    columns: dict[str, Column]
    cut: Ints  # the items that decoding has cut from the row
    errors: dict[int, DataError]


class BatchDecoder:
    """`columns` are the window's fields under their output names, and `stored` has all that was
    read under its stored names."""

    def __init__(
        self,
        decoders: Mapping[str, Decoder],
        columns: Mapping[str, Column],
        stored: Mapping[str, Column],
    ) -> None:
        self.decoders = decoders
        _keep_scratch_memory()
        self._copiers = {n: None if n in decoders else _Copier(c) for n, c in columns.items()}
        self._files = {name: FieldFiles(each, stored) for name, each in decoders.items()}

    def __call__(self, rows: Ints, number: int, seed: int, pool: Pool | None) -> Decoded:
        """The `rows` of batch `number`. A row's draws follow from `seed`, its field and place.
        `pool` is None if a user's function gets the rows, and so could keep them past the task."""
        fields = {name: files.rows(rows) for name, files in self._files.items() if len(rows)}
        for name, own in fields.items():
            for row in own:
                row.batch, row.origin = number, (seed, name, row.place)
        decoded = _decode(self.decoders, fields, len(rows), pool)
        report_progress(number)
        return decoded

    def columns(self, decoded: Decoded, rows: Ints, places: Ints) -> dict[str, Column]:
        """All fields of those `places` of a batch, which hold `rows` of the window."""
        own = decoded.columns
        if len(places) < len(decoded.cut):
            own = {name: _taken(column, places) for name, column in own.items()}
        copiers = self._copiers.items()
        return {name: each.column(rows) if each else own[name] for name, each in copiers}

    def padded_row(
        self, name: str, decoded: Mapping[str, Column], room: Mapping[str, int]
    ) -> Callable[[int], Any] | None:
        """For a padded field, a function from a place in its batch to the row, cut to its room."""
        if not isinstance(column := decoded.get(name), PaddedColumn):
            return None
        return column.with_width(min(column.width, int(room.get(name, column.width)))).__getitem__

    def padded(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Column]:
        """The padded fields of a transform's rows."""
        return padded_again(self.decoders, rows)


def decode_fields(
    decoders: Mapping[str, Decoder],
    chosen: dict[str, Any],
    item: Mapping[str, Any],
    seed: int,
    place: int,
) -> int:
    """Decode the `chosen` fields of a dataset's item in place. Returns how many items were cut."""
    fields = {name: [item_row(each, chosen[name], item)] for name, each in decoders.items()}
    for name, (row,) in fields.items():
        row.origin = seed, name, place
    decoded = _decode(decoders, fields, 1, None)
    if decoded.errors:
        raise decoded.errors[0] from None
    chosen.update({name: column[0] for name, column in decoded.columns.items()})
    return int(decoded.cut[0])


def _decode(
    decoders: Mapping[str, Decoder],
    fields: Mapping[str, list[PendingRow]],
    count: int,
    pool: Pool | None,
) -> Decoded:
    """`fields` has each field before those that are `like` it."""
    decoded = Decoded({}, np.zeros(count, np.int64), {})
    for name, rows in fields.items():
        decoder = decoders[name]
        if leader := decoder._leader:
            for row, model in zip(rows, fields[leader], strict=True):
                row.like, row.error = model.crop, model.error or row.error
        with section(decoder._label):
            decoded.columns[name] = decoder._column(name, rows, pool)
        for row in rows:
            if row.cut:
                decoded.cut[row.place] += row.cut
            if row.error and row.place not in decoded.errors:
                row.error.args = (f"{row.field(str(row.error))}: {row.error}",)
                decoded.errors[row.place] = row.error
    return decoded


@cache
def _keep_scratch_memory() -> None:
    """glibc keeps free memory for reuse only up to a limit that follows the largest block that
    was ever freed. Without this one, which is never touched, the buffers of every image would be
    fresh pages, and decoding would take a third longer."""
    np.empty(_SCRATCH_BYTES, np.uint8)


def _taken(column: Column, places: Ints) -> Column:
    if isinstance(column, PaddedColumn):
        return column.taken(places)
    return _Copier(column).column(places)


class _Copier:
    """Copies some rows out of a window's column."""

    def __init__(self, source: Column) -> None:
        self._kind = source.type.kind
        if source.type.dtype is None:
            self._gather = Gather([FieldSpec("items", source)])
        else:
            self._compact = Compact(source)

    def column(self, rows: Ints) -> Column:
        if self._kind in ("dense", "ragged"):
            return self._compact(rows)
        (batch,) = self._gather(Selection(rows, np.array([0]), np.array([len(rows)]))).batches
        if self._kind == "object":
            return ObjectColumn(batch["items"])
        return TextColumn.of(batch["items"], self._kind == "binary")
