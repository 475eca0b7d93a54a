"""Errors in a pipe: the note that names the stage, and errors that wait in buffers."""

from collections.abc import Callable
from typing import Any

from shardloader import pickles
from shardloader.errors import ShardloaderError
from shardloader.execution.failures import Failure, _arrive
from shardloader.execution.tracebacks import fold

#: The attribute of an exception that says whether a note names its stage.
_NOTED = "_shardloader_stage_noted"


class BufferFullError(ShardloaderError, BufferError):
    """One pipe of a `fork` or `demux` is more than `buffer_size` elements ahead of another.

    No element is lost. Read from the pipe that is behind, and then go on.

    Example:
        >>> ahead, behind = map(iter, pipes.iterable(range(9)).fork(2, buffer_size=1))
        >>> try:
        ...     list(ahead)
        ... except pipes.BufferFullError:
        ...     print(next(behind), next(ahead))
        0 1
    """


def note_stage(error: BaseException, pipe: Any, where: Callable[[], str], method: Any) -> None:
    """Add a note that names the stage whose `method` raised `error`, unless it has such a note."""
    own = vars(error)  # An exception that is a frozen dataclass refuses setattr and add_note.
    if not (passing := own.get(_NOTED)):
        note = f"Raised in stage {pipe!r} {where()}; the stage was built at {pipe.built_at}"
        own[_NOTED] = True
        own.setdefault("__notes__", []).insert(0, note)  # ahead of a worker's long traceback
    fold(error, getattr(method, "__code__", None) if passing else None)


def stray_stop(stop: StopIteration) -> RuntimeError:
    """The error for a StopIteration from a user's function, which would pass for the end."""
    error = RuntimeError("the stage's function raised StopIteration")
    error.__cause__ = stop
    return error


class Raised:
    """An error that waits in a buffer, to be raised at its place in the stream."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __deepcopy__(self, memo: object) -> "Raised":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The mark travels apart, since some exceptions pickle without their attributes.
        noted = vars(self.error).get(_NOTED, False)
        return pickles.reduced("error", noted, *Failure.capture(self.error).__reduce__()[1])


def revive(noted: bool, *pickled: Any) -> Raised:
    error = _arrive(*pickled).rebuild()
    if noted:
        vars(error)[_NOTED] = True
    return Raised(error)


def deliver(item: Any) -> Any:
    """Return an item from a buffer, or raise its error if it is a `Raised`."""
    if type(item) is Raised:
        raise item.error
    return item


def pull(cursor: Any) -> Any:
    """The next item, or its error as a `Raised`. StopIteration and BufferFullError are raised."""
    try:
        return next(cursor)
    except (StopIteration, BufferFullError):
        raise
    except Exception as error:
        return Raised(error)
