"""Batches as torch tensors that share the memory of the pool's arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.allocator import RunWriter
from shardloader.columns.dtypes import is_bfloat16
from shardloader.columns.kernel import NATIVE, kernel
from shardloader.columns.layout import Kind
from shardloader.outputs.framework import Framework, require
from shardloader.outputs.output import OutputRun, Sent, each, removable
from shardloader.outputs.trees import map_leaves

_SAME = "bool int8 uint8 int16 int32 int64 float16 float32 float64 complex64 complex128"
READY = frozenset(map(np.dtype, _SAME.split()))
# torch can hold uint16 and uint32, but can neither index nor embed with them.
_WIDER = {"uint16": "int32", "uint32": "int64"}


class ToTorch(Framework):
    name = "torch"
    widening = tuple((np.dtype(narrow), np.dtype(wide)) for narrow, wide in _WIDER.items())

    def __init__(self, pin_memory: bool, device: Any) -> None:
        torch = self._torch = require("torch")
        names = {name: name for name in _SAME.split()} | _WIDER
        names["uint64"] = "uint64" if hasattr(torch, "uint64") else "int64"
        self._dtypes = {np.dtype(name): np.dtype(target) for name, target in names.items()}

    def make(self, run: RunWriter) -> Any:
        arrays = [output for output in run.outputs if output.kind != Kind.NOTHING]
        ready = all(output.dtype in READY for output in arrays)
        if not (NATIVE and ready and arrays) or run.complete.needs_numpy:
            return self.pool.make(run)
        return self._make_tensors(run)

    def _make_tensors(self, run: RunWriter) -> OutputRun:
        """The kernel calls `from_numpy` itself, as it hands each array over."""
        kernel.wrap(batches := run.in_pool(self.pool), self._torch.from_numpy)
        return OutputRun(Sent(removable(run.complete(batches))))

    def _stage(self, batches: Any) -> OutputRun:
        return OutputRun(each(self._convert, batches))

    def _convert(self, batch: Any) -> Any:
        """The usual batch takes a short way, since the general one costs more than making it."""
        if type(batch) is not dict:
            return super()._convert(batch)
        wrap, tensors = self._torch.from_numpy, {}
        for name, value in batch.items():
            ready = type(value) is np.ndarray and value.dtype in READY and value.flags.carray
            tensors[name] = wrap(value) if ready else map_leaves(self._leaf, value, f"{name}")
        return tensors

    def _dtype_for(self, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
        if is_bfloat16(dtype):
            return dtype
        return self._dtypes.get(dtype if dtype.isnative else dtype.newbyteorder("="))

    def _wrap(self, array: NDArray[Any]) -> Any:
        if array.dtype.kind == "V":  # torch takes bfloat16 from NumPy only as bits.
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)
