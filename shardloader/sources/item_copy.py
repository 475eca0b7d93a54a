"""Copies an item, so that a user's function cannot change what another holder of it sees."""

import copy
from collections import UserDict
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from shardloader.columns.dtypes import nbytes_of
from shardloader.sources.holders import instance_of

_PLAIN = int, float, str, bytes, type(None), np.number, np.bool_
# An array or image of more is probably one that many items refer to.
_SHARED_BYTES = 4 << 20


def copy_of(item: Any, objects: bool = True) -> Any:
    """An item that a transform may change in place, though the dataset keeps the original.
    `deepcopy` would copy all the storage that a tensor is a view of.

    With `objects`, dataclasses are copied too. What they hold may lead back to them, or be data
    that all items share, so objects in them are not copied, and large arrays become read-only."""
    if isinstance(item, _PLAIN):
        return item
    if not objects and nbytes_of(item) > _SHARED_BYTES:
        return np.broadcast_to(item, item.shape) if isinstance(item, np.ndarray) else item
    if isinstance(item, np.ndarray):
        return item.copy()
    if instance_of(item, "torch.Tensor"):
        return item.clone()
    if isinstance(item, dict | UserDict):  # a tokenizer gives the second
        own = copy.copy(item)
        for key, value in item.items():
            own[key] = copy_of(value, objects)
        return own
    if type(item) is list and all(issubclass(kind, _PLAIN) for kind in set(map(type, item))):
        return item.copy()
    if type(item) is list or isinstance(item, tuple):
        make = list if type(item) is list else getattr(item, "_make", tuple)
        return make([copy_of(value, objects) for value in item])
    if objects and (isinstance(item, SimpleNamespace) or is_dataclass(type(item))):
        own = copy.copy(item)
        for name in {*getattr(item, "__dict__", ()), *getattr(item, "__dataclass_fields__", ())}:
            if hasattr(item, name):
                object.__setattr__(own, name, copy_of(getattr(item, name), objects=False))
        return own
    # An image that is not decoded yet has just been opened.
    if instance_of(item, "PIL.Image.Image") and getattr(item, "fp", None) is None:
        own = object.__new__(type(item))  # `copy` alone would lose its format and file name
        if 4 * item.width * item.height > _SHARED_BYTES:
            vars(own).update(vars(item))
            own.readonly = 1  # Pillow copies it at the first write
        else:
            vars(own).update(vars(item) | vars(item.copy()))
        return own
    return item
