"""From the source of `sl.Files` to the files that it stands for."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from shardloader.columns.column import TextColumn
from shardloader.errors import ConfigError, DataError
from shardloader.formats.files.saved import current_tree
from shardloader.formats.files.tree import EVERY_FILE, Tree
from shardloader.formats.storage.doubts import Doubt, Given, split_doubts
from shardloader.formats.storage.file_systems import is_url, locate
from shardloader.formats.storage.folders import ABOUT
from shardloader.formats.storage.listing import PathLike, source_list
from shardloader.formats.storage.patterns import (
    expand_braces,
    has_wildcard,
    split_pattern,
    unbraced,
)

_SUFFIX = re.compile(r"\.\w{1,8}$")
# So few matches may be a README and the like, beside the folders that were meant.
STRAY_FILES = 16
# So many files, and the first of so many folders, show whether there are several splits.
_SAMPLED = 1024


@dataclass(frozen=True)
class Listing:
    """The paths of `tree` are relative to `root`. `whole` is whether that folder was the source.

    `given` is the source, unless that named files `singly` or is to be taken as it is.
    """

    root: str
    tree: Tree
    whole: bool = False
    given: Given | None = None
    singly: bool = False


def list_files(source: PathLike | Iterable[PathLike], as_is: bool = False) -> list[Listing]:
    """A listing for each folder or glob, and one for each run of files that are named singly.

    A folder or glob that is in doubt is refused, unless it is taken `as_is`.
    """
    items = source_list(source)
    listings: list[Listing] = []
    for single, group in groupby(_parts(items, as_is), lambda part: isinstance(part, tuple)):
        parts = list(group)
        listings += _of_files(parts) if single else parts  # type: ignore[arg-type]
    return listings


def _parts(items: list[PathLike], as_is: bool) -> Iterator[Listing | tuple[str, str]]:
    """A single file comes as its folder and name."""
    for item in items:
        fs, whole = locate(item)
        try:
            globs: dict[str, list[str]] = {}
            whole, in_braces = unbraced(fs, whole)
            paths = expand_braces(fs, whole)
            for path in paths:
                folder, name = fs.split(path)
                # Asking a server about each of a long list of files would take hours.
                listed = is_url(path) and len(items) + len(paths) > 2 and _SUFFIX.search(name)
                plain = listed and not has_wildcard(split_pattern(fs, path)[1])
                kind = "file" if plain else fs.kind(path)
                if kind == "file":
                    yield folder, name
                elif kind:
                    yield _checked(_of_folder(Given(fs, path, path), in_braces), as_is or in_braces)
                else:
                    root, pattern = split_pattern(fs, path)
                    if not has_wildcard(pattern):
                        raise ConfigError(f"{path}: there is no such file or folder")
                    globs.setdefault(root, []).append(pattern)
            for root, patterns in globs.items():
                # The pattern with its braces, if they do not span folders above it.
                own, pattern = split_pattern(fs, whole)
                given = Given(fs, whole, root, pattern if own == root else patterns[0])
                yield _checked(_of_globs(given, patterns, in_braces, as_is), as_is or in_braces)
        except OSError as error:
            raise DataError(f"{whole}: it cannot be listed ({error})") from error


def _checked(listing: Listing, as_is: bool) -> Listing:
    if as_is or not listing.given:
        return replace(listing, given=None)
    doubts = split_doubts(listing.given, listing.tree.sample(_SAMPLED))
    listing.given.refuse(doubts, len(listing.tree.paths))
    return listing


def _tree(given: Given, patterns: list[str], with_junk: bool) -> Tree:
    tree = current_tree(given.fs, given.root, patterns)
    return tree if with_junk else tree.without_junk()


def _of_folder(given: Given, in_braces: bool) -> Listing:
    tree = _tree(given, [EVERY_FILE], in_braces)
    if not len(tree.paths):
        raise ConfigError(f"{given.root}: there is no file in this folder or below it")
    return Listing(given.root, tree, True, given)


def _of_globs(given: Given, patterns: list[str], in_braces: bool, as_is: bool) -> Listing:
    """The files that match; but if those are only a README and the like, the files below the
    folders that match."""
    with suppress(FileNotFoundError, NotADirectoryError):
        tree = _tree(given, patterns, in_braces)
        if len(tree.paths) <= (0 if in_braces else STRAY_FILES):
            below = _tree(given, [f"{pattern}/{EVERY_FILE}" for pattern in patterns], in_braces)
            matched = tree.paths.tolist()
            if any(path not in matched for path in below.paths):
                strays = [path for path in matched if not ABOUT.fullmatch(path.split("/")[-1])]
                if strays and not as_is:
                    cause = f"it matches files, such as {strays[0]!r}, and also folders with files"
                    inside = given.source([f"{given.pattern}/{EVERY_FILE}"])
                    given.refuse([Doubt(cause, {"those in the folders": inside})], len(matched))
                tree = tree if strays else below
        if len(tree.paths):
            return Listing(given.root, tree, False, given)
    raise ConfigError(f"{given.path}: no files match this pattern")


def _of_files(files: list[tuple[str, str]]) -> Iterator[Listing]:
    """In the order given, and relative to the deepest folder that holds them all."""
    steps = {folder: _steps(folder) for folder in {folder for folder, _ in files}}
    for _, group in groupby(files, lambda file: steps[file[0]][0][0]):
        own = list(group)
        folders = {folder for folder, _ in own}
        levels = zip(*(steps[folder] for folder in folders), strict=False)
        depth = sum(len(set(level)) == 1 for level in levels)
        below = {folder: "/".join(name for _, name in steps[folder][depth:]) for folder in folders}
        paths = [f"{below[folder]}/{name}".lstrip("/") for folder, name in own]
        runs = [(below[folder], len(list(run))) for folder, run in groupby(f for f, _ in own)]
        counts = np.array([count for _, count in runs], np.int64)
        tree = Tree([folder for folder, _ in runs], counts, TextColumn.of(paths))
        yield Listing(steps[own[0][0]][depth - 1][0], tree, singly=True)


def _steps(folder: str) -> list[tuple[str, str]]:
    """The path and name of each folder from the top of its file system down to this one."""
    fs, steps = locate(folder)[0], []
    while True:
        parent, name = fs.split(folder)
        steps.append((folder, name))
        if not name or re.search(r"://($|\?|::)", parent):
            return steps[::-1]
        folder = parent
