"""The errors that shardloader raises of its own."""

import errno
import logging
import re
from dataclasses import fields
from typing import Any

_SHORTAGES = {
    errno.EMFILE: "file descriptors",
    errno.ENFILE: "file descriptors",
    errno.ENOMEM: "memory",
    errno.ENOSPC: "disk space",
    errno.EDQUOT: "disk space",
}
# A password may have any character. Digits after the colon are a port, and an @ then is the path's.
_PASSWORD = r"""(?<=://)(?:[^/?:@\[\s]*:(?!\d*[/'",:;]|\d+\?)[^@\s]*|[^/?@\s]+)(?:@[^/?@\s]*)*@"""
_CUT_PASSWORD = r"(?<=://)[\w.%-]+:[\w%]*[A-Za-z][^/@\s]*(?!\S)"  # a message may shorten its URL
# Outside HTTP, a question mark may be a wildcard.
_QUERY = r"""(https?://[^?\n]*\?|://[^?\s]*\?(?=[\w-]+=))[^\s'"]*[^\s'":;,)]"""


def redacted(text: str) -> str:
    """The text without the passwords and query strings of its URLs. Whatever shows a path to the
    user passes through here."""
    if "://" not in text:
        return text
    text = re.sub(_CUT_PASSWORD, "***", re.sub(_PASSWORD, "***@", text))
    return re.sub(_QUERY, r"\1***", text)


def redacted_repr(self: Any) -> str:
    """The `__repr__` of a dataclass that may hold URLs."""
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in fields(self) if field.repr)
    return redacted(f"{type(self).__qualname__}({', '.join(shown)})")


def _redact_record(record: logging.LogRecord) -> bool:
    if (shown := redacted(message := record.getMessage())) != message:
        record.msg, record.args = shown, ()
    return True


logging.getLogger("shardloader").addFilter(_redact_record)


def ran_out(error: BaseException | None) -> str | None:
    """What the machine lacked, if that is what caused the error."""
    if error is None:
        return None
    said = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or "can't allocate memory" in said:  # as torch puts it
        return "memory"
    if "can't start new thread" in said:
        return "threads or memory"
    code = error.errno if isinstance(error, OSError) else None
    return _SHORTAGES.get(code or 0) or ran_out(error.__cause__)


class ShardloaderError(Exception):
    """The base class of the errors that shardloader raises.

    Their messages hide the password and the query string of any URL.

    Example:
        >>> try:
        ...     sl.load("no-such-folder", 64)
        ... except sl.ShardloaderError as error:
        ...     print(type(error).__name__)
        ConfigError
    """

    def __str__(self) -> str:
        return redacted(super().__str__())

    def __repr__(self) -> str:
        return redacted(super().__repr__())


class ConfigError(ShardloaderError, ValueError):
    """An argument, or a combination of arguments, cannot work. It is also a `ValueError`.

    Example:
        >>> try:
        ...     sl.Steps(0)
        ... except sl.ConfigError as error:
        ...     print(error)
        batches_per_step must be at least 1, not 0
    """


class DataError(ShardloaderError, ValueError):
    """A file or a row is missing, damaged, or unfit for the settings. It is also a `ValueError`.

    A loader with `on_error="skip"` leaves out damaged shards and rows, and does not raise this.

    Example:
        >>> try:
        ...     list(sl.load("shards", sl.Packed(2, 8)))  # some rows have more than 2 tokens
        ... except sl.DataError as error:
        ...     print("too_long" in str(error))
        True
    """


class RefusedError(DataError):
    """A file may be sound, but cannot be reached, or needs more memory or trust than was given.
    It is never skipped, or the stream would depend on the machine and the moment."""


class CheckpointError(ShardloaderError, ValueError):
    """A state cannot be saved, or does not fit what it is loaded into. It is also a `ValueError`.

    Example:
        >>> state = sl.load("shards", 8, shuffle=True, seed=1).state_dict()
        >>> try:
        ...     sl.load("shards", 16, shuffle=True, seed=1).load_state_dict(state)
        ... except sl.CheckpointError:
        ...     print("the batch size has changed")
        the batch size has changed
    """


class WorkerError(ShardloaderError, RuntimeError):
    """A task keeps killing workers, passed its timeout, or cannot be sent between processes.

    It is also a `RuntimeError`. An exception in your own function keeps its own type.

    Example:
        >>> import time
        >>> try:
        ...     list(pipes.iterable([60]).map(time.sleep, workers=1, timeout=0.1))
        ... except sl.WorkerError:
        ...     print("too slow")
        too slow
    """
