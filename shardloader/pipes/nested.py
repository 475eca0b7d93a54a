"""Nested dicts, lists and tuples, taken apart and put together again."""

from collections.abc import Callable, Iterable
from typing import Any


def is_nested(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)


def parts(value: Any) -> list[Any]:
    return list(value.values() if isinstance(value, dict) else value)


def like(value: Any, new_parts: Iterable[Any]) -> Any:
    """A container with the keys of `value`, or of its type of list or tuple, and other parts."""
    if isinstance(value, dict):
        return dict(zip(value, new_parts, strict=True))
    if hasattr(value, "_fields"):
        return type(value)(*new_parts)
    return tuple(new_parts) if isinstance(value, tuple) else list(new_parts)


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    if is_nested(value):
        return like(value, [map_leaves(fn, part) for part in parts(value)])
    return fn(value)
