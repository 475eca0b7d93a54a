"""The few things that listing asks of a file system, and the local one's answers."""

import glob
import os
from abc import ABC, abstractmethod

from shardloader.errors import DataError


class Place(ABC):
    """A file system. Paths are absolute, and a remote one's are whole URLs."""

    @abstractmethod
    def kind(self, path: str) -> str | None:
        """What is there: "file", "folder" or None."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder itself."""

    @abstractmethod
    def glob(self, root: str, pattern: str) -> dict[str, bool]:
        """Like `entries`, for the paths under `root` that match. `root` is taken literally."""

    @abstractmethod
    def load(self, path: str, limit: int) -> bytes | None:
        """A small file's bytes, or None if there is no such file."""

    @abstractmethod
    def join(self, folder: str, name: str) -> str: ...

    @abstractmethod
    def split(self, path: str) -> tuple[str, str]: ...


class LocalPlace(Place):
    def kind(self, path: str) -> str | None:
        return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else None

    def entries(self, folder: str) -> dict[str, bool]:
        with os.scandir(folder) as found:
            return {entry.name: entry.is_dir() for entry in found}

    def glob(self, root: str, pattern: str) -> dict[str, bool]:
        matches = glob.glob(pattern, root_dir=root, recursive=True)
        return {
            name.replace(os.sep, "/").rstrip("/"): os.path.isdir(os.path.join(root, name))
            for name in matches
        }

    def load(self, path: str, limit: int) -> bytes | None:
        try:
            with open(path, "rb") as file:
                check_size(path, os.fstat(file.fileno()).st_size, limit)
                return file.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)


def check_size(path: str, size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"{path}: the file has {size:,} bytes, and the limit is {limit:,}; "
            "split the corpus over several folders"
        )


def locate(source: str | os.PathLike[str]) -> tuple[Place, str]:
    """The file system of a path or URL, and its absolute form there."""
    path = os.fspath(source)
    return LocalPlace(), os.path.abspath(os.path.expanduser(path))
