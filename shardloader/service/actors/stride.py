"""Equal steps for ranks, where nobody knows how long the stream is."""

from contextlib import suppress
from typing import Any

from shardloader import pipes
from shardloader.pipes.errors import deliver, pull
from shardloader.plan.ranks import RankInfo


class Stride(pipes.IterPipe[Any]):
    """This rank's element of each `world_size`. Its state is the same on every rank."""

    def __init__(self, source: pipes.IterPipe[Any], place: RankInfo) -> None:
        self.source, self.place = source, place

    class Cursor(pipes.Cursor[Any]):
        def start(self) -> None:
            self.source = self.open(self.pipe.source)

        def next(self) -> Any:
            rank, world_size, tail, _ = self.pipe.place
            row: list[Any] = []
            with suppress(StopIteration):
                while len(row) < world_size:
                    row.append(pull(self.source))
            fewest = {"repeat": 1, "drop": world_size, "uneven": rank + 1}[tail]
            if len(row) < fewest:
                raise StopIteration
            return deliver(row[rank % len(row)])
