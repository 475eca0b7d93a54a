"""Columns of files and tar members, whose rows are read only when a batch needs them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shardloader.columns.column import Column

T = TypeVar("T")
# A request mostly waits for the server, so it takes many at once to fill a network link.
_REQUESTS_AT_ONCE = 32
#: What a profile calls the time in which such rows are read.
READING = "reading files"


class FetchedColumn(Column):
    """`buffers` say where the rows are, and are all that a window holds. Indexing reads a row,
    and `nbytes` is about what all rows take once they are read."""

    remote = False
    """Whether each row takes a request to a server."""

    @abstractmethod
    def origin(self, row: int) -> str:
        """The row's file, or its member of a tar, for an error."""


def is_fetched(column: Column) -> bool:
    return any(isinstance(segment, FetchedColumn) for segment in column.segments)


def fetch(column: Column, rows: Sequence[int]) -> list[Any]:
    """These rows of any column, with remote ones requested together. Row -1 is filler."""
    filler = {"binary": b"", "text": ""}.get(column.type.kind)

    def read(row: int) -> Any:
        return filler if row < 0 else column[row]

    remote = any(getattr(segment, "remote", False) for segment in column.segments)
    return map_requests(read, rows) if remote else list(map(read, rows))


def map_requests(request: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(request, items))
