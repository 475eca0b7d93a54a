"""Turns the SIGBUS of a mapped file that has been cut short into an error.

Files that are mapped inside `guarded` are watched for as long as they are mapped. A read past the
new end of such a file gives zeros, and counts as a fault. So whoever reads watched memory must
afterwards ask `faults()`, and then `mapping.damaged_file`, before trusting what it read.
"""

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from shardloader.errors import DataError

T = TypeVar("T")
_TRIES = 5

try:
    native: Any = importlib.import_module("shardloader.memory._guard")
except ImportError:  # without a compiler, shards are read in worker processes by default
    native = None

_guarding: ContextVar[bool] = ContextVar("guarding", default=False)
active = _guarding.get


def faults() -> int:
    """How often a watched file has been read past its end, in this process."""
    return native.faults() if native else 0


def arm() -> None:
    """Call this before reading watched memory, since the program may set a handler at any time."""
    if native:
        native.arm()


def watch(address: int, size: int) -> int | None:
    """A slot for a new mapping, if it is made inside `guarded`."""
    return native.watch(address, size) if native and _guarding.get() else None


def guarded(read: Callable[..., T], *args: Any) -> T:
    """`read(*args)`, which opens files anew. After a fault it is called again, and so finds out
    for itself what is wrong."""
    token = _guarding.set(True)
    try:
        for _ in range(_TRIES):
            arm()
            before = faults()
            try:
                result = read(*args)
            except Exception:
                if faults() == before:
                    raise
            if faults() == before:
                return result
    finally:
        _guarding.reset(token)
    raise DataError("shards keep being cut short while they are read; stop what writes to them")
