"""Decodes the files of a window's batches into columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.decoders.base import Decoder, undecodable
from shardloader.columns import (
    Column,
    Compact,
    DenseColumn,
    Gather,
    Ints,
    ObjectColumn,
    RaggedColumn,
    Selection,
    Take,
    TextColumn,
    offsets_of,
)
from shardloader.columns.fetched import READING, origin
from shardloader.errors import DataError, RefusedError, ran_out
from shardloader.execution import mark, section
from shardloader.samplers.randomness import derive_seed

#: The largest file that is read by the path in a Hugging Face column.
MAX_FILE_BYTES = 2 << 30


class Decoded(NamedTuple):
    """Each has a row for each place in the batch. A place with an error has no value."""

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
        self._copiers = {name: _Copier(column) for name, column in columns.items()}
        self._paths = {name: stored.get(d._path_name or "") for name, d in decoders.items()}

    def __call__(self, rows: Ints, number: int, seed: int) -> Decoded:
        """The `rows` of batch `number`. A row's draws follow from `seed`, its field and place."""
        decoded = Decoded({}, np.zeros(len(rows), np.int64), {})
        for name, decoder in self.decoders.items() if len(rows) else ():
            with section(decoder._label):
                decoded.columns[name] = self._column(name, rows, number, seed, decoded)
        mark(number)
        return decoded

    def columns(self, decoded: Decoded, rows: Ints, places: Ints) -> dict[str, Column]:
        """All fields of those `places` of a batch, which hold `rows` of the window."""
        own = decoded.columns
        if len(places) < len(decoded.cut):
            own = {name: Compact(column)(places) for name, column in own.items()}
        copiers = self._copiers.items()
        return {name: own[name] if name in own else each.column(rows) for name, each in copiers}

    def _column(self, name: str, rows: Ints, number: int, seed: int, decoded: Decoded) -> Column:
        decoder, copier, paths = self.decoders[name], self._copiers[name], self._paths[name]
        dense = decoder._type.kind == "dense"
        out = np.empty((len(rows), *(decoder._type.shape if dense else (0,))), decoder._type.dtype)
        values = list(out)
        try:
            with section(READING):
                files = copier.items(rows)
        except DataError:  # alone, each row shows whether it can be read
            files = None
        for place, row in enumerate(rows.tolist()):
            mark(number, row)
            data = path = None
            try:
                data = files[place] if files else copier.source[row]
                path = None if paths is None else paths[row]
                draws = derive_seed(seed, name, place)
                values[place], cut = decoder._decode(data or file_at(path), draws, out[place])
                decoded.cut[place] += cut
            except DataError as error:
                if data is not None:  # else the error is the reader's, and names the file
                    file = path or origin(copier.source, row)
                    error.args = (f"field {name!r}{f' ({file})' if file else ''}: {error}",)
                decoded.errors.setdefault(place, error)
        if dense:
            return DenseColumn(out)
        return RaggedColumn(np.concatenate(values), offsets_of(list(map(len, values))))


def decode_item(
    decoder: Decoder, name: str, value: Any, seed: int, place: int
) -> tuple[NDArray[Any], int]:
    """The same for a field of a dataset's item: its row, and the items that were cut from it."""
    data, path = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, "")
    if not isinstance(data, bytes | bytearray | memoryview | None):
        raise RefusedError(
            f"field {name!r} is an sl.{type(decoder).__name__}, which decodes the bytes of files, "
            f"but the item has {value!r:.60}"
        )
    out = np.empty(decoder._type.shape, decoder._type.dtype)
    try:
        return decoder._decode(bytes(data or file_at(path)), derive_seed(seed, name, place), out)
    except DataError as error:
        raise DataError(f"field {name!r}: {error}") from None


class _Copier:
    """Copies some rows out of a window's column."""

    def __init__(self, source: Column) -> None:
        self.source = source
        if source.type.dtype is None:
            self._gather = Gather([Take("items", source)])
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
