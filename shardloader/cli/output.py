"""Formatting for the commands' output."""

from collections.abc import Iterable

from shardloader.errors import redacted
from shardloader.wording import counted


def printable(text: str) -> str:
    """The text with its control characters escaped, since they could steer the terminal, and
    without the secrets in its URLs."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in redacted(text))


def byte_size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.1f} {' kMGT'[power]}B" if power else counted(nbytes, "byte")


def totals(rows: int, shards: int, nbytes: int) -> str:
    return f"{counted(rows, 'row')} in {counted(shards, 'shard')}, {byte_size(nbytes)}"


def print_pairs(pairs: Iterable[tuple[str, str]]) -> None:
    rows = [(printable(name), value) for name, value in pairs]
    width = max((len(name) for name, _ in rows), default=0)
    for name, value in rows:
        print(f"  {name:<{width}}  {value}")
