"""Describe or read a shard of any format, and put its path on whatever goes wrong."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from shardloader.columns import Column
from shardloader.errors import DataError
from shardloader.formats import megatron
from shardloader.formats.arrow.ipc_index import FILE_MAGIC, STREAM_MAGIC
from shardloader.formats.info import Histogram, ReadOptions, ShardInfo
from shardloader.formats.numpy.reader import NumpyReader
from shardloader.formats.reader import Reader
from shardloader.formats.storage.blaming import CHANGED, blaming
from shardloader.formats.storage.content import Content, damaged, open_content
from shardloader.formats.storage.download import Download
from shardloader.formats.storage.naming import is_tar_name
from shardloader.formats.storage.places import locate
from shardloader.formats.storage.remote import is_url
from shardloader.formats.tar.compression import is_tar
from shardloader.formats.tar.reader import TarReader


def describe(path: str, options: ReadOptions, lengths: bool = False) -> ShardInfo:
    """A shard's layout, from headers where they tell it. `lengths` adds the histograms."""
    with open_reader(path, options, headers_only=True) as reader:
        info = reader.describe()
        # Later, lengths are found by reading rows, which would fetch a remote .bin for nothing.
        lengths = lengths or (isinstance(reader, megatron.MegatronReader) and is_url(path))
        return dataclasses.replace(info, lengths=_histograms(reader, info)) if lengths else info


def read(
    path: str, start: int, stop: int, options: ReadOptions, expected: ShardInfo | None = None
) -> dict[str, Column]:
    """Rows `start` to `stop` of the chosen fields, mapped where the format allows."""
    with open_reader(path, options, expected) as reader:
        if expected and reader.rows != expected.rows:
            raise DataError(
                f"it has {reader.rows:,} rows where {expected.rows:,} were expected; {CHANGED}"
            )
        check_range(start, stop, reader.rows)
        return reader.read(start, stop)


@contextmanager
def open_reader(
    path: str, options: ReadOptions, expected: ShardInfo | None = None, headers_only: bool = False
) -> Iterator[Reader]:
    with opened(path, expected, headers_only) as content, ExitStack() as held:
        # Tokens, or the name of a tar's first member, may be like another format's first bytes.
        if index := _megatron_index(path, expected, held):
            yield megatron.MegatronReader(content, *index, options)
        elif is_tar(content, is_tar_name(path)):
            yield TarReader(path, content, options, expected, held)
        else:
            yield reader_for(content, options)


def _megatron_index(
    path: str, expected: ShardInfo | None, held: ExitStack
) -> tuple[Content, str] | None:
    """The open .idx beside a .bin, and its name."""
    if (index := megatron.index_path(path)) is None:
        return None
    place, listed = locate(index)[0], expected and expected.index_file
    name = place.split(index)[1]
    try:
        if is_url(index):
            known = ShardInfo(0, listed[0], 0, {}, (), True, checksum=listed[1]) if listed else None
            content = held.enter_context(Download(index, known).content(headers_only=False))
        else:
            content = held.enter_context(open_content(index))
    except (FileNotFoundError, PermissionError) as error:
        if listed or (isinstance(error, PermissionError) and not is_url(index)):
            raise DataError(
                f"its index {name} is missing or may not be read; put it back"
            ) from None
        return None
    start = content.read(0, min(content.size, len(megatron.MAGIC)), name)
    return (content, name) if megatron.MAGIC.startswith(start) else None


def check_range(start: int, stop: int, count: int) -> None:
    if not 0 <= start <= stop <= count:
        raise DataError(f"items {start:,} to {stop:,} were asked of {count:,}; {CHANGED}")


@contextmanager
def local_copy(path: str, expected: ShardInfo | None = None) -> Iterator[str]:
    """A local path to a file's bytes. A URL is downloaded, and stays cached at least this long."""
    with ExitStack() as held:
        if is_url(path):
            with blaming(path):
                path = held.enter_context(Download(path, expected).local())
        yield path


@contextmanager
def opened(
    path: str, expected: ShardInfo | None = None, headers_only: bool = False
) -> Iterator[Content]:
    """The bytes of a shard. Errors raised in the block come out beginning with its path."""
    with (
        blaming(path),
        Download(path, expected).content(headers_only)
        if is_url(path)
        else open_content(path) as content,
    ):
        if expected and content.size != expected.file_bytes:
            state = "is cut short" if content.size < expected.file_bytes else "has changed"
            raise DataError(
                f"the file {state} (has {content.size:,} bytes where "
                f"{expected.file_bytes:,} were expected); {CHANGED}"
            )
        yield content


def reader_for(content: Content, options: ReadOptions, split_records: bool = True) -> Reader:
    """Tell the format by the first bytes, since names mislead."""
    start = content.read(0, min(content.size, 32), "the header")
    if not start:
        raise damaged("the file is empty (0 bytes)")
    if start.startswith((b"\x93N", b"PK")):
        return NumpyReader(content, options, split_records)
    # Imported late, so that workers that read NumPy files start without pyarrow.
    if start.startswith(b"PAR1"):
        from shardloader.formats.arrow.parquet import ParquetReader

        return ParquetReader(content, options)
    if start.startswith((FILE_MAGIC, STREAM_MAGIC)):
        from shardloader.formats.arrow.ipc import IpcReader

        return IpcReader(content, options)
    if start.startswith(b"version https://git-lfs"):
        raise DataError("it is a Git LFS pointer, not the data; run `git lfs pull`")
    if start.startswith(megatron.MAGIC):
        raise DataError("it is a Megatron index, and the .bin of that name is missing; put it back")
    if len(start) < 8:
        raise damaged(f"the header is cut short (the file has {len(start)} bytes)")
    raise DataError(
        f"it is not an .npy, .npz, Parquet or Arrow file (it begins with {start[:8]!r}), "
        "nor is it a tar, or a Megatron .bin with its .idx beside it. `shardloader prep` makes "
        "shards of text and tables, sl.Tokens and sl.Documents read raw tokens, and sl.Files "
        "reads any files, one a row"
    )


def _histograms(reader: Reader, info: ShardInfo) -> dict[str, list[Histogram]]:
    names = [name for name, type_ in info.schema.items() if type_.kind == "ragged"]
    histograms: dict[str, list[Histogram]] = {name: [] for name in names}
    start = 0
    for rows in info.blocks if names else ():
        for name, lengths in zip(names, reader.lengths(names, start, start + rows), strict=True):
            values, counts = np.unique(lengths, return_counts=True)
            histograms[name].append((values.astype(np.int64), counts.astype(np.int64)))
        start += rows
    return histograms
