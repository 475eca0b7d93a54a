"""The header of an .npy file or member, format versions 1 to 3."""

import ast
import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardloader.columns.dtypes import dtype_of
from shardloader.errors import DataError
from shardloader.formats.storage.content import damaged

MAGIC = b"\x93NUMPY"
# Enough for some 40,000 structured fields, and still quick to parse.
MAX_HEADER_BYTES = 1 << 20
MAX_DIMENSIONS = 32
# An array with an axis of 0 takes no bytes, so the file's size does not bound its other axes.
MAX_EMPTY_ITEMS = 1 << 31


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    size: int
    """The header's own bytes; the data follow."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(first_bytes: Callable[[int], bytes], what: str) -> Header:
    """Parse a header, given a function that returns exactly the first n bytes or raises."""
    start = first_bytes(12)
    if not start.startswith(MAGIC):
        raise damaged(f"{what} does not begin as a NumPy array does")
    version = start[6]
    if version not in (1, 2, 3):
        raise DataError(
            f"{what} has .npy format version {version}, and versions 1 to 3 are known; "
            "upgrade shardloader, or save the array again"
        )
    text_at = 10 if version == 1 else 12
    length = int.from_bytes(start[8:text_at], "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(
            f"the header of {what} claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
        )
    text = first_bytes(text_at + length)[text_at:]
    try:
        return Header(*_parse(text, version), size=text_at + length)
    except Exception as error:  # literal_eval and np.dtype raise a dozen kinds between them
        raise damaged(f"the header of {what} cannot be parsed ({str(error)[:200]})") from error


def check_dimensions(name: str, dimensions: int) -> None:
    if dimensions > MAX_DIMENSIONS:
        raise DataError(
            f"field {name!r} is nested too deeply: an array may have {MAX_DIMENSIONS} "
            "dimensions, rows included; flatten it, store it as JSON text, or leave it out"
        )


@lru_cache(maxsize=64)  # Shards of one corpus mostly share their headers.
def _parse(raw: bytes, version: int) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    text = raw.decode("utf-8" if version == 3 else "latin-1")
    try:
        entries = ast.literal_eval(text)
    except SyntaxError:
        # Python 2 wrote long integers as 3L.
        entries = ast.literal_eval(re.sub(r"(?<=\d)L(?=\s*[,)])", "", text))
    if not isinstance(entries, dict) or entries.keys() != {"descr", "shape", "fortran_order"}:
        raise ValueError("it must have the keys descr, fortran_order and shape")
    shape, fortran = entries["shape"], entries["fortran_order"]
    if not isinstance(shape, tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError("its shape is not a tuple of sizes")
    if not isinstance(fortran, bool):
        raise ValueError("its fortran_order is neither True nor False")
    dtype = dtype_of(entries["descr"])
    if dtype.shape:
        raise ValueError(f"no saved array has the dtype {dtype}")
    _check_dtype(dtype, len(shape))
    if 0 in shape and math.prod(n or 1 for n in shape) > MAX_EMPTY_ITEMS:
        raise ValueError(f"the shape {shape} is too large for an array without data")
    return dtype, shape, fortran


def _check_dtype(dtype: np.dtype[Any], dimensions: int) -> None:
    if dtype.itemsize <= 0 or dtype.kind not in "biufcmMOSUV":
        raise ValueError(f"the dtype {dtype} is of no size, or of an unknown kind")
    if dimensions > MAX_DIMENSIONS:
        raise ValueError(f"it has {dimensions} dimensions, and the limit is {MAX_DIMENSIONS}")
    if dtype.shape:
        if dtype.base.shape:
            raise ValueError(f"the dtype {dtype} nests arrays directly")
        _check_dtype(dtype.base, dimensions + len(dtype.shape))
    for name in dtype.names or ():
        _check_dtype(dtype[name], dimensions)
