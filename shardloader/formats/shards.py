"""Describe or read a shard of any format, and put its path on whatever goes wrong."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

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

NUMPY_STARTS = b"\x93N", b"PK"
_UNPRINTABLE_MAGIC = b"\x93NUMPY", b"PK\x03\x04", b"\x89HDF\r\n"
_NO_SHARDS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
    megatron.MAGIC: "a Megatron index, and the .bin of that name is missing; put it back",
}
_TAR_MAGIC_AT = slice(257, 262)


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
        return replace(info, lengths=_histograms(reader, info, by_row))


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
    with errors_with_path(path), ExitStack() as held:
        if is_zarr(path):
            from shardloader.formats.stores.reader import StoreReader
            from shardloader.formats.stores.zarr import ZarrFolder

            size = expected.file_bytes if expected else None
            yield StoreReader(ZarrFolder(path, since, size), options)
        else:
            content = _open(path, expected, headers_only, held)
            yield _reader(path, content, options, expected, held)


def _reader(
    path: str, content: Content, options: ReadOptions, expected: ShardInfo | None, held: ExitStack
) -> Reader:
    """A file's first bytes tell its format, since names mislead. Some readers are imported late, so
    that workers start without the libraries that they do not need."""
    # The tokens in a .bin may be like any format's first bytes, so its index is asked first.
    if ".bin" in path and (index := megatron.open_index(path, expected, held)):
        return megatron.MegatronReader(content, *index, options)
    # So may the name of a tar's first member, unless those bytes cannot be printed.
    start = content.head(_TAR_MAGIC_AT.stop)
    may_be_tar = start[_TAR_MAGIC_AT] == b"ustar" or not start.startswith(_UNPRINTABLE_MAGIC)
    if may_be_tar and is_tar(content, is_tar_name(path)):
        return TarReader(path, content, options, expected, held)
    if start.startswith(NUMPY_STARTS):
        return NumpyReader(content, options)
    if start.startswith(b"PAR1"):
        from shardloader.formats.arrow.parquet import ParquetReader

        return ParquetReader(content, options)
    if start.startswith((FILE_MAGIC, STREAM_MAGIC)):
        from shardloader.formats.arrow.ipc import IpcReader

        return IpcReader(content, options)
    from shardloader.formats.stores.reader import StoreReader, store_in

    if store := store_in(path, content, held):
        return StoreReader(store, options)
    raise no_shard(start)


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
    with errors_with_path(path), ExitStack() as held:
        yield _open(path, expected, headers_only, held)


def _open(path: str, expected: ShardInfo | None, headers_only: bool, held: ExitStack) -> Content:
    file = Download(path, expected).content(headers_only) if is_url(path) else open_content(path)
    content = held.enter_context(file)
    if expected and content.size != expected.file_bytes:
        state = "is cut short" if content.size < expected.file_bytes else "has changed"
        raise DataError(
            f"the file {state} (has {content.size:,} bytes where "
            f"{expected.file_bytes:,} were expected); {CHANGED}"
        )
    return content


def no_shard(start: bytes) -> DataError:
    """The error for a file of no known format, from its first bytes."""
    for magic, what in _NO_SHARDS.items():
        if start.startswith(magic):
            return DataError(f"it is {what}")
    if not start:
        return damaged("the file is empty (0 bytes)")
    if len(start) < 8:
        return damaged(f"the header is cut short (the file has {len(start)} bytes)")
    return DataError(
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
