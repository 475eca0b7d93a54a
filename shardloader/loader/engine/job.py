"""What the engine needs from either kind of loader."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from shardloader.collate.runs import Window
from shardloader.columns import Ints
from shardloader.errors import DataError
from shardloader.execution import Future, SharedValue
from shardloader.loader.engine.options import Options
from shardloader.loader.engine.workers import Workers
from shardloader.plan.position import Fingerprint, Position, restore, save
from shardloader.sources.problems import Problem


class Counts(NamedTuple):
    batches: Ints  # of each window
    dropped_rows: int


class Opened(NamedTuple):
    """A window that is loaded and planned. One that was skipped has no `window` and a `problem`."""

    window: SharedValue[Window] | None
    batches: int
    nbytes: int
    label: str
    dropped_rows: int = 0
    problems: tuple[Problem, ...] = ()
    #: In a named mix, [batches, sources, 2]: the rows that begin in each batch, and its tokens.
    by_source: Ints | None = None


def check_count(label: str, planned: int, counted: int) -> None:
    if planned != counted:
        raise DataError(
            f"{label}: a window has {planned} batches where {counted} were counted; a shard has "
            "changed (run `shardloader index` again), or a function gives another result each time"
        )


class Planner(ABC):
    """A job at work. Its methods run tasks on the dataset tier, and wait for them."""

    #: How many windows may be opening at once.
    concurrency = 1

    def prepare(self, epoch: int) -> bool:
        """Do what only the trainer's thread may do for an epoch. Returns whether `prepared` can
        ever be false, so that a dispatcher may be waiting for it."""
        return False

    def prepared(self, epoch: int) -> bool:
        return True

    @abstractmethod
    def identify(self) -> None:
        """Find out all that the job's fingerprint holds."""

    @abstractmethod
    def windows(self, epoch: int) -> int:
        """How many the epoch has."""

    @abstractmethod
    def count(self, epoch: int) -> Counts: ...

    @abstractmethod
    def open(self, epoch: int, window: int) -> Future[Opened]:
        """Start to load and plan a window. One thread at a time calls this."""


class Job(ABC):
    """A loader's settings. It pickles, and holds no process."""

    options: Options
    #: What every worker is given, once.
    context: Any
    #: Whether only running the user's functions can tell how many batches a window has.
    opaque: bool
    #: Whether counting a window's batches means opening it, which one rank can do without.
    counts_by_opening: bool
    #: Whether making a batch may call a function of the user's.
    calls_user: bool
    #: The subclass of `Schedule` that it needs, if any.
    schedule_type: ClassVar[Any] = None

    @property
    @abstractmethod
    def seeds_inline(self) -> bool:
        """Whether it sets the global generators on the thread that asks for a batch."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """As far as it is known. It needs no worker or lock, so it is safe at any moment."""

    def save(self, position: Position) -> dict[str, Any]:
        return save(position, self.fingerprint())

    def restore(self, state: Any, allow_changes: bool) -> Position:
        return restore(state, self.fingerprint(), allow_changes)

    def is_over(self, position: Position) -> bool:
        """Whether the stream has an end, and this is it."""
        return False

    def source_rows(self) -> dict[str, int]:
        """The rows of each source of a named mix, as far as they are known."""
        return {}

    @abstractmethod
    def planner(self, workers: Workers) -> Planner: ...

    @abstractmethod
    def tiers(self) -> list[tuple[str, str]]:
        """The name and a description of each step, for graphs."""
