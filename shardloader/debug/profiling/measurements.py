"""What a profile records of a loader, and what it concludes."""

from collections.abc import Mapping
from typing import NamedTuple

from shardloader.columns.column import Ints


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
