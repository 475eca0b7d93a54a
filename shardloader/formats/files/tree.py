"""The files below a folder that match some patterns, found by walking it."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase, translate
from functools import cache, cached_property, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, TextColumn, offsets_of
from shardloader.columns.fetched import map_requests
from shardloader.errors import DataError
from shardloader.formats.storage.file_systems import FileSystem, is_url
from shardloader.formats.storage.folders import JUNK
from shardloader.formats.storage.patterns import Patterns, walk

EVERY_FILE = "**/*"
_JUNK_ENDINGS = np.frombuffer(b"dbniern-", ">u2")  # two bytes each, with the bit of lower case set


@dataclass(frozen=True, eq=False)
class Tree:
    """Files folder by folder. There is no Python object for a file, as there may be millions."""

    folders: list[str]  # relative, with "" for the top
    counts: Ints  # the files of each folder
    paths: TextColumn
    sizes: Ints | None = None  # known only from a saved listing

    @cached_property
    def bounds(self) -> list[int]:
        return list(offsets_of(self.counts).tolist())

    def matching(self, patterns: Iterable[str]) -> "Tree":
        """The files that a walk with these patterns would find."""

        @cache
        def patterns_in(folder: str) -> Patterns:
            if not folder:
                return Patterns(patterns)
            parent, _, name = folder.rpartition("/")
            below = patterns_in(parent).below(lambda s: [name] if fnmatchcase(name, s) else [])
            return below.get(name) or Patterns([])

        keep = np.zeros(len(self.paths), bool)
        for folder, (start, stop) in zip(self.folders, pairwise(self.bounds), strict=True):
            segments, skip = patterns_in(folder).names, len(folder) + bool(folder)
            if "*" in segments:
                keep[start:stop] = True
            elif segments:
                test = name_test(frozenset(segments))
                own = self.paths.slice(start, stop).tolist()
                keep[start:stop] = [bool(test(path[skip:])) for path in own]
        return self._where(keep)

    def without_junk(self) -> "Tree":
        """Without the files and folders that a system has added, such as Thumbs.db."""
        is_junk = np.array([any(map(JUNK.fullmatch, f.split("/"))) for f in self.folders], bool)
        keep, ends = ~is_junk.repeat(self.counts), self.paths.offsets[1:]
        # Few names end as those of junk do, and only they are looked at.
        endings = self.paths.utf8[ends - 2].astype(np.uint16) << 8 | self.paths.utf8[ends - 1]
        for row in np.flatnonzero(np.isin(endings | 0x2020, _JUNK_ENDINGS)).tolist():
            keep[row] &= not JUNK.fullmatch(self.paths[row].rpartition("/")[2])
        tree = self._where(keep)
        folders = [folder for folder, junk in zip(self.folders, is_junk, strict=True) if not junk]
        return replace(tree, folders=folders, counts=tree.counts[~is_junk])

    def sample(self, count: int) -> list[str]:
        """Up to `count` paths from all over the tree, and the first of as many folders."""
        firsts = offsets_of(self.counts)[:-1][self.counts > 0]
        rows = {*firsts[:: len(firsts) // count + 1].tolist()}
        rows.update(range(0, len(self.paths), len(self.paths) // count + 1))
        return [self.paths[row] for row in rows]

    def _where(self, keep: NDArray[np.bool_]) -> "Tree":
        if keep.all():
            return self
        lengths = self.paths.lengths()
        paths = TextColumn(self.paths.utf8[keep.repeat(lengths)], offsets_of(lengths[keep]))
        counts = np.diff(offsets_of(keep)[self.bounds])
        return Tree(self.folders, counts, paths, None if self.sizes is None else self.sizes[keep])


class FileFolder:
    """A folder of files that are a row each. Hidden names never match, and links are followed."""

    def __init__(self, fs: FileSystem, path: str) -> None:
        if not is_url(path) and os.path.islink(path):
            _refuse_circle(path)
        try:
            entries = fs.entries(path)
        except PermissionError:
            if not JUNK.fullmatch(fs.split(path)[1]):
                raise
            entries = {}
        names = [name for name in entries if name[0] != "." and name != "__MACOSX"]
        self._files = [name for name in names if not entries[name]]
        self._folders = [name for name in names if entries[name]]

    def match(self, *segments: str) -> tuple[list[str], list[str]]:
        if "*" in segments:
            return self._files, self._folders
        test = name_test(frozenset(segments))
        return list(filter(test, self._files)), list(filter(test, self._folders))

    def subfolders(self, segment: str) -> list[str]:
        return [name for name in self._folders if fnmatchcase(name, segment)]


@lru_cache
def name_test(segments: frozenset[str]) -> Callable[[str], object]:
    """A test of whether a name matches one of these segments, with its suffix in any case."""
    return re.compile("|".join(map(_regex, segments))).match


def _regex(segment: str) -> str:
    stem, dot, suffix = segment.rpartition(".")
    if dot and "[" not in suffix and "]" not in suffix:
        cases = (f"[{c.lower()}{c.upper()}]" if c.isascii() and c.isalpha() else c for c in suffix)
        segment = f"{stem}.{''.join(cases)}"
    return translate(segment)


def _refuse_circle(link: str) -> None:
    above = link
    while above != (above := os.path.dirname(above)):
        if os.path.samefile(link, above):
            raise DataError(f"{link}: it is a link to {above}, which contains it; remove the link")


def walk_tree(fs: FileSystem, root: str, patterns: Iterable[str]) -> Tree:
    """Files and folders are in the order of torchvision's `ImageFolder`. Links are followed."""

    def view_of(folder: str) -> FileFolder:
        return FileFolder(fs, fs.join(root, folder) if folder else root)

    found = {
        prefix[:-1]: TextColumn.of([prefix + name for name in sorted(files)])
        for prefix, files, _ in walk(view_of, patterns, map_requests if is_url(root) else map)
    }
    folders = sorted(found, key=lambda folder: (folder.partition("/")[0], folder))
    parts = [found[folder] for folder in folders]
    offsets = offsets_of(np.concatenate([part.lengths() for part in parts]))
    paths = TextColumn(np.concatenate([part.utf8 for part in parts]), offsets)
    return Tree(folders, np.array(list(map(len, parts)), np.int64), paths)
