"""A loader as a pipe: pass n of it is epoch n."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from shardloader import pipes
from shardloader.execution import BufferStats
from shardloader.loader.engine.cursor import LoaderCursor
from shardloader.loader.engine.engine import Engine
from shardloader.loader.engine.job import Job
from shardloader.loader.engine.portions import batches_in, cut
from shardloader.loader.engine.schedule import Portion
from shardloader.loader.pickling import SavedJob
from shardloader.loader.probe import LoaderProbe
from shardloader.plan.position import Position


class Loader(pipes.IterPipe[Any]):
    steady_length = False
    drop_last = False  # tells `element_spec` that a short batch may come after those it has seen

    def __init__(self, job: Job) -> None:
        self.job = job

    def inputs(self) -> Sequence[pipes.IterPipe[Any]]:
        return ()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "job": SavedJob(self.job)}

    @property
    def _seeds_inline(self) -> bool:
        return self.job.seeds_inline

    def tiers(self) -> Sequence[tuple[str, str]]:
        converter = self.job.options.converter
        return [*self.job.tiers(), ("pin", f"{converter.output}, pinning {converter.pinning}")]

    def extra_repr(self) -> str:
        options = self.job.options
        return f"workers={options.workers}" + ", threads" * (options.executor == "threads")

    def __len__(self) -> int:
        reader = LoaderCursor(self.job, Position())
        try:
            return reader.length()
        finally:
            reader.close()

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[pipes.IterPipe[Any]]:
        if self.job.options.steps:  # their order is all that they are for
            return [self]
        engine = self._engine()
        groups = cut(engine.portions(Position(epoch)), count, multiple)
        self._keep(engine)
        return [Part(self, portions) for portions in groups] if len(groups) > 1 else [self]

    def _close_spares(self) -> None:
        spares = [*self._cache.get("spare", ()), self._cache.pop("engine", None)]
        self._cache.get("spare", []).clear()
        for spare in filter(None, spares):
            spare.close()

    def _engine(self) -> Engine:
        spare: Engine | None = self._cache.pop("engine", None)
        return Engine(self.job) if spare is None or spare.workers.closed else spare

    def _keep(self, engine: Engine) -> None:
        """Splits that are read one after another share workers, cache and the open window."""
        if self._cache.setdefault("engine", engine) is not engine:
            engine.close()

    def _reader(self, epoch: int) -> LoaderCursor:
        spare: list[LoaderCursor] = self._cache.setdefault("spare", [])
        reader = spare.pop() if spare else LoaderCursor(self.job, Position(epoch))
        reader.move_to(Position(epoch))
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
            self.reader.epoch = self.epoch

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


class Part(pipes.IterPipe[Any]):
    """A split of a loader: some portions of one epoch."""

    settings = ("portions",)

    def __init__(self, loader: Loader, portions: Sequence[Portion]) -> None:
        self.loader, self.portions = loader, tuple(portions)

    def inputs(self) -> Sequence[pipes.IterPipe[Any]]:
        return ()

    def extra_repr(self) -> str:
        first = self.portions[0]
        return f"epoch {first.epoch} from window {first.window}, batch {first.first}"

    def __len__(self) -> int:
        if self.portions[0].last is None or self.loader.job.options.on_error == "skip":
            return super().__len__()
        return batches_in(self.portions)

    class Cursor(pipes.Cursor[Any]):
        pipe: "Part"

        def start(self) -> None:
            self.left = deque(self.pipe.portions)
            self.batches: Iterator[Any] | None = None
            self.reading = ExitStack()
            self.on_close(self.reading.close)

        def next(self) -> Any:
            if self.batches is None:
                loader = self.pipe.loader
                self.engine = loader._engine()
                self.batches = batches = _batches(self.engine, self.left)
                self.reading.callback(_release_engine, loader, self.engine, batches)
            try:
                return next(self.batches)
            except StopIteration:
                raise
            except BaseException as error:
                self.batches = None  # so that asking again starts from the batch that failed
                if not isinstance(error, Exception):
                    self.engine.close()
                self.reading.close()
                raise

        def get_state(self) -> dict[str, Any]:
            return {"left": [tuple(portion) for portion in self.left]}

        def set_state(self, state: dict[str, Any]) -> None:
            self.left = deque(Portion(*portion) for portion in state["left"])


def _batches(engine: Engine, left: deque[Portion]) -> Generator[Any, None, None]:
    """Keeps `left` at what comes after the batch that was given last."""
    while left:
        output = engine.job.options.converter.open(engine.workers.pool)
        with closing(engine.batches_of(left[0], output)) as queue:
            for delivery in queue:
                for batch in delivery.stretch.batches:
                    left[0] = left[0]._replace(first=left[0].first + 1)
                    yield batch
                left[0] = left[0]._replace(first=left[0].first + delivery.stretch.gap)
        left.popleft()


def _release_engine(loader: Loader, engine: Engine, batches: Generator[Any, None, None]) -> None:
    batches.close()
    loader._keep(engine)
