"""Recognises gzip, bzip2, xz and zstd files by their first bytes, and decompresses them."""

import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

MAGIC_BYTES = 10


def _open_with(module: str, file: Any) -> Any:
    """Imported late, since Python may be built without bz2 and lzma."""
    return import_module(module).open(file)


def _open_zstd(file: Any) -> Any:
    import pyarrow as pa

    return pa.input_stream(file, compression="zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": partial(_open_with, "gzip"),
    rb"BZh[1-9]1AY&SY": partial(_open_with, "bz2"),
    rb"\xfd7zXZ\x00": partial(_open_with, "lzma"),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # a frame, or a skippable one
}


def decompressor(start: bytes) -> Callable[[Any], Any] | None:
    """The function that opens a file with these first bytes, or None if it is not compressed."""
    return next((open_ for magic, open_ in _DECOMPRESSORS.items() if re.match(magic, start)), None)
