"""Wording and arguments that several commands share."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from shardloader.errors import ShardloaderError
from shardloader.wording import counted

_FLAGS = {
    "fields=[...]": "--fields",
    "allow_pickle=True": "--allow-pickle",
    ', or pass on_error="skip"': "",
}


@contextmanager
def errors_in_flags() -> Iterator[None]:
    """The file readers advise in `load`'s keywords; a command's user needs its flags."""
    try:
        yield
    except ShardloaderError as error:
        text = str(error)
        for keyword, flag in _FLAGS.items():
            text = text.replace(keyword, flag)
        error.args = (text,)
        raise


def printable(text: str) -> str:
    """Text from a file or a file name, with what would steer the terminal written out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def totals(rows: int, shards: int, nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    size = f"{nbytes / 1000**power:.1f} {' kMGT'[power]}B" if power else counted(nbytes, "byte")
    return f"{counted(rows, 'row')} in {counted(shards, 'shard')}, {size}"


def print_pairs(pairs: Iterable[tuple[str, str]]) -> None:
    rows = [(printable(name), value) for name, value in pairs]
    width = max((len(name) for name, _ in rows), default=0)
    for name, value in rows:
        print(f"  {name:<{width}}  {value}")


def comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_field_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fields", type=comma_list, action="extend", metavar="A,B", help="only these fields"
    )
    add_allow_pickle(parser)


def add_allow_pickle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-pickle",
        action="store_true",
        help="read NumPy object arrays, which can run code: only for files that you trust",
    )
