"""Elements as a framework's arrays."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardloader import outputs
from shardloader.pipes.errors import BufferFullError, Raised, deliver, pull
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.stages.transform import Transform, TransformCursor


class Converter(Transform[Any]):
    def __init__(self, source: IterPipe[Any], output: str, pin_memory: bool, device: Any) -> None:
        self.source = source
        self.converter = outputs.Converter(output, pin_memory, device)

    def extra_repr(self) -> str:
        converter = self.converter
        device = [] if converter.device is None else [f"device={converter.device}"]
        return ", ".join([converter.output, *["pin_memory=True"] * converter.pin_memory, *device])

    def __len__(self) -> int:
        return len(self.source)

    class Cursor(TransformCursor):
        def start(self) -> None:
            self.converter = copy.copy(self.pipe.converter)  # with a thread of its own
            self.on_close(self.converter.close)
            if self.converter.locks_arena:
                self._scope = replace(self._scope, lock_memory=True)
            super().start()
            self.started: deque[tuple[Any, Callable[[], Any]]] = deque()

        def next(self) -> Any:
            try:
                while len(self.started) <= self.converter.ahead:
                    self._start_one(pull(self.source))
            except (StopIteration, BufferFullError):
                if not self.started:
                    raise
            return self.started.popleft()[1]()

        def _start_one(self, item: Any) -> None:
            failed = type(item) is Raised
            finish = (lambda: deliver(item)) if failed else self.converter.start(item)
            self.started.append((item, finish))

        def get_state(self) -> dict[str, Any]:
            return {"source": self.source, "started": [item for item, _ in self.started]}

        def set_state(self, state: dict[str, Any]) -> None:
            for item in state["started"]:
                self._start_one(item)

        def _where(self) -> str:
            return self._element()
