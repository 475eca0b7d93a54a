"""Which of this process's forks still live, since each shares the batches that it was born with.

A fork inherits the writing end of a pipe, which reads as closed once it has exited or exec'd.
"""

import os
import select
import threading
from contextlib import suppress

count = 0
_readers: dict[int, int] = {}  # by fork number; -1 where no pipe could be had
_forking = threading.local()
_lock = threading.RLock()
_watching = False


def watch() -> None:
    """Start counting forks. A process that leases no memory pays nothing."""
    global _watching
    if not _watching:
        _watching = True
        os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


def alive(numbers: range) -> bool:
    with _lock:
        poller = select.poll()
        for reader in _readers.values():
            if reader >= 0:
                poller.register(reader)
        ended = {reader for reader, _ in poller.poll(0)}
        for number in [number for number, reader in _readers.items() if reader in ended]:
            os.close(_readers.pop(number))
        return any(number in numbers for number in _readers)


def _before() -> None:
    global count
    _lock.acquire()
    alive(range(0))
    _readers[count] = _forking.writer = -1
    with suppress(OSError):
        _readers[count], _forking.writer = os.pipe()
    count += 1


def _in_parent() -> None:
    if _forking.writer >= 0:
        os.close(_forking.writer)
    _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
