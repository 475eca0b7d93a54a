"""The errors that shardloader raises of its own."""

import errno
import re

_SHORTAGES = {
    errno.EMFILE: "file descriptors",
    errno.ENFILE: "file descriptors",
    errno.ENOMEM: "memory",
    errno.ENOSPC: "disk space",
    errno.EDQUOT: "disk space",
}


def redacted(text: str) -> str:
    """The text without the passwords and query strings of its URLs."""
    text = re.sub(r"(?<=://)[^/?@\s]+@", "***@", text)
    return re.sub(r"""(https?://[^?\n]*\?)[^\s'"]*[^\s'":;,)]""", r"\1***", text)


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
    """The base of every error below. None of them shows the token or password of a URL."""

    def __str__(self) -> str:
        return redacted(super().__str__())

    def __repr__(self) -> str:
        return redacted(super().__repr__())


class ConfigError(ShardloaderError, ValueError):
    """An argument, or a combination of arguments, cannot work."""


class DataError(ShardloaderError, ValueError):
    """A file or a row is missing, damaged, or not what the settings call for."""


class RefusedError(DataError):
    """A file may be sound, but needs more memory or trust than was given. It is never skipped, or
    the stream would depend on the machine."""


class CheckpointError(ShardloaderError, ValueError):
    """A state cannot be saved, or does not belong to what it is loaded into."""


class WorkerError(ShardloaderError, RuntimeError):
    """A task keeps killing workers, passed its timeout, or cannot cross between processes."""
