"""Applying a function to the leaves of a nested batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from shardloader.columns.dtypes import nbytes_of
from shardloader.outputs.deferred import Deferred

_TEXT = frozenset([str, bytes])


@dataclasses.dataclass(frozen=True)
class Verbatim:
    """Marks a part of a batch whose NumPy arrays are to stay NumPy arrays. It is a leaf."""

    value: Any


def map_leaves(fn: Callable[[Any, str], Any], tree: Any, name: str = "") -> Any:
    """A tree of the same types holding `fn(leaf, name)`, where a name is like `inputs.ids`."""
    if type(tree) is np.ndarray or type(tree) is Verbatim:
        return fn(tree, name or "batch")
    if isinstance(tree, str | bytes):
        return tree
    prefix = name and name + "."

    if type(tree) is dict or isinstance(tree, Mapping):
        items = {key: map_leaves(fn, value, f"{prefix}{key}") for key, value in tree.items()}
        if type(tree) is dict:
            return items
        if not isinstance(tree, MutableMapping):
            return type(tree)(items)  # type: ignore[call-arg]
        twin = copy.copy(tree)  # keeps what a constructor would need, such as a default_factory
        for key, value in items.items():
            twin[key] = value
        return twin

    if type(tree) is list and _TEXT.issuperset(map(type, tree)):
        return tree
    if isinstance(tree, list | tuple):
        fields = getattr(tree, "_fields", None)
        keys = fields or range(len(tree))
        values = [map_leaves(fn, v, f"{prefix}{k}") for k, v in zip(keys, tree, strict=True)]
        return type(tree)(values) if fields is None else type(tree)(*values)

    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | Deferred):
        record = copy.copy(tree)  # replace() would run __post_init__ again, on other types
        for field in dataclasses.fields(tree):
            if hasattr(tree, field.name):
                value = map_leaves(fn, getattr(tree, field.name), prefix + field.name)
                object.__setattr__(record, field.name, value)
        return record

    return fn(tree, name or "batch")


def array_bytes(tree: Any) -> int:
    """The bytes of the arrays and tensors in nested dicts, lists and tuples."""
    if isinstance(tree, dict | list | tuple):
        return sum(map(array_bytes, tree.values() if isinstance(tree, dict) else tree))
    return nbytes_of(tree)
