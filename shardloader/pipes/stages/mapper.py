"""A function of each element, in order, wherever it runs."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from shardloader.errors import ConfigError
from shardloader.ordering import resolve_seed
from shardloader.pipes.cursor import Work
from shardloader.pipes.errors import deliver, pull
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.pipe import function, function_name, upstream
from shardloader.pipes.runs import ElementFunction, Parallelism, Runs
from shardloader.pipes.stages.transform import OneToOne, TransformCursor


class Mapper(OneToOne):
    settings = ("seed",)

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

    def extra_repr(self) -> str:
        return ", ".join([function_name(self.fn), *self.how.words()])

    class Cursor(TransformCursor):
        def start(self) -> None:
            super().start()
            self.fn = self.pipe.fn
            self.direct = not (self.pipe.seeded or self.pipe.how.workers)
            self.ready: deque[Any] = deque()  # results
            self.backlog: deque[Any] = deque()  # inputs that were in flight in a restored state
            self.runs: Runs | None = None

        def next(self) -> Any:
            if self.direct:
                return self.fn(next(self.source))
            if not self.ready:
                runs = self.runs or self._started()
                runs.take(self.ready)
                runs.fill()
            return deliver(self.ready.popleft())

        def _started(self) -> Runs:
            pipe, seed = self.pipe, None
            if pipe.seeded:
                # Two maps in a chain must not draw the same numbers for an element.
                maps = sum(isinstance(stage, Mapper) for stage in upstream([pipe]))
                seed = self.seed_for("map", pipe.seed, maps)
            function = ElementFunction(pipe.fn, seed)
            read = partial(_read, self.backlog, self.source)
            self.runs = Runs(function, pipe.how, read, self.delivered, self._scope.lock_memory)
            self.on_close(self.runs.close)
            return self.runs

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
            return self.runs.work() if self.runs is not None and self.runs.workers else None

        def _where(self) -> str:
            return super()._where() if self.direct else self._element()


def _read(backlog: deque[Any], source: Any) -> Any:
    return backlog.popleft() if backlog else pull(source)
