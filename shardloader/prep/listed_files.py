"""`index` and `verify` for a folder that `sl.Files` reads."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from shardloader.errors import ConfigError, DataError
from shardloader.formats.files.contents import read_file
from shardloader.formats.files.listing import list_files
from shardloader.formats.files.saved import folder_times, read_listing, write_listing
from shardloader.formats.files.tree import EVERY_FILE, Patterns, walk
from shardloader.formats.storage.blaming import blaming
from shardloader.formats.storage.places import locate
from shardloader.formats.storage.saved_arrays import INDEX_FOLDER
from shardloader.prep.running import Threads, progress_bar

T = TypeVar("T")
_FILES_A_TASK = 256


def index_files(folder: str, progress: bool | None = None) -> int:
    """Save the name, size and checksum of each file of a local folder. Returns their number."""
    place, root = locate(folder)
    os.makedirs(os.path.join(root, INDEX_FOLDER), exist_ok=True)  # before its parent's time is read
    tree = walk(place, root, Patterns([EVERY_FILE]))
    times = folder_times(root, tree.folders)
    if not len(tree.paths):
        raise ConfigError(f"{folder}: there is no file in this folder or below it")
    paths = [f"{root}/{path}" for path in tree.paths.tolist()]
    sizes, digests = zip(*_map_files("indexing", _measure, paths, progress), strict=True)
    write_listing(root, replace(tree, sizes=np.array(sizes, np.int64)), times, b"".join(digests))
    return len(sizes)


def verify_files(sources: Sequence[str], progress: bool | None = None) -> list[str | None]:
    """What is wrong with each file, or None."""
    checks: list[tuple[str, tuple[int, bytes] | None]] = []
    for listing in list_files(sources):
        place, root = locate(listing.root)
        if not (found := read_listing(place, root, digests=True)):
            raise ConfigError(
                f"{root}: there is no listing with checksums to verify against; "
                "write one with `shardloader index --files` while the files are known to be good"
            )
        saved, _, (digests,) = found
        entries = zip(np.asarray(saved.sizes).tolist(), map(bytes, digests), strict=True)
        known = dict(zip(saved.paths.tolist(), entries, strict=True))
        names = dict.fromkeys([*(known if listing.whole else ()), *listing.tree.paths.tolist()])
        checks += [(place.join(root, name), known.get(name)) for name in names]
    return _map_files("verifying", lambda check: _problem(*check), checks, progress)


def _problem(path: str, expected: tuple[int, bytes] | None) -> str | None:
    if expected is None:
        return f"{path}: has no checksum in the listing, but would be loaded"
    try:
        size, digest = _measure(path)
    except DataError as error:
        return str(error).rpartition("; ")[0] or str(error)
    if size != expected[0]:
        return f"{path}: has {size:,} bytes where the listing says {expected[0]:,}"
    return None if digest == expected[1] else f"{path}: does not match its checksum"


def _measure(path: str) -> tuple[int, bytes]:
    with blaming(path):
        data = read_file(path)
    return len(data), hashlib.sha256(data).digest()


def _map_files(
    label: str, fn: Callable[[Any], T], items: Sequence[Any], progress: bool | None
) -> list[T]:
    results: list[T] = []
    chunks = (items[at : at + _FILES_A_TASK] for at in range(0, len(items), _FILES_A_TASK))
    with Threads() as threads, progress_bar(label, len(items), " files", progress) as bar:
        for done in threads.map(lambda chunk: list(map(fn, chunk)), chunks):
            results += done
            bar.update(len(done))
    return results
