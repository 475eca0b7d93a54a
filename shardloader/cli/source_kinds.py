"""The flags that tell `inspect` and `index` how to read files that are no shards."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shardloader.errors import ShardloaderError

if TYPE_CHECKING:
    from shardloader.formats.documents import TokenFormat

_FLAGS = {
    'dtype="uint16"': "--dtype uint16",
    'a dtype such as "uint16"': "a dtype such as --dtype uint16",
    "sl.Documents and sl.Tokens read flat": "--dtype and --eos read flat",
    "sl.Tokens and sl.Documents read raw": "--dtype and --eos read raw",
    "sl.Files": "--files",
}


def add_source_kinds(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for files that are no shards").add_argument
    add("--eos", type=int, metavar="ID", help="flat token files, whose documents end in this token")
    add("--dtype", metavar="TYPE", help="the type of raw tokens, such as uint16")
    add("--header-bytes", type=int, default=0, metavar="N", help="the bytes before raw tokens")
    add("--files", action="store_true", help="each file is a row, as in sl.Files")


def token_format(args: argparse.Namespace) -> "TokenFormat | None":
    from shardloader.arguments import whole_number
    from shardloader.formats.documents import TokenFormat
    from shardloader.sources.kinds import checked_dtype

    if args.eos is None and args.dtype is None and not args.header_bytes:
        return None
    eos = None if args.eos is None else whole_number(args.eos, "--eos", 0)
    header_bytes = whole_number(args.header_bytes, "--header-bytes", 0)
    return TokenFormat(eos, checked_dtype(args.dtype), header_bytes)


@contextmanager
def kinds_in_flags() -> Iterator[None]:
    """The readers advise a source class; a command's user needs its flags."""
    try:
        yield
    except ShardloaderError as error:
        text = str(error)
        for words, flag in _FLAGS.items():
            text = text.replace(words, flag)
        error.args = (text,)
        raise
