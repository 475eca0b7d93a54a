"""What a fork inherits: locks that other threads held, and the batches that it was born with.

It gets new locks. To tell for how long it shares the batches, it also inherits the writing end of
a pipe, which reads as closed once it has exited or exec'd.
"""

import os
import select
import sys
import threading
from contextlib import suppress
from functools import cached_property

count = 0
_readers: dict[int, int] = {}  # by fork number; -1 where no pipe could be had
_forking = threading.local()
_lock = threading.RLock()
_watching = False
#: Packages whose modules or classes have locks that our threads take.
_WITH_LOCKS = ("shardloader", "soundfile")
_NEW_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


def watch() -> None:
    """Start counting forks. A process that leases no memory pays nothing."""
    global _watching
    if not _watching:
        _watching = True
        os.register_at_fork(before=_before, after_in_parent=_in_parent)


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


def _renew_locks() -> None:
    """Replace the locks of modules and classes, among them that of each `cached_property` on Python
    3.11. Those of objects are left: a fork does not use the workers and readers that have them."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _WITH_LOCKS and module is not None:
            classes = [value for value in vars(module).values() if issubclass(type(value), type)]
            for owner in (module, *(own for own in classes if own.__module__ == name)):
                _renew_locks_of(owner)


def _renew_locks_of(owner: object) -> None:
    for name, value in list(vars(owner).items()):
        if make := _NEW_LOCKS.get(type(value)):
            setattr(owner, name, make())
        elif type(value) is cached_property:
            _renew_locks_of(value)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
