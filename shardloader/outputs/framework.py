"""What every framework's output shares."""

import importlib
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.columns.dtypes import as_array
from shardloader.errors import ConfigError, DataError
from shardloader.outputs.output import Output, OutputRun, Sent, each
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


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in _TEXT_AND_OBJECTS


class Framework(Output):
    """Turns NumPy batches into one framework's arrays. By default it converts each batch as it is
    taken, on the trainer's thread."""

    name: ClassVar[str]

    def _stage(self, batches: Any) -> OutputRun:
        return OutputRun(Sent(batches), partial(each, self._convert))

    def _convert(self, batch: Any) -> Any:
        return map_leaves(self._leaf, batch)

    @abstractmethod
    def _dtype_for(self, dtype: np.dtype[Any]) -> DTypeLike | None:
        """The framework's nearest type, or None."""

    @abstractmethod
    def _wrap(self, array: NDArray[Any]) -> Any:
        """A framework array for a plain array of one of its types."""

    def _place(self, value: Any) -> Any:
        """Pin and move a framework array. Anything else is returned as it is."""
        return value

    def _advice(self, dtype: np.dtype[Any]) -> str:
        return 'cast it first, with Field(dtype=...) or a transform, or use output="numpy"'

    def _leaf(self, value: Any, name: str) -> Any:
        if isinstance(value, Verbatim):
            return map_leaves(lambda leaf, _: self._place(leaf), value.value)
        if is_numeric(value):
            value = self._wrap(self._plain(as_array(value), name))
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
            if array.dtype.char == "Q":  # NumPy's second uint64, which torch does not know
                array = array.view(dtype)
            return array if array.flags.carray else array.copy()
        if (result := _cast(array, dtype)) is None:
            raise DataError(
                f"field {name!r} is {array.dtype}, and has values that {self.name}'s {dtype} "
                f"cannot hold; {self._advice(array.dtype)}"
            )
        return result


def _cast(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any] | None:
    """None if that would change a value."""
    if array.dtype.kind in "iu":  # the short way, for every batch's lengths and labels
        result = array.astype(dtype, order="C")
        return None if np.count_nonzero(result != array) else result
    with np.errstate(over="ignore"):
        result = array.astype(dtype, order="C")
    same = np.can_cast(array.dtype, dtype) or np.array_equal(array, result, equal_nan=True)
    return result if same else None
