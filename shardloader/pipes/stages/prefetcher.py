"""Reading ahead in a thread."""

import contextvars
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from shardloader.arguments import whole_number
from shardloader.execution.executor import closed_error, uninterrupted
from shardloader.execution.gauge import Gauge
from shardloader.outputs.accelerator import inherit_devices
from shardloader.pipes import cursor
from shardloader.pipes.cursor import capture, restore
from shardloader.pipes.errors import BufferFullError, Raised, deliver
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
            if getattr(stage, "_seeds_inline", False):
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
            stages = upstream([self.pipe.source])
            self.reader.ahead = not any(getattr(s, "_seeds_inline", False) for s in stages)
            self.on_close(self.reader.stop)

        def next(self) -> Any:
            return deliver(self.reader.get())

        def get_state(self) -> dict[str, Any]:
            return self.reader.snapshot()

        def set_state(self, state: dict[str, Any]) -> None:
            restore(self.reader.source, state["source"])
            self.reader.queue.extend(state["queue"])

        def _upstream(self) -> Sequence[cursor.Cursor[Any]]:
            return [self.reader.source]


class _ReadAhead:
    """The thread and its queue. It owns the input's cursor, and holds no reference to the
    stage's own cursor, which can therefore be garbage collected."""

    def __init__(self, source: cursor.Cursor[Any], capacity: int, level: Gauge) -> None:
        self.source = source
        self.queue: deque[Any] = deque()
        self._capacity, self._level = capacity, level
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._reading = self._held = self._stalled = self._ended = False
        self._process = os.getpid()
        self.ahead = True

    def get(self) -> Any:
        if not self.ahead:
            return self.queue.popleft() if self.queue else next(self.source)
        self._check_process()
        if self._thread is None:
            (context := contextvars.copy_context()).run(inherit_devices)
            run = partial(context.run, self._run)
            self._thread = threading.Thread(target=run, name="shardloader-prefetch", daemon=True)
            uninterrupted(self._thread.start)
        with self._changed:
            self._changed.wait_for(lambda: self.queue or self._ended or self._stalled)
            self._changed.notify_all()
            if self.queue:
                self._level.set(len(self.queue) - 1)
                return self.queue.popleft()
            if self._ended:
                raise StopIteration
            # A fork's buffer was full for the thread. That is an error only if it still is.
            item = next(self.source)
            self._stalled = False
            return item

    def _check_process(self) -> None:
        if self._thread is None:
            self._process = os.getpid()
        elif self._process != os.getpid():  # A fork has no such thread, and would wait for ever.
            raise closed_error()

    def snapshot(self) -> dict[str, Any]:
        self._check_process()
        with self._changed:
            self._held = True
            try:
                self._changed.wait_for(lambda: not self._reading)
                return {"source": capture(self.source), "queue": list(self.queue)}
            finally:
                self._held = False
                self._changed.notify_all()

    def stop(self) -> None:
        if self._thread and self._process != os.getpid():
            return
        with self._changed:
            self._ended = True
            self._changed.notify_all()
        if self._thread is None:
            self.source.close()
        elif self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _may_go_on(self) -> bool:
        has_room = len(self.queue) < self._capacity
        return self._ended or (has_room and not self._held and not self._stalled)

    def _run(self) -> None:
        with self.source:
            while True:
                with self._changed:
                    self._changed.wait_for(self._may_go_on)
                    if self._ended:
                        return
                    self._reading = True
                self._read_one()

    def _read_one(self) -> None:
        items, ended, stalled = [], False, False
        try:
            items.append(next(self.source))
        except StopIteration:
            ended = True
        except BufferFullError:
            stalled = True
        except BaseException as error:
            items.append(Raised(error))
        with self._changed:
            self.queue.extend(items)
            self._level.set(len(self.queue))
            self._ended |= ended
            self._reading, self._stalled = False, stalled
            self._changed.notify_all()
