"""Describe or read a shard of any format, and put its path on whatever goes wrong."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from shardloader.columns.column import Column, Ints
from shardloader.errors import DataError
from shardloader.formats import megatron
from shardloader.formats.arrow.ipc_index import FILE_MAGIC, STREAM_MAGIC
from shardloader.formats.info import Histogram, ReadOptions, ShardInfo, histogram_of
from shardloader.formats.numpy.reader import NumpyReader
from shardloader.formats.reader import Reader
from shardloader.formats.row_lengths import RowLengths, narrowed
from shardloader.formats.storage.content import (
    CHANGED,
    Content,
    damaged,
    errors_with_path,
    open_content,
)
from shardloader.formats.storage.download import Download
from shardloader.formats.storage.file_systems import is_url
from shardloader.formats.storage.folders import Sighting, is_tar_name, is_zarr
from shardloader.formats.tar.compression import is_tar
from shardloader.formats.tar.reader import TarReader
from shardloader.wording import other_readers

if TYPE_CHECKING:
    from shardloader.formats.stores.store import Store


# These two are imported late, so that workers that read NumPy files start without pyarrow.
def _parquet_reader(content: Content, options: ReadOptions) -> Reader:
    from shardloader.formats.arrow.parquet import ParquetReader

    return ParquetReader(content, options)


def _ipc_reader(content: Content, options: ReadOptions) -> Reader:
    from shardloader.formats.arrow.ipc import IpcReader

    return IpcReader(content, options)


def _store_reader(store: "Store", options: ReadOptions) -> Reader:
    from shardloader.formats.stores.reader import StoreReader

    return StoreReader(store, options)


def _store_in(path: str, content: Content, held: ExitStack) -> "Store | None":
    """The file as an array store, if it is one. They are imported late, like their libraries."""
    start = content.head(_HDF5_MAGIC_AT[-1] + 8)
    if start.startswith(tuple(_READERS)):
        return None
    if any(start.startswith(_HDF5_MAGIC, at) for at in _HDF5_MAGIC_AT):
        from shardloader.formats.stores.hdf5 import Hdf5File

        return Hdf5File(path, content, held)
    if start[4:9] == b"\0\0\0\0{":  # the length of a header, and its JSON
        from shardloader.formats.stores.safetensors import SafetensorsStore

        return SafetensorsStore(content)
    return None


def _zarr_store(path: str, expected: ShardInfo | None, since: Sighting | None) -> "Store":
    from shardloader.formats.stores.zarr import ZarrFolder

    return ZarrFolder(path, since, expected.file_bytes if expected else None)


_READERS: dict[bytes, Callable[[Content, ReadOptions], Reader]] = {
    b"\x93N": NumpyReader,
    b"PK": NumpyReader,
    b"PAR1": _parquet_reader,
    FILE_MAGIC: _ipc_reader,
    STREAM_MAGIC: _ipc_reader,
}
_NO_SHARDS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
    megatron.MAGIC: "a Megatron index, and the .bin of that name is missing; put it back",
}
_NUMPY_MAGIC = (b"\x93NUMPY", b"PK\x03\x04")
_TAR_MAGIC_AT = slice(257, 262)
# An HDF5 file may begin with a block of the user's, as MATLAB's do.
_HDF5_MAGIC, _HDF5_MAGIC_AT = b"\x89HDF\r\n\x1a\n", (0, 512, 1024, 2048, 4096)


def describe(
    path: str, options: ReadOptions, lengths: bool = False, by_row: RowLengths | None = None
) -> ShardInfo:
    """A shard's layout, from headers where they tell it.

    `lengths` adds the histograms, and puts each row's length in `by_row`.
    """
    with open_reader(path, options, headers_only=True) as reader:
        info = reader.describe()
        # Later, lengths are found by reading rows, which would fetch a remote .bin for nothing.
        lengths = lengths or (isinstance(reader, megatron.MegatronReader) and is_url(path))
        if not lengths:
            return info
        histograms = _histograms(reader, info, by_row)
        return dataclasses.replace(info, lengths=histograms)


def read(
    path: str, start: int, stop: int, options: ReadOptions, expected: ShardInfo | None = None
) -> dict[str, Column]:
    """Rows `start` to `stop` of the chosen fields, mapped where the format allows."""
    return take(path, np.array([[start, stop]]), options, expected)


def take(
    path: str,
    ranges: Ints,
    options: ReadOptions,
    expected: ShardInfo | None = None,
    since: Sighting | None = None,
) -> dict[str, Column]:
    """Like `read`, for rising `[start, stop]` ranges. The rows of several may be copied.

    A Zarr store has too many files for the loader to watch, so those that are read are checked
    here: none may have changed after `since`."""
    start, stop = ranges.item(0), ranges.item(-1)
    with open_reader(path, options, expected, since=since) as reader:
        if expected and reader.rows != expected.rows:
            raise DataError(
                f"it has {reader.rows:,} rows where {expected.rows:,} were expected; {CHANGED}"
            )
        check_range(start, stop, reader.rows)
        return reader.read(start, stop) if len(ranges) == 1 else reader.take(ranges)


@contextmanager
def open_reader(
    path: str,
    options: ReadOptions,
    expected: ShardInfo | None = None,
    headers_only: bool = False,
    since: Sighting | None = None,
) -> Iterator[Reader]:
    """Errors raised in the block come out beginning with the shard's path."""
    with errors_with_path(path):
        if is_zarr(path):
            yield _store_reader(_zarr_store(path, expected, since), options)
            return
        with _content(path, expected, headers_only) as content:
            _check_size(content, expected)
            if ".bin" not in path and _is_numpy(content):
                yield NumpyReader(content, options)
                return
            with ExitStack() as held:
                # The tokens in a .bin may be like any format's first bytes, so it is asked first.
                if index := megatron.open_index(path, expected, held):
                    yield megatron.MegatronReader(content, *index, options)
                elif not _is_numpy(content) and is_tar(content, is_tar_name(path)):
                    yield TarReader(path, content, options, expected, held)
                elif store := _store_in(path, content, held):
                    yield _store_reader(store, options)
                else:
                    yield reader_for(content)(content, options)


def _is_numpy(content: Content) -> bool:
    """Whether it surely is. A tar begins with a member's name, which may be like any string."""
    start = content.head(_TAR_MAGIC_AT.stop)
    return start.startswith(_NUMPY_MAGIC) and start[_TAR_MAGIC_AT] != b"ustar"


def check_range(start: int, stop: int, count: int) -> None:
    if not 0 <= start <= stop <= count:
        raise DataError(f"items {start:,} to {stop:,} were asked of {count:,}; {CHANGED}")


@contextmanager
def local_copy(path: str, expected: ShardInfo | None = None) -> Iterator[str]:
    """A local path to a file's bytes. A URL is downloaded, and stays cached at least this long."""
    with ExitStack() as held:
        if is_url(path):
            with errors_with_path(path):
                path = held.enter_context(Download(path, expected).local())
        yield path


@contextmanager
def opened(
    path: str, expected: ShardInfo | None = None, headers_only: bool = False
) -> Iterator[Content]:
    """The bytes of a shard. Errors raised in the block come out beginning with its path."""
    with errors_with_path(path), _content(path, expected, headers_only) as content:
        _check_size(content, expected)
        yield content


def _content(
    path: str, expected: ShardInfo | None, headers_only: bool
) -> AbstractContextManager[Content]:
    return Download(path, expected).content(headers_only) if is_url(path) else open_content(path)


def _check_size(content: Content, expected: ShardInfo | None) -> None:
    if expected and content.size != expected.file_bytes:
        state = "is cut short" if content.size < expected.file_bytes else "has changed"
        raise DataError(
            f"the file {state} (has {content.size:,} bytes where "
            f"{expected.file_bytes:,} were expected); {CHANGED}"
        )


def reader_for(content: Content) -> Callable[[Content, ReadOptions], Reader]:
    """The reader of a file's format, which its first bytes tell, since names mislead."""
    start = content.head(32)
    for magic, reader in _READERS.items():
        if start.startswith(magic):
            return reader
    for magic, what in _NO_SHARDS.items():
        if start.startswith(magic):
            raise DataError(f"it is {what}")
    if not start:
        raise damaged("the file is empty (0 bytes)")
    if len(start) < 8:
        raise damaged(f"the header is cut short (the file has {len(start)} bytes)")
    raise DataError(
        f"it is not an .npy, .npz, Parquet or Arrow file (it begins with {start[:8]!r}), "
        "nor is it HDF5, safetensors, a tar, or a Megatron .bin with its .idx beside it. "
        + other_readers()
    )


def _histograms(
    reader: Reader, info: ShardInfo, by_row: RowLengths | None
) -> dict[str, list[Histogram]]:
    names = [name for name, type_ in info.schema.items() if type_.kind == "ragged"]
    histograms: dict[str, list[Histogram]] = {name: [] for name in names}
    kept = {name: [np.zeros(0, np.uint8)] for name in names}
    start = 0
    for rows in info.blocks if names else ():
        for name, lengths in zip(names, reader.lengths(names, start, start + rows), strict=True):
            histograms[name].append(histogram_of(lengths))
            if by_row is not None:
                kept[name].append(narrowed(lengths))
        start += rows
    if by_row is not None:
        by_row.update({name: np.concatenate(blocks) for name, blocks in kept.items()})
    return histograms
