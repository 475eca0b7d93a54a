"""Batches as JAX arrays."""

from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.errors import ConfigError, DataError
from shardloader.outputs.framework import Framework, is_numeric, require
from shardloader.outputs.output import OutputRun, Sent, each
from shardloader.outputs.trees import array_bytes, map_leaves

# JAX holds the GIL for most of a smaller batch's transfer, so a thread would only get in the way.
_THREAD_BYTES = 256 << 10
# More batches than this in one call would grow old, and bring on full collections.
_AT_ONCE = 32


class ToJax(Framework):
    """Arrays on JAX's default device, or on a given device or sharding."""

    name = "JAX"

    def __init__(self, pin_memory: bool, device: Any) -> None:
        jax = self._jax = require("jax")
        self._target = None if device is None else self._checked(device)
        self.pins = pin_memory and jax.default_backend() != "cpu"
        self._spans_processes = self._target is not None and not self._target.is_fully_addressable
        self._staging = self._pinned_twin() if self.pins else None
        # Every process must make its collective calls in the same order, among the trainer's own.
        self.sends_ahead = not self._spans_processes
        self._shapes: dict[str, tuple[int, ...]] = {}

    def _thread_settings(self) -> tuple[Any, bool]:
        return self._jax.config.jax_default_device, self._jax.config.jax_enable_x64

    def _stage(self, batches: Any) -> OutputRun:
        if self._spans_processes:
            return super()._stage(batches)
        batches = deque(batches)
        if batches and array_bytes(batches[0]) >= _THREAD_BYTES:
            return OutputRun(partial(self._send, list(batches)))
        return OutputRun(Sent(batches), self._send, _AT_ONCE)

    def _send(self, batches: list[Any]) -> Sent:
        jax = self._jax
        enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
        with jax.default_device(self._settings[0]), enable_x64(self._settings[1]):
            with suppress(Exception):  # one by one, the batch at fault shows
                return Sent(self._in_bulk(batches))
            return each(self._convert, batches)

    def _in_bulk(self, batches: list[Any]) -> deque[Any]:
        """One call for all arrays costs much less than a call for each."""
        arrays = []

        def collect(value: Any, name: str) -> Any:
            if is_numeric(value):
                arrays.append(self._plain(np.asarray(value), name))
            return value

        def replace(value: Any, name: str) -> Any:
            return next(sent) if is_numeric(value) else self._leaf(value, name)

        for batch in batches:
            map_leaves(collect, batch)
        if self._staging:
            arrays = self._jax.device_put(arrays, self._staging)
        sent = iter(self._jax.device_put(arrays, self._target))
        return deque(map_leaves(replace, batch) for batch in batches)

    def _leaf(self, value: Any, name: str) -> Any:
        result = super()._leaf(value, name)
        if self._spans_processes and self._joins and isinstance(result, self._jax.Array):
            first = self._shapes.setdefault(name, result.shape)
            if first != result.shape:
                raise DataError(
                    f"field {name!r} had the global shape {first} and now has {result.shape}; a "
                    "sharding over several processes needs one shape on all ranks, so pad to one"
                )
        return result

    def _dtype_for(self, dtype: np.dtype[Any]) -> DTypeLike | None:
        # Without jax_enable_x64 this is the 32-bit type, and JAX itself would not check the values.
        if dtype.char in "gG" or not (dtype.kind in "biufc" or dtype.name == "bfloat16"):
            return None
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        return self._jax.dtypes.canonicalize_dtype(native)  # type: ignore[no-any-return]

    def _advice(self, dtype: np.dtype[Any]) -> str:
        usual = super()._advice(dtype)
        return usual if self._dtype_for(dtype) is None else f"set jax_enable_x64, or {usual}"

    def _wrap(self, array: NDArray[Any]) -> Any:
        if self._spans_processes and self._joins:
            return self._jax.make_array_from_process_local_data(self._target, array)
        return self._jax.device_put(array, self._staging or self._target)

    def _place(self, value: Any) -> Any:
        if self._target is None or not isinstance(value, self._jax.Array):
            return value
        if value.committed and value.sharding == self._target:
            return value
        if self._spans_processes and value.is_fully_addressable:
            return self._wrap(np.asarray(value))
        return self._jax.device_put(value, self._target)

    def _pinned_twin(self) -> Any:
        """Where arrays rest on their way to the target. JAX cannot compute on them there."""
        # Only a device that is named can be reached from there, and naming it commits the array.
        if self._target is None or self._spans_processes:
            return None
        device = next(iter(self._target.addressable_devices))
        if all(memory.kind != "pinned_host" for memory in device.addressable_memories()):
            return None  # the runtime stages transfers itself
        return self._target.with_memory_kind("pinned_host")

    def _checked(self, given: Any) -> Any:
        """A sharding, from one, a device or a name such as "gpu:1"."""
        jax = self._jax
        if isinstance(given, jax.sharding.Sharding):
            return given
        if isinstance(given, jax.Device):
            return jax.sharding.SingleDeviceSharding(given)
        platform, _, index = str(given).partition(":")
        try:
            return self._checked(jax.local_devices(backend=platform)[int(index or 0)])
        except (RuntimeError, IndexError, ValueError):
            raise ConfigError(
                f"device={given!r} is not a JAX device, a sharding or a name like 'gpu:0' of one "
                f"that is there; JAX sees {jax.local_devices()}"
            ) from None


def row_parts(sharding: Any) -> int:
    """How many different parts of an array's rows the processes of a sharding hold."""
    shape = (len(sharding.device_set),) * max(len(getattr(sharding, "spec", ())), 1)
    held: dict[int, set[int | None]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        held.setdefault(device.process_index, set()).add(index[0].start)
    return len(set(map(frozenset, held.values())))
