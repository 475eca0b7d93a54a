"""What a profile needs of a loader, which lies in a higher layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from shardloader.columns import Ints
from shardloader.execution import BufferStats, Future


class Share(NamedTuple):
    """The part of a task that belongs to one tier. `functions` are the user's, with seconds."""

    tier: str
    seconds: float
    nbytes: int
    functions: Mapping[str, float]
    rows: int = 0  # that it has loaded


class Pool(NamedTuple):
    """The workers that serve some tiers. With none, the tiers run in the training loop."""

    name: str
    workers: int
    tiers: tuple[str, ...]
    threads: bool = False


class Work(NamedTuple):
    """What was measured of a tier that holds the loop up. The loader itself is the tier ""."""

    tier: str
    function: str | None  # the one that took most of its time, if any did
    blocked: float  # the share of its time in which it needed no core
    from_disk: bool  # whether the loader has read data that were not in the page cache
    rows: int  # that the loader has loaded, and their bytes
    nbytes: int
    cache_capacity: int

    @property
    def waits(self) -> bool:
        return self.blocked > 0.5


class Cause(NamedTuple):
    """`doing` is the subject of a sentence. The other phrases are in the imperative."""

    doing: str
    setting: str | None = None  # an argument or variable that helps, other than more workers
    remedy: str | None = None  # a change of the code or the data
    most_workers: int | None = 0  # that could share the work, if there is a limit
    note: str = ""


class Lengths(NamedTuple):
    """How many rows have each length in a field, and the widths of its buckets."""

    field: str
    values: Ints
    counts: Ints
    keys: tuple[int, ...]


class Totals(Protocol):
    @property
    def wait_seconds(self) -> float: ...

    @property
    def bytes_read(self) -> int: ...

    @property
    def restarts(self) -> int: ...

    @property
    def padding_share(self) -> float: ...

    @property
    def buffers(self) -> Sequence[BufferStats]: ...


class Setup(Protocol):
    """What a loader's settings mean for a profile. It holds no worker."""

    @property
    def pools(self) -> Sequence[Pool]:
        """In the order in which data passes them."""

    @property
    def converts(self) -> bool:
        """Whether the tier "pin" has anything to do."""

    def shares(self, task: Future[Any]) -> Sequence[Share]: ...

    def lengths(self) -> Sequence[Lengths]: ...

    def cause(self, work: Work) -> Cause: ...

    def with_workers(self, counts: Mapping[str, int], waits: bool = False) -> str:
        """The argument that gives pools so many workers, as the user would write it."""

    def steadier(self, tier: str) -> str | None:
        """How to keep a tier's workers from standing idle, if a setting does that."""

    def less_padding(self) -> str: ...


class Probe(Protocol):
    """A running loader. Loaders, and the cursors of their pipes, give one from `_probe()`."""

    @property
    def setup(self) -> Setup: ...

    @property
    def observers(self) -> list[Callable[[Future[Any]], None]]: ...

    def totals(self) -> Totals: ...

    def ready(self) -> int:
        """How many of the next batches only have to be handed over."""


class Reader(Protocol):
    """A loader, as a profile reads it."""

    def __iter__(self) -> Iterator[Any]: ...

    def __len__(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...

    def close(self) -> None: ...

    def _probe(self) -> Probe: ...
