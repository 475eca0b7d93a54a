"""Batches as JAX arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError
from shardloader.outputs.framework import Framework, require


class ToJax(Framework):
    """Arrays on JAX's default device, or on a given device or sharding."""

    name = "JAX"

    def __init__(self, pin_memory: bool, device: Any) -> None:
        jax = self._jax = require("jax")
        self._target = None if device is None else self._checked(device)
        self.pins = pin_memory and jax.default_backend() != "cpu"
        self._staging = self._pinned_twin() if self.pins else None

    def _dtype_for(self, dtype: np.dtype[Any]) -> str | None:
        # Without jax_enable_x64 this is the 32-bit type, and JAX itself would not check the values.
        if dtype.char in "gG" or not (dtype.kind in "biufc" or dtype.name == "bfloat16"):
            return None
        return str(self._jax.dtypes.canonicalize_dtype(np.dtype(dtype.name)))

    def _advice(self, dtype: np.dtype[Any]) -> str:
        usual = super()._advice(dtype)
        return usual if self._dtype_for(dtype) is None else f"set jax_enable_x64, or {usual}"

    def _wrap(self, array: NDArray[Any]) -> Any:
        return self._jax.device_put(array, self._staging or self._target)

    def _place(self, value: Any) -> Any:
        if self._target is None or not isinstance(value, self._jax.Array):
            return value
        if value.committed and value.sharding == self._target:
            return value
        return self._jax.device_put(value, self._target)

    def _pinned_twin(self) -> Any:
        """Where arrays rest on their way to the target. JAX cannot compute on them there."""
        target = self._target or self._checked(
            self._jax.config.jax_default_device or self._jax.local_devices()[0]
        )
        device = next(iter(target.addressable_devices))
        if all(memory.kind != "pinned_host" for memory in device.addressable_memories()):
            return None  # the runtime stages transfers itself
        self._target = target
        return target.with_memory_kind("pinned_host")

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
