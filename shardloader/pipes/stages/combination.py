"""The base of the stages that read several inputs."""

from collections.abc import Sequence
from typing import Any

from shardloader.errors import ConfigError
from shardloader.pipes import cursor
from shardloader.pipes.kinds import IterPipe, as_iter


class Combination(IterPipe[Any]):
    def __init__(self, sources: Sequence[Any]) -> None:
        if not sources:
            raise ConfigError(f"{type(self).__name__} needs at least one pipe")
        self.sources = [as_iter(source) for source in sources]

    def __len__(self) -> int:
        return sum(len(source) for source in self.sources)


class CombinationCursor(cursor.Cursor[Any]):
    def start(self) -> None:
        # All at once, so that children of one fork meet in the same pass.
        self.sources = [self.open(source) for source in self.pipe.sources]
        self.turn = 0
