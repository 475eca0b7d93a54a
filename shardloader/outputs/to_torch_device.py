"""Batches as torch tensors in pinned memory, or on a device."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.allocator import Pool, RunWriter
from shardloader.columns.column import Ints
from shardloader.columns.kernel import kernel
from shardloader.columns.layout import BUFFER, NBYTES, RANK, SHAPE, TABLE_COLUMNS, Kind
from shardloader.errors import ConfigError
from shardloader.outputs.accelerator import Accelerator, current_device, in_use
from shardloader.outputs.deferred import Deferred
from shardloader.outputs.framework import is_numeric, require
from shardloader.outputs.output import OutputRun, Sent, each, removable
from shardloader.outputs.staging import SHARED_BYTES, UNSHARED, Shape, Staging
from shardloader.outputs.to_torch import READY, ToTorch
from shardloader.outputs.trees import Verbatim, map_leaves

#: Makes the batches of a run whose blocks have been sent. Its argument sends any other leaf.
_Assemble = Callable[[Callable[[Any], Any]], Sent]
_BITS = np.dtype(np.int16)


class _Field(NamedTuple):
    """The leaves of batches that Python has made which may share a block."""

    name: str
    dtype: np.dtype[Any]
    axes: int


def torch_output(pin_memory: bool, device: Any) -> ToTorch:
    """Without an accelerator, pinning is left to the pool."""
    staged = device is not None or (pin_memory and _find_accelerator(require("torch")))
    return (ToTorchDevice if staged else ToTorch)(pin_memory, device)


class ToTorchDevice(ToTorch):
    """A run is written to a `Staging`: by the kernel if it makes the run, else by one more copy."""

    most_batches = 2048
    _turn: threading.Lock

    def __init__(self, pin_memory: bool, device: Any) -> None:
        super().__init__(pin_memory, device)
        torch = self._torch
        self._torch_dtypes = {dtype: getattr(torch, dtype.name) for dtype in self._dtypes.values()}
        self._device: Any = None if device is None else _checked(torch, device)
        target = "cpu" if self._device is None else self._device.type
        kind = _find_accelerator(torch) if pin_memory or target != "cpu" else None
        self._copies = target == kind
        self.pins = self._copies or (pin_memory and kind is not None)
        self._backend = getattr(torch, str(kind)) if self.pins else None
        if self.pins:
            in_use.add(self._backend)
        # Other devices, such as Apple's, are not safe to use from several threads.
        self.sends_ahead = self._copies or target == "cpu"

    def opened(self, pool: Pool, joins: bool) -> Self:
        output = super().opened(pool, joins)
        # Each call that makes views gives up the GIL for a moment. Threads that pass it back and
        # forth are slower than one, so they take turns at that.
        output._turn = threading.Lock()
        return output

    def _thread_settings(self) -> int | None:
        """The number of the accelerator. Other threads would all take the first."""
        if self._copies and self._device.index is not None:
            return int(self._device.index)
        return current_device(self._backend) if self.pins else None

    @property
    def _accelerator(self) -> Accelerator:
        return Accelerator(self._backend, self._settings)

    def _make_tensors(self, run: RunWriter) -> OutputRun:
        table = run.measure()
        with self._staging() as staging:
            for number, output in enumerate(run.outputs):
                if output.kind != Kind.NOTHING:
                    own, rank = table[:, number], table[0, number, RANK]
                    shapes = np.empty((len(own), rank + len(output.trailing)), np.int64)
                    shapes[:, :rank], shapes[:, rank:] = own[:, SHAPE:][:, :rank], output.trailing
                    own[:, BUFFER:] = staging.add(output.dtype, shapes)
        run.fill(table, tuple(staging.buffers))
        outputs, complete, count = run.outputs, run.complete, len(table)

        def assemble(send_leaf: object) -> Sent:
            with self._turn:
                fields = staging.views(kernel.hide)
            return Sent(removable(complete(kernel.of_tensors(outputs, fields, count))))

        return OutputRun(partial(self._send, staging, assemble))

    def _stage(self, batches: Any) -> OutputRun:
        fields: dict[_Field, list[Any]] = defaultdict(list)
        origins: list[_Field | None] = []  # of each leaf, in the order in which they are visited

        def collect(value: Any, name: str) -> Any:
            array = self._array_of(value, name)
            origins.append(
                field := None if array is None else _Field(name, array.dtype, array.ndim)
            )
            if field:
                fields[field].append(array)
            # An array is let go, so that its memory is used again. Some containers accept only
            # tensors, so those stay.
            return None if is_numeric(value) else value

        skeletons, error, _ = each(partial(map_leaves, collect), batches)
        with self._staging() as staging:
            places = [
                # torch takes bfloat16 from NumPy only as bits.
                staging.add(
                    _BITS if field.dtype.kind == "V" else field.dtype,
                    np.array([array.shape or (1,) for array in arrays], np.int64),
                )
                for field, arrays in fields.items()
            ]
        _copy([array for arrays in fields.values() for array in arrays], places, staging.buffers)
        keys = list(fields)

        def assemble(send_leaf: Callable[[Any], Any]) -> Sent:
            with self._turn:
                tensors = staging.views()
            left, origin = dict(zip(keys, map(iter, tensors), strict=True)), iter(origins)

            def replace(value: Any, name: str) -> Any:
                if (field := next(origin)) is None:
                    return send_leaf(value)
                tensor = next(left[field])
                tensor = tensor.view(self._torch.bfloat16) if field.dtype.kind == "V" else tensor
                return tensor if field.axes else tensor.squeeze(0)

            sent = each(partial(map_leaves, replace), skeletons)
            return sent._replace(error=sent.error or error)

        return OutputRun(partial(self._send, staging, assemble))

    def _array_of(self, value: Any, name: str) -> NDArray[Any] | None:
        """What to stage of a leaf, if anything."""
        if is_numeric(value):
            return self._plain(np.asarray(value), name)
        if type(value) is not self._torch.Tensor:
            return None
        try:
            array: NDArray[Any] = value.numpy()
        except (TypeError, RuntimeError):  # a type, layout or device that NumPy lacks; a gradient
            return None
        return array if array.flags.carray and array.dtype in READY else None

    @contextmanager
    def _staging(self) -> Iterator[Staging]:
        """Only as a tensor of its own does torch keep pinned memory from being reused during the
        user's own copy, so without a device no arrays share a block."""
        with self._calling():
            yield Staging(self._empty, UNSHARED if self._device is None else SHARED_BYTES)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Tensors that were made in inference mode could never be trained on."""
        with ExitStack() as stack:
            if self._torch.is_inference_mode_enabled():
                stack.enter_context(self._torch.inference_mode(False))
            if self.pins:
                stack.enter_context(self._accelerator.selected())
            yield

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Any, NDArray[Any]]:
        if self.pins:
            kind = self._torch_dtypes[dtype]
            tensor = self._torch.empty(shape, dtype=kind, device="cpu", pin_memory=True)
            return tensor, tensor.numpy()
        array = self.pool.empty(shape, dtype, math.prod(shape) * dtype.itemsize)
        return self._torch.from_numpy(array), array

    def _send(self, staging: Staging, assemble: _Assemble) -> Sent:
        device, made = self._device, []
        if self._copies:
            device = self._torch.device(device.type, self._settings)

        def copy(tensor: Any) -> Any:
            if device is not None and tensor.device != device:
                made.append(tensor := tensor.to(device, non_blocking=self._copies))
            return tensor

        def send_leaf(value: Any) -> Any:
            if isinstance(value, Verbatim):
                return map_leaves(lambda leaf, _: send_leaf(leaf), value.value)
            if isinstance(value, Deferred):
                made.append(value := value.build(device))
            elif isinstance(value, self._torch.Tensor):
                pin = self.pins and value.device.type == "cpu" and not value.is_sparse
                value = copy(value.pin_memory() if pin else value)
            return value

        def finish() -> Sent:
            staging.send(copy)
            return assemble(send_leaf)

        with self._calling():
            if not self._copies:
                return finish()
            with self._accelerator.on_side_stream() as stream:
                sent = finish()
                event = stream.record_event()
        return sent._replace(receive=partial(self._accelerator.hand_over, event, made))


def _copy(arrays: list[Any], places: list[Ints], buffers: list[NDArray[Any]]) -> None:
    """Copy each array to its buffer and offset, in one call of the kernel."""
    if arrays:
        source = np.zeros((len(arrays), TABLE_COLUMNS), np.int64)
        source[:, NBYTES], source[:, BUFFER] = [a.nbytes for a in arrays], range(len(arrays))
        target = source.copy()
        target[:, BUFFER:] = np.concatenate(places)
        kernel.copy(source, tuple(arrays), target, tuple(buffers))


def _find_accelerator(torch: Any) -> str | None:
    """The device type with pinned memory and streams. Apple's MPS has neither."""
    for kind in ("cuda", "xpu"):
        backend = getattr(torch, kind, None)
        if backend is not None and backend.is_available():
            return kind
    return None


def _checked(torch: Any, given: Any) -> Any:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device={given!r} is not a torch device: {error}") from None
    backend: Any = getattr(torch, device.type, None)
    if device.type != "cpu" and hasattr(backend, "device_count"):
        count = backend.device_count() if backend.is_available() else 0
        if (device.index or 0) >= count:
            raise ConfigError(
                f"device={given!r} is not there: torch sees {count} {device.type} devices; "
                "choose another, or leave device out"
            )
    return device
