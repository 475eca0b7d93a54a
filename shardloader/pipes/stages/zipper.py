"""Several pipes, side by side."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from shardloader.errors import DataError
from shardloader.pipes.errors import deliver, pull
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.nested import is_nested, maker, map_leaves, parts
from shardloader.pipes.pipe import known_length
from shardloader.pipes.stages.combination import Combination, CombinationCursor


def zip_pipes(*structure: Any, strict: bool = False) -> IterPipe[Any]:
    """Read several pipes side by side, one element of each at a time.

    Args:
        *structure: Several pipes or loaders, or one dict or tuple of them, which may be nested.
        strict: Whether unequal lengths are an error. Otherwise it ends with the shortest pipe.

    Returns:
        A pipe of the same dicts and tuples, with an element in place of each pipe.

    Raises:
        ConfigError: There is no pipe, or something else is in the place of one.
        DataError: While reading with `strict`, one pipe ends before another.

    Example:
        >>> list(pipes.zip({"x": pipes.iterable("ab"), "y": pipes.iterable(range(9))}))
        [{'x': 'a', 'y': 0}, {'x': 'b', 'y': 1}]
    """
    return Zipper(structure[0] if len(structure) == 1 else structure, strict)


class Zipper(Combination):
    def __init__(self, structure: Any, strict: bool) -> None:
        leaves: list[Any] = []

        def number(leaf: Any) -> int:
            leaves.append(leaf)
            return len(leaves) - 1

        self.layout = map_leaves(number, structure)
        self.strict = strict
        super().__init__(leaves)

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.layout)) if isinstance(self.layout, dict) else ""

    def __len__(self) -> int:
        lengths = [len(source) for source in self.sources]
        if self.strict and len(set(lengths)) > 1:
            raise TypeError(f"{self!r} is strict, but its inputs have lengths {lengths}")
        return min(lengths)

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[Any]]:
        columns = [source.split(count, epoch, multiple) for source in self.sources]
        lengths, *others = {tuple(map(known_length, pieces)) for pieces in columns}
        if others or None in lengths:
            return [self]
        arrange = _arranger(self.layout)
        return [Zipper(arrange(row), self.strict) for row in zip(*columns, strict=True)]

    def _known_spec(self) -> list[Any]:
        known = [spec for source in self.sources for spec in source._known_spec()]
        return [_arranger(self.layout)(known)] if len(known) == len(self.sources) else []

    class Cursor(CombinationCursor):
        transient = ("arrange",)

        def start(self) -> None:
            super().start()
            self.row: list[Any] = []  # kept here, so that a full fork buffer loses none
            self.arrange = _arranger(self.pipe.layout)

        def next(self) -> Any:
            row = self.row
            try:
                # An input's error waits for the others to move too, which keeps them in step.
                for source in self.sources[len(row) :]:
                    row.append(pull(source))
            except StopIteration:
                if self.pipe.strict and (row or any(True for s in self.sources for _ in s)):
                    self._end("exhausted")
                    raise DataError(f"input {len(row)} of the zip ended before another") from None
                raise
            self.row = []
            for item in row:
                deliver(item)
            return self.arrange(row)


def _arranger(layout: Any) -> Callable[[Sequence[Any]], Any]:
    """A function from a row to the `layout`, with each number replaced by that item of the row."""
    if not is_nested(layout):
        return itemgetter(layout)
    make, getters = maker(layout), [_arranger(part) for part in parts(layout)]
    return lambda row: make([get(row) for get in getters])
