"""Reading ahead in a thread."""

import contextvars
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

from shardloader.arguments import whole_number
from shardloader.execution.executor import closed_error, uninterrupted
from shardloader.execution.gauge import Gauge
from shardloader.outputs.accelerator import inherit_devices
from shardloader.pipes import cursor
from shardloader.pipes.cursor import capture, restore
from shardloader.pipes.errors import BufferFullError, Raised, deliver, pull
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import upstream
from shardloader.pipes.stages.transform import OneToOne

# A thread cannot be interrupted. If its input blocks for longer, it cleans up once that returns.
_JOIN_SECONDS = 2.0


class Prefetcher(OneToOne):
    keeps_elements = _in_step = True

    def __init__(self, source: IterPipe[Any], buffer_size: int) -> None:
        self.source = source
        self.buffer_size = whole_number(buffer_size, "prefetch's buffer_size")
        for stage in upstream([source]):
            if stage._seeds_inline:
                logging.getLogger("shardloader").warning(
                    "prefetch reads nothing ahead of %r, which seeds the global generators for "
                    "your functions on the thread that reads it; give it workers, and only "
                    "samplers of shardloader's",
                    stage,
                )

    def extra_repr(self) -> str:
        return f"buffer_size={self.buffer_size}"

    class Cursor(cursor.Cursor[Any]):
        def start(self) -> None:
            source = self.pipe.source._open(self.epoch, self._scope)
            size = self.pipe.buffer_size
            self.reader = _ReadAhead(source, size, self.gauge("prefetch", size))
            # A stage that seeds the global generators on its thread would upset the reader's.
            if any(stage._seeds_inline for stage in upstream([self.pipe.source])):
                self.reader.direct = sys.maxsize
            self.on_close(self.reader.stop)

        def next(self) -> Any:
            reader = self.reader
            if reader.direct > 1 and not reader.queue:
                reader.direct -= 1
                return next(reader.source)
            return reader.get()

        def get_state(self) -> dict[str, Any]:
            return self.reader.snapshot()

        def set_state(self, state: dict[str, Any]) -> None:
            restore(self.reader.source, state["source"])
            self.reader.queue.extend(state["queue"])

        def _upstream(self) -> Sequence[cursor.Cursor[Any]]:
            return [self.reader.source]


class _ReadAhead:
    """The thread and its queue. It owns the input's cursor, and holds no reference to the
    stage's own cursor, which can therefore be garbage collected.

    Passing an element between threads takes many times as long as a cheap stage. So while the
    input itself has a buffer's worth of elements ready, the thread leaves them to the reader."""

    def __init__(self, source: cursor.Cursor[Any], capacity: int, level: Gauge) -> None:
        self.source = source
        self.queue: deque[Any] = deque()
        #: How many elements the reader takes from the input itself, after those of the queue.
        #: Until it has, the thread does not touch the input.
        self.direct = 0
        self._capacity, self._level = capacity, level
        self._reading = threading.Lock()  # the thread holds it while it reads an element
        self._arrived: SimpleQueue[None] = SimpleQueue()
        self._woken: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._held = self._ended = False
        self._process = os.getpid()

    def get(self) -> Any:
        self._check_process()
        if self._thread is None and not self.direct:
            (context := contextvars.copy_context()).run(inherit_devices)
            run = partial(context.run, self._run)
            self._thread = threading.Thread(target=run, name="shardloader-prefetch", daemon=True)
            uninterrupted(self._thread.start)
        while not (self.queue or self.direct or self._ended):
            _signal(self._woken)  # in case a Ctrl-C has cut the last call short
            self._arrived.get()
        try:
            if self.queue:
                if not self.direct:
                    self._level.set(len(self.queue) - 1)
                return deliver(self.queue.popleft())
            if not self.direct:
                raise StopIteration
            item = pull(self.source)
            self.direct -= 1
            return deliver(item)
        finally:
            _signal(self._woken)

    def _check_process(self) -> None:
        if self._thread is None:
            self._process = os.getpid()
        elif self._process != os.getpid():  # A fork has no such thread, and would wait for ever.
            raise closed_error()

    def snapshot(self) -> dict[str, Any]:
        self._check_process()
        try:
            self._held = True
            with self._reading:
                return {"source": capture(self.source), "queue": list(self.queue)}
        finally:
            self._held = False
            _signal(self._woken)

    def stop(self) -> None:
        if self._thread and self._process != os.getpid():
            return
        self._ended = True
        _signal(self._woken)
        _signal(self._arrived)
        if self._thread is None:
            self.source.close()
        elif self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        with self.source:
            while not self._ended:
                if self.direct or self._held or len(self.queue) >= self._capacity:
                    self._woken.get()
                    continue
                with self._reading:
                    self._read_one()
                _signal(self._arrived)

    def _read_one(self) -> None:
        ready = 0
        try:
            self.queue.append(next(self.source))
            ready = self.source._ready()
        except StopIteration:
            self._ended = True
        except BufferFullError:  # It is an error only if the fork's buffer is full for the reader.
            self.direct = 1
        except BaseException as error:
            self.queue.append(Raised(error))
        self._level.set(min(len(self.queue) + ready, self._capacity))
        if ready >= self._capacity:
            self.direct = ready - self._capacity + 1


def _signal(signals: SimpleQueue[None]) -> None:
    """Wake the thread that waits for these, or else keep it from its next wait."""
    if signals.empty():
        signals.put(None)
