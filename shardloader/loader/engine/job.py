"""What the engine needs from either kind of loader."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shardloader.collate.runs import Window
from shardloader.columns import Ints
from shardloader.errors import ConfigError
from shardloader.execution import Held
from shardloader.loader.engine.errands import Steps
from shardloader.outputs import Converter
from shardloader.plan.position import Fingerprint
from shardloader.plan.ranks import Ranks
from shardloader.plan.recipes.base import one_of
from shardloader.samplers.arguments import whole_number
from shardloader.samplers.randomness import resolve_seed
from shardloader.sources.problems import Problem

if TYPE_CHECKING:
    from shardloader.loader.engine.staff import Staff

OnError = Literal["raise", "skip"]


@dataclass(frozen=True)
class Options:
    """`workers` is (dataset workers, batch workers). Without `batch_prefetch`, each batch worker
    is kept two runs ahead."""

    seed: int
    ranks: Ranks
    converter: Converter
    on_error: OnError
    timeout: float | None
    workers: tuple[int, int]
    dataset_prefetch: int
    batch_prefetch: int | None
    memory_budget: int | None

    def __post_init__(self) -> None:
        if self.seed is None:
            raise ConfigError("seed must be an integer: all ranks and restarts need the same one")
        object.__setattr__(self, "seed", resolve_seed(self.seed))
        one_of(self.on_error, "on_error", ("raise", "skip"))
        timeout = self.timeout
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise ConfigError(f"timeout must be a number of seconds above 0, or None: {timeout!r}")
        whole_number(self.dataset_prefetch, "dataset_prefetch", 0)
        if self.batch_prefetch is not None:
            whole_number(self.batch_prefetch, "batch_prefetch", 0)
        if self.memory_budget is not None:
            whole_number(self.memory_budget, "memory_budget")


class Counts(NamedTuple):
    batches: Ints  # of each window
    dropped_rows: int


class Opened(NamedTuple):
    """A window that is loaded and planned. One that was skipped has no `held` and a `problem`."""

    held: Held[Window] | None
    batches: int
    nbytes: int
    label: str
    dropped_rows: int = 0
    problems: tuple[Problem, ...] = ()


class Planner(ABC):
    """A job at work. Its steps run tasks on the dataset workers."""

    #: How many windows may be opening at once.
    concurrency = 1

    @abstractmethod
    def fingerprint(self) -> Steps[Fingerprint]: ...

    @abstractmethod
    def windows(self, epoch: int) -> Steps[int]:
        """How many the epoch has."""

    @abstractmethod
    def count(self, epoch: int) -> Steps[Counts]: ...

    @abstractmethod
    def open(self, epoch: int, window: int) -> Steps[Opened]: ...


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

    @abstractmethod
    def planner(self, staff: "Staff") -> Planner: ...

    @abstractmethod
    def tiers(self) -> list[tuple[str, str]]:
        """The name and a description of each step, for graphs."""
