"""A stand-in for CUDA that is as unforgiving as the real thing can be.

Work that is queued on a stream runs only when something waits for it. Fresh memory holds rubbish,
and dropped memory is overwritten at the first moment at which torch's allocators could reuse it.
So a missing wait, or a reuse that comes too early, gives wrong values. Calls that would end a graph
capture, or open a context on another device, are collected in `faults`.
"""

import ctypes
import threading
import types
import weakref
from collections import deque
from contextlib import contextmanager

import numpy as np
import pytest

RUBBISH, RELAXED = 0x7B, 2


class Stream:
    def __init__(self, gpu, index, priority=0):
        self.gpu, self.index, self.priority = gpu, index, priority
        self.queued, self.done = deque(), 0
        gpu.streams.append(self)

    def run(self, until=None):
        with self.gpu.lock:
            while self.queued and (until is None or self.done < until):
                self.done += 1
                self.queued.popleft()()

    def record_event(self):
        with self.gpu.lock:
            place = self.done + len(self.queued)

        def synchronize():
            self.gpu.check("a wait")
            self.run(place)

        return types.SimpleNamespace(arrive=lambda: self.run(place), synchronize=synchronize)

    def wait_event(self, event):
        if self is self.gpu.captured:
            self.gpu.faults.append("a stream that is being captured waited for outside work")
        self.gpu.calls.append(("wait_event", threading.current_thread()))
        self.queued.append(event.arrive)

    def synchronize(self):
        self.record_event().synchronize()


class Block:
    """Memory that is overwritten once it has been dropped and its `streams` have got that far."""

    def __init__(self, nbytes):
        self.bytes, self.streams = np.full(max(nbytes, 1), RUBBISH, np.uint8), set()

    def tensor(self, torch, shape, dtype):
        owner = self.bytes[:]
        weakref.finalize(owner, self.drop)
        count = int(np.prod(shape)) * dtype.itemsize
        tensor = torch.from_numpy(owner)[:count].view(dtype).view(shape).detach()
        self.storage = tensor.untyped_storage()._cdata
        return tensor

    def drop(self):
        waiting = [stream for stream in self.streams if stream.queued]

        def arrive():
            waiting.pop()
            if not waiting:
                self.bytes[:] = RUBBISH

        for stream in waiting[:]:
            stream.queued.append(arrive)
        if not waiting:
            self.bytes[:] = RUBBISH


class Gpu:
    """Four devices, of which the trainer uses number 2."""

    def __init__(self, torch):
        self.torch, self.lock, self.local = torch, threading.RLock(), threading.local()
        self.faults, self.calls, self.devices = [], [], set()
        self.blocks, self.pinned = {}, {}  # by address
        self.copied_bytes, self.streams, self.captured = [], [], None
        self.default = {index: Stream(self, index) for index in range(4)}
        self.local.device = 2
        self.real = types.SimpleNamespace(empty=torch.empty, to=torch.Tensor.to)
        gpu = self

        class OnGpu(torch.Tensor):
            @property
            def device(self):
                return torch.device("cuda", gpu.block_of(self).index)

            def record_stream(self, stream):
                gpu.block_of(self).streams.add(stream)

        self.OnGpu = OnGpu

    def block_of(self, tensor):
        return self.blocks[tensor.untyped_storage().data_ptr()]

    def current_device(self):
        return getattr(self.local, "device", 0)

    def current_stream(self, index=None):
        return getattr(self.local, "stream", None) or self.default[index or self.current_device()]

    def check(self, call):
        self.calls.append((call, threading.current_thread()))
        self.devices.add(self.current_device())
        if self.captured and getattr(self.local, "mode", 0) != RELAXED:
            self.faults.append(f"{call} on {threading.current_thread().name} ended a capture")

    def exchange_mode(self, pointer):
        if hasattr(self.local, "device"):  # the driver needs a context
            pointer[0], self.local.mode = getattr(self.local, "mode", 0), pointer[0]

    @contextmanager
    def setting(self, name, value):
        before = getattr(self.local, name, None)
        setattr(self.local, name, value)
        try:
            yield
        finally:
            setattr(self.local, name, before)

    @contextmanager
    def capture(self):
        self.default[2].run()
        self.captured = Stream(self, 2)
        with self.setting("stream", self.captured):
            yield
        self.captured = None

    def empty(self, *shape, pin_memory=False, **options):
        if not pin_memory:
            return self.real.empty(*shape, **options)
        self.check("pinning")
        block = Block(int(np.prod(shape[0])) * options["dtype"].itemsize)
        self.pinned[block.bytes.ctypes.data] = block
        return block.tensor(self.torch, shape[0], options["dtype"])

    def is_pinned(self, tensor):
        """Whether torch knows it as its own, and so guards it during a copy."""
        block = self.pinned.get(tensor.untyped_storage().data_ptr())
        return block is not None and block.storage == tensor.untyped_storage()._cdata

    def to(self, tensor, device, non_blocking=False):
        if self.torch.device(device).type != "cuda":
            return self.real.to(tensor, device)
        self.check("a copy")
        if not (non_blocking and self.is_pinned(tensor)):
            self.faults.append("a copy blocked, or was from memory that torch does not guard")
        stream, source = self.current_stream(), self.memory(tensor)
        block, sent = Block(len(source)), source.copy()
        block.index = stream.index
        block.streams.add(stream)
        self.blocks[block.bytes.ctypes.data] = block
        self.pinned[tensor.untyped_storage().data_ptr()].streams.add(stream)
        self.copied_bytes.append(len(source))

        def copy():
            if not np.array_equal(source, sent):
                self.faults.append("pinned memory changed during its copy")
            block.bytes[: len(source)] = source

        stream.queued.append(copy)
        return block.tensor(self.torch, tensor.shape, tensor.dtype).as_subclass(self.OnGpu)

    def memory(self, tensor):
        """Its bytes, by address, so that they do not keep it alive."""
        assert tensor.is_contiguous()
        array = (ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr())
        return np.frombuffer(array, np.uint8)

    def read(self, batch):
        """Queue a read on the current stream. The result is a function that waits for it."""
        stream, found = self.current_stream(), {}
        for name, value in batch.items():
            found[name] = value
            if isinstance(value, self.torch.Tensor):
                assert value.device.type == "cuda"
                dtype = str(value.dtype).removeprefix("torch.")
                view = self.memory(value).view(dtype).reshape(value.shape)
                found[name] = None
                stream.queued.append(lambda n=name, view=view: found.update({n: view.tolist()}))
        return lambda: stream.run() or found

    def finish_copies(self):
        for stream in self.streams:
            if stream.priority:
                stream.run()

    def calls_of(self, thread):
        return {call for call, caller in self.calls if caller is thread}


@pytest.fixture
def gpu(monkeypatch):
    import torch

    from shardloader.outputs import accelerator

    gpu = Gpu(torch)
    for name, fake in {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        "current_device": gpu.current_device,
        "set_device": lambda index: setattr(gpu.local, "device", index),
        "device": lambda index: gpu.setting("device", index),
        "Stream": lambda index, priority=0: Stream(gpu, index, priority),
        "stream": lambda stream: gpu.setting("stream", stream),
        "current_stream": gpu.current_stream,
        "default_stream": gpu.default.get,
        "is_current_stream_capturing": lambda: gpu.current_stream() is gpu.captured,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)

    def pin_memory(tensor):
        return gpu.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)

    monkeypatch.setattr(torch, "empty", gpu.empty)
    monkeypatch.setattr(torch.Tensor, "to", lambda *args, **how: gpu.to(*args, **how))
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(accelerator, "_mode_exchanger", lambda: gpu.exchange_mode)
    yield gpu
    accelerator.in_use.clear()
    accelerator._side_streams.cache_clear()
    assert not gpu.faults
