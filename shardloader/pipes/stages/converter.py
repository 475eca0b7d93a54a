"""Elements as a framework's arrays."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from shardloader.columns.allocator import Pool
from shardloader.execution.executor import ThreadExecutor
from shardloader.execution.task import Future
from shardloader.outputs import output as conversion
from shardloader.outputs.output import Output, OutputRun
from shardloader.outputs.trees import array_bytes
from shardloader.pipes.errors import BufferFullError, Raised, deliver, pull
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.stages.transform import OneToOne, TransformCursor

_TIER, _RUNS_AHEAD = "send", 2
# Elements on their way are part of a checkpoint, and a slow input should not keep the reader
# waiting for more than it needs. So a run ends at the first of these.
_MOST_ELEMENTS, _MOST_BYTES, _MOST_SECONDS = 64, 4 << 20, 0.002
_IDLE_BYTES = 64 << 20


class _Transfer(NamedTuple):
    """Elements that are sent together. Only the last may be an error."""

    items: deque[Any]
    sent: Future[OutputRun]


def _converted(sent: Future[OutputRun]) -> Iterator[Any]:
    yield from sent.result()


def _send(output: Output, items: list[Any]) -> OutputRun:
    run = output.stage(items)
    run.send()
    return run


class Converter(OneToOne):
    _in_step = True

    def __init__(self, source: IterPipe[Any], output: str, pin_memory: bool, device: Any) -> None:
        self.source = source
        self.converter = conversion.Converter(output, pin_memory, device)

    def extra_repr(self) -> str:
        converter = self.converter
        device = [] if converter.device is None else [f"device={converter.device}"]
        return ", ".join([converter.output, *["pin_memory=True"] * converter.pin_memory, *device])

    class Cursor(TransformCursor):
        def start(self) -> None:
            converter = self.pipe.converter
            if converter.locks_arena:
                self._scope = replace(self._scope, lock_memory=True)
            super().start()
            self.output = converter.open(Pool(_IDLE_BYTES, converter.locks_arena))
            # Nothing is read ahead only to share the arrays' memory.
            moves = converter.device is not None or self.output.pins
            self.depth = _RUNS_AHEAD if moves and self.output.sends_ahead else 0
            self.executor = ThreadExecutor(self.output, {_TIER: self.depth})
            self.on_close(self.executor.close)
            self.waiting: deque[Any] = deque()  # read, and in no run yet
            self.runs: deque[_Transfer] = deque()
            self.ready: Iterator[Any] | None = None  # what is left of the first run
            self.size = 1

        def next(self) -> Any:
            if not self.depth:
                item = deliver(self.waiting.popleft()) if self.waiting else next(self.source)
                return next(iter(self.output.stage([item])))
            if self.ready is None:
                self._fill()
                with suppress(Exception):  # a Ctrl-C in this wait loses no element
                    self.runs[0].sent.result()
                self.ready = _converted(self.runs[0].sent)
            items = self.runs[0].items
            item = items.popleft()
            try:
                deliver(item)
                return next(self.ready)
            except Exception:  # what follows an error is sent again
                self.waiting.extendleft(reversed([x for run in self.runs for x in run.items]))
                self.runs = deque([self.runs[0]])
                items.clear()
                raise
            finally:
                if not items:
                    self.runs.popleft()
                    self.ready = None

        def _fill(self) -> None:
            try:
                while len(self.runs) <= self.depth:
                    self._start_run()
            except (StopIteration, BufferFullError):
                if not self.runs:
                    raise

        def _start_run(self) -> None:
            items: list[Any] = []
            nbytes, end = 0, perf_counter() + _MOST_SECONDS
            try:
                while len(items) < self.size and nbytes < _MOST_BYTES:
                    items.append(self.waiting.popleft() if self.waiting else pull(self.source))
                    nbytes += array_bytes(items[-1])
                    if type(items[-1]) is Raised or perf_counter() > end:
                        break
            finally:
                if items:
                    self.size = min(2 * self.size, _MOST_ELEMENTS)
                    sent = self.executor.submit(_TIER, _send, items)
                    self.runs.append(_Transfer(deque(items), sent))

        def get_state(self) -> dict[str, Any]:
            started = [item for run in self.runs for item in run.items]
            return {"source": self.source, "started": [*started, *self.waiting]}

        def set_state(self, state: dict[str, Any]) -> None:
            self.waiting.extend(state["started"])

        def _where(self) -> str:
            return self._element()
