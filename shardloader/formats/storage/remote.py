"""URLs: their fsspec file systems, retries with back-off, and reads by range."""

import errno
import logging
import os
import random
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.storage.content import SMALL_BYTES, Content

DEFAULT_RETRIES = 5
FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 30
_SILENCE_SECONDS = 60
_LONGEST_READ_AHEAD = 16 << 20
_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")
_INSTALL = {"s3": "shardloader[s3]", "http": "shardloader[http]", "https": "shardloader[http]"}
# Not the global generator: its draws belong to the user's stream.
_jitter = random.SystemRandom()

T = TypeVar("T")


class RemoteFile(NamedTuple):
    size: int | None
    version: str
    """Whatever the server says that changes when the file does."""


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def file_system(url: str) -> tuple[Any, str]:
    """A URL's file system, and its path there."""
    import fsspec

    protocol = url.partition(":")[0]
    try:
        system, path = fsspec.core.url_to_fs(url, **(_http_options(url) if is_http(url) else {}))
    except ImportError as error:
        remedy = f"; run `pip install '{_INSTALL[protocol]}'`" if protocol in _INSTALL else ""
        raise ConfigError(f"{url}: a package is missing ({error}){remedy}") from error
    except ValueError as error:
        raise ConfigError(f"{url}: fsspec cannot open this URL ({error})") from error
    system.invalidate_cache()
    return system, path


def _http_options(url: str) -> dict[str, Any]:
    import aiohttp
    import fsspec

    # aiohttp's default gives up on any download after five minutes, however well it is going.
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    configured = fsspec.config.conf.get("https", {}) | fsspec.config.conf.get("http", {})
    client = {"timeout": timeout} | configured.get("client_kwargs", {})
    # Quoting a signed URL again would break its signature.
    return {"client_kwargs": client, "encoded": "?" in url}


def retrying(url: str, attempt: Callable[[], T]) -> T:
    """Call `attempt` until it works. A missing or forbidden file raises its OSError at once."""
    retries = _retries()
    done = 0
    while True:
        try:
            return attempt()
        except (ConfigError, DataError):
            raise
        except Exception as caught:  # Each file system has errors of its own.
            error = _real_cause(url, caught)
            _raise_if_final(error)
            cause = f"{type(error).__name__}: {error}"
            if done == retries:
                raise DataError(
                    f"{url}: the transfer failed {done + 1} times ({cause}); check the file and "
                    "the connection, or raise SHARDLOADER_RETRIES"
                ) from caught
        delay = min(FIRST_DELAY_SECONDS * 2 ** min(done, 20), _LONGEST_DELAY_SECONDS)
        logging.getLogger("shardloader").warning("%s: trying again after %s", url, cause)
        time.sleep(delay * _jitter.uniform(0.5, 1))
        done += 1


def _retries() -> int:
    text = os.environ.get("SHARDLOADER_RETRIES") or str(DEFAULT_RETRIES)
    if not text.isdecimal():
        raise ConfigError(f"SHARDLOADER_RETRIES must be a whole number, not {text!r}")
    return int(text)


def _real_cause(url: str, error: Exception) -> BaseException:
    # Over HTTP, fsspec reports every failure to get a file's size as a missing file.
    hidden = is_http(url) and isinstance(error, FileNotFoundError)
    return (error.__cause__ or error) if hidden else error


def _raise_if_final(error: BaseException) -> None:
    status = getattr(error, "status", None)
    if isinstance(status, int) and 400 <= status < 500 and status not in (408, 429):
        if status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, f"HTTP status {status}")
        raise PermissionError(errno.EACCES, f"HTTP status {status}; check the URL and credentials")
    if "Credentials" in type(error).__name__:
        raise PermissionError(errno.EACCES, f"{error}; for a public bucket, set FSSPEC_S3_ANON=1")
    final = FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError
    if isinstance(error, final) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        raise error


def details(url: str) -> dict[str, Any]:
    system, path = file_system(url)
    return dict(retrying(url, lambda: system.info(path)))


def stat(url: str) -> RemoteFile:
    found = details(url)
    return RemoteFile(found.get("size"), repr([found.get(key) for key in _VERSION_KEYS]))


class RemoteContent(Content):
    """Reads ranges straight from the server: for headers, and for files too large to cache."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self.size = size
        system, path = file_system(url)
        self._file = retrying(url, lambda: system.open(path, "rb", cache_type="none"))
        self._held_at, self._held = 0, b""

    def close(self) -> None:
        self._file.close()

    def serves_ranges(self) -> bool:
        """Find out by asking for the end, where most formats keep their directory."""
        start = max(self.size - 2 * SMALL_BYTES, 1)

        def attempt() -> bytes:
            try:
                return self._fetch(start, self.size - start)
            except ValueError:  # fsspec's word for a server that ignores Range.
                return b""

        self._held_at, self._held = start, retrying(self._url, attempt)
        return bool(self._held)

    def view(self, offset: int, count: int, what: str) -> NDArray[np.uint8]:
        self.require(offset, count, what)
        remedy = "raise SHARDLOADER_CACHE_BYTES above the file's size, so that it is downloaded"
        ReadOptions().check_budget(what, count, remedy)
        return super().view(offset, count, what)

    def _read(self, offset: int, count: int) -> bytes:
        skip = offset - self._held_at
        if not count or 0 <= skip <= len(self._held) - count:
            return self._held[skip : skip + count]
        # Ask for more each time while reads follow one another.
        ahead = 2 * len(self._held) if 0 <= skip <= len(self._held) else SMALL_BYTES
        wanted = min(max(count, min(ahead, _LONGEST_READ_AHEAD)), self.size - offset)
        self._held = retrying(self._url, lambda: self._fetch(offset, wanted))
        self._held_at = offset
        return self._held[:count]

    def _fetch(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        data: bytes = self._file.read(count)
        if len(data) != count:
            raise ConnectionError(f"{len(data):,} of {count:,} bytes arrived")
        return data
