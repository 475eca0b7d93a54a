"""One pass of the input after another."""

from collections.abc import Sequence
from typing import Any

from shardloader.arguments import whole_number
from shardloader.pipes import cursor
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import upstream
from shardloader.pipes.stages.transform import Transform


class Repeater(Transform):
    settings = ("times",)
    keeps_elements = _in_step = True
    first = 0  # of the input's passes; only a split starts later

    def __init__(self, source: IterPipe[Any], times: int | None) -> None:
        self.source = source
        self.times = None if times is None else whole_number(times, "repeat's times", 0)

    def __len__(self) -> int:
        if self.times is None:
            raise TypeError(f"{self!r} is endless; use take() to give it a length")
        if self.times > 1 and not _is_steady(self.source):
            raise TypeError(f"{self!r} has no known length, as its input's passes may differ")
        return self.times and self.times * len(self.source)

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[Any]]:
        if not self.times or self.times > count or self.first:
            return [self]
        pieces = []
        for turn in range(self.times):
            inner = self.inner_epoch(epoch, turn)
            for piece in self.source.split(count // self.times, inner, multiple):
                pieces.append(Repeater(piece, 1)._with(first=inner - epoch))
        return pieces

    def inner_epoch(self, epoch: int, turn: int) -> int:
        """A number for each pass of the input, distinct also across this stage's own passes."""
        return self.first + epoch * (2**32 if self.times is None else self.times) + turn

    class Cursor(cursor.Cursor[Any]):
        pipe: "Repeater"

        def start(self) -> None:
            self.turn = 0
            self.source = self.open(self.pipe.source, self.pipe.inner_epoch(self.epoch, 0))

        def next(self) -> Any:
            while self.turn != self.pipe.times:
                try:
                    return next(self.source)
                except StopIteration:
                    self.turn += 1
                if self.turn == self.pipe.times:
                    break
                if self.pipe.times is None and not self.source.delivered:
                    break  # an empty input would spin for ever
                self._opened.clear()
                epoch = self.pipe.inner_epoch(self.epoch, self.turn)
                self.source = self.open(self.pipe.source, epoch)
            raise StopIteration

        def _ready(self) -> int:
            return self.source._ready()

        def set_state(self, state: dict[str, Any]) -> None:
            if state["source"] is not self.source:
                self.source.close()
                self._opened.remove(self.source)
            super().set_state(state)


def _is_steady(pipe: IterPipe[Any]) -> bool:
    return all(getattr(stage, "steady_length", True) for stage in upstream([pipe]))
