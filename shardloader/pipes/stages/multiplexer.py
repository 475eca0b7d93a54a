"""Several pipes, taking turns."""

from typing import Any

from shardloader.pipes.errors import BufferFullError
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.stages.combination import Combination, CombinationCursor


def mux(*pipes: Any) -> IterPipe[Any]:
    """Interleave several pipes, taking one element from each in turn.

    Args:
        *pipes: Pipes of either kind, or loaders.

    Returns:
        A pipe of all their elements. When one ends, the others go on.

    Raises:
        ConfigError: There is no argument, or one is neither a pipe nor a loader.

    Example:
        >>> list(pipes.mux(pipes.iterable("abc"), pipes.iterable([1])))
        ['a', 1, 'b', 'c']
    """
    return Multiplexer(pipes)


class Multiplexer(Combination):
    class Cursor(CombinationCursor):
        def next(self) -> Any:
            for _ in self.sources:
                turn, self.turn = self.turn, (self.turn + 1) % len(self.sources)
                try:
                    for item in self.sources[turn]:
                        return item
                except (BufferFullError, KeyboardInterrupt):  # it is still that input's turn
                    self.turn = turn
                    raise
            raise StopIteration
