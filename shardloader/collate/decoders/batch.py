"""Decodes the files of a window's batches into columns."""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.decoders.base import Decoder, batch_memory, undecodable
from shardloader.collate.decoders.on_device import is_on_device
from shardloader.columns.allocator import Pool
from shardloader.columns.column import (
    Column,
    DenseColumn,
    Ints,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    offsets_of,
)
from shardloader.columns.fetched import READING, fetched_row, origin
from shardloader.columns.gather import Compact, FieldSpec, Gather
from shardloader.columns.layout import Selection
from shardloader.errors import DataError, RefusedError, ran_out
from shardloader.execution.context import report_progress, section
from shardloader.ordering import derive_seed

#: The largest file that is read by the path in a Hugging Face column.
MAX_FILE_BYTES = 2 << 30
# Nearly the largest freed block from which glibc learns to keep memory, which is 32 MiB.
_SCRATCH_BYTES = 30 << 20


class Decoded(NamedTuple):
    """A batch's decoded fields, by place in the batch. A place with an error has no value."""

    columns: dict[str, Column]
    cut: Ints  # the items that decoding has cut from the row
    errors: dict[int, DataError]


class BatchDecoder:
    """`columns` are the window's fields under their output names, and `stored` has the paths of
    Hugging Face columns under their stored names."""

    def __init__(
        self,
        decoders: Mapping[str, Decoder],
        columns: Mapping[str, Column],
        stored: Mapping[str, Column],
    ) -> None:
        self.decoders = decoders
        _keep_scratch_memory()
        self._copiers = {name: _Copier(column) for name, column in columns.items()}
        self._paths = {name: stored.get(d._path_name or "") for name, d in decoders.items()}

    def __call__(self, rows: Ints, number: int, seed: int, pool: Pool | None) -> Decoded:
        """The `rows` of batch `number`. A row's draws follow from `seed`, its field and place.
        `pool` is None if a user's function gets the rows, and so could keep them past the task."""
        decoded = Decoded({}, np.zeros(len(rows), np.int64), {})
        for name, decoder in self.decoders.items() if len(rows) else ():
            with section(decoder._label):
                out = _room_for(decoder, len(rows), pool)
                decoded.columns[name] = self._column(name, rows, number, seed, decoded, out)
        report_progress(number)
        return decoded

    def columns(self, decoded: Decoded, rows: Ints, places: Ints) -> dict[str, Column]:
        """All fields of those `places` of a batch, which hold `rows` of the window."""
        own = decoded.columns
        if len(places) < len(decoded.cut):
            own = {name: _Copier(column).column(places) for name, column in own.items()}
        copiers = self._copiers.items()
        return {name: own[name] if name in own else each.column(rows) for name, each in copiers}

    def _column(
        self, name: str, rows: Ints, number: int, seed: int, decoded: Decoded, out: NDArray[Any]
    ) -> Column:
        decoder, copier, paths = self.decoders[name], self._copiers[name], self._paths[name]
        values: list[Any] = list(out)

        def field(row: int, path: str | None) -> str:
            file = path or origin(copier.source, row)
            return f"field {name!r} ({file})" if file else f"field {name!r}"

        try:
            with section(READING):
                files = copier.items(rows)
        except DataError:  # the rows are read one by one, to find the one at fault
            files = None
        for place, row in enumerate(rows.tolist()):
            report_progress(number, row)
            data = path = None
            try:
                data = files[place] if files else copier.source[row]
                path = None if paths is None else paths[row]
                if not data and (member := fetched_row(copier.source, row)):
                    member[0].check_empty(member[1])
                file, draws = data or file_at(path), derive_seed(seed, name, place)
                if is_on_device(decoder):
                    values[place] = decoder._encoded(file, draws, field(row, path))
                else:
                    values[place], cut = decoder._decode(file, draws, values[place])
                    decoded.cut[place] += cut
            except DataError as error:
                if data is not None:  # else the error is the reader's, and names the file
                    error.args = (f"{field(row, path)}: {error}",)
                decoded.errors.setdefault(place, error)
        if is_on_device(decoder):
            return ObjectColumn(values)
        if decoder._type.kind == "dense":
            return DenseColumn(out)
        return RaggedColumn(np.concatenate(values), offsets_of(list(map(len, values))))


@cache
def _keep_scratch_memory() -> None:
    """glibc keeps free memory for reuse only up to a limit that follows the largest block that
    was ever freed. Without this one, which is never touched, the buffers of every image would be
    fresh pages, and decoding would take a third longer."""
    np.empty(_SCRATCH_BYTES, np.uint8)


def _room_for(decoder: Decoder, rows: int, pool: Pool | None) -> NDArray[Any]:
    """The array that dense rows are decoded into. For other decoders, its rows are empty."""
    row = decoder._type
    shape = row.shape if row.kind == "dense" and not is_on_device(decoder) else (0,)
    dtype = np.dtype(row.dtype)
    if pool is None:
        return np.empty((rows, *shape), dtype)
    memory = batch_memory(rows * math.prod(shape) * dtype.itemsize, pool)
    return memory.view(dtype).reshape(rows, *shape)


def decode_item(decoder: Decoder, name: str, value: Any, seed: int, place: int) -> tuple[Any, int]:
    """Decode a field of a dataset's item. Returns its row, and how many items were cut."""
    data, path = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, "")
    if not isinstance(data, bytes | bytearray | memoryview | None):
        raise RefusedError(
            f"field {name!r} is an sl.{type(decoder).__name__}, which decodes the bytes of files, "
            f"but the item has {value!r:.60}"
        )
    try:
        file, draws = bytes(data or file_at(path)), derive_seed(seed, name, place)
        if is_on_device(decoder):
            return decoder._encoded(file, draws, f"field {name!r}"), 0
        return decoder._decode(file, draws, np.empty(decoder._type.shape, decoder._type.dtype))
    except DataError as error:
        raise type(error)(f"field {name!r}: {error}") from None


class _Copier:
    """Copies some rows out of a window's column."""

    def __init__(self, source: Column) -> None:
        self.source = source
        if source.type.dtype is None:
            self._gather = Gather([FieldSpec("items", source)])
        else:
            self._compact = Compact(source)

    def items(self, rows: Ints) -> list[Any]:
        (batch,) = self._gather(Selection(rows, np.array([0]), np.array([len(rows)]))).batches
        return batch["items"]  # type: ignore[no-any-return]

    def column(self, rows: Ints) -> Column:
        kind = self.source.type.kind
        if kind in ("text", "binary"):
            return TextColumn.of(self.items(rows), kind == "binary")
        return ObjectColumn(self.items(rows)) if kind == "object" else self._compact(rows)


def file_at(path: str | None) -> bytes:
    """The file of a row that has no bytes. A Hugging Face column may hold only its path."""
    if not path:
        raise undecodable("the file is empty or missing")
    try:
        file = Path(path)
        if file.is_file() and file.stat().st_size <= MAX_FILE_BYTES:
            return file.read_bytes()
        fault = f"no local file of up to {MAX_FILE_BYTES >> 30} GiB is there"
    except OSError as error:
        if ran_out(error):
            raise
        fault = f"that cannot be read ({error.strerror})"
    raise undecodable(f"the row holds only a path, and {fault}", "store the file's bytes in it")
