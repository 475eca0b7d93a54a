"""Whether tasks compute or wait, which decides whether more workers would help.

A task knows its clock time and its CPU time. The rest it spent blocked, or ready and without a
core. Only Linux tells those apart, and only for a whole thread; elsewhere both count as blocked.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardloader.debug.profiling.report import ratio
from shardloader.execution.task import Future

# The scheduler's counters move in ticks, so a shorter stretch says little.
_LEAST_NANOSECONDS = 20_000_000
Thread = tuple[int, int]  # the ids of its process and of itself


class _Reading(NamedTuple):
    """A thread's totals since it began. The times are in nanoseconds."""

    running: int = 0
    queued: int = 0
    disk_bytes: int = 0


class Usage:
    """Any thread may add a task, since the tasks of one worker end one after another."""

    def __init__(self) -> None:
        self._tasks: Counter[Thread] = Counter()
        self._first: dict[Thread, _Reading] = {}
        self._latest: dict[Thread, _Reading] = {}
        self._seconds: defaultdict[tuple[str, Thread], float] = defaultdict(float)
        self._cpu_seconds: defaultdict[tuple[str, Thread], float] = defaultdict(float)

    def add(self, task: Future[Any], names: Collection[str] = ("",)) -> None:
        """Count a finished task under each of `names`."""
        thread = task.pid, task.thread
        for name in names:
            self._cpu_seconds[name, thread] += task.cpu_seconds
            self._seconds[name, thread] += task.seconds
        self._tasks[thread] += 1
        # A reading gives up the GIL, so one is taken only each time that the count has doubled.
        if self._tasks[thread].bit_count() == 1 and (reading := _read(thread)):
            only_works = task.pid == os.getpid() and not task.inline  # it has had no start-up
            self._first.setdefault(thread, _Reading() if only_works else reading)
            self._latest[thread] = reading

    def shares(self, *names: str) -> tuple[float | None, float]:
        """The share of these tasks' time that needed a core, and the share that waited for one."""
        seconds = running = queued = 0.0
        for (name, thread), own in list(self._seconds.items()):
            if name in names:
                cpu = min(self._cpu_seconds[name, thread], own)
                seconds, running = seconds + own, running + cpu
                queued += min(cpu * self._queued_per_running(thread), own - cpu)
        return ratio(running + queued, seconds) if seconds else None, ratio(queued, seconds)

    @property
    def disk_bytes(self) -> int:
        """Some of what the workers have read from a disk, and not from the page cache."""
        readings = list(self._latest.items())
        return sum(last.disk_bytes - self._first[thread].disk_bytes for thread, last in readings)

    def _queued_per_running(self, thread: Thread) -> float:
        if (last := self._latest.get(thread)) is None:
            return 0.0
        if last.running - (first := self._first[thread]).running < _LEAST_NANOSECONDS:
            first = _Reading()
        return (last.queued - first.queued) / max(last.running - first.running, 1)


def _read(thread: Thread) -> _Reading | None:
    folder, reading = Path("/proc/{}/task/{}".format(*thread)), None
    with suppress(OSError, ValueError):
        running, queued, _ = map(int, (folder / "schedstat").read_bytes().split())
        reading = _Reading(running, queued)
        (count,) = re.findall(rb"\bread_bytes: (\d+)", (folder / "io").read_bytes())
        reading = reading._replace(disk_bytes=int(count))
    return reading
