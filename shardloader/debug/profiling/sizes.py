"""The bytes in elements, from a sample of them."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

_MOST_PARTS, _DEEPEST = 64, 4
_NUMBER_BYTES = 8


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
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, bytes | bytearray):
        return len(value)
    # Asking the type first leaves alone objects that make up attributes.
    if hasattr(type(value), "nbytes"):
        try:
            return int(value.nbytes)
        except Exception:  # sparse tensors refuse
            return 0
    if isinstance(value, int | float):
        return _NUMBER_BYTES
    if depth and isinstance(value, dict | list | tuple) and value:
        parts = list(islice(value.values() if isinstance(value, Mapping) else value, _MOST_PARTS))
        return sum(payload(part, depth - 1) for part in parts) * len(value) // len(parts)
    return 0
