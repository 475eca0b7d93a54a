"""From the source of `sl.Files` to the files that it stands for."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from shardloader.columns.column import TextColumn
from shardloader.errors import ConfigError, DataError
from shardloader.formats.files.saved import current_tree
from shardloader.formats.files.tree import EVERY_FILE, Tree
from shardloader.formats.info import warn
from shardloader.formats.storage.braces import expand_braces
from shardloader.formats.storage.file_systems import FileSystem, is_url, locate
from shardloader.formats.storage.listing import PathLike, source_list
from shardloader.formats.storage.walk import has_wildcard, split_pattern

_SUFFIX = re.compile(r"\.\w{1,8}$")
# So few matches may be a README and the like, beside the folders that were meant.
_STRAY_FILES = 16


@dataclass(frozen=True)
class Listing:
    """The paths of `tree` are relative to `root`. `whole` is whether that folder was the source."""

    root: str
    tree: Tree
    whole: bool = False


def list_files(source: PathLike | Iterable[PathLike]) -> list[Listing]:
    """A listing for each folder or glob, and one for each run of files that are named singly."""
    items = source_list(source)
    listings: list[Listing] = []
    for single, group in groupby(_parts(items), lambda part: isinstance(part, tuple)):
        parts = list(group)
        listings += _of_files(parts) if single else parts  # type: ignore[arg-type]
    return listings


def _parts(items: list[PathLike]) -> Iterator[Listing | tuple[str, str]]:
    """A single file comes as its folder and name."""
    for item in items:
        fs, whole = locate(item)
        try:
            globs: dict[str, list[str]] = {}
            paths = expand_braces(fs, whole)
            for path in paths:
                folder, name = fs.split(path)
                # Asking a server about each of a long list of files would take hours.
                listed = is_url(path) and len(items) + len(paths) > 2 and _SUFFIX.search(name)
                plain = listed and not has_wildcard(split_pattern(fs, path)[1])
                kind = "file" if plain else fs.kind(path)
                if kind:
                    yield (folder, name) if kind == "file" else _of_folder(fs, path)
                    continue
                root, pattern = split_pattern(fs, path)
                if not has_wildcard(pattern):
                    raise ConfigError(f"{path}: there is no such file or folder")
                globs.setdefault(root, []).append(pattern)
            for root, patterns in globs.items():
                yield _of_globs(fs, root, patterns)
        except OSError as error:
            raise DataError(f"{whole}: it cannot be listed ({error})") from error


def _of_folder(fs: FileSystem, root: str) -> Listing:
    tree = current_tree(fs, root, [EVERY_FILE])
    if not len(tree.paths):
        raise ConfigError(f"{root}: there is no file in this folder or below it")
    return Listing(root, tree, whole=True)


def _of_globs(fs: FileSystem, root: str, patterns: list[str]) -> Listing:
    """The files that match; failing that, those below the folders that match."""
    whole, deeper = fs.join(root, patterns[0]), [f"{p}/{EVERY_FILE}" for p in patterns]
    with suppress(FileNotFoundError, NotADirectoryError):
        tree = current_tree(fs, root, patterns)
        if len(tree.paths) <= _STRAY_FILES:
            below = current_tree(fs, root, deeper)
            if not len(tree.paths):
                tree = below
            elif len(below.paths):
                warn(
                    whole,
                    f"it matches files, such as {tree.paths[0]!r}, so the {len(below.paths):,} "
                    "in the folders that it matches are left out; add /* to the pattern for those",
                )
        if len(tree.paths):
            return Listing(root, tree)
    raise ConfigError(f"{whole}: no files match this pattern")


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
        yield Listing(steps[own[0][0]][depth - 1][0], tree)


def _steps(folder: str) -> list[tuple[str, str]]:
    """The path and name of each folder from the top of its file system down to this one."""
    fs, steps = locate(folder)[0], []
    while True:
        parent, name = fs.split(folder)
        steps.append((folder, name))
        if not name or re.search(r"://($|\?|::)", parent):
            return steps[::-1]
        folder = parent
