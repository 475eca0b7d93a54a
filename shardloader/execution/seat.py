"""A seat: a worker's place in the crew, whose arena and queue pass to its replacement."""

import logging
from collections import deque
from time import monotonic
from typing import Any

from shardloader.errors import WorkerError
from shardloader.execution.messages import Request, Start
from shardloader.execution.process import Process
from shardloader.execution.tasks import Task
from shardloader.memory import Lessor

_log = logging.getLogger("shardloader")
_TRIES = 3
# Kills from outside may well hit a worker that is starting; anything else will only repeat.
_KILLS_WHILE_STARTING = 20
# Importing a framework can take far longer than any task.
_START_SECONDS = 120.0


class Seat:
    def __init__(self, tier: str, arena: int, lock_memory: bool) -> None:
        self.tier, self.arena = tier, arena
        self.lessor = Lessor(lock_memory)
        self.process: Process | None = None
        self.queue: deque[Task[Any]] = deque()
        self.forget: list[int] = []
        self.ready = self.retiring = False
        self.heard = monotonic()  # the first task in the queue started no later than this
        self._false_starts: list[str] = []
        self._progress = [0, 0]

    def start(self, start: Start) -> None:
        self.process = Process(start)
        self.ready, self.heard, self.forget = False, monotonic(), []
        for task in self.queue:
            self._send(task)

    def became_ready(self) -> None:
        self.ready, self._false_starts = True, []

    def give(self, task: Task[Any]) -> None:
        if not self.queue:
            self.heard = monotonic()
        self.queue.append(task)
        self._send(task)

    def _send(self, task: Task[Any]) -> None:
        assert self.process and task.call
        self.lessor.reclaim_forked()
        returned = self.lessor.returned
        free = [returned.popleft() for _ in range(len(returned))]
        forget, self.forget = self.forget, []
        self.process.send(Request(task.number, task.call, free, forget))

    def overdue(self, timeout: float) -> bool:
        """The clock starts again with each item that a task marks."""
        if (progress := self.lessor.header[:2].tolist()) != self._progress:
            self._progress, self.heard = progress, monotonic()
        waited = monotonic() - self.heard
        if not self.process or not self.queue or waited <= timeout:
            return False
        return self.ready or waited > _START_SECONDS or self.process.stopped()

    def vacate(self, timeout: float | None = None) -> list[tuple[Task[Any], WorkerError | None]]:
        """End the worker, which has died or passed `timeout`. Returns the tasks that are given up,
        each with its error; the rest of the queue waits for the next worker."""
        assert self.process
        pid, how = self.process.pid, self.process.end()
        running, *marks = self.lessor.header[:3].tolist()
        self.process = None
        self.lessor.writer_gone()
        failed = self._blame(how, running, timeout)
        for task in failed:
            task.marks = (marks[0], marks[1]) if task.number == running else (-1, -1)
        given_up = [task for task in self.queue if task.cancelled or task in failed]
        self.queue = deque(task for task in self.queue if task not in given_up)
        cause = how if timeout is None else f"no answer in {timeout:g} s"
        _log.warning("%s worker %d ended (%s) and is replaced", self.tier, pid, cause)
        return [
            (task, WorkerError(f"{task.label} {task.accident}") if task in failed else None)
            for task in given_up
        ]

    def _blame(self, how: str, running: int, timeout: float | None) -> list[Task[Any]]:
        blamed = list(self.queue)[:1]
        if timeout is not None:
            accident = f"passed the timeout of {timeout:g} s, and its worker was ended"
        elif not self.ready:
            self._false_starts.append(how)
            crashes = sum(cause != "SIGKILL" for cause in self._false_starts)
            if crashes < _TRIES and len(self._false_starts) < _KILLS_WHILE_STARTING:
                return []
            self._false_starts, blamed = [], list(self.queue)
            accident = f"cannot run: workers keep ending as they start ({how}); see their output"
        elif blamed and blamed[0].number == running:
            deaths = blamed[0].deaths
            deaths.append(how)
            if len(deaths) < _TRIES:
                return []
            accident = f"killed {_TRIES} workers ({', '.join(dict.fromkeys(deaths))})"
            if how == "SIGKILL":
                accident += "; the system may be out of memory"
        else:
            return []
        for task in blamed:
            task.accident = accident
        return blamed

    def close(self) -> None:
        if self.process:
            self.process.end()
            self.process = None
        self.queue.clear()
        self.lessor.close()
