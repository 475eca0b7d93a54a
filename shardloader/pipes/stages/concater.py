"""Several pipes, one after another."""

from collections.abc import Sequence
from typing import Any

from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import upstream
from shardloader.pipes.stages.combination import Combination, CombinationCursor
from shardloader.pipes.stages.fork import Hub


def concat(*pipes: Any) -> IterPipe[Any]:
    """Read several pipes one after another.

    Args:
        *pipes: Pipes of either kind, or loaders.

    Returns:
        A pipe of all elements of the first, then all of the second, and so on.

    Raises:
        ConfigError: There is no argument, or one is neither a pipe nor a loader.

    Example:
        >>> list(pipes.concat(pipes.iterable("ab"), pipes.iterable("c")))
        ['a', 'b', 'c']
    """
    return Concater(pipes)


class Concater(Combination):
    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[Any]]:
        each = count // len(self.sources)
        if not each or any(isinstance(stage, Hub) for stage in upstream([self])):
            return [self]
        return [piece for source in self.sources for piece in source.split(each, epoch, multiple)]

    class Cursor(CombinationCursor):
        def next(self) -> Any:
            while self.turn < len(self.sources):
                for item in self.sources[self.turn]:
                    return item
                self.turn += 1
            raise StopIteration
