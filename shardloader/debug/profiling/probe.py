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


class Pool(NamedTuple):
    """The workers that serve some tiers. With none, the tiers run in the training loop."""

    name: str
    workers: int
    tiers: tuple[str, ...]
    threads: bool = False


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

    def with_workers(self, pool: str, workers: int) -> str:
        """The argument that gives a pool this many workers, as the user would write it."""

    def lighter(self, tier: str) -> str:
        """How to give a tier less to do, as a phrase in the imperative."""

    def steadier(self, tier: str) -> str:
        """How to keep a tier's workers from standing idle, in the same form."""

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
