"""What every framework's converter shares."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError, DataError
from shardloader.outputs.trees import Verbatim, map_leaves
from shardloader.wording import install_hint

_TEXT_AND_OBJECTS = "USOT"


def require(package: str) -> Any:
    """Import a framework, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ConfigError(
            f'output="{package}" needs {package}, which is not installed; {install_hint(package)}'
        ) from error


class Framework(ABC):
    """Turns NumPy batches into one framework's arrays, pinned and placed as asked."""

    name: ClassVar[str]
    #: Whether pinning was asked for and there is an accelerator to do it.
    pins: bool
    joins = True

    def convert(self, batch: Any) -> Any:
        """The batch with its numeric arrays converted."""
        return map_leaves(self._leaf, batch)

    def start(self, batch: Any, executor: Executor) -> Callable[[], Any]:
        """Begin `convert` off this thread. Calling the result finishes it."""
        return executor.submit(self.convert, batch).result

    @abstractmethod
    def _dtype_for(self, dtype: np.dtype[Any]) -> str | None:
        """The framework's nearest type, by its NumPy name, or None."""

    @abstractmethod
    def _wrap(self, array: NDArray[Any]) -> Any:
        """A framework array for a plain array of one of its types."""

    @abstractmethod
    def _place(self, value: Any) -> Any:
        """Pin and move a framework array. Anything else is returned as it is."""

    def _advice(self, dtype: np.dtype[Any]) -> str:
        return 'cast it first, with Field(dtype=...) or a transform, or use output="numpy"'

    def _leaf(self, value: Any, name: str) -> Any:
        if isinstance(value, Verbatim):
            return map_leaves(lambda leaf, _: self._place(leaf), value.value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in _TEXT_AND_OBJECTS:
            value = self._wrap(self._plain(np.asarray(value), name))
        return self._place(value)

    def _plain(self, array: NDArray[Any], name: str) -> NDArray[Any]:
        """The same values, writable, in C order and in a type that the framework has."""
        dtype = self._dtype_for(array.dtype)
        if dtype is None:
            raise DataError(
                f"field {name!r} is {array.dtype}, which {self.name} has no type for; "
                + self._advice(array.dtype)
            )
        if array.dtype == dtype:
            return array if array.flags.carray else array.copy()
        with np.errstate(over="ignore"):
            result = array.astype(dtype, order="C")
        if not np.can_cast(array.dtype, dtype) and not _same_values(array, result):
            raise DataError(
                f"field {name!r} is {array.dtype}, and has values that {self.name}'s {dtype} "
                f"cannot hold; {self._advice(array.dtype)}"
            )
        return result


def _same_values(before: NDArray[Any], after: NDArray[Any]) -> bool:
    if before.dtype.kind in "iu":
        limits = np.iinfo(after.dtype)
        lowest, highest = int(before.min(initial=0)), int(before.max(initial=0))
        return limits.min <= lowest and highest <= limits.max
    return np.array_equal(before, after, equal_nan=True)
