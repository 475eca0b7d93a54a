"""Stages that pass on some elements, or all of them again: filter, take, shard, repeat."""

from collections.abc import Callable, Sequence
from typing import Any

from shardloader.arguments import place_among, whole_number
from shardloader.pipes import cursor
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import function, function_name, upstream
from shardloader.pipes.stages.transform import Transform, TransformCursor


class Filter(Transform):
    keeps_elements = True

    def __init__(self, source: IterPipe[Any], fn: Callable[[Any], object]) -> None:
        self.source, self.fn = source, function(fn, "filter's fn")

    def extra_repr(self) -> str:
        return function_name(self.fn)

    class Cursor(TransformCursor):
        def next(self) -> Any:
            keep, source = self.pipe.fn, self.source
            while True:
                item = next(source)
                if keep(item):
                    return item


class Taker(Transform):
    settings = ("count",)
    splittable = False
    keeps_elements = _in_step = True

    def __init__(self, source: IterPipe[Any], count: int) -> None:
        self.source, self.count = source, whole_number(count, "take's count", 0)

    def __len__(self) -> int:
        if not self.count or _is_endless(self.source):
            return self.count
        return min(self.count, len(self.source))

    class Cursor(TransformCursor):
        def next(self) -> Any:
            if self._delivered >= self.pipe.count:
                self.source.close()
            return next(self.source)

        def _ready(self) -> int:
            return min(self.source._ready(), self.pipe.count - self._delivered)


class Sharder(Transform):
    settings = ("num_parts", "part_index")
    splittable = False
    keeps_elements = True

    def __init__(self, source: IterPipe[Any], num_parts: int, part_index: int) -> None:
        self.source = source
        self.part_index, self.num_parts = place_among(
            part_index, num_parts, "part_index", "num_parts"
        )

    def __len__(self) -> int:
        return len(range(self.part_index, len(self.source), self.num_parts))

    def _division(self) -> tuple[int, int]:
        return self.part_index, self.num_parts

    class Cursor(TransformCursor):
        def next(self) -> Any:
            source, pipe = self.source, self.pipe
            while True:
                mine = source._delivered % pipe.num_parts == pipe.part_index
                item = next(source)
                if mine:
                    return item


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


def _is_endless(pipe: IterPipe[Any]) -> bool:
    """Whether `pipe` surely never ends: a non-empty `repeat()` behind stages that drop nothing."""
    while not (isinstance(pipe, Repeater) and pipe.times is None):
        sized = type(pipe).__len__ is not IterPipe.__len__
        if not (isinstance(pipe, Transform) and sized) or isinstance(pipe, Taker | Repeater):
            return False
        pipe = pipe.source
    return len(pipe.source) > 0
