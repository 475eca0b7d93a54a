"""Tells a file whose content has changed from one that was only touched or copied.

A file is watched by its `version`, which one `stat` gives. Only when that moves is it read again.
"""

import hashlib
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from io import FileIO
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from shardloader.errors import DataError, ran_out
from shardloader.memory.mapping import (
    FileStamp,
    FileStatus,
    Mapping,
    arm_guard,
    damaged_file,
    guard_faults,
    look_at,
    remap,
    version_of,
)

# Files without a manifest's checksum are summed whole if together they are this small. Reading
# more would delay the first batch, so larger ones are sampled.
WHOLE_BYTES = 16 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_DIFFERS = "its checksum differs; put it back, or make a new loader if it was changed on purpose"
_UNKNOWN = (
    "it has no checksum to show whether its content is the same; make a new loader, and to allow "
    "equal copies in future, run `shardloader index` on its folder first"
)


class _Seen(NamedTuple):
    version: int
    problem: str = ""


_seen: dict[FileStamp, _Seen] = {}  # only files whose version has moved
_lock = threading.RLock()
#: Counts files that were replaced by copies. What was read meanwhile must be read again.
replaced = 0


def stamp_files(files: Sequence[FileStamp], whole: bool, since: int = 0) -> list[FileStamp]:
    """The files with their present versions, and each with a checksum. One with a manifest's that
    has changed after the time `since` gets no version, so that it is checked."""
    since, unsummed = since or time.time_ns(), not all(file.checksum for file in files)
    found = look_at([file.path for file in files], _SAMPLES * _SAMPLE_BYTES * unsummed)
    return [_stamp(file, own, whole, since) for file, own in zip(files, found, strict=True)]


def _stamp(file: FileStamp, found: FileStatus | None, whole: bool, since: int) -> FileStamp:
    try:
        status = found if found and found.st_size == file.size else file.check()
        version = version_of(status) * (not file.checksum or status.st_ctime_ns <= since)
        seen = file.path, file.size, version, status.st_ino
        if file.checksum:
            return FileStamp(*seen, file.checksum)
        content = status.content if isinstance(status, FileStatus) else None
        checksum = _summed(*seen, whole) if content is None else f"whole:{zlib.crc32(content)}"
        return FileStamp(*seen, checksum, status.st_mtime_ns)
    except (DataError, OSError) as error:
        if ran_out(error):
            raise
        return file  # whoever reads it says what is wrong


@lru_cache(4096)
def _summed(path: str, size: int, version: int, inode: int, whole: bool) -> str:
    with FileIO(path) as stream:
        return _checksum(stream, size, "whole" if whole else "sample")


def _checksum(stream: FileIO, size: int, kind: str) -> str:
    if kind == "sha256":
        return f"sha256:{hashlib.file_digest(stream, kind).hexdigest()}"
    crc = 0
    if kind == "whole" or size <= _SAMPLES * _SAMPLE_BYTES:
        for _ in range(0, size, 1 << 20):
            crc = zlib.crc32(stream.read(min(size, 1 << 20)), crc)
        return f"whole:{crc}"
    for number in range(_SAMPLES):
        stream.seek((size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
        crc = zlib.crc32(stream.read(_SAMPLE_BYTES), crc)
    return f"sample:{crc}"


def verify(file: FileStamp) -> int:
    """The file's present version. Raises DataError unless it still has its stamp's content."""
    version = version_of(file.check())
    if not file.checksum or (version == file.version and file not in _seen):
        return version
    with _lock:
        seen = _seen.get(file) or _Seen(file.version)
        if seen.version != version:
            _seen[file] = seen = _read_again(file)
    if seen.problem:
        raise DataError(
            f"{file.path}: the file was overwritten or replaced while in use, and {seen.problem}"
        )
    return seen.version


def _read_again(file: FileStamp) -> _Seen:
    global replaced
    kind = file.checksum.partition(":")[0]
    try:
        with open(file.path, "rb", buffering=0) as stream:
            now = os.fstat(stream.fileno())
            # `touch` sets the time of access too, and a write does not.
            written = now.st_mtime_ns != file.modified and now.st_atime_ns < now.st_mtime_ns
            if kind == "sample" and written:
                return _Seen(version_of(now), _UNKNOWN)
            if _checksum(stream, file.size, kind) != file.checksum or now.st_size != file.size:
                return _Seen(version_of(now), _DIFFERS)
            # The file that it replaced may have been damaged first.
            replaced += remap(file, stream.fileno(), now.st_ino)
    except OSError as error:
        if ran_out(error):
            raise
        raise file.error(f"became unreadable ({error.strerror})") from error
    return _Seen(version_of(now))


# With more files than this, checks are spaced to take a tenth of the time at most.
_FEW_FILES = 128
_SECONDS_A_FILE = 2e-5


class FileWatch:
    """`arrays` are the views or mappings of the files, which the guard may have marked. Many files
    are due `rarity` times less often than usual."""

    def __init__(
        self,
        files: Iterable[FileStamp],
        arrays: Sequence[NDArray[Any] | Mapping] = (),
        rarity: int = 1,
    ) -> None:
        self._files, self._arrays = sorted(set(files)), arrays
        self.paths = tuple(os.fsencode(file.path) for file in self._files)
        self._versions = [file.version for file in self._files]
        self._due, self._faults = 0.0, 0
        self._interval = _SECONDS_A_FILE * len(self._files) * rarity

    def due(self) -> bool:
        """Whether to look at the files now."""
        if len(self._files) > _FEW_FILES:
            if (now := perf_counter()) < self._due:
                return False
            self._due = now + self._interval
        return True

    def changed(self, look: bool = True, versions: list[int] | None = None) -> dict[str, DataError]:
        """The error of each file that has changed. The caller may have just seen `versions`."""
        errors: dict[str, DataError] = {}
        if (faults := guard_faults()) != self._faults:
            for file in filter(None, map(damaged_file, self._arrays)):
                errors[file.path] = file.error("was cut short")
        if look and versions is None:
            versions = [version_of(own) if own else -1 for own in look_at(self.paths)]
        if errors or (look and versions != self._versions):
            for number, file in enumerate(self._files):
                try:
                    self._versions[number] = verify(file)
                except DataError as error:
                    errors[file.path] = error
        if errors:
            self._due = 0.0
        else:
            self._faults = faults
        return errors


T = TypeVar("T")


def with_unchanged_files(
    make: Callable[[dict[str, DataError], bool], tuple[T, list[int] | None]],
    watch: FileWatch,
    changed: dict[str, DataError],
    *,
    skip: bool,
    check_first: bool,
) -> T:
    """The result of a call of `make` during which no file changed.

    Only a check after the rows are read shows that they were whole. `check_first` adds one before,
    for when the guard does not watch the files, or a user's function would see damaged rows.

    A change is raised, or with `skip` recorded in `changed` by path. `make` gets those errors, and
    whether the files are due for a check. It may return their versions, if it has read them."""
    arm_guard()
    look = watch.due()

    def record(errors: dict[str, DataError]) -> None:
        if errors and not skip:
            raise next(iter(errors.values()))
        changed.update(errors)

    if check_first:
        record(watch.changed(look))
    while True:
        known, before = dict(changed), replaced
        result, versions = make(known, look)
        record(watch.changed(look, versions))
        if len(changed) == len(known) and before == replaced:
            return result
