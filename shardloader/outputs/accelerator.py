"""One of torch's CUDA or XPU devices, as the loader's threads use it.

- torch's current device and stream belong to a thread. Those of the iterating thread are used.
- While a CUDA graph is being captured, an allocation or a wait on any other thread ends the
  capture with an error, unless that thread has relaxed its capture mode.
- A tensor made on the side stream would be reused as soon as it is dropped, unless
  `record_stream` has told the allocator of the streams that read it.
"""

import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

#: Beside the one that is being delivered. Each is sent by a thread of its own.
RUNS_ON_DEVICE = 3
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

#: The backends that converters use. Asking any other for its device would open a context.
in_use: set[Any] = set()
_inherited: ContextVar[dict[Any, tuple[int, Any]] | None] = ContextVar("devices", default=None)
_thread = threading.local()


def inherit_devices() -> None:
    """Call this on the iterating thread, in the context in which another will read ahead for it."""
    if _inherited.get() is None:
        backends = filter(None, map(sys.modules.get, ("torch.cuda", "torch.xpu")))
        used = (backend for backend in backends if backend in in_use or backend.is_initialized())
        indices = {backend: backend.current_device() for backend in used}
        _inherited.set({b: (index, b.current_stream(index)) for b, index in indices.items()})


def current_device(backend: Any) -> int:
    inherited = (_inherited.get() or {}).get(backend)
    return inherited[0] if inherited else int(backend.current_device())


class Accelerator:
    """`backend` is `torch.cuda` or `torch.xpu`."""

    def __init__(self, backend: Any, index: int) -> None:
        self._backend, self.index = backend, index
        self._is_cuda = backend.__name__ == "torch.cuda"

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this thread's calls go to this device, and leave any capture alone.

        The loader's own threads stay so. Going back would open a context on device 0."""
        if threading.current_thread().name.startswith("shardloader-"):
            if getattr(_thread, "device", None) != (self._backend, self.index):
                self._backend.set_device(self.index)
                self._exchange_mode(_RELAXED)
                _thread.device = self._backend, self.index
            yield
            return
        with self._backend.device(self.index):
            mode = self._exchange_mode(_RELAXED)
            try:
                yield
            finally:
                self._exchange_mode(mode)

    @contextmanager
    def on_side_stream(self) -> Iterator[Any]:
        """Work that is queued here overlaps the training step."""
        with self.selected():
            stream = next(_side_streams(self._backend, self.index))
            with self._backend.stream(stream):
                yield stream

    def hand_over(self, event: Any, tensors: Sequence[Any]) -> None:
        """Make tensors of the side stream, which are complete at `event`, safe for the trainer.

        A loop may take a run's first batch on one stream and go on with the default one, as the
        warm-up before a capture does. So that one is served too."""
        backend = self._backend
        index, inherited = (_inherited.get() or {}).get(backend, (None, None))
        streams: set[Any] = {
            inherited if index == self.index else backend.current_stream(self.index)
        }
        if self._is_cuda:
            streams.add(backend.default_stream(self.index))
        # A stream that is being captured cannot wait for work outside its graph, and another
        # thread cannot tell whether it is.
        if inherited is not None or (self._is_cuda and backend.is_current_stream_capturing()):
            with self.selected():
                event.synchronize()
        else:
            for stream in streams:
                stream.wait_event(event)
        for stream in streams:
            for tensor in tensors:
                tensor.record_stream(stream)

    def _exchange_mode(self, mode: int) -> int:
        value = ctypes.c_int(mode)
        if self._is_cuda and (exchange := _mode_exchanger()):
            exchange(ctypes.pointer(value))
        return value.value


@cache
def _side_streams(backend: Any, index: int) -> Iterator[Any]:
    """Runs that are sent at the same time take different ones, since a decoder waits for its own.

    torch hands out the same 32 streams of each priority in turn. With the usual priority, one of
    these could be the very stream on which a graph is captured."""
    return itertools.cycle([backend.Stream(index, priority=-1) for _ in range(RUNS_ON_DEVICE)])


@cache
def _mode_exchanger() -> Callable[[Any], int] | None:
    """None without NVIDIA's driver, as under ROCm. `PyDLL` keeps the GIL during the call."""
    try:
        return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except OSError:
        return None
