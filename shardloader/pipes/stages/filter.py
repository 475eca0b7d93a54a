"""The elements that pass a test."""

from collections.abc import Callable
from typing import Any

from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import function, function_name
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
