"""Brace lists in paths, such as `s-{000..127}.tar` and `*.{jpg,png}`."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from shardloader.errors import ConfigError
from shardloader.formats.storage.file_systems import FileSystem

MAX_EXPANDED = 1_000_000

_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*,[^{}]*)\}")


def expand_braces(fs: FileSystem, path: str) -> list[str]:
    """The paths that a path stands for, in order. Braces in a name that exists are no list."""
    first = _BRACES.search(path.partition("?")[0] if path.startswith("http") else path)
    if first is None:
        return [path]
    with suppress(PermissionError):  # Some stores say this of a name that is not there.
        if fs.kind(path[: first.end()] + path[first.end() :].partition("/")[0]):
            return [path]
    parts = _BRACES.split(path)
    choices = [_choices(path, part) if i % 2 else [part] for i, part in enumerate(parts)]
    _check_count(path, math.prod(map(len, choices)))
    return list(map("".join, product(*choices)))


def _choices(path: str, text: str) -> Sequence[str]:
    if "," in text:
        return text.split(",")
    ends = text.split("..")
    first, last = map(int, ends)
    _check_count(path, abs(last - first) + 1)
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 1
    step = 1 if first <= last else -1
    return [f"{number:0{width}}" for number in range(first, last + step, step)]


def _check_count(path: str, count: int) -> None:
    if count > MAX_EXPANDED:
        raise ConfigError(
            f"{path}: its braces stand for {count:,} names, and the limit is {MAX_EXPANDED:,}; "
            "give the folder or a glob"
        )
