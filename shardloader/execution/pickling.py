"""Pickling between processes, with arrays kept out of the byte stream."""

import importlib
import io
import marshal
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from shardloader.columns.allocator import LARGE_BYTES
from shardloader.memory.mapping import FileStamp, extent, file_origin, map_file, spanned_bytes

Bytes = NDArray[np.uint8]
# A mapping of its own is not worth it for less.
_REFERENCE_BYTES = 16 << 10
_GENERATOR_TYPES = {"Random", "RandomState", "Generator"}
_CACHED = type(lru_cache(len))


@dataclass
class Names:
    """What both ends know by number: shared values, and the classes that the context brought.

    Sending a class of `__main__` back by value would overwrite the trainer's own methods."""

    shared: Callable[[int, Any], Any]
    classes: list[type] = field(default_factory=list)


_names: ContextVar[Names] = ContextVar("names")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        known: list[type],
        met: list[type] | None,
        shared: bool,
        placed: Callable[[NDArray[Any]], bool],
        foreign: list[type] | None,
    ) -> None:
        buffers: list[Bytes] = []

        def collect(buffer: pickle.PickleBuffer) -> bool:
            data = np.frombuffer(buffer.raw(), np.uint8)
            apart = shared or len(data) >= LARGE_BYTES or placed(data)
            if apart:
                buffers.append(data)
            return not apart

        super().__init__(file, protocol=5, buffer_callback=collect)
        self.buffers, self._foreign = buffers, foreign
        self._known, self._met, self._shared, self._placed = known, met, shared, placed

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject:
            return self._reduce_array(value)
        if _is_ours(value if isinstance(value, type | FunctionType) else kind):
            return NotImplemented
        if kind.__name__ in _GENERATOR_TYPES:  # a copy of a global one would not be seeded with it
            for name, generator in global_generators().items():
                if value is generator:
                    return _global_generator, (name,)
        if kind is CodeType:  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if kind is _CACHED and (value.__module__ == "__main__" or "<" in value.__qualname__):
            return _cached, (value.__wrapped__, value.cache_parameters())  # it has no name there
        if kind is getattr(sys.modules.get("torch"), "Tensor", None):
            return _reduce_tensor(value)
        if isinstance(value, type) and value in self._known:
            return _known_class, (self._known.index(value),)
        if self._foreign is not None and _package(value) not in ("numpy", "builtins"):
            self._foreign.append(kind)
        reduced = super().reducer_override(value)
        if self._met is not None and isinstance(value, type) and reduced is not NotImplemented:
            self._met.append(value)
        return reduced

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
        if array.nbytes == 0:
            return np.empty, (array.shape, dtype)
        if self._shared and array.nbytes >= _REFERENCE_BYTES:
            layout = array.shape, dtype, array.strides
            if (origin := file_origin(array)) and os.path.exists(origin[0].path):
                return _file_array, (*origin, extent(array), *layout)
            if min(array.strides) >= 0 and extent(array) < array.nbytes:  # its rows overlap
                return _array, (pickle.PickleBuffer(spanned_bytes(array).data), *layout)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self._shared or len(data) >= LARGE_BYTES or self._placed(data):
            return _array, (pickle.PickleBuffer(data.data), array.shape, dtype)
        return np.ndarray, (array.shape, dtype, bytearray(data.data))


def global_generators() -> dict[str, Any]:
    """Those behind the functions of `random`, `np.random` and torch, if that is imported."""
    return {
        "random": random.random.__self__,  # type: ignore[attr-defined]
        "numpy": np.random.mtrand._rand,
        "torch": getattr(sys.modules.get("torch"), "default_generator", None),
    }


def _global_generator(module: str) -> Any:
    importlib.import_module(module)
    return global_generators()[module]


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _package(value: Any) -> str:
    named = value if isinstance(value, type | FunctionType) else type(value)
    return str(named.__module__).partition(".")[0]


def _is_ours(named: Any) -> bool:
    """Every task names a few, and cloudpickle is slow to find that they can be imported."""
    module = sys.modules.get(named.__module__) if isinstance(named.__module__, str) else None
    ours = module is not None and module.__name__.partition(".")[0] == "shardloader"
    return ours and vars(module).get(named.__qualname__) is named


def dump(
    value: Any,
    *,
    known: list[type] | None = None,
    met: list[type] | None = None,
    shared: bool = False,
    placed: Callable[[NDArray[Any]], bool] = lambda array: False,
    foreign: list[type] | None = None,
) -> tuple[bytes, list[Bytes]]:
    """The pickle of `value`, and the buffers left out of it: the large and the `placed` ones.

    `shared` is for values that many read and none owns: all buffers are left out, and views of
    mapped files go by reference. Classes pickled by value are added to `met`. `foreign` is added
    to if unpickling will run code that is not Python's, NumPy's or ours."""
    file = io.BytesIO()
    pickler = Pickler(file, known or [], met, shared, placed, foreign)
    pickler.dump(value)
    return file.getvalue(), pickler.buffers


def load(data: Any, buffers: Iterable[Any], names: Names) -> Any:
    token = _names.set(names)
    try:
        return pickle.loads(data, buffers=buffers)
    finally:
        _names.reset(token)


def thaw(data: bytes, buffers: list[Bytes]) -> Any:
    return pickle.loads(data, buffers=buffers)


def known_shared(number: int, stored: Any) -> Any:
    return _names.get().shared(number, stored)


def _known_class(number: int) -> type:
    return _names.get().classes[number]


def _array(buffer: Any, shape: tuple[int, ...], dtype: Any, strides: Any = None) -> NDArray[Any]:
    # Pickle wraps the copy of a read-only array in a read-only view; the copy is the reader's own.
    data = buffer.obj if isinstance(buffer, memoryview) else buffer
    return np.ndarray(shape, dtype, data, 0, strides)  # type: ignore[arg-type,unused-ignore]


def _file_array(
    file: FileStamp,
    offset: int,
    size: int,
    shape: tuple[int, ...],
    dtype: Any,
    strides: tuple[int, ...],
) -> NDArray[Any]:
    file.check()
    return np.ndarray(shape, dtype, map_file(file.path, offset, size, True), 0, strides)


def _reduce_tensor(tensor: Any) -> Any:
    try:
        return _tensor, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # a dtype, layout or device that NumPy lacks, or a gradient
        return NotImplemented


def _tensor(array: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(array)
