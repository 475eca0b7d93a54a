"""The download cache: one folder, capped in size, shared by a user's threads and processes.

File locks do all the coordination, because the kernel frees them when a process is killed. A
reader holds a shared lock on its file, a downloader an exclusive lock on its `.part` file, and
eviction takes only what it can lock without waiting. A lock belongs to one opening of a file, so
threads exclude each other as processes do.
"""

import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from shardloader.errors import ConfigError

DEFAULT_CAPACITY = 32 << 30
# Evicting a little more than is needed spares the next downloads a scan of the folder.
_EVICT_TO = 0.9
_TALLY = ".tally"
_PART = re.compile(r".*\.(\d+)\.part")
_open_files: set[BinaryIO] = set()
_opening = threading.RLock()  # held across a fork, so that the child's set is exact


def cache_folder() -> Path:
    """The folder for downloads and other files that can be made again. It may not exist yet."""
    if chosen := os.environ.get("SHARDLOADER_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardloader").expanduser()


class DownloadCache:
    def __init__(self) -> None:
        self._folder = cache_folder() / "downloads"
        try:
            self._folder = _private(self._folder)
            open(self._folder / _TALLY, "ab").close()
        except OSError as error:
            raise ConfigError(
                f"the download cache {self._folder} cannot be written, or kept from other users "
                f"({error.strerror}); set SHARDLOADER_CACHE to a folder of your own"
            ) from error
        self.capacity = _capacity(self._folder)

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    @contextmanager
    def hold(self, name: str, size: int | None, download: Callable[[str], None]) -> Iterator[str]:
        """The path of a cached file, safe from eviction. One caller downloads it if need be."""
        path = self._folder / name
        while True:
            with ExitStack() as held:
                if _hold_cached(held, path, size) or self._download(held, path, size, download):
                    yield str(path)
                    return

    def _download(
        self, held: ExitStack, path: Path, size: int | None, download: Callable[[str], None]
    ) -> bool:
        """Download the file and lock it in `held`. False means that another caller came first."""
        part = path.with_name(f"{path.name}.{size or 0}.part")
        file = held.enter_context(_open(part, "a+b"))
        if not _lock(file, exclusive=True, wait=False):
            _lock(file, exclusive=False)
            return False
        if not _is_at(file, part):
            return False
        try:
            if path.exists():
                return False
            self._make_room(size or 0)
            download(str(part))
            if size is None:
                self._make_room(part.stat().st_size)
            os.fsync(file.fileno())
            part.replace(path)
        finally:
            _unlink_own(file, part)
        _lock(file, exclusive=False)
        return _is_at(file, path)

    def _make_room(self, size: int) -> None:
        """The tally may run too high, never too low; a scan corrects it when it reaches the cap."""
        with _open(self._folder / _TALLY, "a+b") as tally:
            _lock(tally, exclusive=True)
            tally.seek(0)
            text = tally.read()
            used = int(text) + size if text.isdigit() else None
            if used is None or used > self.capacity:
                used = self._evict()
            tally.truncate(0)
            tally.write(b"%d" % used)

    def _evict(self) -> int:
        """Delete dead downloads and the least recently used files. Returns the bytes left."""
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                stat, part = path.stat(), _PART.fullmatch(path.name)
                size = max(stat.st_size, int(part[1]) if part else 0)
                if path.name != _TALLY:
                    files.append((not part, stat.st_mtime_ns, size, path))
        used = sum(size for _, _, size, _ in files)
        goal = self.capacity * _EVICT_TO if used > self.capacity else used
        for whole, _, size, path in sorted(files):
            if whole and used <= goal:
                break
            with suppress(OSError), _open(path, "r+b") as file:
                if _lock(file, exclusive=True, wait=False) and _unlink_own(file, path):
                    used -= size
        return used


def _private(folder: Path) -> Path:
    """Make a folder that only this user may enter: this one, or if it is another's, a sibling."""
    with suppress(FileNotFoundError, AttributeError):  # Windows has no user numbers
        if folder.stat().st_uid != os.geteuid():
            folder = folder.with_name(f"{folder.name}-{os.geteuid()}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def _capacity(folder: Path) -> int:
    text = os.environ.get("SHARDLOADER_CACHE_BYTES")
    if not text:
        return min(DEFAULT_CAPACITY, shutil.disk_usage(folder).total // 4)
    match = re.fullmatch(r"(\d+) ?([KMGT]?)(I?B)?", text.strip().upper())
    if not match:
        raise ConfigError(f"SHARDLOADER_CACHE_BYTES must be a size such as 50G, not {text!r}")
    return int(match[1]) << 10 * " KMGT".index(match[2] or " ")


def _hold_cached(held: ExitStack, path: Path, size: int | None) -> bool:
    with suppress(FileNotFoundError), ExitStack() as undo:
        file = undo.enter_context(_open(path, "rb"))
        _lock(file, exclusive=False)
        if size is not None and os.fstat(file.fileno()).st_size != size:
            _unlink_own(file, path)
        if _is_at(file, path):
            with suppress(PermissionError):
                os.utime(path)
            held.enter_context(undo.pop_all())
            return True
    return False


@contextmanager
def _open(path: Path, mode: Literal["rb", "r+b", "a+b"]) -> Iterator[BinaryIO]:
    """A file to lock. A forked child closes it, or would keep the lock for as long as it lived."""
    with _opening:
        file = open(path, mode, buffering=0)  # noqa: SIM115
        _open_files.add(file)
    try:
        yield file
    finally:
        with _opening:
            file.close()
            _open_files.discard(file)


def _close_in_child() -> None:
    while _open_files:
        _open_files.pop().close()


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _opening.acquire(),  # by name, since a fork gets a new lock
        after_in_parent=lambda: _opening.release(),
        after_in_child=_close_in_child,
    )


def _is_at(file: BinaryIO, path: Path) -> bool:
    """A file may have been renamed or evicted between its opening and its locking."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _unlink_own(file: BinaryIO, path: Path) -> bool:
    if own := _is_at(file, path):
        path.unlink(missing_ok=True)
    return own


def _lock(file: BinaryIO, *, exclusive: bool, wait: bool = True) -> bool:
    if sys.platform == "win32":
        raise ConfigError("the download cache needs POSIX file locks; copy the shards to a folder")
    import fcntl

    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    try:
        fcntl.flock(file, mode if wait else mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
