"""A loader as a pipe: pass n of it is epoch n."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from shardloader import pipes
from shardloader.loader.engine.cursor import LoaderCursor
from shardloader.loader.engine.job import Job
from shardloader.loader.plan.position import Position
from shardloader.loader.probe import LoaderProbe
from shardloader.workers import BufferStats


class Loader(pipes.IterPipe[Any]):
    steady_length = False

    def __init__(self, job: Job) -> None:
        self.job = job

    def inputs(self) -> Sequence[pipes.IterPipe[Any]]:
        return ()

    def tiers(self) -> Sequence[tuple[str, str]]:
        converter = self.job.options.converter
        return [*self.job.tiers(), ("pin", f"{converter.output}, pinning {converter.pinning}")]

    def extra_repr(self) -> str:
        return "workers=({}, {})".format(*self.job.options.workers)

    def __len__(self) -> int:
        reader = LoaderCursor(self.job, Position())
        try:
            return reader.length()
        finally:
            reader.close()

    def _reader(self, epoch: int) -> LoaderCursor:
        spare: list[LoaderCursor] = self._cache.setdefault("spare", [])
        reader = spare.pop() if spare else LoaderCursor(self.job, Position(epoch))
        reader.move_to(Position(epoch))
        reader.finished = False
        return reader

    class Cursor(pipes.Cursor[Any]):
        pipe: "Loader"

        def start(self) -> None:
            self.reader = self.pipe._reader(self.epoch)
            self.on_close(partial(_release, self.reader, self.pipe._cache["spare"]))

        def next(self) -> Any:
            return next(self.reader)

        def get_state(self) -> dict[str, Any]:
            return {"position": self.reader.state_dict()}

        def set_state(self, state: dict[str, Any]) -> None:
            self.reader.load_state_dict(state["position"])
            self.reader.finished = self.reader.position.epoch != self.epoch

        def buffers(self) -> Sequence[BufferStats]:
            return self.reader.stats().buffers

        def _probe(self) -> LoaderProbe:
            return LoaderProbe(self.reader)


def _release(reader: LoaderCursor, spare: list[LoaderCursor]) -> None:
    """After a whole pass the pipe keeps the workers and their cache, for `repeat` to go on with."""
    if reader.finished and not spare:
        spare.append(reader)
    else:
        reader.close()
