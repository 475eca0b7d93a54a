"""Tells what kind of source a user has given, and lists its shards."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any

from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import collector_paused, some_of
from shardloader.sources.in_memory import MemoryShard, instance_of, is_array, is_table
from shardloader.sources.items import Items, is_dataset, is_stream, no_length
from shardloader.sources.kinds import Source
from shardloader.sources.shard import Shard, ShardSource, file_shards

# By name, since the module of Select and Weighted imports this one.
_SOURCES = (
    *("shardloader.Select", "shardloader.Weighted", "shardloader.Mix"),
    "torch.utils.data.Dataset",
)


def reusable(source: Source) -> Source:
    """The source in a form that can be listed more than once."""
    if is_table(source) and not isinstance(source, Sized):  # a stream of record batches
        import pyarrow as pa

        return pa.table(source)
    if type(source) is dict:
        return {name: list(v) if isinstance(v, Iterator) else v for name, v in source.items()}
    if not isinstance(source, Iterator):
        return source
    # An endless stream of rows is refused at its first.
    first = [next(source, None)]
    if first[0] is not None and not _is_path(first[0]):
        raise no_length(source)
    return [] if first[0] is None else list(chain(first, source))


@collector_paused()
def list_source(source: Source) -> list[Shard]:
    source = reusable(source)
    if isinstance(source, ShardSource):
        return source._shards()
    if is_stream(source) and not _begins_with_shards(source):  # its rows may be endless text
        raise no_length(source)
    if instance_of(source, "datasets.DatasetDict"):
        raise ConfigError(f"this DatasetDict has the splits {some_of(source)}; pass one of them")
    if instance_of(source, "datasets.Dataset") and source.format["type"] == "custom":
        return Items(source)._shards()
    if is_table(source):
        return [MemoryShard.of(source)]
    if isinstance(source, Mapping):
        source = dict(source)  # an .npz file would be read again at each look
        files = all(map(_names_files, source.values()))
        return file_shards(source) if files else [MemoryShard.of(source)]
    if _names_files(source):
        return file_shards(source)
    if is_array(source):
        return [MemoryShard.of(source)]
    if isinstance(source, list | tuple) and _is_path(source[0]):
        return file_shards(source)  # which says what is no path
    if isinstance(source, list | tuple) and _is_source(source[0]):
        raise ConfigError(
            f"this {type(source).__name__} holds whole sources, such as a "
            f"{type(source[0]).__name__}, and not rows; combine them with sl.Mix, or pass "
            "sl.Items(...) if each is meant to be one row"
        )
    if isinstance(source, tuple) and all(map(is_array, source)):
        raise ConfigError(
            'a tuple of arrays could be fields or rows; name fields as in {"x": x, "y": y}, or '
            "give rows as a list"
        )
    if isinstance(source, Iterable) or is_dataset(source):
        return Items(source)._shards()
    raise ConfigError(
        "a source must be a folder, file, glob or URL, data in memory, or a dataset with a length; "
        f"not {source!r:.80}"
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _begins_with_shards(stream: Any) -> bool:
    try:
        return _is_path(first := next(iter(stream), None)) and bool(file_shards(first))
    except (ConfigError, DataError):
        return False


def _is_source(value: Any) -> bool:
    named = any(instance_of(value, name) for name in _SOURCES)
    return named or isinstance(value, ShardSource) or is_table(value)


def _names_files(source: Any) -> bool:
    if _is_path(source) or isinstance(source, bytes):
        return True
    if is_array(source) and (getattr(source, "ndim", 1) != 1 or not len(source)):
        return False
    return isinstance(source, Iterable) and all(map(_is_path, source))
