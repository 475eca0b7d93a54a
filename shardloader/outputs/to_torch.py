"""Batches as torch tensors."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError
from shardloader.outputs.current_device import current_device, current_stream, in_use
from shardloader.outputs.framework import Framework, require
from shardloader.outputs.trees import map_leaves

_SAME = "bool int8 uint8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_READY = frozenset(map(np.dtype, _SAME.split()))
# torch can hold uint16 and uint32, but can neither index nor embed with them.
_WIDER = {"uint16": "int32", "uint32": "int64"}


class ToTorch(Framework):
    """Tensors that share the arrays' memory, unless they are pinned or moved."""

    name = "torch"

    def __init__(self, pin_memory: bool, device: Any) -> None:
        torch = self._torch = require("torch")
        names = {name: name for name in _SAME.split()} | _WIDER
        names["uint64"] = "uint64" if hasattr(torch, "uint64") else "int64"
        self._dtypes = {np.dtype(name): target for name, target in names.items()}
        self._device: Any = None if device is None else self._checked(device)
        self._accelerator = self._find_accelerator() if pin_memory or device is not None else None
        self.pins = pin_memory and self._accelerator is not None
        self._stream: Any = None
        if self.pins or (self._device is not None and self._device.type == self._accelerator):
            in_use.add(getattr(torch, str(self._accelerator)))

    def convert(self, batch: Any) -> Any:
        """The usual batch takes a short way, since the general one costs more than making it."""
        if type(batch) is dict and self._device is None and not self.pins:
            wrap, tensors = self._torch.from_numpy, {}
            for name, value in batch.items():
                ready = type(value) is np.ndarray and value.dtype in _READY and value.flags.carray
                tensors[name] = wrap(value) if ready else map_leaves(self._leaf, value, f"{name}")
            return tensors
        return super().convert(batch)

    def start(self, batch: Any, executor: Executor) -> Callable[[], Any]:
        target = self._device
        copies = target is not None and target.type == self._accelerator
        if not copies and not self.pins:
            return super().start(batch, executor)
        backend = getattr(self._torch, str(self._accelerator))
        # The current device belongs to a thread, so it is read here and set again over there.
        # Otherwise every rank would open a context on device 0.
        index = target.index if copies and target.index is not None else current_device(backend)
        future = executor.submit(self._convert_on, backend, index, copies, batch)
        if not copies:
            return future.result
        return lambda: self._hand_over(future.result(), current_stream(backend, index))

    def _convert_on(self, backend: Any, index: int, copies: bool, batch: Any) -> Any:
        backend.set_device(index)
        if not copies:
            return self.convert(batch)
        if self._stream is None or self._stream.device.index != index:
            self._stream = backend.Stream(index)
        # A stream of its own lets the copy overlap the training step. Only this thread waits.
        with backend.stream(self._stream):
            moved = self.convert(batch)
        self._stream.synchronize()
        return moved

    def _hand_over(self, batch: Any, stream: Any) -> Any:
        """Keep the allocator from reusing a tensor while the trainer's stream still reads it."""

        def record(value: Any, name: str) -> Any:
            if isinstance(value, self._torch.Tensor) and value.device.type == self._accelerator:
                value.record_stream(stream)
            return value

        return map_leaves(record, batch)

    def _dtype_for(self, dtype: np.dtype[Any]) -> str | None:
        if dtype.kind == "V" and dtype.name == "bfloat16":
            return "bfloat16"
        return self._dtypes.get(dtype if dtype.isnative else dtype.newbyteorder("="))

    def _wrap(self, array: NDArray[Any]) -> Any:
        if array.dtype.kind == "V":  # torch takes bfloat16 from NumPy only as bits.
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)

    def _place(self, value: Any) -> Any:
        if not isinstance(value, self._torch.Tensor):
            return value
        on_host = value.device.type == "cpu"
        if self.pins and on_host:
            value = value.pin_memory()
        if self._device is not None:
            # Pinned memory knows when a copy from it has ended. The arena does not.
            value = value.to(self._device, non_blocking=self.pins and on_host)
        return value

    def _find_accelerator(self) -> str | None:
        """The device type with pinned memory and streams. Apple's MPS has neither."""
        for kind in ("cuda", "xpu"):
            backend = getattr(self._torch, kind, None)
            if backend is not None and backend.is_available():
                return kind
        return None

    def _checked(self, given: Any) -> Any:
        try:
            device = self._torch.device(given)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"device={given!r} is not a torch device: {error}") from None
        backend: Any = getattr(self._torch, device.type, None)
        if device.type != "cpu" and hasattr(backend, "device_count"):
            count = backend.device_count() if backend.is_available() else 0
            if (device.index or 0) >= count:
                raise ConfigError(
                    f"device={given!r} is not there: torch sees {count} {device.type} devices; "
                    "choose another, or leave device out"
                )
        return device
