"""Exceptions that cross from a worker with their type and their traceback."""

import pickle
import traceback
from typing import Any

from shardloader import pickles
from shardloader.errors import ShardloaderError, WorkerError, ran_out
from shardloader.execution.pickling import dump, thaw
from shardloader.execution.task import current_task
from shardloader.execution.tracebacks import fold

_IN_USERS_CODE = "_shardloader_in_users_code"


class Failure:
    """An exception as a value, to be raised at its place in the stream."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    @classmethod
    def capture(cls, error: BaseException) -> "Failure":
        if isinstance(error, StopIteration):  # raised again, it would end the epoch in silence
            cause, error = error, RuntimeError("a function of the pipeline raised StopIteration")
            error.__cause__ = cause
            for note in getattr(cause, "__notes__", ()):
                error.add_note(note)
        return cls(error)

    def rebuild(self) -> BaseException:
        return self._error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        fold(error)
        report = traceback.TracebackException.from_exception(error)
        notes = list(getattr(error, "__notes__", ()))
        report.__notes__ = None  # type: ignore[assignment,unused-ignore]
        notes.append("In the worker:\n" + "".join(report.format()).rstrip())
        summary = "".join(report.format_exception_only()).strip()
        forms = (error, _Bare(error)) if isinstance(error, Exception) else ()
        for form in forms:
            try:
                copy = thaw(*dump(form))
                if type(copy) is type(error) and (form is not error or str(copy) == str(error)):
                    return _arrive, (*dump(form, known=current_task().known), summary, notes)
            except Exception:
                continue
        return _arrive, (b"", [], summary, notes)


def note_users_code(error: BaseException, where: str) -> None:
    """Say that the error arose in a function of the user's, and on which rows."""
    error.add_note(f"in {where}")
    vars(error)[_IN_USERS_CODE] = True


def explain_shortage(error: BaseException) -> None:
    """Raise our own error if the engine, and not a function of the user's, ran out of something."""
    explained = isinstance(error, ShardloaderError) or hasattr(error, _IN_USERS_CODE)
    if not explained and (what := ran_out(error)):
        remedy = {
            "file descriptors": "it needs two, and three a worker process; raise `ulimit -n`",
            "disk space": "free some",
        }.get(what, "use smaller batches, a smaller window or memory_budget, or fewer workers")
        detail = str(error) or "an allocation failed"
        raise WorkerError(f"the loader ran out of {what} ({detail}); {remedy}") from error


class _Bare:
    """Rebuilds an exception without its constructor, whose arguments need not be its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("bare error", type(self._error), self._error.args, vars(self._error))


def _bare(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _arrive(data: bytes, buffers: list[Any], summary: str, notes: list[str]) -> Failure:
    try:
        error = pickle.loads(data, buffers=buffers)
    except Exception:
        error = WorkerError(f"a worker raised an exception that cannot be sent here: {summary}")
    error.__notes__ = notes
    return Failure(error)
