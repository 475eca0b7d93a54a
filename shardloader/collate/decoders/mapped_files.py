"""Keeps large files mapped, since mapping one anew costs far more than copying a patch."""

import os
from collections.abc import Callable
from typing import Any

from shardloader.errors import DataError
from shardloader.formats.storage.content import damaged, errors_with_path
from shardloader.memory import libc
from shardloader.memory.host import default_budget
from shardloader.memory.mapping import Mapping, arm_guard, native_guard, version_of

#: Without the guard, a file that is cut short under its mapping would end the process.
CAN_MAP = bool(native_guard and libc.AVAILABLE)
_MOST_FILES = 1024


class MappedFiles:
    """It lasts as long as its window. The first files stay mapped, up to `max_bytes` in all, and
    any other only while it is read."""

    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes, self._bytes = max_bytes, 0
        self._kept: dict[str, tuple[int, Mapping, Any]] = {}

    def read(self, path: str, size: int, use: Callable[[Any], None]) -> None:
        """Call `use` with the bytes of a file, which must still have this size."""
        try:
            kept = self._kept.get(path)
            if not kept or kept[0] != version_of(os.stat(path)):
                kept = self._mapped(path, size)
        except OSError:
            with errors_with_path(path):
                raise
        _, mapping, memory = kept
        arm_guard()
        use(memory)
        if native_guard.damaged(mapping.slot):
            self._kept.pop(path, None)
            raise changed()

    def _mapped(self, path: str, size: int) -> tuple[int, Mapping, Any]:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if (status := os.fstat(file)).st_size != size:
                raise changed()
            mapping = Mapping(file, 0, size, "read")
        finally:
            os.close(file)
        mapping.slot = native_guard.watch(mapping.address, size)
        kept = version_of(status), mapping, mapping.array()
        self.max_bytes = self.max_bytes or default_budget()
        self._kept.pop(path, None)
        if len(self._kept) < _MOST_FILES and self._bytes + size <= self.max_bytes:
            self._kept[path], self._bytes = kept, self._bytes + size
        return kept


def changed() -> DataError:
    return damaged("the file changed while it was being read")
