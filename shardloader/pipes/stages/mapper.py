"""A function of each element, in order, wherever it runs."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from shardloader.errors import ConfigError
from shardloader.execution.generators import on_another_thread, on_main_thread
from shardloader.legacy.pipes import Revised
from shardloader.ordering import resolve_seed
from shardloader.pipes.cursor import Work
from shardloader.pipes.errors import deliver, pull
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import Pipe, function, function_name, upstream
from shardloader.pipes.runs import ElementFunction, Parallelism, ParallelMap
from shardloader.pipes.stages.transform import OneToOne, TransformCursor


class Mapper(Revised, OneToOne):
    settings = ("seed",)
    _in_step = True

    def __init__(
        self,
        source: IterPipe[Any],
        fn: Callable[[Any], Any],
        workers: int | Literal["auto"],
        threads: bool,
        seed: int | None,
        timeout: float | None,
    ) -> None:
        self.source, self.fn = source, function(fn, "map's fn")
        self.how = Parallelism(workers, threads, timeout)
        if seed is not None and self.how.in_threads:
            raise ConfigError(
                "threads share the global generators, so seed cannot set them for each element; "
                "use processes, or make a generator inside fn"
            )
        self.seeded = seed is not None or self.how.in_processes
        self.seed = resolve_seed(seed or 0)
        self.current = True
        self._cache["made on main"] = on_main_thread()

    def extra_repr(self) -> str:
        workers = f", workers={self.how.workers!r}" if self.how.workers else ""
        return function_name(self.fn) + workers + ", threads" * self.how.in_threads

    @property
    def _seeds_inline(self) -> bool:  # type: ignore[override]
        return self.seeded and not self.how.workers

    class Cursor(TransformCursor):
        def start(self) -> None:
            super().start()
            self.fn = self.pipe.fn
            self.direct = not (self.pipe.seeded or self.pipe.how.workers)
            self.ready: deque[Any] = deque()  # results
            self.backlog: deque[Any] = deque()  # inputs that were in flight in a restored state
            self.runs: ParallelMap | None = None

        def next(self) -> Any:
            if self.direct:
                return self.fn(next(self.source))
            if not self.ready:
                runs = self.runs or self._started()
                expects_main = self.pipe._seeds_inline and self.pipe._cache.get("made on main")
                if expects_main and not on_main_thread():
                    with on_another_thread(repr(self.pipe), "give it workers=1"):
                        runs.take(self.ready)
                else:
                    runs.take(self.ready)
                runs.fill()
            return deliver(self.ready.popleft())

        def _ready(self) -> int:
            return len(self.ready)

        def _started(self) -> ParallelMap:
            pipe, seed, first = self.pipe, None, self.delivered
            if pipe.seeded:
                stages = upstream([pipe])
                # Two maps in a chain must not draw the same numbers for an element.
                maps = sum(isinstance(stage, Mapper) for stage in stages)
                parts = _parts(stages) if pipe.current else []
                seed = self.seed_for("map", pipe.seed, maps, *parts)
                first += self._skipped(stages)
            function = ElementFunction(pipe.fn, seed, pipe.current)
            read = partial(_read, self.backlog, self.source)
            self.runs = ParallelMap(function, pipe.how, read, first, self._scope.lock_memory)
            self.on_close(self.runs.close)
            return self.runs

        def _skipped(self, stages: list[Pipe]) -> int:
            """The batches before a loop that began within a loader's epoch, so that it goes on
            with the draws that a loop from the epoch's start has there."""
            loop = self._scope.loop
            readings = loop.readings if loop and loop.epoch == self.epoch else {}
            return sum(readings[id(stage)].skipped for stage in stages if id(stage) in readings)

        def get_state(self) -> dict[str, Any]:
            # A thread may be changing its input in place, so its result is saved instead.
            if self.runs and self.pipe.how.in_threads:
                self.runs.take_all(self.ready)
            backlog = [*(self.runs.inputs() if self.runs else ()), *self.backlog]
            return {"source": self.source, "ready": list(self.ready), "backlog": backlog}

        def set_state(self, state: dict[str, Any]) -> None:
            self.ready.extend(state["ready"])
            self.backlog.extend(state["backlog"])
            self.direct = self.direct and not (self.ready or self.backlog)

        def work(self) -> Work | None:
            return self.runs.work() if self.runs else None

        def _where(self) -> str:
            return super()._where() if self.direct else self._element()


def _parts(stages: list[Any]) -> list[int | str]:
    """What tells a map's input from that of other ranks and parts. It is empty for the first."""
    places = [index for index, count in (stage._division() for stage in stages) if count > 1]
    if not stages[-1].part:  # it was added to a split, and not split itself
        places += [place for stage in stages for place in getattr(stage, "_split", ())]
    return ["part", *places] if any(places) else []


def _read(backlog: deque[Any], source: Any) -> Any:
    return backlog.popleft() if backlog else pull(source)
