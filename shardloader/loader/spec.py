"""What the stream needs from either kind of loader: its settings, and a reader of windows."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from shardloader.arguments import copy_with
from shardloader.collate.runs import Window
from shardloader.errors import DataError
from shardloader.execution.task import Future, SharedValue
from shardloader.loader.options import Options
from shardloader.loader.workers import Workers
from shardloader.plan.position import UNKNOWN, Fingerprint, Position, Rules
from shardloader.plan.ranks import RankInfo, Ranks
from shardloader.plan.schedule import Counts, LoaderSchedule, Windows, near
from shardloader.plan.steps.source_counts import SourceCounts
from shardloader.sources.problems import Problem

EPOCHS_COUNTED = 8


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
                self._counts = near(self._counts, epoch, counts, EPOCHS_COUNTED)
        return counts

    @abstractmethod
    def _count(self, epoch: int) -> Counts: ...


class LoaderSpec(ABC):
    """A loader's settings, and what it has learned of its files. It holds no thread or process."""

    options: Options
    schedule: LoaderSchedule
    #: What every worker is given, once.
    context: Any
    #: Whether making a batch may call a function of the user's.
    calls_user: bool

    @property
    @abstractmethod
    def seeds_inline(self) -> bool:
        """Whether it sets the global generators on the thread that asks for a batch."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """As far as it is known. It needs no worker or lock, so it is safe at any moment."""

    def rules(self) -> Rules | None:
        """None until they are known."""
        return Rules(apart=bool(self.context.apart))

    def saved_order(self) -> bool | str:
        """The `rules`, as states hold them."""
        return rules.saved if (rules := self.rules()) else UNKNOWN

    def in_order(self, saved: object) -> "LoaderSpec":
        """These settings with the `saved_order` of a state, if they can have it."""
        return self.following(rules) if (rules := Rules.of(saved)) else self

    def following(self, rules: Rules) -> "LoaderSpec":
        if rules.apart == self.context.apart:
            return self
        return copy_with(self, context=replace(self.context, apart=rules.apart))

    def unread(self) -> list[str] | None:
        """Notes for a lone rank's state on the skipped shards whose lengths it had to do without,
        which changes the batches of other rows. None if it skips nothing."""
        return None

    def check_unread(
        self, then: list[str] | None, position: Position, rank: RankInfo, reader: Any
    ) -> None:
        """Refuse a position whose batches were planned with other lengths than can be read now."""
        return

    def on_ranks(self, ranks: Ranks) -> "LoaderSpec":
        if ranks is self.options.ranks:
            return self
        return copy_with(self, options=replace(self.options, ranks=ranks))

    def at(self, position: Position) -> "LoaderSpec":
        """These settings, for the run that the position is in."""
        return self

    def with_tail(self, saved: object) -> "LoaderSpec":
        """These settings with the tail of a checkpoint, if they can have it."""
        return self.on_ranks(self.options.ranks._resumed(saved))

    def left_out(self) -> dict[str, Any]:
        """The counts in `LoaderStats` of what the source holds and makes no row of."""
        return {}

    def source_rows(self) -> dict[str, int]:
        """The rows of each source of a named mix, as far as they are known."""
        return {}

    @abstractmethod
    def reader(self, workers: Workers) -> WindowReader: ...

    @abstractmethod
    def tiers(self) -> list[tuple[str, str]]:
        """The name and a description of each step, for graphs."""
