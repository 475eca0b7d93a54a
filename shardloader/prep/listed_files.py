"""`index` and `verify` for a folder that `sl.Files` reads."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardloader.errors import ConfigError
from shardloader.formats.files.contents import read_file
from shardloader.formats.files.listing import list_files
from shardloader.formats.files.saved import folder_times, read_listing, write_listing
from shardloader.formats.files.tree import EVERY_FILE, walk_tree
from shardloader.formats.storage.content import errors_with_path
from shardloader.formats.storage.file_systems import locate
from shardloader.formats.storage.saved_arrays import INDEX_FOLDER
from shardloader.prep.threads import map_with_progress


def index_files(folder: str) -> int:
    """Save the name, size and checksum of each file of a local folder. Returns their number."""
    fs, root = locate(folder)
    os.makedirs(os.path.join(root, INDEX_FOLDER), exist_ok=True)  # before its parent's time is read
    tree = walk_tree(fs, root, [EVERY_FILE])
    times = folder_times(root, tree.folders)
    if not len(tree.paths):
        raise ConfigError(f"{folder}: there is no file in this folder or below it")
    paths = [f"{root}/{path}" for path in tree.paths.tolist()]
    measured = map_with_progress("indexing", measure_file, paths, "files")
    sizes, digests = zip(*measured, strict=True)
    write_listing(root, replace(tree, sizes=np.array(sizes, np.int64)), times, b"".join(digests))
    return len(sizes)


def listed_checksums(sources: Sequence[str]) -> dict[str, tuple[int, bytes] | None]:
    """For each file that is listed or would be loaded, its saved size and digest, if it has any."""
    expected: dict[str, tuple[int, bytes] | None] = {}
    for listing in list_files(sources, as_is=True):
        fs, root = locate(listing.root)
        if not (found := read_listing(fs, root, digests=True)):
            raise ConfigError(
                f"{root}: there is no listing with checksums to verify against; "
                "write one with `shardloader index --files` while the files are known to be good"
            )
        saved, _, (digests,) = found
        entries = zip(np.asarray(saved.sizes).tolist(), map(bytes, digests), strict=True)
        known = dict(zip(saved.paths.tolist(), entries, strict=True))
        names = [*(saved.without_junk().paths if listing.whole else ()), *listing.tree.paths]
        expected |= {fs.join(root, name): known.get(name) for name in names}
    return expected


def measure_file(path: str) -> tuple[int, bytes]:
    with errors_with_path(path):
        data = read_file(path)
    return len(data), hashlib.sha256(data).digest()
