"""Describe or read a shard of any format, and put its path on whatever goes wrong."""

import dataclasses
import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from shardloader.columns import Column
from shardloader.errors import ConfigError, DataError, RefusedError, redacted
from shardloader.formats.arrow.ipc_index import FILE_MAGIC, STREAM_MAGIC
from shardloader.formats.info import Histogram, ReadOptions, ShardInfo
from shardloader.formats.numpy.reader import NumpyReader
from shardloader.formats.reader import Reader
from shardloader.formats.storage.content import Content, damaged, open_content
from shardloader.formats.storage.download import Download
from shardloader.formats.storage.remote import is_url

_CHANGED = "copy it again, or run `shardloader index` on its folder if it was changed on purpose"
_NO_DISK = "disk space", "free some, or set SHARDLOADER_CACHE to another disk"
_SHORTAGES = {
    errno.EMFILE: ("file descriptors", "it needs two; close some files, or raise `ulimit -n`"),
    errno.ENFILE: ("file descriptors", "it needs two; close some files, or raise fs.file-max"),
    errno.ENOMEM: ("memory", "pass a smaller window or memory_budget, or write smaller shards"),
    errno.ENOSPC: _NO_DISK,
    errno.EDQUOT: _NO_DISK,
}


def describe(path: str, options: ReadOptions, lengths: bool = False) -> ShardInfo:
    """A shard's layout, from headers where they tell it. `lengths` adds the histograms."""
    with opened(path, headers_only=True) as content:
        reader = reader_for(content, options)
        info = reader.describe()
        return dataclasses.replace(info, lengths=_histograms(reader, info)) if lengths else info


def read(
    path: str, start: int, stop: int, options: ReadOptions, expected: ShardInfo | None = None
) -> dict[str, Column]:
    """Rows `start` to `stop` of the chosen fields, mapped where the format allows."""
    with opened(path, expected) as content:
        reader = reader_for(content, options)
        if expected and reader.rows != expected.rows:
            raise DataError(
                f"it has {reader.rows:,} rows where {expected.rows:,} were expected; {_CHANGED}"
            )
        check_range(start, stop, reader.rows)
        return reader.read(start, stop)


def check_range(start: int, stop: int, count: int) -> None:
    if not 0 <= start <= stop <= count:
        raise DataError(f"items {start:,} to {stop:,} were asked of {count:,}; {_CHANGED}")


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
                f"{expected.file_bytes:,} were expected); {_CHANGED}"
            )
        yield content


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """Errors raised in the block come out as ours, and beginning with the path."""
    try:
        with _shortages():
            yield
    except (ConfigError, DataError) as error:
        if not str(error).startswith(redacted(f"{path}: ")):
            error.args = (f"{path}: {error}",)
        raise
    except FileNotFoundError:
        raise DataError(
            f'{path}: the file is missing; put it back, or pass on_error="skip"'
        ) from None
    except OSError as error:
        raise DataError(f"{path}: the file cannot be read ({error.strerror or error})") from error


@contextmanager
def _shortages() -> Iterator[None]:
    """What this machine lacks is no damage to the file, whatever error it was reported as."""
    try:
        yield
    except RefusedError:
        raise
    except (DataError, OSError, MemoryError) as error:
        cause: BaseException | None = error
        while cause:
            code = errno.ENOMEM if isinstance(cause, MemoryError) else getattr(cause, "errno", 0)
            if code in _SHORTAGES:
                what, remedy = _SHORTAGES[code]
                detail = getattr(cause, "strerror", None) or str(cause) or "an allocation failed"
                raise RefusedError(f"reading it ran out of {what} ({detail}); {remedy}") from error
            cause = cause.__cause__
        raise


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
    if len(start) < 8:
        raise damaged(f"the header is cut short (the file has {len(start)} bytes)")
    raise DataError(
        f"it is not an .npy, .npz, Parquet or Arrow file (it begins with {start[:8]!r}); "
        "`shardloader prep` makes shards of text and tables, and sl.Tokens reads raw tokens"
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
