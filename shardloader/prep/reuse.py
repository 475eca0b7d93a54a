"""Tells whether a folder holds a whole corpus, and whether a call at the same time made it."""

import time
from pathlib import Path

from shardloader.errors import ShardloaderError
from shardloader.formats.manifest import read_manifest
from shardloader.formats.storage.listing import INCOMPLETE
from shardloader.memory.host import processes
from shardloader.prep.saved import RECORD, SavedSettings, read_saved

_Stamp = tuple[int, int]  # the inode of a prep.json, and when it was written
_returned: set[_Stamp | None] = set()  # the corpora that calls in this process have returned


def finished_record(folder: Path, splits: list[str]) -> SavedSettings | None:
    """The saved settings of the corpus in a folder. None if a shard is missing or cut short."""
    try:
        for split in (folder / name for name in splits):
            infos = read_manifest(split)
            if not infos or (split / INCOMPLETE).exists():
                return None
            if any((split / name).stat().st_size != infos[name].file_bytes for name in infos):
                return None
        return read_saved(folder) if (folder / RECORD).exists() else None
    except (OSError, ShardloaderError):
        return None


class CorpusWatch:
    """Notices that another call has finished a corpus since this one began."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / RECORD
        self._before = self._stamp()

    def is_new(self) -> bool:
        stamp = self._stamp()
        if stamp is None or stamp != self._before:
            return stamp is not None
        # A slow rank may make its call only after another has done the work.
        is_late = processes() > 1 and stamp not in _returned
        return is_late and stamp[1] / 1e9 > _start_time()

    def note_returned(self) -> None:
        _returned.add(self._stamp())

    def _stamp(self) -> _Stamp | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


def _start_time() -> float:
    """When this process began. psutil's value can be a second early, as it rounds the boot time."""
    import psutil  # slow to import, and needed only with several ranks

    started: float = psutil.Process().create_time()
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return started
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (started - float(psutil.boot_time()))
    return time.time() - age
