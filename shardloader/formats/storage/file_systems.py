"""The few things that listing asks of a file system: local, an object store, or HTTP."""

import functools
import logging
import os
import posixpath
import re
from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from shardloader.errors import DataError, redacted
from shardloader.formats.storage.remote import begin_listing, details, fetch, request

MANIFEST = "manifest.json"
ROW_LENGTHS = "manifest.lengths"
MANIFEST_FILES = (MANIFEST, ROW_LENGTHS)

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
_LINK = re.compile(r"""(?i)<a\s(?:[^>]*?\s)?href=(?:"([^"]*)"|'([^']*)')""")


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


class FileSystem(ABC):
    """A file system. Paths are absolute, and a remote one's are whole URLs."""

    @abstractmethod
    def kind(self, path: str) -> str | None:
        """Whether the path is a "file" or a "folder", or None if it does not exist."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder itself."""

    @abstractmethod
    def load(self, path: str, limit: int) -> bytes | None:
        """A small file's bytes, or None if there is no such file."""

    @abstractmethod
    def join(self, folder: str, name: str) -> str: ...

    @abstractmethod
    def split(self, path: str) -> tuple[str, str]: ...


class LocalFileSystem(FileSystem):
    def kind(self, path: str) -> str | None:
        return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else None

    def entries(self, folder: str) -> dict[str, bool]:
        with os.scandir(folder) as found:
            return {entry.name: entry.is_dir() for entry in found}

    def load(self, path: str, limit: int) -> bytes | None:
        try:
            with open(path, "rb") as file:
                _check_size(path, os.fstat(file.fileno()).st_size, limit)
                return file.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)


class RemoteFileSystem(FileSystem):
    """Anything that fsspec opens."""

    tail_mark = "::"
    """The part of a URL after this mark, here an outer URL, is the same for every file in it."""

    def kind(self, path: str) -> str | None:
        begin_listing(path)
        try:
            return "folder" if details(path)["type"] == "directory" else "file"
        except FileNotFoundError:
            return None
        except PermissionError:
            # To a reader who is limited to a prefix, S3 says this of every key that is not there.
            if self._names(path) or self._has_manifest(path):
                return "folder"
            if any(sign in self._cut(path)[0] for sign in "*?["):
                return None
            raise

    def entries(self, folder: str) -> dict[str, bool]:
        def names(system: Any, path: str) -> dict[str, bool]:
            return {
                posixpath.basename(name): entry["type"] == "directory"
                for entry in system.ls(path, detail=True)
                if (name := entry["name"].rstrip("/")) != path.rstrip("/")
            }

        try:
            return request(folder, names)
        except PermissionError:
            if self._has_manifest(folder):
                return {}  # The manifest names the shards.
            raise

    def load(self, path: str, limit: int) -> bytes | None:
        try:
            size = details(path).get("size")
        except FileNotFoundError:
            return None
        except PermissionError:  # Some stores say this of a file that is not there.
            folder, name = self.split(path)
            names = self._names(folder)
            if name in names:
                raise
            if name == MANIFEST and not names:
                _warn_unchecked(redacted(path))
            return None
        _check_size(path, size or 0, limit)
        return fetch(path)

    def join(self, folder: str, name: str) -> str:
        head, mark, tail = self._cut(folder)
        return f"{head}{'' if head.endswith('/') else '/'}{name}{mark}{tail}"

    def split(self, path: str) -> tuple[str, str]:
        head, mark, tail = self._cut(path)
        scheme, _, inner = head.partition("://")
        folder, _, name = inner.rstrip("/").rpartition("/")
        return f"{scheme}://{folder}{mark}{tail}", name

    def _names(self, folder: str) -> dict[str, bool]:
        """The entries, or none if the folder cannot be listed."""
        try:
            return self.entries(folder)
        except (FileNotFoundError, PermissionError):
            return {}

    def _has_manifest(self, folder: str) -> bool:
        try:
            details(self.join(folder, MANIFEST))
        except (FileNotFoundError, PermissionError):
            return False
        return True

    def _cut(self, url: str) -> tuple[str, str, str]:
        scheme, _, rest = url.partition("://")
        head, mark, tail = rest.partition(self.tail_mark)
        return f"{scheme}://{head}", mark, tail


class HttpFileSystem(RemoteFileSystem):
    """HTTP has no folders. An index page stands for one, and so does a manifest."""

    tail_mark = "?"

    def kind(self, path: str) -> str | None:
        inner = urlsplit(path).path
        if "*" in inner:
            return None
        if inner.endswith("/") or not inner:
            return "folder"
        try:
            found = details(path)
        except (FileNotFoundError, PermissionError) as error:
            if self._has_manifest(path):
                return "folder"
            if isinstance(error, PermissionError):
                raise
            return None
        # Some servers call everything HTML, so a name with a suffix is believed over that.
        like_folder = found.get("url", "").endswith("/") or not posixpath.splitext(inner)[1]
        return "folder" if like_folder and found.get("mimetype") == "text/html" else "file"

    def entries(self, folder: str) -> dict[str, bool]:
        page = self.join(folder, "")
        try:
            links = request(page, lambda system, _: _links(system, page))
        except FileNotFoundError:
            return {}
        except PermissionError:
            if self._has_manifest(folder):
                return {}
            raise
        inside = urlsplit(page).path
        paths = {unquote(urlsplit(link).path).removeprefix(unquote(inside)) for link in links}
        names = {path.removeprefix("./").removesuffix("/"): path.endswith("/") for path in paths}
        return {name: kind for name, kind in names.items() if name.strip(".") and "/" not in name}

    def join(self, folder: str, name: str) -> str:
        return super().join(folder, quote(name, safe="/*"))

    def split(self, path: str) -> tuple[str, str]:
        folder, name = super().split(path)
        return folder, unquote(name)


def _links(system: Any, page: str) -> list[str]:
    import html

    if "?" not in page:
        return list(system.ls(page, detail=False))
    # fsspec would add each link to the end of the URL, and so to its query.
    found = _LINK.findall(system.cat_file(page).decode(errors="ignore"))
    links = (urljoin(page, html.unescape("".join(link))) for link in found)
    return [link for link in links if urlsplit(link).hostname == urlsplit(page).hostname]


@functools.cache
def _warn_unchecked(path: str) -> None:
    logging.getLogger("shardloader").warning(
        "%s: the manifest is forbidden or missing, so the shards cannot be checked against their "
        "checksums; if there is one, allow reading it",
        path,
    )


def _check_size(path: str, size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"{path}: the file has {size:,} bytes, and the limit is {limit:,}; "
            "split the corpus over several folders"
        )


def locate(source: str | os.PathLike[str]) -> tuple[FileSystem, str]:
    """The file system of a path or URL, and its absolute form there."""
    path = os.fspath(source)
    if path.startswith("file://"):
        path = path.removeprefix("file://")
    elif is_url(path):
        return HttpFileSystem() if is_http(path) else RemoteFileSystem(), path
    return LocalFileSystem(), os.path.abspath(os.path.expanduser(path))
