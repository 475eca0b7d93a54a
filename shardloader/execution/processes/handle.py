"""The trainer's side of one worker. Its arena and its queue pass to the worker's replacement."""

import logging
from collections import deque
from time import monotonic
from typing import Any, NamedTuple

from shardloader.execution.processes.messages import Request, Start
from shardloader.execution.processes.payloads import Payload
from shardloader.execution.processes.process import Process
from shardloader.execution.task import Future
from shardloader.memory.leases import Lessor

_log = logging.getLogger("shardloader")
_TRIES = 3
# Kills from outside may well hit a worker that is starting; anything else will only repeat.
_KILLS_WHILE_STARTING = 20
# Importing a framework can take far longer than any task.
_START_SECONDS = 120.0


class PendingTask(NamedTuple):
    future: Future[Any]
    call: Payload
    deaths: list[str]  # how each worker ended that was running it


class WorkerHandle:
    def __init__(self, tier: str, arena: int, lock_memory: bool) -> None:
        self.tier, self.arena = tier, arena
        self.lessor = Lessor(lock_memory)
        self.process: Process | None = None
        self.queue: deque[PendingTask] = deque()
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

    def give(self, task: PendingTask) -> None:
        if not self.queue:
            self.heard = monotonic()
        self.queue.append(task)
        self._send(task)

    def _send(self, task: PendingTask) -> None:
        assert self.process
        self.lessor.reclaim()
        returned = self.lessor.returned
        free = [returned.popleft() for _ in range(len(returned))]
        forget, self.forget = self.forget, []
        self.process.send(Request(task.future.number, task.call, free, forget))

    def overdue(self, timeout: float) -> bool:
        """The clock starts again with each item that a task reports."""
        if (progress := self.lessor.header[:2].tolist()) != self._progress:
            self._progress, self.heard = progress, monotonic()
        waited = monotonic() - self.heard
        if not self.process or not self.queue or waited <= timeout:
            return False
        return self.ready or waited > _START_SECONDS or self.process.stopped()

    def vacate(self, timeout: float | None = None) -> list[PendingTask]:
        """End the worker, which has died or passed `timeout`. Returns the tasks that are given up;
        the rest of the queue waits for the next worker."""
        assert self.process
        pid, how = self.process.pid, self.process.end()
        running, *progress = self.lessor.header[:3].tolist()
        self.process = None
        self.lessor.writer_gone()
        count, crash = self._culprits(how, running, timeout)
        given_up = [self.queue.popleft() for _ in range(min(count, len(self.queue)))]
        for future, _, _ in given_up:
            future.crash = crash
            future.progress = (progress[0], progress[1]) if future.number == running else (-1, -1)
        given_up += [task for task in self.queue if task.future.cancelled]
        self.queue = deque(task for task in self.queue if task not in given_up)
        cause = how if timeout is None else f"no answer in {timeout:g} s"
        _log.warning("%s worker %d ended (%s) and is replaced", self.tier, pid, cause)
        return given_up

    def _culprits(self, how: str, running: int, timeout: float | None) -> tuple[int, str]:
        """How many tasks at the head of the queue fail with the worker, and why."""
        if timeout is not None:
            return 1, f"passed the timeout of {timeout:g} s, and its worker was ended"
        if not self.ready:
            self._false_starts.append(how)
            crashes = sum(cause != "SIGKILL" for cause in self._false_starts)
            if crashes >= _TRIES or len(self._false_starts) >= _KILLS_WHILE_STARTING:
                self._false_starts = []
                cause = f"cannot run: workers keep ending as they start ({how}); see their output"
                return len(self.queue), cause
        elif self.queue and self.queue[0].future.number == running:
            deaths = self.queue[0].deaths
            deaths.append(how)
            if len(deaths) >= _TRIES:
                hint = "; the system may be out of memory" if how == "SIGKILL" else ""
                return 1, f"killed {_TRIES} workers ({', '.join(dict.fromkeys(deaths))}){hint}"
        return 0, ""

    def close(self) -> None:
        if self.process:
            self.process.end()
            self.process = None
        self.queue.clear()
        self.lessor.close()
