"""Nested dicts, lists and tuples, taken apart and put together again."""

from collections.abc import Callable, Iterable
from typing import Any


def is_nested(value: Any) -> bool:
    return isinstance(value, (dict, list, tuple))


def parts(value: Any) -> list[Any]:
    return list(value.values() if isinstance(value, dict) else value)


def maker(value: Any) -> Callable[[Iterable[Any]], Any]:
    """A function from parts to a container with the keys of `value`, or of its type of list or
    tuple."""
    if isinstance(value, dict):
        keys = tuple(value)
        return lambda new_parts: dict(zip(keys, new_parts))  # noqa: B905 (a keyword is slow)
    if hasattr(value, "_fields"):
        return lambda new_parts: type(value)(*new_parts)
    return tuple if isinstance(value, tuple) else list


def like(value: Any, new_parts: Iterable[Any]) -> Any:
    return maker(value)(new_parts)


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    if is_nested(value):
        return like(value, [map_leaves(fn, part) for part in parts(value)])
    return fn(value)
