"""Whatever goes wrong with a file, as one of our errors that begins with its path."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from shardloader.errors import ConfigError, DataError, RefusedError, redacted

CHANGED = "copy it again, or run `shardloader index` on its folder if it was changed on purpose"
_NO_DISK = "disk space", "free some, or set SHARDLOADER_CACHE to another disk"
_SHORTAGES = {
    errno.EMFILE: ("file descriptors", "it needs two; close some files, or raise `ulimit -n`"),
    errno.ENFILE: ("file descriptors", "it needs two; close some files, or raise fs.file-max"),
    errno.ENOMEM: ("memory", "pass a smaller window or memory_budget, or write smaller shards"),
    errno.ENOSPC: _NO_DISK,
    errno.EDQUOT: _NO_DISK,
}


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """Errors raised in the block come out as ours, and beginning with the path."""
    try:
        with _shortages():
            yield
    except (ConfigError, DataError) as error:
        if not str(error).startswith(redacted(f"{path}: ")):
            error.args = (f"{path}: {error}",)
        raise
    except FileNotFoundError:
        raise DataError(
            f'{path}: the file is missing; put it back, or pass on_error="skip"'
        ) from None
    except OSError as error:
        raise DataError(f"{path}: the file cannot be read ({error.strerror or error})") from error


@contextmanager
def _shortages() -> Iterator[None]:
    """What this machine lacks is no damage to the file, whatever error it was reported as."""
    try:
        yield
    except RefusedError:
        raise
    except (DataError, OSError, MemoryError) as error:
        cause: BaseException | None = error
        while cause:
            code = errno.ENOMEM if isinstance(cause, MemoryError) else getattr(cause, "errno", 0)
            if code in _SHORTAGES:
                what, remedy = _SHORTAGES[code]
                detail = getattr(cause, "strerror", None) or str(cause) or "an allocation failed"
                raise RefusedError(f"reading it ran out of {what} ({detail}); {remedy}") from error
            cause = cause.__cause__
        raise
