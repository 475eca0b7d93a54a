"""URLs: their fsspec file systems, retries with back-off, and reads by range."""

import errno
import functools
import os
import random
import re
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep, time
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError, DataError, RefusedError, redacted
from shardloader.formats.info import ReadOptions, warn
from shardloader.formats.storage.content import SMALL_BYTES, Content
from shardloader.wording import install_hint

DEFAULT_RETRIES = 5
FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 30
# Twice the period over which the Hugging Face Hub counts requests.
_LONGEST_ASKED_SECONDS = 600
_SILENCE_SECONDS = 60
_LONGEST_READ_AHEAD = 16 << 20
_HUB_LISTING_SECONDS = 300
_HTTP = re.compile(r"(?:^|::)(https?)://")
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")
_CONTENT_KEYS = ("blob_id", "xet_hash", "CRC")  # the Hugging Face Hub's, and a zip member's
_SIGNATURE = re.compile(
    r"(?i)(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|AWSAccessKeyId|GoogleAccessId|Key-Pair-Id|Policy"
    r"|Expires|Signature|sig|s[et]|sk[et])=[^&]*"
)
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_FEATURES = {"s3": "s3", "http": "http", "https": "http", "hf": "hub"}
# Not the global generator: its draws belong to the user's stream.
_jitter = random.SystemRandom()
# A forked child must not collect these: that would close the connections of its parent.
_connected: dict[int, Any] = {}
_hub_sources: set[str] = set()

T = TypeVar("T")


class BadDownload(Exception):
    """The whole file arrived, with the wrong size or checksum. If that repeats, it is damaged."""


def request(url: str, action: Callable[[Any, str], T]) -> T:
    """Call `action` with a URL's file system and its path there, until it works."""
    return _retrying(url, lambda: action(*_file_system(url)))


def begin_listing(url: str) -> None:
    """A source that is named again is listed again, while the files of a list share one listing."""
    if url.startswith("hf://"):
        if url in _hub_sources:
            _hub_sources.clear()
            _hub.cache_clear()
        _hub_sources.add(url)


@functools.lru_cache(1)
def _hub(process: int, period: int) -> Any:
    """The Hub limits calls, so all threads share one file system and the listings that it keeps."""
    import fsspec

    return fsspec.filesystem("hf", skip_instance_cache=True)


def _file_system(url: str) -> tuple[Any, str]:
    """For an archive inside another URL, this reads from the server too."""
    import fsspec

    protocol = url.rpartition("::")[2].partition(":")[0]
    try:
        if url.startswith("hf://"):
            period = int(monotonic() // _HUB_LISTING_SECONDS)
            return _hub(os.getpid(), period), url.removeprefix("hf://")
        http = _HTTP.search(url)
        options = {http[1]: _http_options(url)} if http else {}
        system, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        remedy = f"; {install_hint(_FEATURES[protocol])}" if protocol in _FEATURES else ""
        raise ConfigError(f"{url}: a package is missing ({error}){remedy}") from None
    except ValueError as error:
        raise ConfigError(f"{url}: fsspec cannot open this URL ({error})") from None
    if system.async_impl and system.cachable:
        _connected[id(system)] = system
    system.invalidate_cache()
    return system, path


def _http_options(url: str) -> dict[str, Any]:
    import aiohttp
    import fsspec

    # aiohttp's default gives up on any download after five minutes, however well it is going.
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    configured = fsspec.config.conf.get("https", {}) | fsspec.config.conf.get("http", {})
    # Quoting a signed URL again would break its signature. `trust_env` turns proxies on.
    client = {"timeout": timeout, "requote_redirect_url": False, "trust_env": True}
    return {"client_kwargs": client | configured.get("client_kwargs", {}), "encoded": "?" in url}


def _retrying(url: str, attempt: Callable[[], T]) -> T:
    """A missing or forbidden file, or a shortage on this machine, raises its OSError at once.
    After the last try, a damaged file raises DataError, and an outage RefusedError."""
    retries = _retries()
    done = 0
    while True:
        try:
            return attempt()
        except (ConfigError, DataError, MemoryError):
            raise
        except Exception as caught:  # Each file system has errors of its own.
            error = _real_cause(url, caught)
        # Raised outside the handler, since a traceback would show the URLs in the first error.
        _raise_if_final(error)
        cause = f"{type(error).__name__}: {error}"
        if done == retries:
            raise (DataError if isinstance(error, BadDownload | BadZipFile) else RefusedError)(
                f"{url}: the transfer failed {done + 1} times ({cause}); check the file "
                "and the connection, or raise SHARDLOADER_RETRIES"
            )
        if (asked := _retry_after(error)) > _LONGEST_ASKED_SECONDS:
            raise RefusedError(
                f"{url}: the server asks for a wait of {asked:,.0f} s ({cause}); try again then"
            )
        delay = min(FIRST_DELAY_SECONDS * 2 ** min(done, 20), _LONGEST_DELAY_SECONDS)
        delay = asked + delay * _jitter.uniform(0.5, 1)
        warn(url, f"trying again in {delay:.1f} s after {cause}")
        sleep(delay)
        done += 1


def _retry_after(error: BaseException) -> float:
    """The seconds that the server asks to be left alone for, as a number or as a date."""
    from email.utils import mktime_tz, parsedate_tz

    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return float(text)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(text):
            return max(mktime_tz(date) - time(), 0)
    return 0


def _retries() -> int:
    text = os.environ.get("SHARDLOADER_RETRIES") or str(DEFAULT_RETRIES)
    if not text.isdecimal():
        raise ConfigError(f"SHARDLOADER_RETRIES must be a whole number, not {text!r}")
    return int(text)


def _real_cause(url: str, error: Exception) -> BaseException:
    # Over HTTP, fsspec reports every failure to get a file's size as a missing file. The Hub's
    # file system does so for a token that is refused.
    hidden = _HTTP.search(url) or _status(error.__cause__)
    return (error.__cause__ or error) if hidden and isinstance(error, FileNotFoundError) else error


def _status(error: BaseException | None) -> object:
    response = getattr(error, "response", None)
    return getattr(error, "status", None) or getattr(response, "status_code", None)


def _raise_if_final(error: BaseException) -> None:
    status = _status(error)
    if isinstance(status, int) and 400 <= status < 500 and status not in (408, 429):
        if status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, f"HTTP status {status}")
        raise PermissionError(errno.EACCES, f"HTTP status {status}; check the URL and credentials")
    if "Credentials" in type(error).__name__:
        raise PermissionError(errno.EACCES, f"{error}; for a public bucket, set FSSPEC_S3_ANON=1")
    if (code := getattr(error, "errno", None)) in _SHORTAGES:
        raise OSError(code, os.strerror(code))
    for kind in (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError):
        if isinstance(error, kind):
            raise kind(redacted(str(error)))


def details(url: str) -> dict[str, Any]:
    return dict(request(url, lambda system, path: system.info(path)))


def fetch(url: str, *byte_range: int) -> bytes:
    """A file's bytes: all of them, or those from a start to a stop."""
    return bytes(request(url, lambda system, path: system.cat_file(path, *byte_range)))


def stat(url: str) -> tuple[int | None, str]:
    """A file's size, and its URL with whatever the server says that changes when it does."""
    found = details(url)
    version = [found.get(key) for key in _VERSION_KEYS]
    version += [found[key] for key in _CONTENT_KEYS if key in found]
    # A URL that was signed anew is the same file, if the server can tell that it has not changed.
    name = _SIGNATURE.sub("", url) if any(version) else url
    return found.get("size"), f"{name} {found.get('size')} {version}"


class RemoteContent(Content):
    """Reads ranges straight from the server: for headers, and for files too large to cache."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self.size = size
        self._file: Any = None
        self._held_at, self._held = 0, b""
        self._failure: Exception | None = None

    def __enter__(self) -> "RemoteContent":
        return self

    def __exit__(self, *exception: object) -> None:
        """A failed read is raised again, since a format's parser may have taken it for damage."""
        self._close()
        if self._failure:
            raise self._failure from None

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def serves_ranges(self) -> bool:
        """Whether the server sends ranges. This asks for the end, where most directories are."""
        start = max(self.size - 2 * SMALL_BYTES, 1)

        def attempt() -> bytes:
            try:
                return self._fetch(start, self.size - start)
            except ConfigError:
                raise
            except ValueError:  # fsspec's word for a server that ignores Range.
                return b""

        self._held_at, self._held = start, _retrying(self._url, attempt)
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
        try:
            self._held = _retrying(self._url, lambda: self._fetch(offset, wanted))
        except (DataError, OSError) as error:
            self._failure = error
            raise
        self._held_at = offset
        return self._held[:count]

    def _fetch(self, offset: int, count: int) -> bytes:
        if self._file is None:
            self._system, path = _file_system(self._url)  # an archive is open while this lives
            self._file = self._system.open(path, "rb", cache_type="none")
        try:
            self._file.seek(offset)
            data: bytes = self._file.read(count)
            if len(data) != count:
                raise ConnectionError(f"{len(data):,} of {count:,} bytes arrived")
        except Exception:
            self._close()  # After a failed read, a member of an archive has lost its place.
            raise
        return data
