"""Braces in paths: lists such as `s-{000..127}.tar`, and a last name in braces, as in `data/{d}`.

A last name in braces means what it would without them, and nothing about its files is doubted.
"""

import re
from contextlib import suppress

from shardloader.errors import ConfigError
from shardloader.formats.storage.file_systems import FileSystem, is_http, is_url

MAX_EXPANDED = 1_000_000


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
