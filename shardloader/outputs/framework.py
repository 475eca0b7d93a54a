"""What becomes of a run that has been made, and what every framework's output shares."""

import copy
import importlib
from abc import abstractmethod
from collections import deque
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.columns import Allocator, Pool
from shardloader.columns.allocator import RunWriter
from shardloader.errors import ConfigError, DataError
from shardloader.outputs.run import OutputRun, Sent, each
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


class Output(Allocator):
    """The allocator of one stream of batches, and their way to the trainer. This one gives NumPy
    arrays. A run takes three steps:

    1. `stage`, on the thread that made it, leaves it in the host memory from which it is sent.
    2. `OutputRun.send` starts its copy to the device, a few runs ahead of the trainer.
    3. `OutputRun.take`, on the trainer's thread, hands it over.
    """

    #: Whether batches pass through an accelerator's pinned memory.
    pins = False
    #: Whether sending is work for other threads than the trainer's.
    sends_ahead = False
    #: A run's objects are all made at once, and the trainer may have to wait for that.
    most_batches = 4096
    _joins: bool
    _settings: Any

    def __init__(self, pin_memory: bool, device: Any) -> None:
        """Checks the arguments. It touches no device until it is opened."""

    def opened(self, pool: Pool, joins: bool) -> Self:
        """A copy that has this thread's settings, such as its current device."""
        output = copy.copy(self)
        output.pool, output._joins, output._settings = pool, joins, self._thread_settings()
        return output

    @property
    def outdated(self) -> bool:
        """Whether this thread's settings have changed, so that what was sent is of no use."""
        return bool(self._settings != self._thread_settings())

    def make(self, run: RunWriter) -> Any:
        return self.pool.make(run)

    def stage(self, batches: Any) -> OutputRun:
        """Takes what `make` gave, a run that another process packed, or a list of batches."""
        if isinstance(batches, RunWriter):
            batches = self.make(batches)
        if isinstance(batches, OutputRun):
            return batches
        return self._stage(removable(batches))

    def _stage(self, batches: Any) -> OutputRun:
        return OutputRun(Sent(batches))

    def _thread_settings(self) -> Any:
        return None


def removable(batches: Any) -> Any:
    """The batches in a form from which they can be removed, so that each is freed when it is
    dropped."""
    return deque(batches) if isinstance(batches, list | tuple) else batches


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
