"""A safetensors file: a header, and then its arrays end to end."""

import math
import os
from functools import lru_cache
from typing import Any

import numpy as np

from shardloader.columns.dtypes import bfloat16
from shardloader.formats.storage.content import Content, damaged
from shardloader.formats.stores.store import ArrayLayout, Store, library, library_errors

_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {"BOOL": "?", "C64": "<c8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IUF" for size in (1, 2, 4, 8)
}


class SafetensorsStore(Store):
    def __init__(self, content: Content) -> None:
        self.content, self.size = content, content.size
        length = int.from_bytes(content.head(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise damaged(f"its header claims {length:,} bytes")
        self.layouts = _layouts(content.read(0, 8 + length, "the header"), content.size)

    def absent(self, layout: ArrayLayout, start: int, stop: int) -> list[tuple[int, int, str]]:
        return []


@lru_cache(maxsize=64)  # Shards of one corpus mostly share their headers.
def _layouts(header: bytes, size: int) -> dict[str, ArrayLayout]:
    """The library checks that the arrays fill the file with no gap, which gives their places.

    It wants a local file to map. A sparse one with this header serves for a remote file too."""
    safetensors, layouts, offset = library("safetensors", "safetensors"), {}, len(header)
    with open(os.memfd_create("header"), "wb", buffering=0) as file:
        file.write(header)
        file.truncate(size)
        with (
            library_errors("its header is damaged, or it is cut short"),
            safetensors.safe_open(f"/proc/self/fd/{file.fileno()}", "numpy") as opened,
        ):
            for name in opened.offset_keys():
                array = opened.get_slice(name)
                layouts[name], nbytes = _layout(name, array, offset)
                offset += nbytes
    return dict(sorted(layouts.items()))


def _layout(name: str, array: Any, offset: int) -> tuple[ArrayLayout, int]:
    kind, shape = array.get_dtype(), tuple(array.get_shape())
    bits = 8 if kind == "BOOL" else int(kind.partition("_")[0].lstrip("BCFIU"))
    nbytes = math.prod(shape) * bits // 8
    if kind not in _DTYPES and kind != "BF16":
        return ArrayLayout.refused(name, f"is {kind}, which NumPy cannot hold"), nbytes
    dtype = bfloat16() if kind == "BF16" else np.dtype(_DTYPES[kind])
    return ArrayLayout(name, shape, dtype, offset), nbytes
