"""The first elements of a pass."""

from typing import Any

from shardloader.arguments import whole_number
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.stages.repeater import Repeater
from shardloader.pipes.stages.transform import Transform, TransformCursor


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


def _is_endless(pipe: IterPipe[Any]) -> bool:
    """Whether `pipe` surely never ends: a non-empty `repeat()` behind stages that drop nothing."""
    while not (isinstance(pipe, Repeater) and pipe.times is None):
        sized = type(pipe).__len__ is not IterPipe.__len__
        if not (isinstance(pipe, Transform) and sized) or isinstance(pipe, Taker | Repeater):
            return False
        pipe = pipe.source
    return len(pipe.source) > 0
