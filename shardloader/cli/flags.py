"""The flags that several commands share."""

import argparse
import csv
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardloader.formats.documents import TokenFormat


def comma_list(text: str) -> list[str]:
    """Names between commas. As in CSV, one that holds a comma has double quotes."""
    cells = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True))
    return [name.strip() for name in cells or [""]]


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
