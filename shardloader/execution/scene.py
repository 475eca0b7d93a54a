"""What a running task may ask of its surroundings, be they a worker or the trainer itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.errors import WorkerError
from shardloader.execution.parcels import Packer
from shardloader.execution.pickling import Bytes, dump, thaw
from shardloader.memory import Arena, Lessor

T = TypeVar("T")


class Scene:
    """In the trainer, where nothing has to travel."""

    remote = False

    def __init__(self) -> None:
        self.known: list[type] = []
        self.sections: dict[str, float] = {}

    def empty(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def mark(self, first: int, second: int) -> None:
        pass


class LockedScene(Scene):
    """In the trainer, with results in page-locked memory."""

    def __init__(self) -> None:
        super().__init__()
        self.lessor = Lessor(lock=True)
        self._arena = Arena(self.lessor.fd, -1)

    def empty(self, nbytes: int) -> Bytes:
        while self.lessor.returned:
            self._arena.free(self.lessor.returned.popleft())
        return self.lessor.lease(self._arena.allocate(nbytes)[0]).array()


class WorkerScene(Scene):
    remote = True

    def __init__(self, packer: Packer, header: NDArray[np.int64]) -> None:
        super().__init__()
        self.known = packer.known
        self._packer, self._header = packer, header.data

    def empty(self, nbytes: int) -> Bytes:
        return self._packer.empty(nbytes)

    def mark(self, first: int, second: int) -> None:
        self._header[1], self._header[2] = first, second


_OUTSIDE = Scene()
_scene: ContextVar[Scene] = ContextVar("scene", default=_OUTSIDE)
current = _scene.get


@contextmanager
def playing(scene: Scene) -> Iterator[None]:
    token = _scene.set(scene)
    try:
        yield
    finally:
        _scene.reset(token)


def empty(size: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """A flat array to fill and return whole, which then travels without a copy.
    The task must keep no reference to it."""
    return current().empty(size * np.dtype(dtype).itemsize).view(dtype)


def mark(first: int, second: int = -1) -> None:
    """Record how far the task is. If it crashes or times out, these are its `marks`."""
    current().mark(first, second)


@contextmanager
def section(fn: object) -> Iterator[None]:
    """Count the time in the block under the name of a user's function, in the task's `sections`."""
    start = perf_counter()
    try:
        yield
    finally:
        name = fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)
        sections = current().sections
        sections[name] = sections.get(name, 0.0) + perf_counter() - start


class _Frozen:
    def __init__(self, data: bytes, buffers: list[Bytes]) -> None:
        self._parts = data, buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return thaw, self._parts


def freeze(value: T) -> T:
    """A stand-in that arrives as `value` is now, whatever is done to it later in the task."""
    scene = current()
    if not scene.remote:
        return value
    try:
        data, buffers = dump(value, known=scene.known)
    except Exception as error:
        raise unsendable(error) from error
    copies = [scene.empty(len(buffer)) for buffer in buffers]
    for copy, buffer in zip(copies, buffers, strict=True):
        copy[:] = buffer
    return cast(T, _Frozen(data, copies))


def unsendable(error: Exception) -> WorkerError:
    return WorkerError(
        f"a result cannot be pickled, so it cannot leave its worker: {error}; "
        "return arrays and plain values, or use no workers"
    )
