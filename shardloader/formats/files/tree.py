"""The files below a folder that match some patterns, found by walking it."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np

from shardloader.columns import Ints, TextColumn, offsets_of
from shardloader.columns.fetched import map_requests
from shardloader.errors import DataError
from shardloader.formats.storage.places import Place
from shardloader.formats.storage.remote import is_url

EVERY_FILE = "**/*"

_Steps = tuple[str, ...]


class Patterns:
    """Globs below one folder. A suffix matches in any letter case."""

    def __init__(self, patterns: Iterable[str]) -> None:
        split = [tuple(step for step in pattern.split("/") if step) for pattern in patterns]
        self._left = {"": _spread({(*s, "*") if s[-1] == "**" else s for s in split})}

    def lead_into(self, folder: str) -> bool:
        return bool(self._steps(folder))

    def in_folder(self, folder: str) -> Callable[[str], Any] | bool:
        """A test of a file's own name; or whether all the folder's files match, or none."""
        lasts = sorted(steps[0] for steps in self._steps(folder) if len(steps) == 1)
        if not lasts or "*" in lasts:
            return bool(lasts)
        return re.compile("|".join(map(_regex, lasts))).match

    def _steps(self, folder: str) -> set[_Steps]:
        """What is left of each pattern once it has led to this folder."""
        if folder not in self._left:
            parent, _, name = folder.rpartition("/")
            self._left[folder] = _spread(
                {
                    steps if steps[0] == "**" else steps[1:]
                    for steps in self._steps(parent)
                    if len(steps) > 1 and fnmatch.fnmatchcase(name, steps[0])
                }
            )
        return self._left[folder]


def _spread(patterns: set[_Steps]) -> set[_Steps]:
    """`**` may stand for no folder at all."""
    skipped = {steps[1:] for steps in patterns if steps[0] == "**"}
    return patterns | _spread(skipped) if skipped else patterns


def _regex(pattern: str) -> str:
    stem, dot, suffix = pattern.rpartition(".")
    if dot and "[" not in suffix and "]" not in suffix:
        cases = (f"[{c.lower()}{c.upper()}]" if c.isascii() and c.isalpha() else c for c in suffix)
        pattern = f"{stem}.{''.join(cases)}"
    return fnmatch.translate(pattern)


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

    def matching(self, patterns: Patterns) -> "Tree":
        keep = np.zeros(len(self.paths), bool)
        for folder, (start, stop) in zip(self.folders, pairwise(self.bounds), strict=True):
            test, skip = patterns.in_folder(folder), len(folder) + bool(folder)
            if isinstance(test, bool):
                keep[start:stop] = test
            else:
                keep[start:stop] = [
                    bool(test(p[skip:])) for p in self.paths.slice(start, stop).tolist()
                ]
        if keep.all():
            return self
        lengths = self.paths.lengths()
        paths = TextColumn(self.paths.utf8[keep.repeat(lengths)], offsets_of(lengths[keep]))
        counts = np.diff(offsets_of(keep)[self.bounds])
        return Tree(self.folders, counts, paths, None if self.sizes is None else self.sizes[keep])


def walk(place: Place, root: str, patterns: Patterns) -> Tree:
    """Files and folders are in the order of torchvision's `ImageFolder`. Links are followed."""

    def look(folder: str) -> tuple[list[str], TextColumn]:
        path, prefix = (place.join(root, folder), f"{folder}/") if folder else (root, "")
        if not is_url(path) and os.path.islink(path):
            _refuse_circle(path)
        entries = place.entries(path)
        names = sorted(name for name in entries if name[0] != "." and name != "__MACOSX")
        inside = [prefix + name for name in names if entries[name]]
        test, files = patterns.in_folder(folder), [name for name in names if not entries[name]]
        if test is not True:
            files = list(compress(files, map(test, files))) if test else []
        return inside, TextColumn.of([prefix + name for name in files])

    found: dict[str, TextColumn] = {}
    level = [""]
    while level:
        seen = map_requests(look, level) if is_url(root) else list(map(look, level))
        found.update(zip(level, (files for _, files in seen), strict=True))
        level = [folder for inside, _ in seen for folder in inside if patterns.lead_into(folder)]
    folders = sorted(found, key=lambda folder: (folder.partition("/")[0], folder))
    parts = [found[folder] for folder in folders]
    offsets = offsets_of(np.concatenate([part.lengths() for part in parts]))
    paths = TextColumn(np.concatenate([part.utf8 for part in parts]), offsets)
    return Tree(folders, np.array(list(map(len, parts)), np.int64), paths)


def _refuse_circle(link: str) -> None:
    above = link
    while above != (above := os.path.dirname(above)):
        if os.path.samefile(link, above):
            raise DataError(f"{link}: it is a link to {above}, which contains it; remove the link")
