"""manifest.lengths: the length of every row, so that counting batches need not open the shards.

The file holds one array for each shard and ragged field, then a JSON table of them, then a footer.
It only saves time, so whatever is wrong with it counts as if nothing had been saved.
"""

import json
import os
import re
import struct
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import DataError, RefusedError
from shardloader.formats.info import ShardInfo
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.storage.content import Content, open_content
from shardloader.formats.storage.download import Download
from shardloader.formats.storage.file_systems import ROW_LENGTHS, is_url, locate

VERSION = 1

_MAGIC = b"SLROWLEN"
# The table's size and CRC-32, the format version, and the magic string.
_FOOTER = struct.Struct("<QII8s")
# A writer keeps this much in memory, so that one with few rows needs no file descriptor.
_SPOOLED_BYTES = 1 << 20
_DTYPES = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}

RowLengths = dict[str, NDArray[Any]]
"""For each ragged field of one shard, the length of each row."""


def saved_lengths(shards: Sequence[tuple[str, ShardInfo]], field: str) -> list[NDArray[Any] | None]:
    """For each shard's path and manifest entry, the length of each row in a ragged field.

    The arrays are read-only, and have the narrowest unsigned dtype. A shard gets None if nothing
    valid is saved for exactly its content, in its own folder or in one above it.
    """
    found: list[NDArray[Any] | None] = [None] * len(shards)
    waiting, beside = defaultdict(list), dict[str, str]()
    for number, (path, info) in enumerate(shards):
        if info.checksum and field in info.lengths:
            head = path if "://" in path else path.rpartition("/")[0]  # A URL may have a query.
            if head not in beside:
                beside[head] = _folder_of(path)
            waiting[beside[head]].append(number)
    while waiting:
        above: defaultdict[str, list[int]] = defaultdict(list)
        for folder, numbers in waiting.items():
            try:
                with _opened(folder) as content:
                    table = _read_table(content)
                    for number in numbers:
                        found[number] = _read_array(content, table, shards[number][1], field)
            except (OSError, DataError) as error:
                if isinstance(error, RefusedError):  # After an outage, ranks would disagree.
                    raise
            missing, parent = [n for n in numbers if found[n] is None], _folder_of(folder)
            if missing and parent != folder and not re.search(r"://($|\?|::)", parent):
                above[parent] += missing
        waiting = above
    return found


def _folder_of(path: str) -> str:
    system, path = locate(path)
    return system.split(path)[0]


def _opened(folder: str) -> AbstractContextManager[Content]:
    path = locate(folder)[0].join(folder, ROW_LENGTHS)
    return Download(path, None).content(headers_only=True) if is_url(path) else open_content(path)


def narrowed(lengths: NDArray[np.int64]) -> NDArray[Any]:
    return lengths.astype(np.min_scalar_type(int(lengths.max(initial=0))))


class LengthsWriter:
    """Collects the lengths of a folder's shards in a temporary file. Threads may add at once."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ROW_LENGTHS
        self._spool = SpooledTemporaryFile(_SPOOLED_BYTES, dir=str(folder))  # noqa: SIM115
        self._close = weakref.finalize(self, self._spool.close)
        self._lock = threading.Lock()
        self._places: dict[str, dict[str, tuple[int, int]]] = {}  # The offset and item size.

    def add(self, info: ShardInfo, lengths: RowLengths) -> None:
        with self._lock:
            for field, array in lengths.items():
                offset = self._spool.seek(0, os.SEEK_END)
                self._spool.write(array.astype(f"<u{array.itemsize}").tobytes())
                self._places.setdefault(_key(info), {})[field] = offset, array.itemsize

    def write(self, shards: Iterable[ShardInfo]) -> None:
        """Write the file in the order of `shards`, or remove an old one if nothing was added."""
        if not self._places:
            self._path.unlink(missing_ok=True)
            return
        table: dict[str, dict[str, list[int]]] = defaultdict(dict)
        with atomic_file(self._path) as file:
            for key, rows in {_key(info): info.rows for info in shards}.items():
                for field, (offset, width) in self._places.get(key, {}).items():
                    self._spool.seek(offset)
                    data = self._spool.read(rows * width)
                    table[key][field] = [file.tell(), rows, width, zlib.crc32(data)]
                    file.write(data)
            text = json.dumps(table).encode()
            file.write(text + _FOOTER.pack(len(text), zlib.crc32(text), VERSION, _MAGIC))

    def close(self) -> None:
        self._close()


def _key(info: ShardInfo) -> str:
    """All that decides a shard's rows: its bytes, and its Megatron index or its token format."""
    others = (info.index_file or ())[1:] + (info.flat or ())
    return " ".join(map(str, (info.checksum, *others))) if others else str(info.checksum)


def _read_table(content: Content) -> Any:
    end = content.size - _FOOTER.size
    size, crc, version, magic = _FOOTER.unpack(content.read(end, _FOOTER.size, "the footer"))
    if (magic, version) == (_MAGIC, VERSION):
        text = content.read(end - size, size, "the table")
        with suppress(ValueError, RecursionError):
            return json.loads(text) if zlib.crc32(text) == crc else {}
    return {}


def _read_array(content: Content, table: Any, info: ShardInfo, field: str) -> NDArray[Any] | None:
    # It is read and not mapped, so that it stays as checked whatever happens to the file.
    try:
        offset, rows, width, crc = table[_key(info)][field]
        data = content.read(offset, rows * width, "an array") if rows == info.rows else b""
        return np.frombuffer(data, _DTYPES[width], info.rows) if zlib.crc32(data) == crc else None
    except (LookupError, TypeError, ValueError, DataError):
        return None
