"""What the built-in batchify functions share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

BatchifyFn = Callable[[Any], Any]

#: What errors call the field of rows that have only one.
ONLY_FIELD = "data"


class Batchify(ABC):
    """A built-in function. It is told its field's name, for the sake of its errors."""

    def __call__(self, data: Sequence[Any]) -> Any:
        """The batch of these rows."""
        return self._batch(data, "")

    @abstractmethod
    def _batch(self, rows: Sequence[Any], name: str) -> Any:
        """The batch of the field `name`, which is "" for whole rows."""


def is_built_in(fn: object) -> TypeGuard[Batchify]:
    """Whether `fn` does what its built-in class does, which a subclass may not."""
    return isinstance(fn, Batchify) and type(fn).__call__ is Batchify.__call__


def batch_field(fn: BatchifyFn, rows: Sequence[Any], parent: str, key: object) -> Any:
    """Call any function on the values of one field."""
    if is_built_in(fn):
        return fn._batch(rows, f"{parent}.{key}" if parent else str(key))
    return fn(rows)
