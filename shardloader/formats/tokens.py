"""Long 1-D runs of tokens: an .npy file, or raw items after a header of known size."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.errors import ConfigError, DataError
from shardloader.formats.numpy.header import MAGIC
from shardloader.formats.numpy.stored_array import StoredArray
from shardloader.formats.shards import check_range, opened
from shardloader.formats.storage.content import Content

TOKEN_SUFFIXES = (".bin", ".npy")
"""For `list_shards`."""


def describe_tokens(
    path: str, dtype: DTypeLike | None, header_bytes: int
) -> tuple[int, np.dtype[Any], int]:
    """The number of tokens, their dtype in native byte order, and the file's size."""
    with opened(path, headers_only=True) as content:
        _, count, stored = _layout(path, content, dtype, header_bytes)
        return count, stored.newbyteorder("="), content.size


def read_tokens(
    path: str, start: int, stop: int, dtype: DTypeLike | None, header_bytes: int
) -> NDArray[Any]:
    """Tokens `start` to `stop`: mapped, unless their bytes must be swapped."""
    with opened(path) as content:
        offset, count, stored = _layout(path, content, dtype, header_bytes)
        check_range(start, stop, count)
        size = stored.itemsize
        raw = content.view(offset + start * size, (stop - start) * size, "the tokens")
        return content.keep(raw.view(stored)).astype(stored.newbyteorder("="), copy=False)


def _layout(
    path: str, content: Content, dtype: DTypeLike | None, header_bytes: int
) -> tuple[int, int, np.dtype[Any]]:
    """Where the tokens begin, how many there are, and their dtype as stored."""
    given = None if dtype is None else np.dtype(dtype)
    start = content.read(0, min(content.size, len(MAGIC)), "the header")
    if start == MAGIC or path.endswith(".npy"):
        stored, shape, _, offset = StoredArray(content).header
        if len(shape) != 1 or stored.kind not in "biuf":
            raise DataError(
                f"tokens must be a 1-D array of numbers, and it holds {stored} of shape {shape}; "
                "load an array of rows without sl.Tokens"
            )
        if given is not None and given.newbyteorder("=") != stored.newbyteorder("="):
            raise ConfigError(
                f"it holds {stored}, not {given}; leave dtype out for .npy files, "
                "and cast with sl.Field(dtype=...)"
            )
        if header_bytes:
            raise ConfigError("an .npy file knows the size of its header; leave header_bytes out")
        return offset, shape[0], stored
    if given is None or given.kind not in "biuf":
        raise ConfigError('a raw token file needs a numeric dtype, such as dtype="uint16"')
    content.require(0, header_bytes, "the header")
    count, rest = divmod(content.size - header_bytes, given.itemsize)
    if rest:
        raise DataError(
            f"its {content.size - header_bytes:,} bytes are not a whole number of {given} "
            "tokens; check dtype and header_bytes, or copy the file again"
        )
    return header_bytes, count, given
