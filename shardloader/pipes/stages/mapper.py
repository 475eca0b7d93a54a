"""A function of each element, in order, wherever it runs."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Literal, TypeVar

from shardloader.errors import ConfigError
from shardloader.pipes.cursor import Work
from shardloader.pipes.errors import BufferFullError, deliver, pull
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import function, function_name, upstream
from shardloader.pipes.runs import Job, Parallelism, Runs
from shardloader.pipes.stages.transform import Transform, TransformCursor
from shardloader.samplers.randomness import resolve_seed

T = TypeVar("T")
_GATHER_SECONDS = 0.02  # a slow input sends short runs rather than keep workers and reader waiting


class Mapper(Transform[T]):
    settings = ("seed",)

    def __init__(
        self,
        source: IterPipe[Any],
        fn: Callable[[Any], T],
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

    def extra_repr(self) -> str:
        return ", ".join([function_name(self.fn), *self.how.words()])

    def __len__(self) -> int:
        return len(self.source)

    class Cursor(TransformCursor):
        def start(self) -> None:
            super().start()
            self.fn = self.pipe.fn
            self.direct = not (self.pipe.seeded or self.pipe.how.workers)
            self.ready: deque[Any] = deque()  # results
            self.backlog: deque[Any] = deque()  # inputs that were in flight in a restored state
            self.runs: Runs | None = None
            self.sent = 0  # the position of the next input

        def next(self) -> Any:
            if self.direct:
                return self.fn(next(self.source))
            if not self.ready:
                runs = self._started() if self.runs is None else self.runs
                self._send(runs, max(runs.depth, 1))
                if not runs:
                    raise StopIteration
                self.ready.extend(runs.take())
                self._send(runs, runs.depth)
            return deliver(self.ready.popleft())

        def _started(self) -> Runs:
            pipe, seed = self.pipe, None
            if pipe.seeded:
                # Two maps in a chain must not draw the same numbers for an element.
                maps = sum(isinstance(stage, Mapper) for stage in upstream([pipe]))
                seed = self.seed_for("map", pipe.seed, maps)
            self.runs = Runs(Job(pipe.fn, seed), pipe.how, self._scope.lock_memory)
            self.on_close(self.runs.close)
            self.sent = self.delivered
            return self.runs

        def _send(self, runs: Runs, depth: int) -> None:
            more = True
            while more and len(runs) < depth:
                items: list[Any] = []
                deadline, size = perf_counter() + _GATHER_SECONDS, runs.size
                try:
                    while not items or (len(items) < size and perf_counter() < deadline):
                        items.append(self.backlog.popleft() if self.backlog else pull(self.source))
                except StopIteration:
                    more = False
                except BufferFullError:
                    if not (items or runs or self.ready):
                        raise
                    more = False  # only the reading ahead has to wait
                if items:
                    runs.submit(self.sent, items)
                    self.sent += len(items)

        def get_state(self) -> dict[str, Any]:
            # A thread may be changing its input in place, so its result is saved instead.
            while self.runs and self.pipe.how.in_threads:
                self.ready.extend(self.runs.take())
            backlog = [*(self.runs.inputs() if self.runs else ()), *self.backlog]
            return {"source": self.source, "ready": list(self.ready), "backlog": backlog}

        def set_state(self, state: dict[str, Any]) -> None:
            self.ready.extend(state["ready"])
            self.backlog.extend(state["backlog"])
            self.direct = self.direct and not (self.ready or self.backlog)

        def work(self) -> Work | None:
            return self.runs.work() if self.runs is not None and self.runs.workers else None

        def _where(self) -> str:
            return super()._where() if self.direct else self._element()
