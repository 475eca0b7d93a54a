"""Batches as MXNet arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError
from shardloader.outputs.framework import Framework, require

_SAME = "bool int8 uint8 int32 int64 float16 float32 float64"
_OTHER = {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_DTYPES = {np.dtype(k): v for k, v in ({name: name for name in _SAME.split()} | _OTHER).items()}


class ToMXNet(Framework):
    """`mx.np` arrays after `mx.npx.set_np()`, else `mx.nd` arrays.

    That call holds for one thread only, and MXNet's engine copies on threads of its own. So each
    batch is converted as it is taken."""

    name = "MXNet"

    def __init__(self, pin_memory: bool, device: Any) -> None:
        mx = self._mx = require("mxnet")
        self._context = None if device is None else self._checked(device)
        self.pins = pin_memory and mx.context.num_gpus() > 0
        # Pinning opens a context on a GPU, so it has to be the chosen one.
        self._pinned = mx.cpu_pinned((self._context or mx.current_context()).device_id)

    def _dtype_for(self, dtype: np.dtype[Any]) -> str | None:
        return _DTYPES.get(dtype if dtype.isnative else dtype.newbyteorder("="))

    def _wrap(self, array: NDArray[Any]) -> Any:
        mx = self._mx
        if array.dtype == np.int8:  # which from_numpy refuses
            result = mx.nd.array(array, ctx=mx.cpu(), dtype=array.dtype)
        else:
            result = mx.nd.from_numpy(array.view())  # it marks its argument read-only
        return result.as_np_ndarray() if mx.npx.is_np_array() else result

    def _place(self, value: Any) -> Any:
        if not isinstance(value, self._mx.nd.NDArray):
            return value
        if self.pins and value.ctx.device_type == "cpu":
            value = value.copyto(self._pinned)
        if self._context is not None and value.ctx != self._context:
            value = value.copyto(self._context)
        return value

    def _checked(self, given: Any) -> Any:
        mx = self._mx
        context = given
        if not isinstance(given, mx.Context):
            kind, _, index = str(given).partition(":")
            if kind not in ("cpu", "gpu") or not (index or "0").isdecimal():
                raise ConfigError(
                    f"device={given!r} is not an MXNet context or a name like 'gpu:0'"
                )
            context = mx.Context(kind, int(index or 0))
        if context.device_type == "gpu" and context.device_id >= mx.context.num_gpus():
            raise ConfigError(
                f"device={given!r} is not there: MXNet sees {mx.context.num_gpus()} GPUs; "
                "choose another, or leave device out"
            )
        return context
