"""Remote shards: downloaded once into the cache and checked, or else read by range."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from shardloader.errors import RefusedError
from shardloader.formats.arrow.ipc_index import FILE_MAGIC, STREAM_MAGIC
from shardloader.formats.info import ShardInfo
from shardloader.formats.manifest import checksum
from shardloader.formats.storage.cache import DownloadCache, cache_folder
from shardloader.formats.storage.content import Content, open_content
from shardloader.formats.storage.remote import BadDownload, RemoteContent, request, stat

# Up to this size, one request for the whole file beats several for its headers.
_ONE_REQUEST_BYTES = 1 << 20
_SUFFIXES = re.compile(r"(\.\w{1,8}){1,2}$")


class Download:
    """A URL's entry in the cache. Its name changes whenever the remote file does."""

    def __init__(self, url: str, expected: ShardInfo | None) -> None:
        self._url = url
        self._cache = DownloadCache()
        self._checksum = expected.checksum if expected else None
        self._size: int | None
        if expected and expected.checksum:
            self._size, identity = expected.file_bytes, expected.checksum
        else:
            self._size, identity = stat(url)
        suffixes = _SUFFIXES.search(url.partition("?")[0].partition("::")[0])
        self.name = hashlib.sha256(identity.encode()).hexdigest()[:40]
        self.name += suffixes[0] if suffixes else ""

    @contextmanager
    def content(self, headers_only: bool) -> Iterator[Content]:
        size = self._size or 0
        by_range = size > self._cache.capacity or (headers_only and size > _ONE_REQUEST_BYTES)
        if by_range and not self._cache.has(self.name):
            with RemoteContent(self._url, size) as remote:
                if remote.serves_ranges() and not _is_arrow(remote):
                    yield remote
                    return
        with self.local() as path, open_content(path, transient=True) as content:
            yield content

    def read(self, offset: int, count: int) -> bytes:
        """One range of a file that `content` has opened before."""
        size = self._size or 0
        by_range = size > self._cache.capacity and not self._cache.has(self.name)
        with RemoteContent(self._url, size) if by_range else self.content(False) as content:
            return content.read(offset, count, "a member")

    @contextmanager
    def local(self) -> Iterator[str]:
        if not self._cache.has(self.name):
            self._check_fits(self._size or 0)
        with self._cache.hold(self.name, self._size, self._download) as path:
            yield path

    def _check_fits(self, size: int) -> None:
        if size > self._cache.capacity:
            raise RefusedError(
                f"{self._url}: it has {size:,} bytes or more, and the download cache may "
                f"hold {self._cache.capacity:,}; raise SHARDLOADER_CACHE_BYTES"
            )

    def _download(self, target: str) -> None:
        try:
            request(self._url, partial(self._attempt, target))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            needs = f" (it needs {self._size:,} bytes)" if self._size else ""
            raise RefusedError(
                f"{self._url}: the disk of the download cache {cache_folder()} is full"
                f"{needs}; lower SHARDLOADER_CACHE_BYTES, or set SHARDLOADER_CACHE to another disk"
            ) from error

    def _attempt(self, target: str, system: Any, path: str) -> None:
        from fsspec.callbacks import Callback

        if system.async_impl:  # These fetch several pieces at once, or keep one connection.
            system.get_file(path, target, callback=Callback(hooks={"limit": self._watch}))
        else:
            # Without blocks, the Hub sends a file in one request. It limits their number.
            options = {"block_size": 0} if self._url.startswith("hf://") else {}
            with system.open(path, "rb", **options) as source, open(target, "wb") as file:
                shutil.copyfileobj(source, file, 1 << 20)
        size = os.path.getsize(target)
        if self._size is not None and size != self._size:
            dropped = system.info(path).get("size") != size
            kind = ConnectionError if dropped else BadDownload
            raise kind(f"{size:,} bytes arrived where {self._size:,} were expected")
        if self._checksum and checksum(target) != self._checksum:
            raise BadDownload("its checksum is not the manifest's")

    def _watch(self, total: int | None, arrived: int, **_: Any) -> None:
        """Stop a server that sends more than there is room for."""
        self._check_fits(arrived)
        if self._size is not None and arrived > self._size:
            raise BadDownload(f"more than the {self._size:,} bytes expected arrived")


def _is_arrow(content: Content) -> bool:
    """Arrow's metadata are spread all over the file, which pyarrow wants whole."""
    return content.head(len(FILE_MAGIC)).startswith((FILE_MAGIC, STREAM_MAGIC))
