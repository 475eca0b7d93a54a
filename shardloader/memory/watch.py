"""Notices that a mapped file has changed while its rows are in use."""

import os
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from shardloader.errors import DataError
from shardloader.memory import guard, stamps
from shardloader.memory.mapping import FileStamp, Mapping, damaged_file

# With more files than this, checks are spaced to take a tenth of the time at most.
_FEW_FILES = 128
_SECONDS_A_FILE = 2e-5


class FileWatch:
    """`arrays` are the views or mappings of the files, which the guard may have marked."""

    def __init__(
        self, files: Iterable[FileStamp], arrays: Sequence[NDArray[Any] | Mapping] = ()
    ) -> None:
        self._files, self._arrays = sorted(set(files)), arrays
        self.paths = tuple(os.fsencode(file.path) for file in self._files)
        self._versions = [file.version for file in self._files]
        self._due, self._faults = 0.0, 0

    def due(self) -> bool:
        """Whether to look at the files now."""
        if len(self._files) > _FEW_FILES:
            if (now := perf_counter()) < self._due:
                return False
            self._due = now + _SECONDS_A_FILE * len(self._files)
        return True

    def changed(self, look: bool = True, versions: list[int] | None = None) -> dict[str, DataError]:
        """The error of each file that has changed. The caller may have just seen `versions`."""
        errors: dict[str, DataError] = {}
        if (faults := guard.faults()) != self._faults:
            for file in filter(None, map(damaged_file, self._arrays)):
                errors[file.path] = file.error("was cut short")
        if errors or (look and versions != self._versions):
            for number, file in enumerate(self._files):
                try:
                    self._versions[number] = stamps.verify(file)
                except DataError as error:
                    errors[file.path] = error
        if errors:
            self._due = 0.0
        else:
            self._faults = faults
        return errors
