"""ShardWriter: rows in, a folder of shards and its manifest out."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ShardInfo, some_of
from shardloader.formats.manifest import write_manifest
from shardloader.formats.row_lengths import LengthsWriter
from shardloader.formats.storage.file_systems import MANIFEST_FILES, is_url
from shardloader.formats.storage.listing import INCOMPLETE, SUFFIXES
from shardloader.formats.write.npz import check_equal_rows, check_names, write_npz
from shardloader.formats.write.pending import Pending, Piece, piece_of_batch, piece_of_value

DEFAULT_SHARD_BYTES = 64 << 20


class ShardWriter:
    """Writes rows to a folder as .npz shards, and a manifest when it is closed.

    The folder cannot be loaded until the writer has closed without an error. A row that is
    refused is not written, and the writer can go on.

    Args:
        folder: The local folder to write. It is made if it does not exist.
        ragged: The fields whose arrays may differ in length from row to row. Python lists always
            may; other arrays must keep one shape.
        shard_rows: Ends a shard at this many rows.
        shard_bytes: Ends a shard once it has this many bytes. With neither limit, that is 64 MiB.

    Raises:
        ConfigError: A limit is not a positive integer, or `folder` is a URL, already has shards,
            or is being written.

    Example:
        >>> with sl.ShardWriter("written", shard_rows=10_000) as writer:
        ...     writer.write({"ids": [5, 6, 7], "label": 1})
        >>> next(iter(sl.load("written", 8)))["ids"].tolist()
        [[5, 6, 7]]
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        ragged: Iterable[str] = (),
        shard_rows: int | None = None,
        shard_bytes: int | None = None,
    ) -> None:
        for name, size in (("shard_rows", shard_rows), ("shard_bytes", shard_bytes)):
            if size is not None and not (isinstance(size, int | np.integer) and size > 0):
                raise ConfigError(f"{name} must be a positive integer, not {size!r}")
        if is_url(os.fspath(folder)):
            raise ConfigError(f"{folder}: shards are written to a local folder; upload it after")
        self._folder = Path(os.path.expanduser(folder)).absolute()
        self._ragged = frozenset([ragged] if isinstance(ragged, str) else ragged)
        self._max_rows = shard_rows or 1 << 62
        self._max_bytes = shard_bytes or (1 << 62 if shard_rows else DEFAULT_SHARD_BYTES)
        self._fields: dict[str, Pending] = {}
        self._shards: dict[str, ShardInfo] = {}
        self._written = self._rows = self._bytes = 0
        self._closed = False
        self._claim_folder()
        self._lengths = LengthsWriter(self._folder)

    def write(self, row: Mapping[str, Any]) -> None:
        """Add one row.

        Args:
            row: A value for each field: a number, text, bytes, a list or an array.

        Raises:
            DataError: The row's fields, types or shapes do not agree with the earlier rows.
            ConfigError: The writer is closed.

        Example:
            >>> with sl.ShardWriter("written") as writer:
            ...     writer.write({"text": "a cat", "ids": [4, 9], "label": 0})
        """
        self._check_fields(row)
        plain = [pending.as_bytes(row[name]) for name, pending in self._fields.items()]
        if plain and None not in plain:
            self._count(1, sum(map(Pending.add_bytes, self._fields.values(), plain)))
            return
        pieces = self._admit(self._pieces(piece_of_value, row))
        self._add(pieces, 1, sum(piece.nbytes for piece in pieces.values()))

    def write_batch(self, columns: Mapping[str, Any]) -> None:
        """Add many rows at once, which is faster than one at a time.

        Args:
            columns: For each field, an array or a list with one item for each row.

        Raises:
            DataError: The columns differ in length, or do not agree with the earlier rows.
            ConfigError: The writer is closed.

        Example:
            >>> with sl.ShardWriter("written") as writer:
            ...     writer.write_batch({"x": np.zeros((100, 4)), "label": np.arange(100)})
        """
        self._check_fields(columns)
        pieces = self._pieces(piece_of_batch, columns)
        check_equal_rows({name: piece.rows for name, piece in pieces.items()})
        rows = next(iter(pieces.values())).rows
        if not rows:
            return
        pieces = self._admit(pieces)
        nbytes = sum(piece.nbytes for piece in pieces.values())
        if self._rows + rows <= self._max_rows and self._bytes + nbytes < self._max_bytes:
            self._add(pieces, rows, nbytes)
            return
        ends = sum(
            (piece.byte_offsets() for piece in pieces.values()), np.zeros(rows + 1, np.int64)
        )
        start = 0
        while start < rows:
            full = int(np.searchsorted(ends, int(ends[start]) + self._max_bytes - self._bytes))
            stop = min(rows, start + self._max_rows - self._rows, max(full, start + 1))
            part = {name: piece.slice(start, stop) for name, piece in pieces.items()}
            if stop < rows:  # These rows end a shard, which is written before this call returns.
                part = {name: piece._replace(owned=True) for name, piece in part.items()}
            try:
                self._add(part, stop - start, int(ends[stop] - ends[start]))
            except BaseException:  # The rows are still held, and the caller may reuse its buffers.
                for pending in self._fields.values():
                    pending.copy_views()
                raise
            start = stop

    def close(self) -> None:
        """Write the last shard and the manifest, after which the folder can be loaded.

        A `with` block calls this, unless it ends with an error.

        Example:
            >>> writer = sl.ShardWriter("written")
            >>> writer.write({"label": 1})
            >>> writer.close()
        """
        if not self._closed:
            self._flush()
            self._lengths.write(self._shards.values())
            write_manifest(self._folder, self._shards)
            (self._folder / INCOMPLETE).unlink()
            self._lengths.close()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        self._lengths.close()
        self._closed = True

    def _claim_folder(self) -> None:
        if self._folder.is_file():
            raise ConfigError(f"{self._folder} is a file; shards are written to a folder")
        self._folder.mkdir(parents=True, exist_ok=True)
        busy = ConfigError(
            f"{self._folder} is being written, or its writer was interrupted; "
            "delete the folder to start again, or choose another"
        )
        names = os.listdir(self._folder)
        if INCOMPLETE in names:
            raise busy
        if taken := sorted(n for n in names if n in MANIFEST_FILES or n.lower().endswith(SUFFIXES)):
            raise ConfigError(
                f"{self._folder} already holds {some_of(taken, 3)}, and nothing is overwritten; "
                "delete the folder, or choose another"
            )
        try:
            (self._folder / INCOMPLETE).touch(exist_ok=False)
        except FileExistsError:
            raise busy from None

    def _check_fields(self, given: Mapping[str, Any]) -> None:
        if self._closed:
            raise ConfigError(f"the writer of {self._folder} is closed")
        if not isinstance(given, (dict, Mapping)):
            raise DataError(f"expected a dict of fields, not {type(given).__name__}")
        if not self._fields:
            check_names(given)
            if unknown := sorted(self._ragged - given.keys()):
                raise ConfigError(
                    f"ragged names {some_of(unknown)}, but the fields are {some_of(given)}"
                )
        elif given.keys() != self._fields.keys():
            raise DataError(
                f"row {self._written + self._rows:,} has the fields {some_of(given)}, "
                f"and earlier rows have {some_of(self._fields)}"
            )

    def _pieces(self, convert: Callable[..., Piece], given: Mapping[str, Any]) -> dict[str, Piece]:
        at = self._written + self._rows
        return {name: convert(name, at, own, name in self._ragged) for name, own in given.items()}

    def _admit(self, pieces: dict[str, Piece]) -> dict[str, Piece]:
        """Check every field before any is added, so that a bad row leaves no trace."""
        if not self._fields:
            self._fields = {
                name: Pending(name, piece, name in self._ragged) for name, piece in pieces.items()
            }
        at = self._written + self._rows
        return {name: self._fields[name].conform(at, piece) for name, piece in pieces.items()}

    def _add(self, pieces: dict[str, Piece], rows: int, nbytes: int) -> None:
        for name, piece in pieces.items():
            self._fields[name].add(piece)
        self._count(rows, nbytes)

    def _count(self, rows: int, nbytes: int) -> None:
        self._rows += rows
        self._bytes += nbytes
        if self._rows >= self._max_rows or self._bytes >= self._max_bytes:
            self._flush()

    def _flush(self) -> None:
        if not self._rows:
            return
        name = f"shard-{len(self._shards):05d}.npz"
        columns = {field: pending.column() for field, pending in self._fields.items()}
        self._shards[name] = write_npz(self._folder / name, columns, self._lengths)
        for pending in self._fields.values():
            pending.clear()
        self._written += self._rows
        self._rows = self._bytes = 0
