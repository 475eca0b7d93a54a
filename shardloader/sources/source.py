"""The interface of a source, through which the loader and other sources use it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardloader.errors import redacted_repr
from shardloader.formats.info import ReadOptions
from shardloader.plan.choices import Choice
from shardloader.sources.column_functions import StoredFields
from shardloader.sources.shard import Shard


@dataclass(frozen=True)
class Contents:
    """What a source holds. A source that wraps another changes one of these attributes."""

    #: Each tells its schema and blocks through `described`, and gives its rows through `read`.
    shards: list[Shard]
    #: Set if each row is `dataset[i]`. The shards then store only what is known of the items.
    dataset: Any = None
    #: Gives the rows to take, from the stored fields and a seed. None takes each row once.
    choose: Callable[[StoredFields, int], Choice] | None = None
    #: Fields that say where a row lies. With `index=True` they are in the batch.
    index_fields: tuple[str, ...] = ()
    #: Set if rows overlap: the field that tells those which a split must keep together, or "".
    inseparable: str | None = None


class Source(ABC):
    """A class that `load` takes as its source. Paths and data in memory need no class."""

    def __init_subclass__(cls) -> None:
        if "__repr__" not in vars(cls):  # `dataclass` then leaves this one in place
            cls.__repr__ = redacted_repr  # type: ignore[method-assign]

    @abstractmethod
    def _contents(self, options: ReadOptions) -> Contents:
        """List the source. Most read no row or header for that, and have no use for `options`."""
