"""`WindowReader`: opens the windows that a schedule asks for."""

import threading
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardloader.collate.runs import Window
from shardloader.errors import DataError
from shardloader.execution.task import Future, SharedValue
from shardloader.loader.workers import Workers
from shardloader.plan.schedule import Counts, Windows, near
from shardloader.plan.steps.source_counts import SourceCounts
from shardloader.sources.problems import Problem

_EPOCHS_COUNTED = 8


class Opened(NamedTuple):
    """A window that is loaded and planned. One that was skipped has no `window` and a problem."""

    window: SharedValue[Window] | None
    batches: int
    nbytes: int
    label: str
    dropped_rows: int = 0
    problems: tuple[Problem, ...] = ()
    #: If they were asked for: what each batch has from each source, and its cost.
    by_source: SourceCounts | None = None
    costs: Any = None
    #: With `skip`, the windows that a join takes its batches from.
    joined: tuple[Any, ...] = ()

    def check_count(self, counted: int) -> None:
        if self.batches != counted:
            raise DataError(
                f"{self.label}: a window has {self.batches} batches where {counted} were counted; "
                "a shard has changed (run `shardloader index` again), or a function gives another "
                "result each time"
            )


class WindowReader(Windows):
    """Opens windows on the dataset workers."""

    #: How many windows may be opening at once before their size is known.
    concurrency = 1

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._counts: dict[int, Counts] = {}
        self._latest: dict[object, Future[Opened]] = {}
        self._counting = threading.RLock()  # len() and the prefetcher may ask at once

    @abstractmethod
    def open(self, request: Any) -> Future[Opened]:
        """Start to load and plan a window. It never waits."""

    def open_once(self, request: Any) -> Future[Opened]:
        """For streams that share a reader: those that follow each other often share a window."""
        if (opening := self._latest.get(request.key)) is None:
            self._latest = {}
            (opening := self.open(request)).result()
            self._latest = {request.key: opening}
        return opening

    def spares(self, request: Any, opened: Opened, batch: int) -> Iterator[Opened]:
        """The windows in which to look for a substitute for a batch that has no row left."""
        yield opened

    @abstractmethod
    def identify(self) -> None:
        """Find out all that the loader's fingerprint holds."""

    def prepare(self, epoch: int) -> bool:
        """Do what only the trainer's thread may do for an epoch. Returns whether an epoch can
        fail to be `ready`, so that another thread may be waiting for this."""
        return False

    def counts(self, epoch: int) -> Counts:
        if (counts := self._counts.get(epoch)) is None:
            with self._counting:
                counts = self._counts.get(epoch) or self._count(epoch)
                self._counts = near(self._counts, epoch, counts, _EPOCHS_COUNTED)
        return counts

    @abstractmethod
    def _count(self, epoch: int) -> Counts: ...
