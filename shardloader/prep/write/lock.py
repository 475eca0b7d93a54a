"""The lock that lets one call of `prepare` at a time work on a folder."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardloader.errors import ConfigError

# A file, since NFS shares the lock of a file among hosts, and not that of a folder.
_NAME = ".prep-lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and wait until no other call holds it. If it stays empty it is removed."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"--out {folder} is a file; give a folder")
    is_new, path = not folder.exists(), folder / _NAME
    descriptor = _acquire(path)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
            if is_new:
                folder.rmdir()
        if descriptor is not None:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have the file open
            os.close(descriptor)


def _acquire(path: Path) -> int | None:
    """The open file. None for a folder that can only be read, where nothing needs a lock."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # a call that failed has just removed the folder
            continue
        except OSError:
            if os.access(path.parent, os.W_OK):
                raise
            return None
        try:
            _wait(descriptor, path.parent)
            # The call before removes the file when it is done, and another may have made a new one.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _wait(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logging.getLogger("shardloader").warning("%s: waiting for another prep to finish", folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        pass  # some network file systems have no locks
