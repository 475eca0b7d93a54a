"""The listing that `shardloader index` saves, so that a loader need not walk the folder."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import TextColumn
from shardloader.errors import DataError
from shardloader.formats.files.tree import EVERY_FILE, Tree, walk_tree
from shardloader.formats.info import warn
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.storage.file_systems import FileSystem, is_url
from shardloader.formats.storage.saved_arrays import (
    INDEX_FOLDER,
    MAX_SAVED_BYTES,
    damaged_index,
    read_arrays,
    write_arrays,
)

LISTING = f"{INDEX_FOLDER}/files.npz"
_DIGEST_BYTES = 32


def folder_times(root: str, folders: Sequence[str]) -> list[int]:
    """A folder's time moves when a name in it is added, removed or changed."""
    return [os.stat(os.path.join(root, folder)).st_mtime_ns for folder in folders]


def write_listing(root: str, tree: Tree, times: list[int], digests: bytes) -> None:
    arrays = {
        "counts": tree.counts,
        "paths": tree.paths.utf8,
        "offsets": tree.paths.offsets,
        "sizes": tree.sizes,
        "sha256": np.frombuffer(digests, np.uint8).reshape(-1, _DIGEST_BYTES),
    }
    with atomic_file(os.path.join(root, LISTING)) as file:
        write_arrays(file, {"folders": tree.folders, "times": times}, arrays)


def read_listing(
    fs: FileSystem, root: str, digests: bool = False
) -> tuple[Tree, list[int], list[NDArray[np.uint8]]] | None:
    """The saved tree, the times of its folders, and if asked for, the array of its digests."""
    path = fs.join(root, LISTING)
    source = fs.load(path, MAX_SAVED_BYTES) if is_url(root) else os.path.isfile(path) and path
    if not source:
        return None
    names = ["counts", "paths", "offsets", "sizes", *["sha256"] * digests]
    header, (counts, utf8, offsets, sizes, *more) = read_arrays(path, source, names)
    try:
        tree = Tree(header["folders"], counts, TextColumn(utf8, offsets), sizes)
        _check(tree)
        return tree, header["times"], more
    except (KeyError, TypeError, ValueError) as error:
        raise damaged_index(path, error) from None


def _check(tree: Tree) -> None:
    files, sizes = len(tree.paths), np.asarray(tree.sizes)
    if tree.counts.shape != (len(tree.folders),) or tree.counts.sum() != files:
        raise ValueError("its folders do not hold its files")
    if sizes.shape != (files,) or sizes.dtype != np.int64 or (tree.counts < 0).any():
        raise ValueError("its numbers are not counts")


def current_tree(fs: FileSystem, root: str, patterns: list[str]) -> Tree:
    """From the saved listing, unless the folder shows that it is out of date."""
    if not (found := read_listing(fs, root)):
        return walk_tree(fs, root, patterns)
    tree, times, _ = found
    if is_url(root):
        return _with_added_files(fs, root, tree).matching(patterns)
    try:
        unchanged = folder_times(root, tree.folders) == times
    except (FileNotFoundError, NotADirectoryError):
        unchanged = False
    if not unchanged:
        now = walk_tree(fs, root, [EVERY_FILE])
        same = all(map(np.array_equal, now.paths.buffers(), tree.paths.buffers()))
        if not same:
            warn(
                root,
                "files were added or removed since it was indexed, and those that are there now "
                "are loaded; run `shardloader index --files` on it again",
            )
        tree = replace(now, sizes=tree.sizes if same else None)
    return tree.matching(patterns)


def _with_added_files(fs: FileSystem, root: str, saved: Tree) -> Tree:
    """Remote folders have no times, so only listing them shows what was added. A file that has
    gone is an error when it is read."""
    if os.environ.get("SHARDLOADER_TRUST_LISTING") == "1":
        return saved
    try:
        now = walk_tree(fs, root, [EVERY_FILE])
    except PermissionError:  # The saved listing stands in for a folder that may not be listed.
        return saved
    before, present = set(saved.paths.tolist()), set(now.paths.tolist())
    if present <= before:
        return saved
    if before <= present:
        return now
    raise DataError(
        f"{root}: it has files that its saved listing lacks, such as {min(present - before)!r}, "
        f"and does not show others, such as {min(before - present)!r}; run `shardloader index "
        "--files` again and upload the result, or set SHARDLOADER_TRUST_LISTING=1"
    )
