"""Keeps large files mapped, since mapping one anew costs far more than copying a patch."""

import os
from weakref import WeakValueDictionary

from shardloader.collate.decoders.base import Decoder
from shardloader.errors import DataError
from shardloader.formats.storage.content import damaged, errors_with_path
from shardloader.memory import libc
from shardloader.memory.host import default_budget
from shardloader.memory.mapping import Mapping, arm_guard, native_guard

#: Without the guard, a file that is cut short under its mapping would end the process.
CAN_MAP = bool(native_guard and libc.AVAILABLE)
_MOST_FILES = 1024


class MappedFile:
    """After reading its `memory`, ask whether it is still `whole`."""

    def __init__(self, path: str, size: int, stamp: int | None) -> None:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if os.fstat(file).st_size != size:
                raise changed()
            self._mapping = mapping = Mapping(file, 0, size, "read")
        finally:
            os.close(file)
        mapping.slot = native_guard.watch(mapping.address, size)
        self.stamp, self.memory = stamp, mapping.array()

    @property
    def whole(self) -> bool:
        return not native_guard.damaged(self._mapping.slot)


class MappedFiles:
    """The first files stay mapped, up to `max_bytes` in all, and others only while being read."""

    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes, self._bytes = max_bytes, 0
        self._kept: dict[str, MappedFile] = {}

    def open(self, path: str, size: int, stamp: int | None) -> MappedFile:
        """The file whose header was read with this size and stamp. With none it is mapped anew."""
        arm_guard()
        kept = self._kept.get(path)
        if kept and stamp is not None and kept.stamp == stamp and kept.whole:
            return kept
        try:
            file = MappedFile(path, size, stamp)
        except OSError:
            with errors_with_path(path):
                raise
        self.max_bytes = self.max_bytes or default_budget()
        if stale := self._kept.pop(path, None):
            self._bytes -= stale.memory.nbytes
        if len(self._kept) < _MOST_FILES and self._bytes + size <= self.max_bytes:
            self._kept[path], self._bytes = file, self._bytes + size
        return file


_shared: WeakValueDictionary[int, MappedFiles] = WeakValueDictionary()


def mapped_files_of(decoder: Decoder) -> MappedFiles:
    """A field's windows share them, so that the mappings last for as long as any window does."""
    return _shared.setdefault(id(decoder), MappedFiles(decoder._max_bytes))


def changed() -> DataError:
    return damaged("the file changed while it was being read")
