"""The bytes in elements, from a sample of them."""

from itertools import islice
from typing import Any

import numpy as np

_MOST_PARTS, _DEEPEST = 64, 4
_NUMBER_BYTES = 8
_ARRAYS, _CONTAINERS = (np.ndarray, np.number), (dict, list, tuple)


class Sizes:
    def __init__(self) -> None:
        self._items = self._nbytes = 0

    def add(self, item: Any) -> None:
        self._items += 1
        self._nbytes += payload(item)

    def total(self, items: int) -> int:
        return self._nbytes * items // self._items if self._items else 0


def payload(value: Any, depth: int = _DEEPEST) -> int:
    """The bytes of arrays, text and numbers, without Python's overhead. Other objects have none."""
    if isinstance(value, _ARRAYS):
        return int(value.nbytes)
    if isinstance(value, _CONTAINERS):
        parts = list(islice(value.values() if isinstance(value, dict) else value, _MOST_PARTS))
        if not (depth and parts):
            return 0
        return sum([payload(part, depth - 1) for part in parts]) * len(value) // len(parts)
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, bytes | bytearray):
        return len(value)
    if isinstance(value, int | float):
        return _NUMBER_BYTES
    try:  # Asking the type first leaves alone objects that make up attributes.
        return int(value.nbytes) if hasattr(type(value), "nbytes") else 0
    except Exception:  # sparse tensors refuse
        return 0
