"""Globs and braces in paths, and the one walker, which follows globs through any folders.

The walker neither filters nor sorts. Each caller gives it a view, such as those in `folders.py`,
which says what a folder holds for that caller, and puts the matches in its own order.

Braces make lists, as in `s-{000..127}.tar`. A last name in braces, as in `data/{d}`, means what it
would without them, and nothing about its files is doubted.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from shardloader.errors import ConfigError
from shardloader.formats.storage.file_systems import FileSystem, is_http, is_url

MAX_EXPANDED = 1_000_000
_WILDCARD = re.compile(r"[*?\[]")


def has_wildcard(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def split_pattern(fs: FileSystem, path: str) -> tuple[str, str]:
    """The folder in which a glob starts, and the pattern below it."""
    root, pattern = fs.split(path)
    while has_wildcard(root) and fs.kind(root) is None:
        root, parent = fs.split(root)
        pattern = f"{parent}/{pattern}"
    return root, pattern


class Patterns:
    """Globs that start in one folder. A segment is the part of a glob between two slashes."""

    def __init__(self, patterns: Iterable[str]) -> None:
        #: The last segments that have been reached. They match names in this folder.
        self.names: set[str] = set()
        # Each segment that leads into a sub-folder, with the pattern that goes on from there.
        self._deeper: set[tuple[str, str]] = set()
        for pattern in patterns:
            segments = [segment for segment in pattern.split("/") if segment]
            if segments[-1] == "**":
                segments.append("*")
            while segments[0] == "**":  # It stands for any number of folders, or for none.
                self._deeper.add(("**", "/".join(segments)))
                del segments[0]
            first, *rest = segments
            if rest:
                self._deeper.add((first, "/".join(rest)))
            else:
                self.names.add(first)

    def below(self, subfolders: Callable[[str], Iterable[str]]) -> dict[str, "Patterns"]:
        """The patterns that go on in each sub-folder, given those that a segment matches."""
        rests: dict[str, tuple[str, ...]] = {}
        for segment, rest in sorted(self._deeper):
            for name in subfolders(segment):
                rests[name] = (*rests.get(name, ()), rest)
        shared = {each: Patterns(each) for each in set(rests.values())}
        return {name: shared[each] for name, each in rests.items()}


class View(Protocol):
    """One folder as a caller sees it."""

    def match(self, *segments: str) -> tuple[list[str], list[str]]:
        """The names of the files, and of the folders, that match any of these segments."""

    def subfolders(self, segment: str) -> list[str]:
        """The names of the folders that a segment leads into."""


class Match(NamedTuple):
    """What matches in one folder. `prefix` is "" at the root, or its path and a slash."""

    prefix: str
    files: list[str]
    folders: list[str]


def walk(
    view_of: Callable[[str], View],
    patterns: Iterable[str],
    map_level: Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]] = map,
) -> Iterator[Match]:
    """The matches of each folder that the patterns lead to, level by level.

    `view_of` opens a folder by its path below the root. `map_level` may visit the folders of one
    level at the same time.
    """

    def visit(item: tuple[str, Patterns]) -> tuple[Match, dict[str, Patterns]]:
        prefix, own = item
        view = view_of(prefix[:-1])
        files, folders = view.match(*own.names) if own.names else ([], [])
        return Match(prefix, files, folders), own.below(view.subfolders)

    level = [("", Patterns(patterns))]
    while level:
        visited, level = map_level(visit, level), []
        for match, below in visited:
            yield match
            level += [(f"{match.prefix}{name}/", own) for name, own in below.items()]


def expand_braces(fs: FileSystem, path: str) -> list[str]:
    """The paths that a path stands for, in order. Braces in a name that exists are no list."""
    if "{" not in path:
        return [path]
    head = path.partition("?")[0] if is_http(path) else path
    start = 0
    for found in re.finditer(r"[^/{]*\{[^/]*", head):
        if not _exists(fs, path[: found.end()]):
            break
        start = found.end()
    else:
        return [path]
    return [path[:start] + rest for rest in _expanded(path[start:], path)]


def braced(path: str) -> str:
    folder, name, tail = _around_last_name(path)
    return f"{folder}{{{name}}}{tail}"


def unbraced(fs: FileSystem, path: str) -> tuple[str, bool]:
    """The path without the braces around its last name, and whether it had them."""
    if "{" not in path:
        return path, False
    folder, name, tail = _around_last_name(path)
    end = tail.lstrip("/")  # Over HTTP, any name with a closing slash is a folder.
    if len(name) > 2 and name[0] + name[-1] == "{}" and not _exists(fs, folder + name + end):
        is_list = not all(own[:1] == "{" for own in _expanded(name, path))
        if not is_list or _exists(fs, folder + name[1:-1] + end):
            return folder + name[1:-1] + tail, True
    return path, False


def _around_last_name(path: str) -> tuple[str, str, str]:
    head = path.partition("?" if is_http(path) else "::")[0] if is_url(path) else path
    head = head.rstrip("/")
    start = head.rfind("/") + 1
    return path[:start], head[start:], path[len(head) :]


def _exists(fs: FileSystem, path: str) -> bool:
    with suppress(PermissionError):  # Some stores say this of a name that is not there.
        return bool(fs.kind(path))
    return False


def _expanded(text: str, path: str) -> list[str]:
    import bracex

    try:
        return list(bracex.iexpand(re.sub(r"[\\$]", r"\\\g<0>", text), limit=MAX_EXPANDED))
    except bracex.ExpansionLimitException:
        raise ConfigError(
            f"{path}: its braces stand for too many names (the limit is {MAX_EXPANDED:,}); "
            "give the folder or a glob"
        ) from None
