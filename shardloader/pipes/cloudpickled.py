"""Lambdas, closures and local classes under any pickler, the standard one included."""

import io
import pickle
import sys
from typing import Any

import numpy as np

from shardloader import pickles
from shardloader.errors import CheckpointError


class Cloudpickled:
    """Pickles `value` with cloudpickle, and unpickles as the value itself.

    Arrays and instances of `shared` are left to the outer pickler, so that a stage reached twice
    stays one stage, and workers can still take arrays through shared memory.
    """

    def __init__(self, value: Any, shared: type, owner: object, attribute: str) -> None:
        self.value, self.shared, self.owner, self.attribute = value, shared, owner, attribute

    def __reduce__(self) -> tuple[Any, ...]:
        stream = io.BytesIO()
        pickler = _Pickler(stream, self.shared)
        try:
            pickler.dump(self.value)
        except Exception as error:
            raise unsaveable(self.owner, self.attribute, error) from None
        return pickles.reduced("packed", stream.getvalue(), pickler.outside)


def unsaveable(stage: object, attribute: str, reason: object) -> CheckpointError:
    return CheckpointError(
        f"{stage!r} cannot be saved: attribute {attribute!r}: {reason}. Keep what makes it anew "
        "instead, such as a path and an offset, or a generator function"
    )


class _Pickler(pickles.Pickler):
    def __init__(self, stream: io.BytesIO, shared: type) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.shared = shared
        self.outside: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if issubclass(kind, self.shared) or (kind is np.ndarray and not value.dtype.hasobject):
            self.outside.append(value)
            return len(self.outside) - 1
        # cloudpickle would quietly swap an open text file for a copy of all its contents.
        if kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise TypeError("cannot pickle an open file")
        return None


class _Unpickler(pickle.Unpickler):
    outside: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.outside[index]


def unpack(data: bytes, outside: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.outside = outside
    return unpickler.load()
